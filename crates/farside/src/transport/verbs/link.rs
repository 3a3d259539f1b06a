//! A verbs link, as an engine drives it.

use std::collections::VecDeque;
use std::mem::{replace, take};
use std::sync::Arc;

use farside_verbs::Status;

use super::buffers::{Buffer, LONGEST_PIECE};
use super::control::Control;
use super::fabric::Completion;
use super::failover::Cause;
use super::lanes::Lanes;
use super::side::{End, Note, Side, next_note};
use super::slices::Slices;
use crate::error::{Error, Result};
use crate::memory::shared::Span;
use crate::protocol::frame::{HEADER, Header, Kind, WHOLE};
use crate::protocol::receive_credit::Content;
use crate::protocol::striping::members;
use crate::protocol::violation;
use crate::route::{Adapter, Route};
use crate::sys::{Fd, Interest};
use crate::transport::counts::{LinkCounts, RailCounters};
use crate::transport::io::{Io, LinkId};
use crate::transport::link::{Driver, Full, Limits, Piece, Ready, Sent, Submitted};
use crate::transport::slice::{Place, Slice, SliceEvent, Taken, Unflushed};

const LIMITS: Limits = Limits::of(64 << 10);
/// The socket is not read while this many pieces wait.
const MOST_COPIED: usize = 1024;

pub(crate) struct VerbsLink {
    // Fields are dropped in this order, so the queue pairs stop before the slices' memory goes.
    pub(super) lanes: Lanes,
    pub(super) control: Control,
    pub(super) slices: Slices,
    pub(super) side: Side,
    /// Pieces that the engine has not consumed, from all paths, in their order.
    pub(super) arrived: VecDeque<Arrival>,
    pub(super) id: LinkId,
    pub(super) peer_name: String,
    longest_piece: usize,
    pub(super) allows_tcp: bool,
    /// Whether this end wants queue pairs, and whether any has worked.
    pub(super) is_wanted: bool,
    pub(super) has_worked: bool,
    /// Whether it counts among the worker's streams.
    pub(super) is_stream: bool,
    /// The lanes that lack the newest report, and whether the socket does.
    unreported: (u64, bool),
    has_heard: bool,
    /// Whether the last frame has been sent.
    is_closing: bool,
    /// Whether lanes other than the control lane may have something to post.
    has_had_turn: bool,
}

pub(super) enum Arrival {
    /// The first bytes of a receive buffer of this lane.
    InBuffer(usize, Buffer, usize),
    Copied(Vec<u8>),
}

impl Arrival {
    #[inline(always)]
    fn bytes(&self) -> Span<'_> {
        match self {
            Self::InBuffer(_, buffer, len) => buffer.span().readable().first(*len),
            Self::Copied(bytes) => Span::of(bytes),
        }
    }

    /// Gives up its buffer, if that is this lane's.
    pub(super) fn detach_from(&mut self, lane: usize) -> Option<Buffer> {
        matches!(self, Self::InBuffer(its, ..) if *its == lane).then_some(())?;
        let copy = Self::Copied(self.bytes().to_vec());
        if let Self::InBuffer(_, buffer, _) = replace(self, copy) { Some(buffer) } else { None }
    }
}

impl VerbsLink {
    /// With `allows_tcp`, the socket carries the frames while no rail works.
    pub(crate) fn new(socket: Fd, routes: Vec<Route>, allows_tcp: bool) -> Self {
        let shortest = routes.iter().map(|route| route.max_message).min().unwrap_or(0);
        let address =
            socket2::SockRef::from(&socket).peer_addr().ok().and_then(|it| it.as_socket());
        let lanes = Lanes::new(routes);
        Self {
            control: Control::new(),
            slices: Slices::new(&lanes),
            side: Side::new(socket),
            arrived: VecDeque::new(),
            id: LinkId { index: 0, token: 0, waker: std::task::Waker::noop().clone() },
            peer_name: address.map_or("the peer".into(), |it| it.to_string()),
            longest_piece: shortest.clamp(HEADER + WHOLE, LONGEST_PIECE),
            allows_tcp,
            // A second rail helps only if it is there before the socket's cable is cut.
            is_wanted: lanes.rails.len() > 1,
            has_worked: false,
            is_stream: false,
            unreported: (0, false),
            has_heard: false,
            is_closing: false,
            has_had_turn: false,
            lanes,
        }
    }

    /// Has this end's state sent over every path.
    pub(super) fn report(&mut self) {
        self.unreported = (self.lanes.on_rails(u8::MAX), true);
    }

    #[inline(always)]
    pub(super) fn add_arrival(&mut self, arrival: Arrival) {
        self.lanes.own.summary.received += 1;
        self.arrived.push_back(arrival);
    }

    /// Sends all of its own that waits, as far as there is room.
    pub(super) fn tend(&mut self, io: &mut Io) {
        if self.unreported != (0, false) {
            self.send_report();
        }
        self.control.repeat(&mut self.lanes, &mut self.side);
        while !self.control.is_open() && self.make_room(io) {
            self.control.repeat(&mut self.lanes, &mut self.side);
        }
        self.post_all(io);
    }

    #[cold]
    fn send_report(&mut self) {
        self.lanes.own.summary.version += 1;
        let report = self.lanes.own.encode();
        self.unreported.1 &= !self.side.add_report(&report) && self.side.is_open();
        for lane in members(self.unreported.0) {
            let pair =
                self.lanes.pairs[lane].as_mut().filter(|_| self.lanes.usable >> lane & 1 == 1);
            if pair.is_none_or(|pair| pair.send_report(&report)) {
                self.unreported.0 &= !(1 << lane);
            }
        }
    }

    /// Lets queue pairs borrow what they ran out of. True if one got some.
    fn make_room(&mut self, io: &mut Io) -> bool {
        let pairs = self.lanes.pairs.iter_mut().flatten();
        pairs.fold(false, |grew, pair| pair.grow(&mut io.fabric.devices[pair.device]) | grew)
    }

    #[inline(never)]
    fn post_all(&mut self, io: &mut Io) {
        self.has_had_turn = false;
        for lane in 0..self.lanes.pairs.len() {
            if self.lanes.usable >> lane & 1 == 1 || self.lanes.is_connected(lane) {
                self.slices.post_ready(io, &mut self.lanes, &mut self.control, lane);
                self.slices.probe_writes(io, &mut self.lanes, lane);
                if let Some(pair) = &mut self.lanes.pairs[lane] {
                    pair.tell_peer();
                    pair.post();
                }
            }
        }
        self.side.write(&io.poller);
    }

    /// Takes in a completion of a receive. True if the link wants a turn.
    #[inline(always)]
    fn on_receive(&mut self, io: &mut Io, lane: usize, completion: &Completion) -> Result<bool> {
        let Some(pair) = &mut self.lanes.pairs[lane] else { return Ok(false) };
        let (buffer, content, acknowledged) = pair.receive(completion)?;
        let len = completion.0.byte_len() as usize;
        if acknowledged > 0 {
            self.control.acknowledge(acknowledged)?;
            pair.log.confirm(self.control.acknowledged, pair.done);
        }
        match content {
            Content::Piece => {
                if pair.peer_has_run_out() {
                    pair.widen_window(&mut io.fabric.devices[pair.device]);
                }
                pair.tell_peer();
                self.add_arrival(Arrival::InBuffer(lane, buffer, len));
                return Ok(false);
            }
            Content::Report => {
                let updated = self.lanes.peer.update(&buffer.span().first(len).to_vec());
                pair.add_receive(buffer);
                updated.and_then(|()| self.reconcile(io))?;
            }
            Content::Nothing => pair.add_receive(buffer),
            Content::Returned => pair.narrow_window(&mut io.fabric.devices[pair.device], buffer),
        }
        self.has_heard = true;
        Ok(true)
    }

    #[inline(always)]
    fn write_inline<const POST: bool>(&mut self, place: Place<'_>, data: Span<'_>) -> bool {
        let Some(pair) = self.control.pair(&mut self.lanes) else { return false };
        if data.len() > pair.inline
            || place.terms.rails & pair.rail_bit == 0
            || !pair.write(place, data, true)
        {
            return false;
        }
        if self.control.unflushed == Unflushed::Nothing {
            self.control.unflushed = Unflushed::Writes;
        }
        if POST {
            pair.post();
        }
        true
    }

    /// The error for a socket that the peer has closed, with what the peer last said was wrong.
    fn explain_end(&self, error: Error) -> Error {
        match &self.lanes.peer.cause {
            cause if cause.is_empty() || self.lanes.usable != 0 => error,
            cause => Error::new(error.kind(), format!("{error}; it had no rail left: {cause}")),
        }
    }
}

impl Driver for VerbsLink {
    fn attach(&mut self, io: &mut Io, id: LinkId) -> Result<()> {
        self.side.attach(&io.poller, id.token)?;
        if self.is_wanted {
            io.set_alarm(id.token, io.now());
        }
        self.id = id;
        Ok(())
    }

    fn stop(&mut self, io: &mut Io) {
        self.side.close(&io.poller);
        io.streams.count -= usize::from(take(&mut self.is_stream));
        (0..self.lanes.pairs.len()).for_each(|lane| _ = self.destroy(io, lane));
        self.slices.stop();
    }

    fn limits(&self) -> Limits {
        LIMITS
    }

    #[inline(never)]
    fn send_whole(&mut self, header: Header, payload: Span<'_>) -> bool {
        HEADER + payload.len() <= self.longest_piece
            && self.control.send(&mut self.lanes, &mut self.side, Some(header), payload)
    }

    fn send(&mut self, header: Header, payload: Span<'_>, sent: &mut Sent) -> Result<bool> {
        while *sent != Some(payload.len()) {
            let (head, done) = (sent.is_none().then_some(header), sent.unwrap_or(0));
            let bytes = payload.skip(done).first(self.longest_piece - head.map_or(0, |_| HEADER));
            if !self.control.send(&mut self.lanes, &mut self.side, head, bytes) {
                return Ok(false);
            }
            *sent = Some(done + bytes.len());
        }
        if header.is(Kind::Flush) {
            self.control.unflushed = Unflushed::Nothing;
        }
        self.is_closing |= header.is(Kind::Close);
        Ok(true)
    }

    #[inline(always)]
    fn submit(&mut self, io: &mut Io) -> Result<Submitted> {
        match self.control.pair(&mut self.lanes) {
            _ if io.gathering > 0 => return Ok(Submitted::Gathering),
            Some(pair) if !self.has_had_turn => pair.post(),
            _ => self.post_all(io),
        }
        Ok(Submitted::Gone)
    }

    fn flush(&mut self, io: &mut Io) -> Result<Submitted> {
        // The queue pairs must not be destroyed before the last frame has been acknowledged.
        if self.is_closing && !self.control.is_confirmed() {
            self.control.pair(&mut self.lanes).into_iter().for_each(|pair| pair.ask_once());
        }
        self.post_all(io);
        Ok(Submitted::Gone)
    }

    fn when_full(&mut self, io: &mut Io) -> Result<Full> {
        if !replace(&mut self.is_wanted, true) {
            self.reconcile(io)?;
            self.has_had_turn = true;
        }
        let had_output = self.side.has_output();
        self.side.write(&io.poller);
        Ok(if self.make_room(io) || had_output && !self.side.has_output() {
            Full::Retry
        } else {
            Full::Wait
        })
    }

    fn is_sending(&self) -> bool {
        !self.control.is_confirmed()
            || self.lanes.pairs.iter().flatten().any(|pair| pair.owes_answer())
    }

    fn say_goodbye_if_unused(&mut self, io: &mut Io) -> bool {
        let is_unused = !self.lanes.is_open();
        if is_unused {
            self.side.add_goodbye();
            self.side.write(&io.poller);
        }
        is_unused
    }

    fn on_ready(&mut self, io: &mut Io, events: Interest) -> Result<Ready> {
        if events.contains(Interest::OUT) {
            self.side.on_writable(&io.poller);
        }
        let notes = match (self.arrived.len() < MOST_COPIED).then(|| self.side.read()) {
            None => Vec::new(),
            Some(Ok(notes)) => notes,
            Some(Err(End::TimedOut(_))) if self.lanes.usable != 0 => {
                self.lose_socket(io);
                Vec::new()
            }
            Some(Err(End::HungUp(error) | End::TimedOut(error))) => {
                return Err(self.explain_end(error));
            }
        };
        // Where frames may not use the socket, hearing the peer through it alone is of no use.
        self.has_heard |= !notes.is_empty() && (self.allows_tcp || !self.lanes.is_open());
        let mut rest = &notes[..];
        while let Some(note) = next_note(&mut rest)? {
            match note {
                Note::Report(report) => self.lanes.peer.update(report)?,
                Note::Piece(generation, piece)
                    if generation == self.lanes.own.summary.socket_taking.get() =>
                {
                    self.add_arrival(Arrival::Copied(piece.to_vec()));
                    self.unreported.1 = true;
                }
                Note::Piece(..) => {}
                Note::Goodbye => return Ok(Ready::Goodbye),
            }
        }
        self.reconcile(io).map(|()| Ready::News)
    }

    #[inline(always)]
    fn has_piece(&self) -> bool {
        !self.arrived.is_empty()
    }

    #[inline(always)]
    fn peek(&self, left: usize) -> Result<Option<Piece<'_>>> {
        let Some(arrival) = self.arrived.front() else { return Ok(None) };
        Piece::parse(arrival.bytes(), left)
            .map(Some)
            .ok_or_else(|| violation("a frame without a header"))
    }

    #[inline(always)]
    fn consume(&mut self, _: usize, _: bool) {
        if let Some(Arrival::InBuffer(lane, buffer, _)) = self.arrived.pop_front()
            && let Some(Some(pair)) = self.lanes.pairs.get_mut(lane)
        {
            pair.add_receive(buffer);
        }
    }

    fn heartbeat(&mut self, io: &mut Io, pings: bool) -> Result<bool> {
        self.unreported.1 |= pings && !self.side.has_output();
        self.side.tidy();
        for lane in members(self.lanes.usable) {
            if let Some(pair) = &mut self.lanes.pairs[lane] {
                pair.wants_ping |= pings;
                if pair.tidy(&mut io.fabric.devices[pair.device]) {
                    self.slices.striping.forget(lane);
                }
            }
        }
        self.reconcile(io).map(|()| take(&mut self.has_heard))
    }

    fn adapters(&self) -> Vec<(Arc<Adapter>, bool)> {
        self.lanes
            .rails
            .iter()
            .map(|rail| (rail.route.adapter.clone(), rail.route.peer_has_atomics))
            .collect()
    }

    #[inline(always)]
    fn write_short(&mut self, place: Place<'_>, data: Span<'_>) -> bool {
        self.write_inline::<false>(place, data)
    }

    #[inline(always)]
    fn write_now(&mut self, place: Place<'_>, data: Span<'_>) -> bool {
        !self.has_had_turn && self.write_inline::<true>(place, data)
    }

    fn start_slice(&mut self, io: &mut Io, slice: Slice<'_>) -> Taken {
        self.slices.start(io, &self.id, &mut self.lanes, &mut self.control, slice)
    }

    fn end_exposure(&mut self, io: &mut Io, id: u32) {
        self.slices.end_exposure(io, &self.id, id);
    }

    fn advance(&mut self, io: &mut Io) -> Result<()> {
        self.slices.collect(io, &self.id)?;
        if self.unreported != (0, false) || !self.control.is_open() {
            self.make_room(io);
            self.tend(io);
        }
        for lane in members(self.lanes.usable) {
            self.slices.post_ready(io, &mut self.lanes, &mut self.control, lane);
        }
        self.has_had_turn = true;
        Ok(())
    }

    fn next_event(&mut self) -> Option<(u32, SliceEvent)> {
        self.slices.events.pop_front()
    }

    fn has_events(&self) -> bool {
        !self.slices.events.is_empty()
    }

    #[inline(always)]
    fn unflushed(&self) -> Unflushed {
        self.control.unflushed
    }

    #[inline(always)]
    fn complete(&mut self, io: &mut Io, completion: Completion) -> Result<bool> {
        let lane = completion.lane();
        let pair = self.lanes.pairs.get_mut(lane).and_then(Option::as_mut);
        let Some(pair) = pair.filter(|pair| pair.number == completion.0.qp_number()) else {
            return Ok(false);
        };
        if completion.0.status() != Status::SUCCESS {
            let cause = pair
                .failure
                .take()
                .map_or_else(|| Cause::of(&completion), |it| Cause::Fault(it.to_string()));
            return self
                .take_down(io, lane, cause)
                .and_then(|()| self.reconcile(io))
                .map(|()| true);
        }
        let is_new = self.lanes.usable >> lane & 1 == 0;
        if is_new {
            self.lanes.lanes[lane].is_proven = true;
        }
        let wants_turn = match completion.number() {
            None => self.on_receive(io, lane, &completion)?,
            Some(number) => {
                pair.complete(number);
                pair.log.confirm(self.control.acknowledged, pair.done);
                pair.tell_peer();
                self.slices.complete(io, &self.id, lane, pair);
                self.slices.wants_turn(lane)
            }
        };
        if is_new {
            return self.reconcile(io).map(|()| true);
        }
        Ok(wants_turn
            || self.unreported.0 != 0
            || self.control.open != lane && !self.control.is_open())
    }

    fn review(&mut self, io: &mut Io) -> Result<()> {
        self.reconcile(io)
    }

    fn describe_paths(&self) -> Option<String> {
        let socket =
            if self.allows_tcp { "no answer" } else { "FARSIDE_TRANSPORTS does not allow it" };
        self.lanes.is_open().then(|| format!("{}; tcp: {socket}", self.lanes.describe()))
    }

    fn counts(&self) -> LinkCounts {
        self.lanes.counts(self.lanes.on_rails(u8::MAX))
    }

    fn rails(&self) -> Vec<RailCounters> {
        self.lanes.rail_counters()
    }
}
