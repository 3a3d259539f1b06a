//! Reliable connected queue pairs.

mod builder;
mod connect;

use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Weak};

pub(crate) use builder::InlineLimits;
pub use builder::QueuePairBuilder;

use crate::raw::{PostError, ReceiveChain, SendChain};
use crate::sys::{self, Handle};
use crate::work::Slots;
use crate::{CompletionQueue, Error, ProtectionDomain, Result, SharedReceiveQueue};

/// One end of a reliable connection.
///
/// Receives may be posted at once, and other work after [`connect`](Self::connect). Dropping it
/// stops the device from touching its buffers, which come back as flushed completions.
#[derive(Debug)]
pub struct QueuePair(pub(crate) Arc<Inner>);

#[derive(Debug)]
pub(crate) struct Inner {
    raw: Handle<sys::ibv_qp>,
    post_send: sys::Post<sys::ibv_qp, sys::ibv_send_wr>,
    post_receive: sys::Post<sys::ibv_qp, sys::ibv_recv_wr>,
    number: u32,
    capacities: Capacities,
    /// The port's limit on a message; 0 until the queue pair is connected.
    pub(crate) max_message: AtomicU32,
    pub(crate) send_slots: Slots,
    pub(crate) receive_slots: Slots,
    pub(crate) send_queue: CompletionQueue,
    pub(crate) receive_queue: CompletionQueue,
    pub(crate) shared: Option<SharedReceiveQueue>,
    domain: ProtectionDomain,
    /// Destruction has been tried, and must not be again.
    destroyed: bool,
}

/// What a queue pair really holds, which may be more than was asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capacities {
    /// Sends, writes, reads and atomics that may be outstanding.
    pub sends: u32,
    /// Receives that may be outstanding; 0 with a shared receive queue.
    pub receives: u32,
    /// Pieces of memory in one send or write.
    pub send_pieces: u32,
    /// Bytes in an inline send or write. This one may be less than was asked for.
    pub inline: u32,
}

impl QueuePair {
    /// The number that its peer addresses it by.
    #[inline]
    pub fn number(&self) -> u32 {
        self.0.number
    }

    /// What it really holds.
    #[inline]
    pub fn capacities(&self) -> Capacities {
        self.0.capacities
    }

    /// The protection domain that it was made in.
    pub fn domain(&self) -> &ProtectionDomain {
        &self.0.domain
    }

    /// Posts a chain of requests in one call, and leaves the chain as it was.
    ///
    /// # Safety
    ///
    /// The rules of [`raw`](crate::raw#safety) apply.
    #[inline]
    pub unsafe fn post_raw(&self, chain: &mut SendChain) -> Result<(), PostError> {
        // SAFETY: the queue is alive, the call is its provider's, and the caller answers for the memory.
        unsafe { chain.post(self.0.post_send, self.0.raw.as_ptr(), &self.0.domain) }
    }

    /// Posts a chain of receives in one call, and leaves the chain as it was.
    ///
    /// # Safety
    ///
    /// The rules of [`raw`](crate::raw#safety) apply, and the queue pair must not use a shared
    /// receive queue.
    #[inline]
    pub unsafe fn post_receive_raw(&self, chain: &mut ReceiveChain) -> Result<(), PostError> {
        // SAFETY: the queue is alive, the call is its provider's, and the caller answers for the memory.
        unsafe { chain.post(self.0.post_receive, self.0.raw.as_ptr(), &self.0.domain) }
    }

    /// Does what dropping does, and says whether it worked. After success the device touches no
    /// memory on its behalf. Some devices also erase its unpolled [`raw`](crate::raw) completions.
    pub fn destroy(self) -> Result<()> {
        let mut shared = self.0;
        loop {
            match Arc::try_unwrap(shared) {
                Ok(mut inner) => return inner.destroy(),
                // An RDMA-CM connection on another thread holds it for the length of one call.
                Err(still_shared) => shared = still_shared,
            }
            std::thread::yield_now();
        }
    }

    pub(crate) fn downgrade(&self) -> Weak<Inner> {
        Arc::downgrade(&self.0)
    }
}

impl Inner {
    fn destroy(&mut self) -> Result<()> {
        if std::mem::replace(&mut self.destroyed, true) {
            return Ok(());
        }
        let context = self.domain.context();
        context.creator().check()?;
        let owns_buffers = self.owns_buffers();
        if owns_buffers {
            // Some devices erase unpolled completions along with the queue pair.
            let _ = self.fail();
            self.collect_completions();
        }
        // SAFETY: nothing else holds the queue pair, and every event taken has been acknowledged.
        sys::check(unsafe { (context.verbs().ibv_destroy_qp)(self.raw.as_ptr()) })
            .map_err(|errno| self.error("destroy", errno))?;
        if owns_buffers {
            self.collect_completions();
            self.flush_remaining(self.number);
        }
        Ok(())
    }

    #[cold]
    fn error(&self, verb: &str, errno: i32) -> Error {
        let attempt = format_args!("{verb} queue pair {}", self.number);
        self.domain.context().error(attempt, errno)
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        // If this fails its buffers are never handed back, which is all that safety needs.
        let _ = self.destroy();
    }
}
