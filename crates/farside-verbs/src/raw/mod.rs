//! Registration, posting and polling for callers who track memory themselves.
//!
//! Nothing here allocates or locks on a post or a poll. Fill a [`SendChain`], pass it to
//! [`QueuePair::post_raw`](crate::QueuePair::post_raw), and collect [`WorkCompletion`]s with
//! [`CompletionQueue::poll_raw`](crate::CompletionQueue::poll_raw).
//!
//! # Safety
//!
//! Whoever posts a chain promises that:
//!
//! - Each piece of an inline request is readable during the call. Its key is ignored.
//! - Each other piece lies in memory that the caller may lend. Until the request or a later one of
//!   its queue has completed, or its queue has been destroyed, no `&mut` covers a piece that the
//!   device reads and no reference covers a piece that it writes.
//! - The [`Window`] and the [`Registration`] of a bind are alive during the call. While the window
//!   is bound, no reference covers a range that it lets the peer change, and no `&mut` one that it
//!   lets the peer read.
//! - No [`Buffer`](crate::Buffer) is ever posted to a queue that completes on the same completion
//!   queue, since the ids of the two ways would mix.
//!
//! # What devices hide
//!
//! - Count send slots yourself. Some devices free a slot only when its completion, or a later
//!   one, has been polled, so signal a request before the queue is full.
//! - After a failure every outstanding request completes, signalled or not.
//! - A write or send may overtake an earlier read or atomic unless it has [`SendFlags::FENCE`].

mod completion;
mod list;
mod receive_chain;
mod registration;
mod send_chain;
mod window;

pub use completion::WorkCompletion;
pub use list::PostError;
pub use receive_chain::ReceiveChain;
pub use registration::Registration;
pub use send_chain::{SendChain, SendFlags};
pub use window::Window;

/// A range of local registered memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Piece {
    /// The address that its first byte is registered under; for inline data, a pointer.
    pub address: u64,
    /// Its length. An empty piece is left out of the request.
    pub len: u32,
    /// The registration's local key.
    pub key: u32,
}

impl Piece {
    #[inline]
    fn entry(self) -> crate::sys::ibv_sge {
        crate::sys::ibv_sge { addr: self.address, length: self.len, lkey: self.key }
    }
}
