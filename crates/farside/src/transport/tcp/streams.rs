//! A worker's TCP streams. The one that does most of the talking is read without asking epoll first.

use std::sync::Arc;

use crate::sys::{Fd, Interest, Poller};

/// A stream that has brought bytes this often in a row is read on the chance of more.
const LIKELY: u32 = 2;
/// After this many, epoll stops reporting it. A report costs whoever delivers the packet a
/// twentieth of a loopback round trip, and stopping and resuming them cost a system call each.
const MUTED: u32 = 32;

#[derive(Default)]
pub(crate) struct Streams {
    /// How many links have frames coming through their sockets.
    pub(in crate::transport) count: usize,
    /// The stream that last brought bytes, with its token.
    busiest: Option<(Arc<Fd>, u64)>,
    /// How often it has done so in a row, up to [`MUTED`].
    reads: u32,
}

impl Streams {
    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// The token of the stream to read in the poll with this number, in place of asking epoll.
    pub(crate) fn likeliest(&self, poll: u64) -> Option<u64> {
        let others_are_due = poll.is_multiple_of(if self.reads == MUTED { 16 } else { 8 });
        self.token().filter(|_| self.reads >= LIKELY && !others_are_due)
    }

    /// The token of the stream that epoll does not report.
    pub(crate) fn muted(&self) -> Option<u64> {
        self.token().filter(|_| self.reads == MUTED)
    }

    /// Has epoll report every stream again.
    pub(crate) fn unmute(&mut self, poller: &Poller) {
        if self.reads == MUTED {
            self.watch(poller, Interest::IN);
        }
        self.reads = self.reads.min(LIKELY);
    }

    #[inline]
    pub(super) fn count_read(&mut self, poller: &Poller, socket: &Arc<Fd>, token: u64) {
        if self.token() != Some(token) {
            self.unmute(poller);
            (self.busiest, self.reads) = (Some((socket.clone(), token)), 1);
        } else if self.reads < MUTED {
            self.reads += 1;
            if self.reads == MUTED {
                self.watch(poller, Interest::empty());
            }
        }
    }

    pub(super) fn remove(&mut self, token: u64) {
        self.count -= 1;
        if self.token() == Some(token) {
            (self.busiest, self.reads) = (None, 0);
        }
    }

    fn token(&self) -> Option<u64> {
        self.busiest.as_ref().map(|(_, token)| *token)
    }

    fn watch(&self, poller: &Poller, interest: Interest) {
        self.busiest.iter().for_each(|(socket, token)| poller.change(&**socket, *token, interest));
    }
}
