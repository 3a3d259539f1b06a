//! Completion channels: a descriptor to sleep on instead of polling.

use std::os::fd::{AsFd, BorrowedFd};
use std::ptr;
use std::sync::Arc;

use crate::sys::{self, Handle};
use crate::{Context, Result, wait};

/// A nonblocking descriptor that becomes readable when an [armed](crate::CompletionQueue::arm)
/// completion queue gets an entry. Clones share it.
///
/// Arm the queue, poll it until it is empty, sleep on the descriptor, [`drain`](Self::drain), and
/// repeat. A wake-up may find nothing.
#[derive(Clone, Debug)]
pub struct CompletionChannel(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    raw: Handle<sys::ibv_comp_channel>,
    context: Context,
}

impl Context {
    /// Makes a completion channel. See `ibv_create_comp_channel(3)`.
    pub fn completion_channel(&self) -> Result<CompletionChannel> {
        self.creator().check()?;
        // SAFETY: the context is open.
        let raw = sys::created(unsafe { (self.verbs().ibv_create_comp_channel)(self.raw()) })
            .map_err(|errno| self.error("create a completion channel", errno))?;
        let context = self.clone();
        let channel = CompletionChannel(Arc::new(Inner { raw, context }));
        wait::make_nonblocking(channel.as_fd())?;
        Ok(channel)
    }
}

impl CompletionChannel {
    /// The context that it was made from.
    pub fn context(&self) -> &Context {
        &self.0.context
    }

    /// Takes and acknowledges one event, without waiting. Gives the
    /// [`id`](crate::CompletionQueue::id) of its queue, which is no longer armed.
    pub fn next_event(&self) -> Result<Option<usize>> {
        let verbs = self.context().verbs();
        let (mut queue, mut id) = (ptr::null_mut(), 0);
        // SAFETY: the channel is alive, and both results are writable.
        match sys::check(unsafe {
            (verbs.ibv_get_cq_event)(self.raw(), &raw mut queue, &raw mut id)
        }) {
            Ok(()) => {
                // SAFETY: destroying the queue blocks until this acknowledgement.
                unsafe { (verbs.ibv_ack_cq_events)(queue, 1) };
                Ok(Some(id))
            }
            Err(libc::EAGAIN | libc::EINTR) => Ok(None),
            Err(errno) => Err(self.context().error("read a completion event", errno)),
        }
    }

    /// Takes and acknowledges every pending event, without waiting, and counts them.
    pub fn drain(&self) -> Result<usize> {
        let mut count = 0;
        while self.next_event()?.is_some() {
            count += 1;
        }
        Ok(count)
    }

    pub(crate) fn raw(&self) -> *mut sys::ibv_comp_channel {
        self.0.raw.as_ptr()
    }
}

impl AsFd for CompletionChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor stays open as long as the channel.
        unsafe { BorrowedFd::borrow_raw((*self.raw()).fd) }
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if self.context.creator().is_current() {
            // SAFETY: its completion queues held the channel alive, so none of them is in use.
            unsafe { (self.context.verbs().ibv_destroy_comp_channel)(self.raw.as_ptr()) };
        }
    }
}
