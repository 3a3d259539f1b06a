//! A queue pair's staging buffers, which also keep what it has sent until that is confirmed.
//!
//! Records are packed one after another, each a word and then a frame or a part of one. A buffer is
//! free again once all of its records are confirmed, so a short operation pays for no bookkeeping of its own.

use std::collections::VecDeque;

use farside_verbs::raw::Piece;

use super::buffers::{BUFFER, Buffer};
use crate::memory::shared::Span;
use crate::protocol::frame::{HEADER, Header};
use crate::protocol::replay::Unconfirmed;

const WORD: usize = 8;
const LEN_BITS: u32 = 14;

/// What a record is, and what confirms it.
#[derive(Clone, Copy)]
pub(super) enum Record {
    /// A piece of a frame, by the peer's acknowledgement of the piece with this number.
    Piece(u64),
    /// A put's frame whose payload the adapter writes, by the completion of this request.
    Write(u64),
    /// A report, in the same way. It is never repeated.
    Report(u64),
}

struct Segment {
    buffer: Buffer,
    used: usize,
    last_piece: u64,
    last_request: u64,
}

#[derive(Default)]
pub(super) struct Log {
    /// The newest segment, and those before it.
    open: Option<Segment>,
    full: VecDeque<Segment>,
    pub(super) free: Vec<Buffer>,
}

impl Log {
    pub(super) fn is_empty(&self) -> bool {
        self.full.is_empty() && self.open.as_ref().is_none_or(|open| open.used == 0)
    }

    /// Copies in a header, if there is one, and `bytes`, which together must fit a piece. `None` if no buffer is free.
    #[inline(always)]
    pub(super) fn append(
        &mut self,
        record: Record,
        header: Option<Header>,
        bytes: Span<'_>,
    ) -> Option<Piece> {
        let head = if header.is_some() { HEADER } else { 0 };
        let len = head + bytes.len();
        let open = match &mut self.open {
            Some(open) if open.used + WORD + len <= BUFFER => open,
            _ => self.open_next()?,
        };
        let (kind, number, last) = match record {
            Record::Piece(number) => (0, number, &mut open.last_piece),
            Record::Write(number) => (1, number, &mut open.last_request),
            Record::Report(number) => (2, number, &mut open.last_request),
        };
        *last = number;
        let (at, word) = (open.used, (number << 2 | kind) << LEN_BITS | len as u64);
        match header.map(Header::to_words) {
            Some([first, a, b, c]) => open.buffer.write(at, [word, first, a, b, c], bytes),
            None => open.buffer.write(at, [word], bytes),
        }
        open.used = (at + WORD + len + WORD - 1) & !(WORD - 1);
        Some(open.buffer.piece(at + WORD, len))
    }

    #[inline(never)]
    fn open_next(&mut self) -> Option<&mut Segment> {
        let next = Segment { buffer: self.free.pop()?, used: 0, last_piece: 0, last_request: 0 };
        self.full.extend(self.open.take());
        Some(self.open.insert(next))
    }

    /// A buffer for something else, until it is put back among the free ones.
    pub(super) fn take_buffer(&mut self) -> Option<Buffer> {
        self.free.pop().or_else(|| Some(self.open.take_if(|open| open.used == 0)?.buffer))
    }

    /// Frees what is confirmed by the acknowledgement of that piece, and the completion of that request.
    #[inline]
    pub(super) fn confirm(&mut self, piece: u64, request: u64) {
        let is_confirmed =
            |segment: &mut Segment| segment.last_piece <= piece && segment.last_request <= request;
        while let Some(segment) = self.full.pop_front_if(is_confirmed) {
            self.free.push(segment.buffer);
        }
        if let Some(open) = &mut self.open
            && self.full.is_empty()
            && is_confirmed(open)
        {
            open.used = 0;
        }
    }

    /// Copies out the pieces, and the writes after the request that last completed, and frees all buffers.
    pub(super) fn take_unconfirmed(&mut self, completed: u64) -> VecDeque<Unconfirmed> {
        let mut records = VecDeque::new();
        for segment in self.full.drain(..).chain(self.open.take()) {
            let mut rest = segment.buffer.span().readable().first(segment.used);
            while let Some(word) = rest.read::<u64>() {
                let (len, number) = (word as usize % (1 << LEN_BITS), word >> (LEN_BITS + 2));
                let bytes = rest.skip(WORD).first(len).to_vec();
                match word >> LEN_BITS & 3 {
                    0 => records.push_back(Unconfirmed { number: Some(number), bytes }),
                    1 if number > completed => {
                        records.push_back(Unconfirmed { number: None, bytes })
                    }
                    _ => {}
                }
                rest = rest.skip(WORD + len.next_multiple_of(WORD));
            }
            self.free.push(segment.buffer);
        }
        records
    }
}
