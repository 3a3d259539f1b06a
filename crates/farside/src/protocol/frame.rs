//! Frames: a fixed header and a payload, the same on every transport. All numbers are little-endian.
//!
//! A link delivers frames in order. A long transfer is cut into slices, so that other frames can pass
//! between them. Every request has an id, and its answer names it.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::error::{Error, ErrorKind};

/// The size of a header on the wire.
pub(crate) const HEADER: usize = 32;
/// A payload up to this long arrives in one piece with its header.
pub(crate) const WHOLE: usize = 1024;
/// The longest payload, put, get or message.
pub(crate) const LONGEST: usize = (1 << 48) - 1;
/// The longest header of an active message.
pub(crate) const LONGEST_ACTIVE_HEADER: usize = 256;
/// Requests that may await a reply at once. It bounds what a peer can make us queue.
pub(crate) const MOST_AWAITED: usize = 1024;
/// Unpack requests among them, each of which may bring a descriptor or start a registration.
pub(crate) const MOST_UNPACKS: usize = 32;
/// Slices of messages that a sender may have left for the receiver to read.
pub(crate) const MOST_READABLE: usize = 1024;
/// The most rails of an endpoint.
pub(crate) const MOST_RAILS: usize = 8;
/// Messages that a sender may have announced, and not yet had accepted.
pub(crate) const MOST_OFFERS: usize = 1 << 17;
/// Patterns that a receiver may seek among the messages that one sender holds back.
pub(crate) const MOST_SOUGHT: usize = 1 << 20;

/// What a frame is, and what its fields `a`, `b` and `c` mean. A request's id is the upper half of
/// `a`. Two other numbers that share a field are its lower and its upper half.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// A whole message: tag, space with the length of the active header that starts the payload, immediate.
    Eager = 1,
    /// A message's announcement: tag, space with the offer's id, length.
    Offer,
    /// The answer to an offer: its id, and how many of its bytes to send. The flags hold a [`Refusal`].
    Accept,
    /// A slice of an accepted message: the offer's id, offset.
    Body,
    /// A slice that the receiver is to read: the offer's id with the slice's, offset, length. The
    /// payload is a [`SliceKey`].
    Readable,
    /// The receiver is done with such a slice: the slice's id. The flags hold a [`ReadOutcome`].
    Read,
    /// Asks the receiver to forget an offer that it has not accepted: the id.
    Withdraw,
    /// Asks for credit: the cost of the message that waits for it.
    Want,
    /// More credit: the amount.
    Credit,
    /// Credit that an idle sender gives back: the amount.
    Return,
    /// Whether the sender holds messages back for want of credit: 1 or 0.
    Holding,
    /// A receive waits for one of those: tag, space, mask.
    Seek,
    /// The first answer to the offer of a message that was sought: its id, and 1 if a receive has it.
    /// Otherwise the offer is void.
    Matched,
    /// A call will get no reply: its id, the handler's id. The flags hold a [`Refusal`].
    Unanswered,
    /// A slice of a put: handle, offset.
    Put,
    /// Handle with the request's id, offset, length. Answered with `Data`, or refused with `Reply`.
    Get,
    /// A slice of the answer to a get: the request's id, offset.
    Data,
    /// Handle with the request's id, offset, operand. The payload is a compare-and-swap's expected value.
    Atomic,
    /// Handle, offset, operand.
    Signal,
    /// A mapped signal was given while the owner slept: handle.
    Notify,
    /// Answered once everything before it is done: the request's id.
    Flush,
    /// The request's id. The payload is a key. Answered with [`Terms`].
    Unpack,
    /// The request's id, an atomic's old value. The flags hold a [`Refusal`].
    Reply,
    /// Something that has no reply was refused: the handle, or else the handler's id. The flags hold a [`Refusal`].
    Refused,
    /// The handle will not be used again: handle.
    Release,
    /// The handle's grant has ended: handle.
    Retired,
    /// A sign of life.
    Ping,
    /// The last frame.
    Close,
}

/// The flags of a frame, by the kinds that use them.
pub(crate) mod flag {
    /// `Eager`, `Offer`: the message's class.
    pub(crate) const CLASS: u8 = 3;
    /// `Eager`, `Offer`: the message has an immediate.
    pub(crate) const IMMEDIATE: u8 = 4;
    /// `Offer`: it costs credit.
    pub(crate) const PAID: u8 = 8;
    /// `Offer`: it answers a `Seek`.
    pub(crate) const SOUGHT: u8 = 0x10;
    /// `Readable`: the message had not been accepted yet.
    pub(crate) const EARLY: u8 = 1;
    /// `Seek`: it names no pattern, and cancels all before it.
    pub(crate) const FORGET: u8 = 1;
    /// `Put`: it is not the first slice of its put.
    pub(crate) const CONTINUED: u8 = 2;
    /// `Credit`: it answers a `Want`.
    pub(crate) const ANSWER: u8 = 1;
    /// `Body`, `Put`, `Data`: the whole transfer is too long to stay in the caches.
    pub(crate) const HUGE: u8 = 1;
    /// `Data`: the grant may end while these bytes are sent, so a `Reply` will say whether they count.
    pub(crate) const PROVISIONAL: u8 = 2;
    /// `Atomic`, `Signal`: the operator's code.
    pub(crate) const OPERATOR: u8 = 0x0f;
    /// `Atomic`: the word has 64 bits.
    pub(crate) const WIDE: u8 = 0x10;
    /// `Atomic`: the old value is wanted.
    pub(crate) const FETCH: u8 = 0x20;
}

/// A frame's header. The first word holds kind, flags and the payload's length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Header {
    first: u64,
    pub(crate) a: u64,
    pub(crate) b: u64,
    pub(crate) c: u64,
}

impl Header {
    #[inline(always)]
    pub(crate) fn new(kind: Kind, [a, b, c]: [u64; 3]) -> Self {
        Self { first: kind as u64, a, b, c }
    }

    /// A header with at most one field.
    pub(crate) fn with(kind: Kind, a: u64) -> Self {
        Self::new(kind, [a, 0, 0])
    }

    #[inline(always)]
    pub(crate) fn flagged(self, flags: u8) -> Self {
        Self { first: self.first | u64::from(flags) << 8, ..self }
    }

    /// No address space holds more than [`LONGEST`] bytes in one piece, so `len` fits.
    #[inline(always)]
    pub(crate) fn carrying(self, len: usize) -> Self {
        Self { first: self.first | (len as u64) << 16, ..self }
    }

    /// The same header, as the request with this id or as a part of its answer.
    pub(crate) fn for_request(self, id: u32) -> Self {
        Self { a: join(self.a as u32, id), ..self }
    }

    pub(crate) fn request(&self) -> u32 {
        split(self.a).1
    }

    #[inline(always)]
    pub(crate) fn handle(&self) -> u32 {
        split(self.a).0
    }

    #[inline(always)]
    pub(crate) fn is(&self, kind: Kind) -> bool {
        self.first as u8 == kind as u8
    }

    /// Whether this is a whole tagged message of `len` bytes.
    #[inline(always)]
    pub(crate) fn is_message_of(&self, len: usize) -> bool {
        self.first == Self::with(Kind::Eager, 0).carrying(len).first
    }

    #[inline(always)]
    pub(crate) fn kind(&self) -> Option<Kind> {
        use Kind::*;
        const KINDS: [Kind; Close as usize] = [
            Eager, Offer, Accept, Body, Readable, Read, Withdraw, Want, Credit, Return, Holding,
            Seek, Matched, Unanswered, Put, Get, Data, Atomic, Signal, Notify, Flush, Unpack,
            Reply, Refused, Release, Retired, Ping, Close,
        ];
        KINDS.get(usize::from(self.first as u8).wrapping_sub(1)).copied()
    }

    #[inline(always)]
    pub(crate) fn flags(&self) -> u8 {
        (self.first >> 8) as u8
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        (self.first >> 16) as usize
    }

    #[inline(always)]
    pub(crate) fn to_words(self) -> [u64; 4] {
        [self.first, self.a, self.b, self.c].map(u64::to_le)
    }

    #[inline(always)]
    pub(crate) fn from_words(words: [u64; 4]) -> Self {
        let [first, a, b, c] = words.map(u64::from_le);
        Self { first, a, b, c }
    }
}

/// Two numbers in one field.
#[inline(always)]
pub(crate) fn join(low: u32, high: u32) -> u64 {
    u64::from(low) | u64::from(high) << 32
}

#[inline(always)]
pub(crate) fn split(field: u64) -> (u32, u32) {
    (field as u32, (field >> 32) as u32)
}

/// How the receiver's adapter reaches one slice of a message. It holds on one queue pair only.
/// On shared memory, `rkey` and `lane` are the halves of a token's address, and `generation` is its value.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct SliceKey {
    pub(crate) address: U64,
    pub(crate) rkey: U32,
    pub(crate) lane: U32,
    pub(crate) generation: U32,
}

/// What became of a slice that the receiver was to read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum ReadOutcome {
    Arrived,
    /// Its lane failed, and another should be tried.
    Lost,
    /// The receiver's buffer is not registered, so the bytes should come in frames.
    Declined,
}

impl ReadOutcome {
    pub(crate) fn from_code(code: u8) -> Option<Self> {
        [Self::Arrived, Self::Lost, Self::Declined].get(usize::from(code)).copied()
    }
}

/// The answer to `Unpack`: how the holder of a key reaches its range.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Terms {
    pub(crate) handle: U32,
    pub(crate) len: U64,
    /// The range's address for adapters, or its offset in the memfd. It shows the alignment in any case.
    pub(crate) address: U64,
    /// Where in the memfd the word lies that holds `serial` while the grant is live.
    pub(crate) status: U64,
    pub(crate) serial: U64,
    /// By rail.
    pub(crate) rkeys: [U32; MOST_RAILS],
    /// A bit for each rail whose adapter may read and write the range.
    pub(crate) rails: u8,
    /// A bit for each of those whose adapter runs the region's atomics.
    pub(crate) atomic_rails: u8,
    pub(crate) access: u8,
    pub(crate) flags: u8,
}

impl Terms {
    /// The region's memfd was sent before this answer.
    pub(crate) const MAPPED: u8 = 1;
    /// An adapter, not the CPU, runs the region's atomics.
    pub(crate) const ADAPTER_ATOMICS: u8 = 2;
}

/// Why a peer did not do what it was asked. Code 0 means that it did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    Stale = 1,
    OtherProcess,
    UnknownHandler,
    Withdrawn,
    Unanswered,
    /// The payload says why.
    Limit,
    /// The payload says why.
    Failed,
}

impl Refusal {
    pub(crate) fn from_code(code: u8) -> Option<Self> {
        let known = [
            Self::Stale,
            Self::OtherProcess,
            Self::UnknownHandler,
            Self::Withdrawn,
            Self::Unanswered,
            Self::Limit,
        ];
        let index = usize::from(code).checked_sub(1)?;
        Some(known.get(index).copied().unwrap_or(Self::Failed))
    }

    pub(crate) fn to_error(self, detail: u64, text: &[u8]) -> Error {
        let text = crate::error::printable(text);
        let (kind, text) = match self {
            Self::Stale => (
                ErrorKind::StaleKey,
                "the key is stale: it was revoked, or its region was dropped (ask the owner for a new key)".into(),
            ),
            Self::OtherProcess => (
                ErrorKind::StaleKey,
                "the key was not made by this peer: it comes from another process, or from before a restart (ask the peer for a new key)".into(),
            ),
            Self::UnknownHandler => (
                ErrorKind::UnknownHandler,
                format!("the peer has no handler with id {detail}, and dropped the message (set the handler before accepting connections)"),
            ),
            Self::Withdrawn => (ErrorKind::Cancelled, "the send was cancelled".into()),
            Self::Unanswered => (
                ErrorKind::Rejected,
                format!("the peer's handler {detail} dropped the call without a reply (see the peer's log, or have the handler take the message's responder)"),
            ),
            Self::Limit => (ErrorKind::LimitExceeded, format!("the peer reports: {text}")),
            Self::Failed => (ErrorKind::System, format!("the peer reports: {text}")),
        };
        Error::new(kind, text)
    }
}
