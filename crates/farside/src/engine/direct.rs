//! The short cut of a blocking receive: from the link into the buffer, with no operation and no matching.

use super::Engine;
use super::inbox::label;
use super::operations::Completion;
use super::peer::{Peer, PeerId};
use crate::memory::shared::SpanMut;
use crate::protocol::credit::{Window, cost};
use crate::protocol::matching::Pattern;
use crate::transport::link::Piece;

impl Engine {
    /// Takes a very short message, as [`Self::receive_directly`] would. A link that is polled and has
    /// nothing gets this many `looks`.
    #[inline(always)]
    pub(crate) fn receive_short(
        &mut self,
        pattern: &Pattern,
        sink: SpanMut<'_>,
        looks: impl FnOnce() -> u32,
    ) -> Option<Completion> {
        let (id, is_quiet) = (PeerId(pattern.label.source), self.peers.dirty.is_empty());
        let peer = self.first_in_line(pattern)?;
        let taken = peer.link.take_short(
            || if is_quiet { looks() } else { 0 },
            #[inline(always)]
            |piece| take_whole(piece, pattern, sink, &mut peer.offers.window),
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
        let peer = self.first_in_line(pattern)?;
        let taken = take_whole(peer.link.peek(0).ok()??, pattern, sink, &mut peer.offers.window)?;
        peer.link.consume(taken.1, true);
        Some(self.count_taken(id, taken))
    }

    /// The peer, if its link is being polled, and no receive or message could come before a new receive
    /// and its next frame.
    #[inline(always)]
    fn first_in_line(&mut self, pattern: &Pattern) -> Option<&mut Peer> {
        let peer = &mut self.peers[PeerId(pattern.label.source)];
        (peer.is_hot && peer.payload.left == 0 && self.inbox.is_clear_for(pattern)).then_some(peer)
    }

    #[inline(always)]
    fn count_taken(&mut self, id: PeerId, (tag, len): (u64, usize)) -> Completion {
        let peer = &mut self.peers[id];
        peer.liveness.heard = (true, true);
        peer.counters.messages_received += 1;
        peer.counters.bytes_received += len as u64;
        self.mailbox.count_poll();
        if let Some(credit) = peer.offers.window.free(cost(len)) {
            self.peers.send_credit(id, credit, 0);
            self.take_turns();
        }
        Completion { value: len as u64, tag, source: id.0, immediate: None, output: None }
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
