//! Atomics.

use super::{RemoteRegion, count};
use crate::engine::{Engine, Started};
use crate::error::Result;
use crate::lend;
use crate::memory::access::{Access, check_word};
use crate::memory::atomic::{Atomic, Update, Word};
use crate::request::{Outcome, Request};
use crate::worker::Mode;

impl<M: Mode> RemoteRegion<M> {
    /// Changes the aligned word at `offset`, without waiting for the peer. It has taken effect after a [`flush`](Self::flush).
    #[inline(always)]
    pub fn atomic<W: Word>(&self, offset: usize, atomic: Atomic<W>) -> Result<()> {
        self.update(offset, atomic.into(), false).map(drop)
    }

    /// Changes the aligned word at `offset`, and returns its old value.
    #[inline(always)]
    pub fn fetch<W: Word>(&self, offset: usize, atomic: Atomic<W>) -> Result<W> {
        self.update(offset, atomic.into(), true).map(W::narrow)
    }

    /// Adds to the aligned 64-bit word at `offset`, and returns its old value.
    #[inline(always)]
    pub fn fetch_add(&self, offset: usize, value: u64) -> Result<u64> {
        self.fetch(offset, Atomic::Add(value))
    }

    /// Sets the aligned 64-bit word at `offset` to `new` if it is `expected`, and returns its old value.
    #[inline(always)]
    pub fn compare_swap(&self, offset: usize, expected: u64, new: u64) -> Result<u64> {
        self.fetch(offset, Atomic::CompareSwap { expected, new })
    }

    /// Starts an [`atomic`](Self::atomic).
    pub fn start_atomic<W: Word>(&self, offset: usize, atomic: Atomic<W>) -> Request<(), M> {
        self.start_update(offset, atomic.into(), false)
    }

    /// Starts a [`fetch`](Self::fetch).
    pub fn start_fetch<W: Word + Outcome<M, Held = ()>>(
        &self,
        offset: usize,
        atomic: Atomic<W>,
    ) -> Request<W, M> {
        self.start_update(offset, atomic.into(), true)
    }

    #[inline(always)]
    fn update(&self, offset: usize, update: Update, fetch: bool) -> Result<u64> {
        self.update_mapped(offset, update, fetch)
            .map_or_else(|| self.update_by_engine(offset, update, fetch), Ok)
    }

    #[inline(always)]
    fn start_update<T: Outcome<M, Held = ()>>(
        &self,
        offset: usize,
        update: Update,
        fetch: bool,
    ) -> Request<T, M> {
        match self.update_mapped(offset, update, fetch) {
            Some(old) => Request::ready(self.worker(), (), Ok(old)),
            None => Request::start(self.worker(), (), |engine, ()| {
                self.begin_update(engine, offset, update, fetch)
            }),
        }
    }

    #[inline(always)]
    fn update_mapped(&self, offset: usize, update: Update, fetch: bool) -> Option<u64> {
        update
            .apply(self.key.direct()?.for_atomics(), offset, fetch)
            .inspect(|_| count(&self.info.mapped.atomics, 1))
    }

    #[inline(never)]
    fn update_by_engine(&self, offset: usize, update: Update, fetch: bool) -> Result<u64> {
        lend::nothing::<M>(self.worker(), |engine| self.begin_update(engine, offset, update, fetch))
            .map(|completion| completion.value)
    }

    fn begin_update(
        &self,
        engine: &mut Engine,
        offset: usize,
        update: Update,
        fetch: bool,
    ) -> Started {
        self.access().require(Access::ATOMIC)?;
        check_word(self.key.terms.address.get(), self.len(), offset, update.width())?;
        engine.atomic(&self.key, offset, update, fetch)
    }
}
