//! Completion queues.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::raw::WorkCompletion;
use crate::sys::{self, Handle};
use crate::work::Ledger;
use crate::{CompletionChannel, Context, Error, ErrorKind, Result};

/// Where queue pairs report finished work. Clones share it.
///
/// An overrun ruins it, so give it room for every send and receive slot of the queues that use it.
#[derive(Clone, Debug)]
pub struct CompletionQueue(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    raw: Handle<sys::ibv_cq>,
    poll: sys::PollCq,
    notify: sys::NotifyCq,
    ledger: Ledger,
    channel: Option<CompletionChannel>,
    context: Context,
}

impl Context {
    /// Makes a completion queue of at least `capacity` entries. See `ibv_create_cq(3)`.
    ///
    /// Without a channel it can only be polled. [`CompletionChannel::completion_queue`] makes one
    /// to sleep on.
    pub fn completion_queue(&self, capacity: u32) -> Result<CompletionQueue> {
        CompletionQueue::new(self, capacity, None)
    }
}

impl CompletionChannel {
    /// Makes a completion queue of at least `capacity` entries that signals this channel.
    pub fn completion_queue(&self, capacity: u32) -> Result<CompletionQueue> {
        CompletionQueue::new(self.context(), capacity, Some(self.clone()))
    }
}

impl CompletionQueue {
    fn new(context: &Context, capacity: u32, channel: Option<CompletionChannel>) -> Result<Self> {
        static NEXT_ID: AtomicUsize = AtomicUsize::new(1);
        context.creator().check()?;
        let limit = context.attributes().max_cqe;
        context.check_size("entries in a completion queue", capacity, limit)?;
        let poll = context.operation(|table| table.poll_cq)?;
        let notify = context.operation(|table| table.req_notify_cq)?;
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        let signals = channel.as_ref().map_or(ptr::null_mut(), |c| c.raw());
        // SAFETY: the context is open, and the channel is null or one of its own.
        let raw = sys::created(unsafe {
            (context.verbs().ibv_create_cq)(context.raw(), capacity as i32, id, signals, 0)
        })
        .map_err(|errno| {
            let attempt = format_args!("create a completion queue of {capacity} entries");
            context.ring_error(attempt, errno)
        })?;
        let (ledger, context) = (Ledger::default(), context.clone());
        Ok(Self(Arc::new(Inner { raw, poll, notify, ledger, channel, context })))
    }

    /// The context that it was made from.
    pub fn context(&self) -> &Context {
        &self.0.context
    }

    /// The channel that it signals, if any.
    pub fn channel(&self) -> Option<&CompletionChannel> {
        self.0.channel.as_ref()
    }

    /// How many entries it really holds.
    pub fn capacity(&self) -> u32 {
        // SAFETY: the queue is alive, and is never resized.
        unsafe { (*self.raw()).cqe.cast_unsigned() }
    }

    /// A number that names it in events. No other queue of this process has the same.
    pub fn id(&self) -> usize {
        // SAFETY: the queue is alive, and this field never changes.
        unsafe { (*self.raw()).cq_context }
    }

    /// Asks for one event on the channel when the next entry arrives. Entries that are already
    /// there raise none, so poll after arming. See `ibv_req_notify_cq(3)`.
    pub fn arm(&self) -> Result<()> {
        self.request_event(false)
    }

    /// Like [`arm`](Self::arm), but only for a failure or a message that was sent as solicited.
    pub fn arm_solicited(&self) -> Result<()> {
        self.request_event(true)
    }

    fn request_event(&self, solicited_only: bool) -> Result<()> {
        if self.0.channel.is_none() {
            return Err(Error::invalid(
                "cannot arm a completion queue that has no channel (make it from a CompletionChannel)",
            ));
        }
        // SAFETY: the queue is alive, and the call is its provider's.
        sys::check(unsafe { (self.0.notify)(self.raw(), solicited_only.into()) })
            .map_err(|errno| self.context().error("arm a completion queue", errno))
    }

    /// Fills the front of `completions` and says how many, with no allocation or lock of its own.
    ///
    /// This is for work posted through [`raw`](crate::raw). If it takes the completion of a
    /// [`Work`](crate::Work), that work's buffer stays with the queue pair until that is dropped.
    #[inline]
    pub fn poll_raw(&self, completions: &mut [WorkCompletion]) -> Result<usize> {
        let room = completions.len().min(i32::MAX as usize) as i32;
        // SAFETY: the queue is alive, and `WorkCompletion` is a transparent `ibv_wc`.
        let count = unsafe { (self.0.poll)(self.raw(), room, completions.as_mut_ptr().cast()) };
        usize::try_from(count).map_err(|_| self.broken(count))
    }

    #[cold]
    fn broken(&self, code: i32) -> Error {
        let text = format!(
            "cannot poll a completion queue on {}: error {code} (it may have overrun its {} entries)",
            self.context().name(),
            self.capacity(),
        );
        Error::new(ErrorKind::System, text)
    }

    #[inline]
    pub(crate) fn raw(&self) -> *mut sys::ibv_cq {
        self.0.raw.as_ptr()
    }

    pub(crate) fn ledger(&self) -> &Ledger {
        &self.0.ledger
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if self.context.creator().is_current() {
            // SAFETY: its queue pairs held it alive, and every event taken has been acknowledged.
            unsafe { (self.context.verbs().ibv_destroy_cq)(self.raw.as_ptr()) };
        }
    }
}
