//! The control lane: frames, in order and exactly once, over one path at a time.
//!
//! Each direction keeps to its path until that fails. Once the peer has confirmed that nothing more
//! can arrive on it, what has not arrived is repeated on the next.

use std::collections::VecDeque;

use zerocopy::IntoBytes;

use super::lanes::Lanes;
use super::pair::Pair;
use super::side::Side;
use crate::error::Result;
use crate::memory::shared::Span;
use crate::protocol::frame::Header;
use crate::protocol::replay::{Unconfirmed, drop_arrived};
use crate::protocol::striping::members;
use crate::protocol::violation;
use crate::transport::slice::Unflushed;

/// Pieces that may be on the socket, and not acknowledged.
const MOST_ON_SOCKET: usize = 512;
/// A path can pass pings and lose data, as one with too small an MTU does. So frames are not repeated for ever.
const MOST_FRUITLESS: u32 = 6;
const NO_LANE: usize = usize::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Path {
    None,
    Lane(usize),
    Socket,
    /// The peer has yet to confirm that it is done with the last one.
    LeavingLane(usize),
    LeavingSocket,
}

pub(super) struct Control {
    pub(super) path: Path,
    /// The lane that takes new frames now, if one does.
    pub(super) open: usize,
    /// The numbers of the last piece that was sent, and of the last that was acknowledged.
    sent: u64,
    pub(super) acknowledged: u64,
    /// What must be repeated before anything new is sent.
    replay: VecDeque<Unconfirmed>,
    on_socket: VecDeque<Unconfirmed>,
    pub(super) unflushed: Unflushed,
    /// The peer's count when a path was last left, and how many in a row have failed with no piece arriving.
    fruitless: (u64, u32),
}

impl Control {
    pub(super) fn new() -> Self {
        let (replay, on_socket, unflushed) = Default::default();
        Self {
            path: Path::None,
            open: NO_LANE,
            sent: 0,
            acknowledged: 0,
            replay,
            on_socket,
            unflushed,
            fruitless: (0, 0),
        }
    }

    #[inline(always)]
    pub(super) fn pair<'a>(&self, lanes: &'a mut Lanes) -> Option<&'a mut Pair> {
        lanes.pairs.get_mut(self.open)?.as_mut()
    }

    /// Whether new frames can be sent, given room.
    pub(super) fn is_open(&self) -> bool {
        matches!(self.path, Path::Lane(_) | Path::Socket) && self.replay.is_empty()
    }

    pub(super) fn is_confirmed(&self) -> bool {
        self.sent == self.acknowledged && self.replay.is_empty()
    }

    pub(super) fn is_hopeless(&self) -> bool {
        self.fruitless.1 >= MOST_FRUITLESS
    }

    /// Sends a new piece, if there is room.
    #[inline(always)]
    pub(super) fn send(
        &mut self,
        lanes: &mut Lanes,
        side: &mut Side,
        header: Option<Header>,
        bytes: Span<'_>,
    ) -> bool {
        let Some(pair) = self.pair(lanes) else {
            return self.is_open() && self.send_on_socket(lanes, side, header, bytes);
        };
        let is_sent = pair.send_piece(self.sent + 1, header, bytes);
        self.sent += u64::from(is_sent);
        is_sent
    }

    #[inline(never)]
    fn send_on_socket(
        &mut self,
        lanes: &Lanes,
        side: &mut Side,
        header: Option<Header>,
        bytes: Span<'_>,
    ) -> bool {
        let mut piece = header.map_or(Vec::new(), |header| header.to_words().as_bytes().to_vec());
        bytes.append_to(&mut piece);
        let generation = lanes.own.summary.socket_sending.get();
        let is_sent = self.on_socket.len() < MOST_ON_SOCKET && side.add_piece(generation, &piece);
        if is_sent {
            self.sent += 1;
            self.on_socket.push_back(Unconfirmed { number: Some(self.sent), bytes: piece });
        }
        is_sent
    }

    /// Counts pieces that the peer has acknowledged on a lane.
    #[inline(always)]
    pub(super) fn acknowledge(&mut self, count: u32) -> Result<()> {
        self.acknowledged += u64::from(count);
        if self.acknowledged > self.sent {
            Err(violation("it acknowledged more than was sent"))
        } else {
            Ok(())
        }
    }

    /// Notes that a lane's queue pair is being destroyed, and takes over what it had not got confirmed.
    pub(super) fn leave_lane(&mut self, lane: usize, pair: &mut Pair) {
        let unconfirmed = pair.log.take_unconfirmed(pair.done);
        if self.path == Path::Lane(lane) {
            self.leave(Path::LeavingLane(lane), unconfirmed);
            if self.unflushed == Unflushed::Writes {
                self.unflushed = Unflushed::Frames;
            }
        }
    }

    fn leave(&mut self, path: Path, mut unconfirmed: VecDeque<Unconfirmed>) {
        unconfirmed.append(&mut self.replay);
        (self.path, self.open, self.replay) = (path, NO_LANE, unconfirmed);
    }

    /// The peer is done with the path that is being left, and has `received` pieces in all.
    pub(super) fn finish_leaving(&mut self, received: u64) -> Result<()> {
        if !(self.acknowledged..=self.sent).contains(&received) {
            return Err(violation("it miscounted what it had received"));
        }
        drop_arrived(&mut self.replay, received);
        self.replay.iter_mut().for_each(|record| record.number = None);
        (self.path, self.sent, self.acknowledged) = (Path::None, received, received);
        let is_fruitless = self.fruitless.0 == received && !self.replay.is_empty();
        self.fruitless = (received, if is_fruitless { self.fruitless.1 + 1 } else { 0 });
        Ok(())
    }

    /// Moves to a lane if one works, and else to the socket if it `may`. True if the report has changed.
    pub(super) fn choose_path(&mut self, lanes: &mut Lanes, may_use_socket: bool) -> Result<bool> {
        let (own, peer) = (&mut lanes.own.summary, &lanes.peer.summary);
        let (received, is_taken) = (peer.received.get(), peer.socket_taking == own.socket_sending);
        if self.path == Path::Socket {
            drop_arrived(&mut self.on_socket, received);
            self.acknowledged = self.sent - self.on_socket.len() as u64;
            if lanes.usable != 0 {
                own.socket_sending += 1;
                let unconfirmed = std::mem::take(&mut self.on_socket);
                self.leave(Path::LeavingSocket, unconfirmed);
                return Ok(true);
            }
        } else if self.path == Path::LeavingSocket && is_taken {
            self.finish_leaving(received)?;
        }
        if self.path == Path::None && lanes.usable != 0 {
            let turn = self.fruitless.1 % lanes.usable.count_ones();
            self.path = members(lanes.usable).nth(turn as usize).map_or(Path::None, Path::Lane);
        } else if self.path == Path::None && may_use_socket {
            self.path = Path::Socket;
        }
        Ok(false)
    }

    /// Repeats what is left to repeat, as far as there is room, and then takes new frames.
    pub(super) fn repeat(&mut self, lanes: &mut Lanes, side: &mut Side) {
        while let Some(record) = self.replay.pop_front() {
            let bytes = Span::of(&record.bytes);
            let is_sent = match self.path {
                Path::Socket => self.send_on_socket(lanes, side, None, bytes),
                Path::Lane(lane) => {
                    let is_sent = lanes.pairs[lane]
                        .as_mut()
                        .is_some_and(|pair| pair.send_piece(self.sent + 1, None, bytes));
                    self.sent += u64::from(is_sent);
                    is_sent
                }
                _ => false,
            };
            if !is_sent {
                return self.replay.push_front(record);
            }
        }
        if let Path::Lane(lane) = self.path {
            self.open = lane;
        }
    }
}
