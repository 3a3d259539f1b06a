//! Shared receive queues.

use std::sync::Arc;

use crate::raw::{PostError, ReceiveChain};
use crate::sys::{self, Handle};
use crate::work::Posted;
use crate::{Error, ErrorKind, ProtectionDomain, Result};

/// Receives that several queue pairs draw on. Clones share it.
///
/// A receive completes on the receive completion queue of the queue pair that used it. One
/// that is being filled when its queue pair is dropped may never complete, and is freed with this
/// queue. To avoid that, [stop](crate::QueuePair::move_to_error) the queue pair and wait for
/// [`LAST_RECEIVE_REACHED`](crate::EventKind::LAST_RECEIVE_REACHED), which Soft-RoCE never reports.
#[derive(Clone, Debug)]
pub struct SharedReceiveQueue(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    raw: Handle<sys::ibv_srq>,
    post: sys::Post<sys::ibv_srq, sys::ibv_recv_wr>,
    capacity: u32,
    posted: Arc<Posted>,
    domain: ProtectionDomain,
}

impl ProtectionDomain {
    /// Makes a shared receive queue of at least `capacity` receives. See `ibv_create_srq(3)`.
    pub fn shared_receive_queue(&self, capacity: u32) -> Result<SharedReceiveQueue> {
        let context = self.context();
        context.creator().check()?;
        if context.attributes().max_srq == 0 {
            let text = format!("{} has no shared receive queues", context.name());
            return Err(Error::new(ErrorKind::Unsupported, text));
        }
        let limit = context.attributes().max_srq_wr;
        context.check_size("receives in a shared queue", capacity, limit)?;
        let post = context.operation(|table| table.post_srq_recv)?;
        let mut wanted =
            sys::ibv_srq_init_attr { max_wr: capacity, max_sge: 1, ..Default::default() };
        // SAFETY: the domain is alive, and `wanted` is writable.
        let raw =
            sys::created(unsafe { (context.verbs().ibv_create_srq)(self.raw(), &raw mut wanted) })
                .map_err(|errno| {
                    context.ring_error(
                        format_args!("create a shared queue of {capacity} receives"),
                        errno,
                    )
                })?;
        Ok(SharedReceiveQueue(Arc::new(Inner {
            raw,
            post,
            capacity: wanted.max_wr,
            posted: Arc::default(),
            domain: self.clone(),
        })))
    }
}

impl SharedReceiveQueue {
    /// The protection domain that it was made in.
    pub fn domain(&self) -> &ProtectionDomain {
        &self.0.domain
    }

    /// How many receives it really holds.
    pub fn capacity(&self) -> u32 {
        self.0.capacity
    }

    /// Posts a chain of receives in one call, and leaves the chain as it was.
    ///
    /// # Safety
    ///
    /// The rules of [`raw`](crate::raw#safety) apply.
    #[inline]
    pub unsafe fn post_raw(&self, chain: &mut ReceiveChain) -> Result<(), PostError> {
        // SAFETY: the queue is alive, the call is its provider's, and the caller answers for the memory.
        unsafe { chain.post(self.0.post, self.raw(), &self.0.domain) }
    }

    #[inline]
    pub(crate) fn raw(&self) -> *mut sys::ibv_srq {
        self.0.raw.as_ptr()
    }

    pub(crate) fn posted(&self) -> &Arc<Posted> {
        &self.0.posted
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        let context = self.domain.context();
        if context.creator().is_current() {
            // SAFETY: its queue pairs held it alive, and every event taken has been acknowledged.
            unsafe { (context.verbs().ibv_destroy_srq)(self.raw.as_ptr()) };
        }
    }
}
