//! The short cut of a blocking receive: from the link into the buffer, with no operation and no matching.

use super::Engine;
use super::operations::Completion;
use super::peer::{Peer, PeerId};
use super::receive::label;
use crate::memory::shared::SpanMut;
use crate::protocol::credit::{Window, cost};
use crate::protocol::matching::Pattern;
use crate::transport::{Link, Piece};

impl Engine {
    /// Takes a message that fits a ring's cell, as [`Self::receive_directly`] would. An empty ring
    /// gets this many `looks`.
    #[inline(always)]
    pub(crate) fn receive_short(
        &mut self,
        pattern: &Pattern,
        sink: SpanMut<'_>,
        looks: impl FnOnce() -> u32,
    ) -> Option<Completion> {
        let (id, is_quiet) = (PeerId(pattern.label.source), self.dirty.is_empty());
        let peer = self.first_in_line(id)?;
        let (Link::Shm(link), true) = (&mut peer.link, peer.hot) else { return None };
        if !link.has_piece() {
            (is_quiet && (1..looks()).any(|_| link.has_piece())).then_some(())?;
        }
        let taken = link.take_short(
            #[inline(always)]
            |piece| take_whole(piece, pattern, sink, &mut peer.window),
        )?;
        Some(self.count_taken(id, taken))
    }

    /// Takes a whole message straight from its link, if it is next there. `None` if only a posted
    /// receive can tell.
    #[inline(always)]
    pub(crate) fn receive_directly(
        &mut self,
        pattern: &Pattern,
        sink: SpanMut<'_>,
    ) -> Option<Completion> {
        let id = PeerId(pattern.label.source);
        self.first_in_line(id)?;
        let peer = &mut self.peers[id.index()];
        let taken = if let Link::Verbs(_) = peer.link {
            let piece = Piece::parse(self.fabric.peek(id.0)?, 0)?;
            take_whole(piece, pattern, sink, &mut peer.window).inspect(|_| self.fabric.consume())?
        } else {
            let piece = peer.link.peek(0).ok()?.filter(|_| peer.hot)?;
            take_whole(piece, pattern, sink, &mut peer.window)
                .inspect(|&(_, len)| peer.link.consume(len, true))?
        };
        Some(self.count_taken(id, taken))
    }

    /// The peer, if no receive or message could come before a new receive and its next frame.
    #[inline(always)]
    fn first_in_line(&mut self, id: PeerId) -> Option<&mut Peer> {
        let peer = &mut self.peers[id.index()];
        (peer.inbound.left == 0 && self.receives.is_empty() && self.messages.is_empty())
            .then_some(peer)
    }

    #[inline(always)]
    fn count_taken(&mut self, id: PeerId, (tag, len): (u64, usize)) -> Completion {
        let peer = &mut self.peers[id.index()];
        peer.liveness.heard = (true, true);
        peer.counters.messages_received += 1;
        peer.counters.bytes_received += len as u64;
        self.mailbox.count_poll();
        if let Some(credit) = peer.window.free(cost(len)) {
            self.send_credit(id, credit, 0);
            self.pump_all();
        }
        Completion { value: len as u64, tag, source: id.0, output: None }
    }
}

/// Copies out a piece of the pattern's source, if it is a whole message that fits. Returns its tag and length.
#[inline(always)]
fn take_whole(
    piece: Piece<'_>,
    pattern: &Pattern,
    sink: SpanMut<'_>,
    window: &mut Window,
) -> Option<(u64, usize)> {
    let (header, len) = (piece.header, piece.bytes.len());
    let is_wanted = header.is_message_of(len)
        && len <= sink.len()
        && pattern.fits(&label(PeerId(pattern.label.source), &header));
    if !is_wanted || !window.try_charge(cost(len)) {
        return None;
    }
    sink.copy_from(piece.bytes);
    Some((header.a, len))
}
