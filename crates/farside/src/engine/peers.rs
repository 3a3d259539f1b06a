//! An engine's peers, and which of them need attention.

use std::mem::{replace, take};
use std::ops::{Index, IndexMut};

use slab::Slab;

use super::peer::control::Frame;
use super::peer::{Peer, PeerId};
use crate::protocol::frame::{Header, Kind};
use crate::transport::io::Io;

/// This many rings stay polled however quiet they are.
const ALWAYS_POLLED: usize = 2;

pub(super) struct Peers {
    pub(super) slab: Slab<Peer>,
    pub(super) io: Io,
    /// Those that want a turn.
    pub(super) dirty: Vec<PeerId>,
    /// Those whose links are polled, or have pieces.
    pub(super) hot: Vec<PeerId>,
    /// Those whose links must be told to confirm what they have sent.
    pub(super) unconfirmed: Vec<PeerId>,
}

impl Peers {
    pub(super) fn new(io: Io) -> Self {
        Self { slab: Slab::new(), io, dirty: Vec::new(), hot: Vec::new(), unconfirmed: Vec::new() }
    }

    /// The peer that an id still stands for, if its link is up. Whoever has a handle may index instead.
    #[inline(always)]
    pub(super) fn live(&mut self, id: PeerId) -> Option<&mut Peer> {
        self.with_io(id).map(|(peer, _)| peer)
    }

    #[inline(always)]
    pub(super) fn with_io(&mut self, id: PeerId) -> Option<(&mut Peer, &mut Io)> {
        let peer = self.slab.get_mut(id.index()).filter(|peer| peer.id == id && !peer.is_down())?;
        Some((peer, &mut self.io))
    }

    /// Those whose links are up.
    pub(super) fn live_ids(&self) -> Vec<PeerId> {
        self.slab.iter().filter(|(_, peer)| !peer.is_down()).map(|(_, peer)| peer.id).collect()
    }

    #[inline]
    pub(super) fn mark_dirty(&mut self, id: PeerId) {
        if self.live(id).is_some_and(|peer| !replace(&mut peer.is_dirty, true)) {
            self.dirty.push(id);
            self.io.disarm();
        }
    }

    /// Lets `work` queue something for a peer, if its link is up, and has that sent.
    pub(super) fn tell<T>(&mut self, id: PeerId, work: impl FnOnce(&mut Peer) -> T) -> Option<T> {
        let result = self.live(id).map(work);
        self.mark_dirty(id);
        result
    }

    pub(super) fn send_credit(&mut self, id: PeerId, amount: usize, flags: u8) {
        self.tell(id, |peer| {
            peer.reply(Frame::bare(Header::with(Kind::Credit, amount as u64).flagged(flags)))
        });
    }

    /// Has a peer's link polled.
    #[inline]
    pub(super) fn heat(&mut self, id: PeerId) {
        let Some(peer) = self.live(id) else { return };
        peer.link.start_polling();
        if !replace(&mut peer.is_hot, true) {
            self.hot.push(id);
        }
        self.io.disarm();
    }

    /// Has the rings polled whose writers have asked for that.
    #[cold]
    pub(super) fn answer_doorbell(&mut self, indices: &mut Vec<usize>) {
        self.io.take_notifications(self.slab.capacity(), indices);
        for index in indices.drain(..) {
            self.slab.get(index).map(|peer| peer.id).into_iter().for_each(|id| self.heat(id));
        }
    }

    pub(super) fn cool_quiet(&mut self) {
        if self.hot.len() > ALWAYS_POLLED {
            self.cool(|heard| !heard);
        }
    }

    /// Stops polling the links that `should`, by whether they were heard since the last tick, and can.
    pub(super) fn cool(&mut self, should: impl Fn(bool) -> bool) {
        self.hot.retain(|&id| {
            let Some(peer) = self.slab.get_mut(id.index()).filter(|peer| peer.id == id) else {
                return false;
            };
            peer.is_hot = !(should(take(&mut peer.liveness.heard.1)) && peer.link.stop_polling());
            peer.is_hot
        });
    }

    pub(super) fn confirm_all(&mut self) {
        while let Some(id) = self.unconfirmed.pop() {
            self.live(id).into_iter().for_each(|peer| peer.link.confirm());
        }
    }

    /// Asks for an event when a link that is full has room. False if one has already.
    pub(super) fn await_room(&mut self) -> bool {
        (0..self.dirty.len()).all(|at| {
            self.with_io(self.dirty[at]).is_none_or(|(peer, io)| peer.link.await_room(io))
        })
    }
}

impl Index<PeerId> for Peers {
    type Output = Peer;

    #[inline(always)]
    fn index(&self, id: PeerId) -> &Peer {
        &self.slab[id.index()]
    }
}

impl IndexMut<PeerId> for Peers {
    #[inline(always)]
    fn index_mut(&mut self, id: PeerId) -> &mut Peer {
        &mut self.slab[id.index()]
    }
}
