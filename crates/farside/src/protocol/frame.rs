//! Frames: a fixed header and a payload, the same on every transport. All numbers are little-endian.
//!
//! A link delivers frames in order. Requests are answered in order too, so replies carry no ids.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{Error, ErrorKind};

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
/// Messages that a sender may have announced, and not yet had accepted.
pub(crate) const MOST_OFFERS: usize = 1 << 17;

/// What a frame is, and what its fields `a`, `b` and `c` mean.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// A whole message: tag, space, length of the active header that starts the payload.
    Eager = 1,
    /// A message's announcement: tag, space, length. The payload is an [`Offer`] and any active header.
    Offer,
    /// The answer to an offer: its id, and how many bytes to send. The flags hold a [`Refusal`].
    Accept,
    /// The bytes of the oldest accepted offer.
    Data,
    /// Asks the receiver to forget an offer that it has not accepted: the id.
    Withdraw,
    /// Asks for credit: the cost of the message that waits for it.
    Want,
    /// More credit: the amount.
    Credit,
    /// Credit that an idle sender gives back: the amount.
    Return,
    /// Handle, offset.
    Put,
    /// Handle, offset, length. Answered with the bytes.
    Get,
    /// Handle, offset, operand. The payload is a compare-and-swap's expected value.
    Atomic,
    /// Handle, offset, operand.
    Signal,
    /// A mapped signal was given while the owner slept: handle.
    Notify,
    /// Answered once everything before it is done.
    Flush,
    /// The payload is a key. Answered with [`Terms`].
    Unpack,
    /// The answer to the oldest request: an atomic's old value. The flags hold a [`Refusal`].
    Reply,
    /// Something that has no reply was refused: a detail. The flags hold a [`Refusal`].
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
    /// `Eager`, `Offer`: the tag is a handler's id.
    pub(crate) const ACTIVE: u8 = 1;
    /// `Credit`: it answers a `Want`.
    pub(crate) const ANSWER: u8 = 1;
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
            Eager, Offer, Accept, Data, Withdraw, Want, Credit, Return, Put, Get, Atomic, Signal,
            Notify, Flush, Unpack, Reply, Refused, Release, Retired, Ping, Close,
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

    pub(crate) fn expects_reply(&self) -> bool {
        match self.kind() {
            Some(Kind::Get | Kind::Flush | Kind::Unpack) => true,
            Some(Kind::Atomic) => self.flags() & flag::FETCH != 0,
            _ => false,
        }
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

/// The start of an `Offer` frame's payload.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Offer {
    pub(crate) id: U32,
    pub(crate) rkey: U32,
    /// Where the receiver may read the message itself, or 0.
    pub(crate) address: U64,
}

/// The answer to `Unpack`: how the holder of a key reaches its range.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Terms {
    pub(crate) handle: U64,
    pub(crate) len: U64,
    /// The range's address for the adapter, or its offset in the memfd. It shows the alignment in any case.
    pub(crate) address: U64,
    /// Where in the memfd the word lies that holds `serial` while the grant is live.
    pub(crate) status: U64,
    pub(crate) serial: U64,
    pub(crate) rkey: U32,
    pub(crate) access: u8,
    pub(crate) flags: u8,
}

impl Terms {
    /// The region's memfd was sent before this answer.
    pub(crate) const MAPPED: u8 = 1;
    /// The adapter may read and write the range.
    pub(crate) const NATIVE: u8 = 2;
    /// An adapter, not the CPU, runs the region's atomics.
    pub(crate) const ADAPTER_ATOMICS: u8 = 4;
    /// That adapter is the one at the end of this link.
    pub(crate) const NATIVE_ATOMICS: u8 = 8;
}

/// Why a peer did not do what it was asked. Code 0 means that it did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    Stale = 1,
    OtherProcess,
    UnknownHandler,
    Withdrawn,
    /// The payload says why.
    Limit,
    /// The payload says why.
    Failed,
}

impl Refusal {
    pub(crate) fn from_code(code: u8) -> Option<Self> {
        let known =
            [Self::Stale, Self::OtherProcess, Self::UnknownHandler, Self::Withdrawn, Self::Limit];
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
            Self::Limit => (ErrorKind::LimitExceeded, format!("the peer reports: {text}")),
            Self::Failed => (ErrorKind::System, format!("the peer reports: {text}")),
        };
        Error::new(kind, text)
    }
}
