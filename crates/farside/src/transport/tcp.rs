//! Frames over a TCP stream. Small ones gather, and long payloads pass no buffer of ours.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use zerocopy::IntoBytes;

use super::{Piece, Sent, Tally, hung_up, receive_now, retry, send_now};
use crate::Result;
use crate::memory::shared::{Span, SpanMut};
use crate::protocol::frame::{HEADER, Header, WHOLE};
use crate::sys::Fd;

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
    socket: Fd,
    output: Vec<u8>,
    /// How much of `output` the socket has taken.
    written: usize,
    /// The worker's count of waits, and the time, when an operation was last written at once.
    last_write: (u64, Instant),
    /// Whether `output` holds frames that were left to gather.
    gathering: bool,
    /// `input[start..end]` has been read and not consumed.
    input: Vec<u8>,
    start: usize,
    end: usize,
    used: bool,
}

impl TcpLink {
    pub(crate) fn new(socket: Fd) -> Self {
        Self {
            socket,
            output: Vec::new(),
            written: 0,
            last_write: (u64::MAX, Instant::now()),
            gathering: false,
            input: Vec::new(),
            start: 0,
            end: 0,
            used: false,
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

    pub(crate) fn socket(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    #[inline(always)]
    pub(crate) fn send_whole(&mut self, header: Header, payload: Span<'_>) -> bool {
        let fits = payload.len() <= LONGEST_COPIED && self.output.len() < GATHER;
        if fits {
            self.output.extend_from_slice(header.to_words().as_bytes());
            payload.append_to(&mut self.output);
        }
        fits
    }

    pub(crate) fn send(
        &mut self,
        header: Header,
        payload: Span<'_>,
        sent: &mut Sent,
        tally: &mut Tally,
    ) -> Result<bool> {
        if sent.is_none() {
            if self.output.len() >= GATHER && !self.flush(tally)? {
                return Ok(false);
            }
            if self.send_whole(header, payload) {
                return Ok(true);
            }
            self.output.extend_from_slice(header.to_words().as_bytes());
        }
        let done = sent.unwrap_or(0);
        let done = done + self.write(payload.skip(done), tally)?;
        *sent = Some(done);
        Ok(done == payload.len())
    }

    /// Ends an operation. The first after a wait or a pause is written at once, and its followers
    /// gather. True if nothing is left to write.
    #[inline]
    pub(crate) fn end_operation(&mut self, waits: u64, tally: &mut Tally) -> Result<bool> {
        let follows =
            self.last_write.0 == waits && (self.gathering || self.last_write.1.elapsed() < PAUSE);
        if follows && self.output.len() < GATHER {
            self.gathering = !self.output.is_empty();
            return Ok(!self.gathering);
        }
        let drained = self.flush(tally)?;
        self.last_write = (waits, Instant::now());
        Ok(drained)
    }

    /// True if nothing is left to write.
    pub(crate) fn flush(&mut self, tally: &mut Tally) -> Result<bool> {
        if !self.output.is_empty() {
            self.write(Span::EMPTY, tally)?;
        }
        Ok(self.output.is_empty())
    }

    /// Writes the gathered bytes and then `payload`. Returns how much of `payload` was taken.
    fn write(&mut self, payload: Span<'_>, tally: &mut Tally) -> Result<usize> {
        let gathered = &self.output[self.written..];
        let result = match payload.len() {
            0 => send_now(self.socket.as_fd(), gathered),
            _ => Span::of(gathered).send(payload, self.socket.as_fd()),
        };
        let taken = match result {
            Ok(taken) => taken,
            Err(cause) => return retry(cause).map(|()| 0),
        };
        tally.posts += 1;
        (self.gathering, self.used) = (false, true);
        let Some(of_payload) = taken.checked_sub(gathered.len()) else {
            self.written += taken;
            return Ok(0);
        };
        self.output.clear();
        self.written = 0;
        Ok(of_payload)
    }

    /// Reads once. The rest of the payload at hand may go straight to `target`, if nothing is buffered.
    /// Returns how many bytes did, or `None` if the socket had nothing.
    pub(crate) fn read(&mut self, target: SpanMut<'_>) -> Result<Option<usize>> {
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
                self.used = true;
                Ok(Some(count.min(target.len())))
            }
            Err(cause) => retry(cause).map(|()| None),
        }
    }

    /// Grows a buffer that the last read filled, and moves the unconsumed bytes to its front.
    fn make_room(&mut self) {
        if self.end == self.input.len() {
            self.input.resize((self.end * 2).clamp(SMALLEST_INPUT, LARGEST_INPUT), 0);
        }
        self.input.copy_within(self.start..self.end, 0);
        (self.start, self.end) = (0, self.end - self.start);
    }

    /// The next buffered piece. `left` is what the payload at hand still lacks.
    #[inline(always)]
    pub(crate) fn peek(&self, left: usize) -> Option<Piece<'_>> {
        let bytes = Span::of(&self.input[self.start..self.end]);
        if left > 0 {
            return (!bytes.is_empty()).then(|| Piece::more(bytes.first(left)));
        }
        let (words, _) =
            zerocopy::FromBytes::read_from_prefix(&self.input[self.start..self.end]).ok()?;
        let header = Header::from_words(words);
        let bytes = bytes.skip(HEADER).first(header.len());
        (bytes.len() == header.len() || header.len() > WHOLE).then_some(Piece { header, bytes })
    }

    #[inline(always)]
    pub(crate) fn consume(&mut self, len: usize, with_header: bool) {
        self.start += len + if with_header { HEADER } else { 0 };
    }

    /// Called at each heartbeat. A stream that has gone idle gives its buffers back.
    pub(crate) fn tidy(&mut self) {
        if !std::mem::take(&mut self.used) && self.start == self.end && self.output.is_empty() {
            (self.input, self.output, self.start, self.end) = (Vec::new(), Vec::new(), 0, 0);
        }
    }
}
