//! What the first frame of a message says of it: an `Eager` frame with all its bytes, or an `Offer`.

use super::frame::{Header, Kind, LONGEST, LONGEST_ACTIVE_HEADER, flag, join, split};
use super::matching::Label;
use super::violation;
use crate::error::Result;

/// Who takes a message. The values are a frame's flags.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    /// A receive.
    Tagged,
    /// The handler whose id is the tag. With an immediate it is a call, and that is the call's id.
    Active,
    /// The call whose id is the immediate.
    Reply,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Heading {
    pub(crate) class: Class,
    pub(crate) tag: u64,
    pub(crate) space: u32,
    pub(crate) immediate: Option<u64>,
}

/// What lets a sender announce a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Allowance {
    /// It is one of the few that may wait without credit.
    Unpaid,
    /// Credit.
    Paid,
    /// It is a reply, which never waits.
    Reply,
    /// It passes messages that are held back, since it fits a pattern with this mask that is sought.
    Sought(u64),
}

/// An `Offer` frame.
#[derive(Debug)]
pub(crate) struct Offer<'a> {
    pub(crate) heading: Heading,
    pub(crate) id: u32,
    pub(crate) len: usize,
    pub(crate) allowance: Allowance,
    /// That of an active message or a reply.
    pub(crate) header: &'a [u8],
}

impl Heading {
    #[inline(always)]
    pub(crate) fn tagged(space: u32, tag: u64, immediate: Option<u64>) -> Self {
        Self { class: Class::Tagged, tag, space, immediate }
    }

    pub(crate) fn active(handler: u16, call: Option<u64>) -> Self {
        Self { class: Class::Active, tag: handler.into(), space: 0, immediate: call }
    }

    pub(crate) fn reply(call: u64) -> Self {
        Self { class: Class::Reply, tag: 0, space: 0, immediate: Some(call) }
    }

    #[inline(always)]
    pub(crate) fn label(&self, source: u64) -> Label {
        Label { tag: self.tag, source, space: self.space }
    }

    /// The id of the call that it makes, if it makes one.
    pub(crate) fn call(&self) -> Option<u64> {
        self.immediate.filter(|_| self.class == Class::Active)
    }

    /// The frame whose payload is a header of `header_len` bytes, and then the message.
    #[inline(always)]
    pub(crate) fn eager(&self, header_len: usize) -> Header {
        let fields = [self.tag, join(self.space, header_len as u32), self.immediate.unwrap_or(0)];
        Header::new(Kind::Eager, fields).flagged(self.flags())
    }

    /// With the length of the header that starts the payload.
    pub(crate) fn of_eager(frame: &Header) -> Result<(Self, usize)> {
        let heading = Self::of(frame, Self::immediate_of_eager(frame))?;
        heading.check_header(split(frame.b).1 as usize, frame.len()).map(|len| (heading, len))
    }

    #[inline(always)]
    pub(crate) fn immediate_of_eager(frame: &Header) -> Option<u64> {
        (frame.flags() & flag::IMMEDIATE != 0).then_some(frame.c)
    }

    fn of(frame: &Header, immediate: Option<u64>) -> Result<Self> {
        let (tag, space) = (frame.a, split(frame.b).0);
        match (frame.flags() & flag::CLASS, u16::try_from(tag), immediate) {
            (0, ..) => Ok(Self::tagged(space, tag, immediate)),
            (1, Ok(handler), call) => Ok(Self::active(handler, call)),
            (2, _, Some(call)) => Ok(Self::reply(call)),
            _ => Err(violation("a message of an unknown class")),
        }
    }

    fn check_header(&self, len: usize, most: usize) -> Result<usize> {
        let longest = if self.class == Class::Tagged { 0 } else { LONGEST_ACTIVE_HEADER };
        if len <= longest.min(most) { Ok(len) } else { Err(violation("an overlong active header")) }
    }

    #[inline(always)]
    fn flags(&self) -> u8 {
        self.class as u8 | if self.immediate.is_some() { flag::IMMEDIATE } else { 0 }
    }
}

impl<'a> Offer<'a> {
    /// The payload is any immediate, any mask and any header, in that order.
    pub(crate) fn to_frame(&self) -> (Header, Vec<u8>) {
        let (flags, mask) = match self.allowance {
            Allowance::Unpaid | Allowance::Reply => (0, None),
            Allowance::Paid => (flag::PAID, None),
            Allowance::Sought(mask) => (flag::SOUGHT, Some(mask)),
        };
        let words = self.heading.immediate.into_iter().chain(mask).flat_map(u64::to_le_bytes);
        let fields = [self.heading.tag, join(self.heading.space, self.id), self.len as u64];
        let frame = Header::new(Kind::Offer, fields).flagged(self.heading.flags() | flags);
        (frame, words.chain(self.header.iter().copied()).collect())
    }

    pub(crate) fn parse(frame: &Header, mut payload: &'a [u8]) -> Result<Self> {
        let mut word = |flag: u8| match payload.split_first_chunk() {
            _ if frame.flags() & flag == 0 => Ok(None),
            Some((word, rest)) => {
                payload = rest;
                Ok(Some(u64::from_le_bytes(*word)))
            }
            None => Err(violation("an offer that is cut short")),
        };
        let (heading, mask) = (Heading::of(frame, word(flag::IMMEDIATE)?)?, word(flag::SOUGHT)?);
        heading.check_header(payload.len(), usize::MAX)?;
        let allowance = match (heading.class, mask) {
            _ if frame.c > LONGEST as u64 => return Err(violation("an offer beyond the limits")),
            (Class::Reply, _) => Allowance::Reply,
            (Class::Tagged, Some(mask)) => Allowance::Sought(mask),
            _ if frame.flags() & flag::PAID != 0 => Allowance::Paid,
            _ => Allowance::Unpaid,
        };
        let (id, len) = (split(frame.b).1, frame.c as usize);
        Ok(Self { heading, id, len, allowance, header: payload })
    }
}
