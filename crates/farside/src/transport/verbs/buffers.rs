//! Registered buffers for receives and for staging.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use farside_verbs::Access;
use farside_verbs::raw::Piece;

use crate::error::Result;
use crate::memory::owned::View;
use crate::memory::registry::RegisteredPages;
use crate::memory::shared::{Span, SpanMut};
use crate::protocol::frame::HEADER;
use crate::route::Adapter;

/// The most bytes in one send: a frame's header and 8 KiB. Peers must agree on it.
pub(super) const LONGEST_PIECE: usize = HEADER + (8 << 10);
pub(super) const BUFFER: usize = LONGEST_PIECE.next_multiple_of(128);
const BLOCK: usize = 16;

/// It keeps its block mapped and registered. It is boxed, since it often moves between queues.
#[derive(Debug)]
pub(super) struct Buffer(Box<(View<true, 128, BUFFER>, u32)>);

impl Buffer {
    fn new(block: &Arc<RegisteredPages>, index: usize) -> Self {
        let bytes = View::new(block.clone(), |block| block.span().skip(index * BUFFER));
        Self(Box::new((bytes.shaped().expect("a block holds whole buffers"), block.local_key())))
    }

    #[inline(always)]
    pub(super) fn span(&self) -> SpanMut<'_> {
        self.0.0.span().registered(None)
    }

    /// Writes `words` and then `bytes`, if they fit and `offset` starts a word.
    #[inline(always)]
    pub(super) fn write<const N: usize>(
        &mut self,
        offset: usize,
        words: [u64; N],
        bytes: Span<'_>,
    ) {
        let span = self.span();
        // No span is long enough for this to overflow.
        if offset <= BUFFER
            && offset + 8 * N + bytes.len() <= BUFFER
            && let Some(slots) = span.words::<N>(offset)
        {
            // `zip` is not always inlined, and then costs a short put a fifth of its instructions.
            for (index, slot) in slots.iter().enumerate() {
                slot.store(words[index], Relaxed);
            }
            span.skip(offset + 8 * N).copy_from(bytes);
        }
    }

    /// Some of it, as the adapter knows it.
    #[inline(always)]
    pub(super) fn piece(&self, offset: usize, len: usize) -> Piece {
        Piece { address: self.span().address() + offset as u64, len: len as u32, key: self.0.1 }
    }
}

/// One worker's buffers on one adapter. It grows as queue pairs need more.
#[derive(Default)]
pub(super) struct Pool {
    free: Vec<Buffer>,
}

impl Pool {
    pub(super) fn take(&mut self, adapter: &Adapter, count: usize) -> Result<Vec<Buffer>> {
        while self.free.len() < count {
            let block =
                Arc::new(RegisteredPages::new(adapter, BLOCK * BUFFER, Access::LOCAL_WRITE)?);
            self.free.extend((0..BLOCK).map(|index| Buffer::new(&block, index)));
        }
        Ok(self.free.split_off(self.free.len() - count))
    }

    /// No adapter may be using them.
    pub(super) fn give_back(&mut self, buffers: impl IntoIterator<Item = Buffer>) {
        self.free.extend(buffers);
    }
}
