//! One-sided operations on a peer's region.
//!
//! Each first tries the mapping, where it is a copy or one instruction and never enters the engine.
//! Anything that the mapping does not allow, mistakes too, takes the way through the engine.

mod atomics;
mod list;
mod transfer;

use std::fmt;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::endpoint::Endpoint;
use crate::engine::operations::Output;
use crate::engine::peer::Info;
use crate::engine::peer::keys::UnpackedKey;
use crate::error::Result;
use crate::lend;
use crate::memory::access::Access;
use crate::memory::mapped::Mapped;
use crate::request::outcome;
use crate::worker::{Handle, Local, Mode};

/// An unpacked key: a range of a peer's region, with the endpoint that reaches it.
/// Clones share it, and dropping the last releases the key.
///
/// Offsets count bytes from the start of the granted range. A mistake in bounds, alignment or rights
/// is caught before anything is sent, and leaves the endpoint as it was.
pub struct RemoteRegion<M: Mode = Local> {
    key: Arc<UnpackedKey>,
    info: Arc<Info>,
    endpoint: Endpoint<M>,
    _release: Arc<Release<M>>,
}

/// Gives the key up when it is dropped.
struct Release<M: Mode>(Arc<UnpackedKey>, Endpoint<M>);

/// One piece of a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece {
    /// Its offset in the local buffer.
    pub local: usize,
    /// Its offset in the remote region.
    pub remote: usize,
    /// Its length in bytes.
    pub len: usize,
}

outcome!(RemoteRegion<M>, |completion, worker| match completion.into_output() {
    Output::UnpackedKey(key) => {
        Endpoint::<M>::find(worker, key.peer).map(|endpoint| RemoteRegion {
            _release: Arc::new(Release(key.clone(), endpoint.clone())),
            key,
            info: endpoint.0.info.clone(),
            endpoint,
        })
    }
    _ => unreachable!("an unpack brings a key"),
});

impl<M: Mode> RemoteRegion<M> {
    /// The size of the range in bytes.
    pub fn len(&self) -> usize {
        self.key.len
    }

    /// Whether the range has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// What the key allows.
    pub fn access(&self) -> Access {
        self.key.access
    }

    /// The endpoint to the region's owner.
    pub fn endpoint(&self) -> &Endpoint<M> {
        &self.endpoint
    }

    /// [Flushes](Endpoint::flush) the endpoint. It fails if the peer has refused a put or an atomic of
    /// this remote region, and never for one of another.
    #[inline]
    pub fn flush(&self) -> Result<()> {
        lend::nothing::<M>(self.worker(), |engine| engine.flush(self.key.peer, Some(&self.key)))
            .map(drop)
    }

    /// [Fences](Endpoint::fence) the endpoint.
    #[inline]
    pub fn fence(&self) -> Result<()> {
        lend::nothing::<M>(self.worker(), |engine| engine.fence(self.key.peer, Some(&self.key)))
            .map(drop)
    }

    /// The range's first byte, if the region is mapped into this process. It stays mapped while this handle lives.
    ///
    /// Access through the pointer passes none of the checks, and races with the owner and its other
    /// peers. Without the right to write, the pages are read-only.
    pub fn as_ptr(&self) -> Option<NonNull<u8>> {
        self.mapped().map(|mapped| mapped.range().start())
    }

    pub(crate) fn mapped(&self) -> Option<&Mapped> {
        self.key.mapped.as_ref()
    }

    #[inline(always)]
    fn worker(&self) -> &Handle<M> {
        &self.endpoint.0.worker
    }
}

/// Counts without a locked instruction, which would cost more than the operation.
#[inline(always)]
fn count(counter: &AtomicU64, amount: usize) {
    counter.store(counter.load(Relaxed).wrapping_add(amount as u64), Relaxed);
}

impl<M: Mode> Clone for RemoteRegion<M> {
    fn clone(&self) -> Self {
        let (key, info, endpoint) = (self.key.clone(), self.info.clone(), self.endpoint.clone());
        Self { key, info, endpoint, _release: self._release.clone() }
    }
}

impl<M: Mode> Drop for Release<M> {
    fn drop(&mut self) {
        _ = self.1.0.worker.enter().map(|mut engine| engine.release_key(&self.0));
    }
}

impl<M: Mode> fmt::Debug for RemoteRegion<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RemoteRegion of {} bytes ({:?}) at {}", self.len(), self.access(), self.info)
    }
}
