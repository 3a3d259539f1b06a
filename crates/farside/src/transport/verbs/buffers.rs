//! Registered buffers for receives and for staging.

#![allow(unsafe_code, reason = "hands out parts of registered pages")]

use std::ptr::NonNull;

use farside_verbs::Access;
use farside_verbs::raw::Piece;

use crate::error::Result;
use crate::memory::registry::RegisteredPages;
use crate::memory::shared::{Span, SpanMut};
use crate::protocol::frame::HEADER;
use crate::route::Adapter;

/// The most bytes in one send: a frame's header and 8 KiB. Peers must agree on it.
pub(super) const LONGEST_PIECE: usize = HEADER + (8 << 10);
pub(super) const BUFFER: usize = LONGEST_PIECE.next_multiple_of(128);
const BLOCK: usize = 16;

/// It is valid until it is given back, since a pool that lacks one is never freed.
#[derive(Debug)]
pub(super) struct Buffer {
    start: NonNull<u8>,
    key: u32,
}

// SAFETY: it is the only handle to its bytes, which belong to no thread.
unsafe impl Send for Buffer {}

impl Buffer {
    #[inline(always)]
    pub(super) fn span(&self) -> SpanMut<'_> {
        // SAFETY: the bytes are mapped, and are reached only through spans and `write`.
        unsafe { Span::new(self.start, BUFFER) }
    }

    /// Writes `words` and then `bytes`, if they fit. No adapter may be using this part of the buffer.
    #[inline(always)]
    pub(super) fn write<const N: usize>(
        &mut self,
        offset: usize,
        words: [u64; N],
        bytes: Span<'_>,
    ) {
        // No span is long enough for this to overflow.
        if offset <= BUFFER && offset + 8 * N + bytes.len() <= BUFFER {
            // SAFETY: both fit, and nothing else in this process touches that part.
            unsafe {
                self.start.add(offset).cast().write_unaligned(words);
                SpanMut::new(self.start.add(offset + 8 * N), bytes.len()).copy_from(bytes);
            }
        }
    }

    /// Some of it, as the adapter knows it.
    #[inline(always)]
    pub(super) fn piece(&self, offset: usize, len: usize) -> Piece {
        Piece { address: self.span().address() + offset as u64, len: len as u32, key: self.key }
    }
}

/// One worker's buffers on one adapter. It grows as queue pairs need more.
#[derive(Default)]
pub(super) struct Pool {
    blocks: Vec<RegisteredPages>,
    free: Vec<Buffer>,
}

impl Pool {
    pub(super) fn take(&mut self, adapter: &Adapter, count: usize) -> Result<Vec<Buffer>> {
        while self.free.len() < count {
            let block = RegisteredPages::new(adapter, BLOCK * BUFFER, Access::LOCAL_WRITE)?;
            let (start, key) =
                (|index| block.span().skip(index * BUFFER).start(), block.local_key());
            self.free.extend((0..BLOCK).map(|index| Buffer { start: start(index), key }));
            self.blocks.push(block);
        }
        Ok(self.free.split_off(self.free.len() - count))
    }

    /// No adapter may be using them.
    pub(super) fn give_back(&mut self, buffers: impl IntoIterator<Item = Buffer>) {
        self.free.extend(buffers);
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        if self.free.len() != self.blocks.len() * BLOCK {
            self.blocks.drain(..).for_each(RegisteredPages::leak);
        }
    }
}
