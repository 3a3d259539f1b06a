//! Memory that peers can reach.

use std::ops::Range;
use std::slice;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use super::pages::Pages;
use crate::{Access, Error, ProtectionDomain, RemoteAddress, Result};

const WORD: usize = size_of::<u64>();

/// Registered bytes that peers may read, write or use atomics on, until it is dropped.
///
/// A peer may change them at any time, so they are copied in and out and never lent. A copy that
/// races with a peer gives torn bytes and nothing worse. Learn that a write has landed from a later
/// message or an immediate.
#[derive(Debug)]
pub struct ExposedMemory(Pages);

impl ProtectionDomain {
    /// Allocates `len` zero bytes, page-aligned, and lets peers use them as `access` says.
    pub fn expose(&self, len: usize, access: Access) -> Result<ExposedMemory> {
        Pages::new(self, len, access).map(ExposedMemory)
    }
}

impl ExposedMemory {
    /// Its size in bytes.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// What a peer needs in order to reach its first byte.
    pub fn remote_address(&self) -> RemoteAddress {
        self.0.registration().remote_address()
    }

    /// Copies the bytes at `offset` into `target`. An aligned 8-byte word is read in one piece.
    pub fn read(&self, offset: usize, target: &mut [u8]) -> Result<()> {
        for (word, within, outside) in self.split(offset, target.len())? {
            target[outside].copy_from_slice(&word.load(Ordering::Relaxed).to_ne_bytes()[within]);
        }
        fence(Ordering::Acquire);
        Ok(())
    }

    /// Copies `source` to `offset`. This is not atomic against a device's atomics.
    pub fn write(&self, offset: usize, source: &[u8]) -> Result<()> {
        fence(Ordering::Release);
        for (word, within, outside) in self.split(offset, source.len())? {
            let merged = |old: u64| {
                let mut bytes = old.to_ne_bytes();
                bytes[within.clone()].copy_from_slice(&source[outside.clone()]);
                u64::from_ne_bytes(bytes)
            };
            if within.len() == WORD {
                word.store(merged(0), Ordering::Relaxed);
            } else {
                word.update(Ordering::Relaxed, Ordering::Relaxed, merged);
            }
        }
        Ok(())
    }

    /// Each word that a range touches, the part of the word in the range, and where that is in the range.
    fn split(
        &self,
        offset: usize,
        len: usize,
    ) -> Result<impl Iterator<Item = (&AtomicU64, Range<usize>, Range<usize>)>> {
        let size = self.len();
        let end = offset.checked_add(len).filter(|&end| end <= size).ok_or_else(|| {
            Error::invalid(format!(
                "{len} bytes at offset {offset} reach outside memory of {size} bytes"
            ))
        })?;
        // SAFETY: the mapping is made of whole aligned pages, so it holds the last partial word.
        // Every access in this program is atomic and of this one size.
        let words: &[AtomicU64] =
            unsafe { slice::from_raw_parts(self.0.start().cast(), size.div_ceil(WORD)) };
        Ok((offset / WORD..end.div_ceil(WORD)).map(move |index| {
            let base = index * WORD;
            let (from, to) = (base.max(offset), (base + WORD).min(end));
            (&words[index], from - base..to - base, from - offset..to - offset)
        }))
    }
}
