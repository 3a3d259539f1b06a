//! The one interface between an engine and its transports.
//!
//! A link carries frames in order, in pieces. A frame's first piece has its header, and all of a
//! payload of up to [`WHOLE`](crate::protocol::frame::WHOLE) bytes. A link with adapters or a single copy also
//! carries out [slices](super::slice) of transfers, in no order. No call on a link waits for the peer,
//! though a single copy waits for its pages to be faulted in.

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use super::counts::{LinkCounts, RailCounters};
use super::io::{Io, LinkId};
use super::shm::ShmLink;
use super::slice::{Place, Slice, SliceEvent, Taken, Unflushed};
use super::tcp::TcpLink;
use super::verbs::{Completion, VerbsLink};
use crate::error::Result;
use crate::memory::shared::{Span, SpanMut};
use crate::protocol::frame::{HEADER, Header, MOST_READABLE};
use crate::route::Adapter;
use crate::sys::{Fd, Interest};

/// An enum, since a trait object would keep the shortest operations from being inlined.
// A plain tag is quicker to test than one that hides in a field.
#[repr(u8)]
pub(crate) enum Link {
    Shm(ShmLink),
    Tcp(TcpLink),
    Verbs(Box<VerbsLink>),
    Down(Down),
}

/// What is left of a link that has been stopped.
pub(crate) struct Down {
    counts: LinkCounts,
    rails: Vec<RailCounters>,
}

/// How much of a frame's payload has gone. `None` until its header has.
pub(crate) type Sent = Option<usize>;

/// A part of a frame. The header means nothing unless the piece is the frame's first.
pub(crate) struct Piece<'a> {
    pub(crate) header: Header,
    pub(crate) bytes: Span<'a>,
}

#[derive(Clone, Copy)]
pub(crate) struct Limits {
    /// A longer message waits for its receive, since the round trip then costs less than keeping it would.
    pub(crate) eager: usize,
    /// The most bytes of a transfer in one frame.
    pub(crate) slice: usize,
    /// How many slices the peer may be left to read at once.
    pub(crate) readable: usize,
}

impl Limits {
    /// Those of a link whose frames have up to `len` bytes.
    pub(super) const fn of(len: usize) -> Self {
        Self { eager: len, slice: len, readable: MOST_READABLE }
    }
}

/// Where an operation's frames are, once it has put them into the link.
pub(crate) enum Submitted {
    Gone,
    /// They are gone, and [`Driver::confirm`] must follow by the next tick.
    Unconfirmed,
    /// They wait for [`Driver::flush`].
    Gathering,
}

/// What to do about a link that had no room.
pub(crate) enum Full {
    /// It has made some.
    Retry,
    /// Keep trying, and call [`Driver::await_room`] before sleeping.
    Poll,
    /// One of its events will bring room.
    Wait,
}

/// What a link's socket has brought.
pub(crate) enum Ready {
    Nothing,
    /// The link must be polled, even if it has no piece now.
    Pieces,
    /// The link wants a turn, and may have pieces.
    News,
    /// Bytes for [`Driver::read`].
    Bytes,
    /// The peer has closed a link that never carried a frame.
    Goodbye,
}

/// What a transport does for one endpoint. The defaults are those of a link with nothing to do.
#[expect(unused_variables, reason = "the names document the arguments")]
pub(crate) trait Driver {
    fn attach(&mut self, io: &mut Io, id: LinkId) -> Result<()> {
        Ok(())
    }

    /// After this, nothing touches memory on the link's behalf.
    fn stop(&mut self, io: &mut Io) {}

    fn limits(&self) -> Limits {
        Limits::of(0)
    }

    /// Takes a whole frame, or nothing of it.
    fn send_whole(&mut self, header: Header, payload: Span<'_>) -> bool {
        false
    }

    /// Takes and submits a very short frame, if that needs no further care.
    #[inline(always)]
    fn send_short(&mut self, header: Header, payload: Span<'_>) -> bool {
        false
    }

    /// Takes as much more of a frame as there is room for. True once it has all.
    fn send(&mut self, header: Header, payload: Span<'_>, sent: &mut Sent) -> Result<bool> {
        Ok(false)
    }

    /// Ends an operation that has put something into the link.
    fn submit(&mut self, io: &mut Io) -> Result<Submitted> {
        Ok(Submitted::Gone)
    }

    /// Sends all that has gathered, as far as there is room.
    fn flush(&mut self, io: &mut Io) -> Result<Submitted> {
        self.submit(io)
    }

    /// Makes sure that the peer hears of what was sent.
    fn confirm(&mut self) {}

    fn when_full(&mut self, io: &mut Io) -> Result<Full> {
        Ok(Full::Poll)
    }

    /// Asks for an event when there is room. False if there is some already.
    fn await_room(&mut self, io: &mut Io) -> bool {
        true
    }

    /// Whether the peer sees its own memory and these frames in the order in which they were sent.
    fn keeps_order(&self) -> bool {
        false
    }

    /// Whether something that it has taken may still need this side.
    fn is_sending(&self) -> bool {
        false
    }

    /// The bytes that it has taken, and that the peer's host has not confirmed, where they leave unseen.
    fn unsent(&self) -> usize {
        0
    }

    /// Closes without frames, if the link has never carried one and would have to be set up for it.
    fn say_goodbye_if_unused(&mut self, io: &mut Io) -> bool {
        false
    }

    fn on_ready(&mut self, io: &mut Io, events: Interest) -> Result<Ready> {
        Ok(Ready::Nothing)
    }

    /// Reads once. The rest of the payload at hand may go straight to `target`, if nothing is buffered.
    /// Returns how many bytes did, or `None` if nothing came.
    fn read(&mut self, io: &mut Io, target: SpanMut<'_>) -> Result<Option<usize>> {
        Ok(None)
    }

    /// Whether pieces arrive with no event, while the link is polled.
    #[inline(always)]
    fn is_polled(&self) -> bool {
        false
    }

    fn start_polling(&mut self) {}

    /// False if it must stay polled.
    fn stop_polling(&mut self) -> bool {
        !self.has_piece()
    }

    /// Whether [`Self::peek`] may find something.
    fn has_piece(&self) -> bool {
        false
    }

    /// The next piece. `left` is what the payload at hand still lacks.
    fn peek(&self, left: usize) -> Result<Option<Piece<'_>>> {
        Ok(None)
    }

    /// Passes the piece of `len` bytes that `peek` gave.
    fn consume(&mut self, len: usize, with_header: bool) {}

    /// Gives back what an idle link ties up, and with `pings` gives a sign of life. True if the peer has
    /// given one since the last call, other than by pieces.
    fn heartbeat(&mut self, io: &mut Io, pings: bool) -> Result<bool> {
        Ok(false)
    }

    fn passes_descriptors(&self) -> bool {
        false
    }

    /// Passes a descriptor ahead of the next frame.
    fn send_descriptor(&self, fd: BorrowedFd<'_>) -> bool {
        false
    }

    /// The descriptor that was sent before the frame at hand.
    fn take_descriptor(&mut self) -> Option<Fd> {
        None
    }

    /// For each rail, this side's adapter and whether the peer's has atomics.
    fn adapters(&self) -> Vec<(Arc<Adapter>, bool)> {
        Vec::new()
    }

    /// Takes a short put for the adapter, if there is room.
    #[inline(always)]
    fn write_short(&mut self, place: Place<'_>, data: Span<'_>) -> bool {
        false
    }

    /// Takes and submits a short put, if that needs no further care.
    #[inline(always)]
    fn write_now(&mut self, place: Place<'_>, data: Span<'_>) -> bool {
        false
    }

    fn start_slice(&mut self, io: &mut Io, slice: Slice<'_>) -> Taken {
        Taken::Unable
    }

    /// Takes back the peer's right to read a slice.
    fn end_exposure(&mut self, io: &mut Io, id: u32) {}

    /// Hears that a long message has been accepted, while no other was on its way.
    fn await_body(&mut self) {}

    /// Hears that a frame with `len` bytes of a long message has arrived whole.
    fn end_body(&mut self, len: usize) {}

    /// Does the link's own work, at the start of its turn.
    fn advance(&mut self, io: &mut Io) -> Result<()> {
        Ok(())
    }

    fn next_event(&mut self) -> Option<(u32, SliceEvent)> {
        None
    }

    fn has_events(&self) -> bool {
        false
    }

    #[inline(always)]
    fn unflushed(&self) -> Unflushed {
        Unflushed::Nothing
    }

    /// Takes in one of its completions. True if it wants a turn.
    fn complete(&mut self, io: &mut Io, completion: Completion) -> Result<bool> {
        Ok(false)
    }

    /// Looks at its rails again, after an alarm or a change of an adapter's ports.
    fn review(&mut self, io: &mut Io) -> Result<()> {
        Ok(())
    }

    /// What is wrong with its paths, for the error of a peer that has fallen silent.
    fn describe_paths(&self) -> Option<String> {
        None
    }

    fn counts(&self) -> LinkCounts {
        LinkCounts::default()
    }

    fn rails(&self) -> Vec<RailCounters> {
        Vec::new()
    }
}

impl Driver for Down {
    fn counts(&self) -> LinkCounts {
        self.counts
    }

    fn rails(&self) -> Vec<RailCounters> {
        self.rails.clone()
    }
}

/// Calls a method of [`Driver`] on whichever link this is.
macro_rules! drive {
    ($link:expr, $driver:ident => $call:expr) => {
        match $link {
            Link::Shm($driver) => $call,
            Link::Tcp($driver) => $call,
            Link::Verbs($driver) => $call,
            Link::Down($driver) => $call,
        }
    };
}

/// The calls on the paths of short operations are inlined. All others go through `Deref`.
impl Link {
    #[inline(always)]
    pub(crate) fn is_down(&self) -> bool {
        matches!(self, Self::Down(_))
    }

    /// True if it had pieces that nobody took.
    pub(crate) fn shut_down(&mut self, io: &mut Io) -> bool {
        self.stop(io);
        let has_piece = self.has_piece();
        *self = Self::Down(Down { counts: self.counts(), rails: self.rails() });
        has_piece
    }

    #[inline(always)]
    pub(crate) fn send_whole(&mut self, header: Header, payload: Span<'_>) -> bool {
        drive!(self, link => link.send_whole(header, payload.without_registry()))
    }

    #[inline(always)]
    pub(crate) fn send_short(&mut self, header: Header, payload: Span<'_>) -> bool {
        drive!(self, link => link.send_short(header, payload))
    }

    #[inline(always)]
    pub(crate) fn write_short(&mut self, place: Place<'_>, data: Span<'_>) -> bool {
        drive!(self, link => link.write_short(place, data))
    }

    #[inline(always)]
    pub(crate) fn write_now(&mut self, place: Place<'_>, data: Span<'_>) -> bool {
        drive!(self, link => link.write_now(place, data))
    }

    #[inline(always)]
    pub(crate) fn submit(&mut self, io: &mut Io) -> Result<Submitted> {
        drive!(self, link => link.submit(io))
    }

    #[inline(always)]
    pub(crate) fn is_polled(&self) -> bool {
        drive!(self, link => link.is_polled())
    }

    #[inline(always)]
    pub(crate) fn has_piece(&self) -> bool {
        drive!(self, link => link.has_piece())
    }

    #[inline(always)]
    pub(crate) fn peek(&self, left: usize) -> Result<Option<Piece<'_>>> {
        drive!(self, link => link.peek(left))
    }

    #[inline(always)]
    pub(crate) fn consume(&mut self, len: usize, with_header: bool) {
        drive!(self, link => link.consume(len, with_header))
    }

    #[inline(always)]
    pub(crate) fn unflushed(&self) -> Unflushed {
        drive!(self, link => link.unflushed())
    }

    #[inline(always)]
    pub(crate) fn complete(&mut self, io: &mut Io, completion: Completion) -> Result<bool> {
        drive!(self, link => link.complete(io, completion))
    }

    /// Offers `take` the next piece if it is very short and at hand, and passes it if that gives
    /// something. A link that is polled and has no piece gets this many `looks`.
    #[inline(always)]
    pub(crate) fn take_short<T>(
        &mut self,
        looks: impl FnOnce() -> u32,
        take: impl FnOnce(Piece<'_>) -> Option<T>,
    ) -> Option<T> {
        let Self::Shm(link) = self else { return None };
        (link.has_piece() || (1..looks()).any(|_| link.has_piece())).then_some(())?;
        link.take_short(take)
    }
}

impl std::ops::Deref for Link {
    type Target = dyn Driver;

    fn deref(&self) -> &Self::Target {
        match self {
            Self::Shm(link) => link,
            Self::Tcp(link) => link,
            Self::Verbs(link) => &**link,
            Self::Down(link) => link,
        }
    }
}

impl std::ops::DerefMut for Link {
    fn deref_mut(&mut self) -> &mut Self::Target {
        match self {
            Self::Shm(link) => link,
            Self::Tcp(link) => link,
            Self::Verbs(link) => &mut **link,
            Self::Down(link) => link,
        }
    }
}

impl<'a> Piece<'a> {
    #[inline(always)]
    pub(super) fn more(bytes: Span<'a>) -> Self {
        Self { header: Header::from_words([0; 4]), bytes }
    }

    /// `left` is what the payload at hand still lacks.
    #[inline(always)]
    pub(super) fn parse(bytes: Span<'a>, left: usize) -> Option<Self> {
        if left > 0 {
            return Some(Self::more(bytes));
        }
        let head = bytes.get(0, HEADER)?;
        let header = Header::from_words(std::array::from_fn(|index| head.load(8 * index)));
        Some(Self { header, bytes: bytes.skip(HEADER) })
    }
}
