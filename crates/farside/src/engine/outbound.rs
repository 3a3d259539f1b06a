//! Giving peers their turns, and sending what operations have put into links.

use super::Engine;
use super::operations::OperationId;
use super::peer::PeerId;
use super::peer::turn::Turn;
use crate::error::Result;
use crate::transport::link::Submitted;

impl Engine {
    /// Sends on their way the frames that an operation has put into the link.
    #[inline(always)]
    pub(super) fn submit(&mut self, id: PeerId) -> Result<()> {
        match self.peers.slab[id.index()].link.submit(&mut self.peers.io) {
            Ok(Submitted::Gone) => Ok(()),
            submitted => self.follow_up(id, submitted),
        }
    }

    #[inline(never)]
    fn follow_up(&mut self, id: PeerId, submitted: Result<Submitted>) -> Result<()> {
        match submitted.map_err(|error| self.lose(id, error))? {
            Submitted::Gone => {}
            Submitted::Unconfirmed => {
                self.peers.unconfirmed.push(id);
                self.peers.io.disarm();
            }
            Submitted::Gathering if self.peers[id].is_dirty => {}
            Submitted::Gathering => {
                // A gathering's end sends it, so no tick need come sooner.
                if self.peers.io.gathering == 0 {
                    self.mailbox.hurry();
                }
                self.peers.mark_dirty(id);
            }
        }
        Ok(())
    }

    /// Starts what an operation has queued, and gives up the part that it began with.
    pub(super) fn launch(&mut self, id: PeerId, operation: OperationId) -> OperationId {
        // With a signal, the parts that are left tell when its data has gone.
        self.operations.finish_part(operation);
        if self.take_peer_turn(id) != Turn::Over {
            self.peers.mark_dirty(id);
        }
        if self.peers.live(id).is_some() {
            // A failure ends the operation, which reports it.
            _ = self.submit(id);
        }
        operation
    }

    /// While a gathering lasts, operations only fill their links.
    pub(crate) fn begin_gathering(&mut self) {
        self.peers.io.gathering += 1;
    }

    pub(crate) fn end_gathering(&mut self) {
        self.peers.io.gathering -= 1;
        self.take_turns();
        if !self.peers.dirty.is_empty() {
            self.mailbox.hurry();
        }
    }

    /// Gives each peer that wants one a turn. True if one could do more at once.
    #[inline(always)]
    pub(super) fn take_turns(&mut self) -> bool {
        !self.peers.dirty.is_empty() && self.take_wanted_turns()
    }

    fn take_wanted_turns(&mut self) -> bool {
        let (mut position, mut is_unfinished) = (0, false);
        while let Some(&id) = self.peers.dirty.get(position) {
            let turn = self.take_peer_turn(id).max(self.flush_link(id));
            is_unfinished |= turn == Turn::Unfinished;
            if turn != Turn::Over {
                position += 1;
            } else if !self.advance_close(id) {
                self.peers.dirty.swap_remove(position);
                self.peers.live(id).into_iter().for_each(|peer| peer.is_dirty = false);
            }
        }
        if is_unfinished {
            self.peers.io.disarm();
        }
        is_unfinished
    }

    fn take_peer_turn(&mut self, id: PeerId) -> Turn {
        let Some((peer, io)) = self.peers.with_io(id) else { return Turn::Over };
        let activity = peer.liveness.activity;
        let turn = peer.take_turn(&mut self.operations, io);
        self.is_busy |= peer.liveness.activity != activity;
        turn.map_err(|error| self.lose(id, error)).unwrap_or(Turn::Over)
    }

    fn flush_link(&mut self, id: PeerId) -> Turn {
        let Some((peer, io)) = self.peers.with_io(id) else { return Turn::Over };
        match peer.link.flush(io) {
            Ok(Submitted::Gathering) => Turn::Full,
            Ok(_) if peer.link.has_events() => Turn::Unfinished,
            submitted => {
                _ = self.follow_up(id, submitted);
                Turn::Over
            }
        }
    }
}
