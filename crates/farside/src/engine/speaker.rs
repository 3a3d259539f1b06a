//! The TCP stream that does most of the talking, which is read without asking epoll first.

use super::peer::PeerId;
use super::{Engine, Peers, token};
use crate::sys::Interest;

/// A stream that has brought bytes this often in a row is read on the chance of more.
const LIKELY: u32 = 2;
/// After this many, epoll stops reporting it. A report costs whoever delivers the packet a
/// twentieth of a loopback round trip, and stopping and resuming them cost a system call each.
const MUTED: u32 = 32;

/// The stream that last brought bytes.
pub(super) struct Speaker {
    id: PeerId,
    /// How often it has done so in a row, up to [`MUTED`].
    turns: u32,
}

impl Speaker {
    pub(super) const NONE: Self = Self { id: PeerId::NONE, turns: 0 };
}

impl Engine {
    pub(super) fn poll_streams(&mut self) {
        let Speaker { id, turns } = self.speaker;
        let others_are_due = self.waits.is_multiple_of(if turns == MUTED { 16 } else { 8 });
        if turns >= LIKELY && !others_are_due && self.peers.live(id).is_some() {
            self.on_socket(id, Interest::empty());
        } else {
            self.poll_descriptors();
        }
    }

    /// Stands in for epoll's report, so that nothing which follows can take the peer for silent.
    pub(super) fn read_muted_stream(&mut self) {
        if self.speaker.turns == MUTED {
            self.on_socket(self.speaker.id, Interest::empty());
        }
    }

    #[inline]
    pub(super) fn note_speaker(&mut self, id: PeerId) {
        if self.speaker.id != id {
            self.unmute();
            self.speaker = Speaker { id, turns: 1 };
        } else if self.speaker.turns < MUTED {
            self.speaker.turns += 1;
            if self.speaker.turns == MUTED {
                self.watch_speaker(Interest::empty());
            }
        }
    }

    /// Has epoll report every stream again.
    pub(super) fn unmute(&mut self) {
        if self.speaker.turns == MUTED {
            self.watch_speaker(Interest::IN);
        }
        self.speaker.turns = self.speaker.turns.min(LIKELY);
    }

    fn watch_speaker(&mut self, interest: Interest) {
        let id = self.speaker.id;
        if let Some(socket) = self.peers.live(id).and_then(|peer| peer.link.socket()) {
            self.mailbox.descriptors.change(socket, token::PEER + id.0, interest);
            self.disarm();
        }
    }
}
