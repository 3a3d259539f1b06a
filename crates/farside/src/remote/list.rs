//! Puts from several buffers, and gets into several.

use super::RemoteRegion;
use crate::engine::{Engine, Started, Transfer};
use crate::error::Result;
use crate::lend;
use crate::memory::access::{Access, check_bounds};
use crate::memory::local::{List, Movable, Sink, Source};
use crate::memory::spans::Spans;
use crate::request::Request;
use crate::worker::Mode;

impl<M: Mode> RemoteRegion<M> {
    /// [Puts](Self::put) the buffers of a list, one after the other, from `offset` on.
    pub fn put_vectored(&self, offset: usize, list: &[impl Source]) -> Result<()> {
        lend::borrowed_sources::<M>(self.worker(), list, self.gather_to(offset)).map(drop)
    }

    /// Starts a [`put_vectored`](Self::put_vectored).
    pub fn start_put_vectored<B: Movable>(
        &self,
        offset: usize,
        list: List<B>,
    ) -> Request<List<B>, M> {
        lend::sources(self.worker(), list, self.gather_to(offset))
    }

    /// Fills the buffers of a list, one after the other, with the bytes from `offset` on.
    pub fn get_vectored(&self, offset: usize, list: &mut [impl Sink]) -> Result<()> {
        lend::borrowed_sinks::<M>(self.worker(), list, self.scatter_from(offset)).map(drop)
    }

    /// Starts a [`get_vectored`](Self::get_vectored).
    pub fn start_get_vectored<B: Movable + Sink>(
        &self,
        offset: usize,
        list: List<B>,
    ) -> Request<List<B>, M> {
        lend::sinks(self.worker(), list, self.scatter_from(offset))
    }

    fn gather_to(&self, offset: usize) -> impl FnOnce(&mut Engine, Spans) -> Started {
        move |engine, list| engine.put(&self.key, self.lay_out(Access::WRITE, &list, offset)?, None)
    }

    fn scatter_from(&self, offset: usize) -> impl FnOnce(&mut Engine, Spans<true>) -> Started {
        move |engine, list| engine.get(&self.key, self.lay_out(Access::READ, &list, offset)?)
    }

    fn lay_out<const WRITE: bool>(
        &self,
        right: Access,
        list: &Spans<WRITE>,
        offset: usize,
    ) -> Result<impl Iterator<Item = Transfer<WRITE>>> {
        self.access().require(right)?;
        check_bounds("region", self.len(), offset, list.len())?;
        Ok(list.parts(0, usize::MAX).map(move |(part, start)| (part, offset + start)))
    }
}
