//! Lending the engine's own memory to its parts: a link's to a frame's handler, and a vector to an operation.

#![allow(unsafe_code, reason = "lends bytes that the engine itself keeps")]

use smallbox::smallbox;

use super::Engine;
use super::operations::Operation;
use super::peer::PeerId;
use super::peer::turn::TURN;
use crate::error::Result;
use crate::memory::shared::SpanMut;
use crate::transport::link::Piece;

/// What taking a piece counts for in a turn, besides its bytes.
const PIECE_COST: usize = TURN / 256;

impl Engine {
    /// Handles a turn's worth of the pieces that a link holds. True if some may be left. `news` is the
    /// count when the caller began.
    pub(super) fn take_pieces(&mut self, id: PeerId, news: u64) -> Result<bool> {
        let mut taken = 0;
        while taken < TURN {
            let peer = &self.peers[id];
            let starts_frame = peer.payload.left == 0;
            let Some(Piece { header, bytes }) = peer.link.peek(peer.payload.left)? else {
                return Ok(false);
            };
            // SAFETY: the bytes stay put until the link is read, given a completion or a turn, consumed
            // or dropped. Handlers only queue and return errors, and none keeps the span.
            let bytes = unsafe { bytes.extend() };
            // Once there is news, a message that nobody awaits is better left where it is: its
            // receive is probably about to be posted.
            if !self.take_piece(id, header, bytes, self.operations.news != news)? {
                break;
            }
            self.peers[id].link.consume(bytes.len(), starts_frame);
            taken += PIECE_COST + bytes.len();
        }
        Ok(true)
    }
}

impl Operation {
    /// Has a receive go on in `len` bytes of its own, which start as what it has got so far.
    pub(super) fn move_to_own_sink(&mut self, len: usize) {
        let mut bytes = vec![0; len];
        // SAFETY: the operation keeps the vector untouched until it is freed, and its bytes do not move.
        let sink = unsafe { SpanMut::of_mut(&mut bytes).extend() };
        let parts = self.sinks();
        parts.parts(0, self.filled).for_each(|(part, at)| sink.skip(at).copy_from(part.readable()));
        (self.sink, self.extra().list) = (sink, None);
        let retained = self.extra().retained.take();
        self.extra().retained = Some(smallbox!((bytes, retained)));
    }
}
