//! Frames over a TCP stream. Small ones gather, and long payloads pass no buffer of ours.

mod streams;

use std::mem::take;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub(crate) use streams::Streams;
use zerocopy::IntoBytes;

use super::counts::LinkCounts;
use super::io::{Io, LinkId};
use super::link::{Driver, Limits, Piece, Ready, Sent, Submitted};
use super::{hung_up, receive_now, retry, send_now};
use crate::error::Result;
use crate::memory::shared::{Span, SpanMut};
use crate::protocol::frame::{HEADER, Header, Kind, WHOLE};
use crate::sys::{Fd, Interest};

const LIMITS: Limits = Limits::of(1 << 20);
/// Gathered frames are written once there are this many bytes.
const GATHER: usize = 64 << 10;
/// A longer payload costs less to write from where it lies than to copy.
const LONGEST_COPIED: usize = 16 << 10;
/// An operation that comes this long after the last write is not part of a burst.
const PAUSE: Duration = Duration::from_micros(100);
const MOST_UNSENT: u32 = 128 << 10;
const SMALLEST_INPUT: usize = 8 << 10;
const LARGEST_INPUT: usize = 128 << 10;

/// One end of a stream.
#[derive(Debug)]
pub(crate) struct TcpLink {
    socket: Arc<Fd>,
    token: u64,
    output: Vec<u8>,
    /// How much of `output` the socket has taken.
    written: usize,
    /// The worker's count of polls, and the time, when an operation was last written at once.
    last_write: (u64, Instant),
    /// Whether `output` holds frames that were left to gather.
    gathering: bool,
    /// `input[start..end]` has been read and not consumed.
    input: Vec<u8>,
    start: usize,
    end: usize,
    /// Whether it has written since the last heartbeat, and whether it has read.
    has_written: bool,
    has_read: bool,
    /// False in the middle of a frame, and after the last.
    may_ping: bool,
    writes: u64,
}

impl TcpLink {
    pub(crate) fn new(socket: Fd) -> Self {
        Self {
            socket: Arc::new(socket),
            token: 0,
            output: Vec::new(),
            written: 0,
            last_write: (u64::MAX, Instant::now()),
            gathering: false,
            input: Vec::new(),
            start: 0,
            end: 0,
            has_written: false,
            has_read: false,
            may_ping: true,
            writes: 0,
        }
    }

    /// For a peer on this host. There is no network to be gentle with, and pacing, as BBR does it,
    /// only costs time. Bytes that queue unsent would fall out of the cache.
    pub(crate) fn within_host(socket: Fd) -> Self {
        let options = socket2::SockRef::from(&socket);
        _ = options.set_tcp_congestion(b"reno");
        _ = options.set_tcp_notsent_lowat(MOST_UNSENT);
        Self::new(socket)
    }

    /// True if nothing is left to write.
    fn write_gathered(&mut self) -> Result<bool> {
        if !self.output.is_empty() {
            self.write(Span::EMPTY)?;
        }
        Ok(self.output.is_empty())
    }

    /// Writes the gathered bytes and then `payload`. Returns how much of `payload` was taken.
    fn write(&mut self, payload: Span<'_>) -> Result<usize> {
        let gathered = &self.output[self.written..];
        let result = match payload.len() {
            0 => send_now(self.socket.as_fd(), gathered),
            _ => Span::of(gathered).send(payload, self.socket.as_fd()),
        };
        let taken = match result {
            Ok(taken) => taken,
            Err(cause) => return retry(cause).map(|()| 0),
        };
        self.writes += 1;
        (self.gathering, self.has_written) = (false, true);
        let Some(of_payload) = taken.checked_sub(gathered.len()) else {
            self.written += taken;
            return Ok(0);
        };
        self.output.clear();
        self.written = 0;
        Ok(of_payload)
    }

    /// The first operation after a wait or a pause is written at once, and its followers gather.
    #[inline(never)]
    fn write_unless_in_burst(&mut self, io: &mut Io) -> Result<Submitted> {
        let follows = self.last_write.0 == io.polls
            && (self.gathering || self.last_write.1.elapsed() < PAUSE);
        if follows && self.output.len() < GATHER {
            self.gathering = !self.output.is_empty();
            return Ok(if self.gathering { Submitted::Gathering } else { Submitted::Gone });
        }
        let submitted = self.flush(io)?;
        self.last_write = (io.polls, Instant::now());
        Ok(submitted)
    }

    /// Grows a buffer that the last read filled, and moves the unconsumed bytes to its front.
    fn make_room(&mut self) {
        if self.end == self.input.len() {
            self.input.resize((self.end * 2).clamp(SMALLEST_INPUT, LARGEST_INPUT), 0);
        }
        self.input.copy_within(self.start..self.end, 0);
        (self.start, self.end) = (0, self.end - self.start);
    }
}

impl Driver for TcpLink {
    fn attach(&mut self, io: &mut Io, id: LinkId) -> Result<()> {
        io.poller.add(&*self.socket, id.token, Interest::IN)?;
        self.token = id.token;
        io.streams.count += 1;
        Ok(())
    }

    fn stop(&mut self, io: &mut Io) {
        io.poller.remove(&*self.socket);
        io.streams.remove(self.token);
    }

    fn limits(&self) -> Limits {
        LIMITS
    }

    #[inline(always)]
    fn send_whole(&mut self, header: Header, payload: Span<'_>) -> bool {
        let fits = payload.len() <= LONGEST_COPIED && self.output.len() < GATHER;
        if fits {
            self.output.extend_from_slice(header.to_words().as_bytes());
            payload.append_to(&mut self.output);
        }
        fits
    }

    fn send(&mut self, header: Header, payload: Span<'_>, sent: &mut Sent) -> Result<bool> {
        if sent.is_none() {
            if self.output.len() >= GATHER && !self.write_gathered()? {
                return Ok(false);
            }
            if self.send_whole(header, payload) {
                self.may_ping = !header.is(Kind::Close);
                return Ok(true);
            }
            self.output.extend_from_slice(header.to_words().as_bytes());
        }
        let done = sent.unwrap_or(0);
        let done = done + self.write(payload.skip(done))?;
        (*sent, self.may_ping) = (Some(done), done == payload.len());
        Ok(done == payload.len())
    }

    #[inline(always)]
    fn submit(&mut self, io: &mut Io) -> Result<Submitted> {
        if io.gathering > 0 { Ok(Submitted::Gathering) } else { self.write_unless_in_burst(io) }
    }

    fn flush(&mut self, _: &mut Io) -> Result<Submitted> {
        Ok(if self.write_gathered()? { Submitted::Gone } else { Submitted::Gathering })
    }

    fn await_room(&mut self, io: &mut Io) -> bool {
        io.poller.change(&*self.socket, self.token, Interest::IN | Interest::OUT);
        true
    }

    fn keeps_order(&self) -> bool {
        true
    }

    fn unsent(&self) -> usize {
        self.output.len() - self.written + self.socket.unacknowledged()
    }

    fn on_ready(&mut self, io: &mut Io, events: Interest) -> Result<Ready> {
        if events.contains(Interest::OUT) {
            io.poller.change(&*self.socket, self.token, Interest::IN);
        }
        self.has_read |= events.contains(Interest::IN);
        Ok(if events == Interest::OUT { Ready::Nothing } else { Ready::Bytes })
    }

    fn read(&mut self, io: &mut Io, target: SpanMut<'_>) -> Result<Option<usize>> {
        self.make_room();
        let target = if self.start == self.end { target } else { Span::EMPTY };
        let room = &mut self.input[self.end..];
        let result = match target.len() {
            0 => receive_now(self.socket.as_fd(), room),
            // What follows a long payload is most likely another, which should not land here.
            _ => target.receive(SpanMut::of_mut(room).first(HEADER + WHOLE), self.socket.as_fd()),
        };
        match result {
            Ok(0) => Err(hung_up()),
            Ok(count) => {
                self.end += count.saturating_sub(target.len());
                self.has_read = true;
                io.streams.count_read(&io.poller, &self.socket, self.token);
                io.disarm();
                Ok(Some(count.min(target.len())))
            }
            Err(cause) => retry(cause).map(|()| None),
        }
    }

    #[inline(always)]
    fn has_piece(&self) -> bool {
        self.start < self.end
    }

    #[inline(always)]
    fn peek(&self, left: usize) -> Result<Option<Piece<'_>>> {
        let buffered = &self.input[self.start..self.end];
        let bytes = Span::of(buffered);
        if left > 0 {
            return Ok((!bytes.is_empty()).then(|| Piece::more(bytes.first(left))));
        }
        let Ok((words, _)) = zerocopy::FromBytes::read_from_prefix(buffered) else {
            return Ok(None);
        };
        let header = Header::from_words(words);
        let bytes = bytes.skip(HEADER).first(header.len());
        Ok((bytes.len() == header.len() || header.len() > WHOLE).then_some(Piece { header, bytes }))
    }

    #[inline(always)]
    fn consume(&mut self, len: usize, with_header: bool) {
        self.start += len + if with_header { HEADER } else { 0 };
    }

    fn heartbeat(&mut self, _: &mut Io, pings: bool) -> Result<bool> {
        let (has_read, has_written) = (take(&mut self.has_read), take(&mut self.has_written));
        if !has_read && !has_written && self.start == self.end && self.output.is_empty() {
            (self.input, self.output, self.start, self.end) = (Vec::new(), Vec::new(), 0, 0);
        }
        if pings && self.may_ping {
            self.send_whole(Header::with(Kind::Ping, 0), Span::EMPTY);
        }
        Ok(has_read)
    }

    fn counts(&self) -> LinkCounts {
        LinkCounts { posts: self.writes, ..LinkCounts::default() }
    }
}
