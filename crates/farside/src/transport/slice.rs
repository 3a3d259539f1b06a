//! Slices of transfers that a link carries out without frames, and what comes of them.

use crate::memory::shared::{Span, SpanMut};
use crate::protocol::frame::{SliceKey, Terms};

/// The start of what is left of a transfer. The link decides how much of it to take.
///
/// What it takes must stay valid, with its registry, until the slice has ended or the link is stopped.
#[derive(Clone, Copy)]
pub(crate) struct Slice<'a> {
    /// A small number that no other slice in flight has.
    pub(crate) id: u32,
    pub(crate) action: Action<'a>,
    pub(crate) local: Span<'static>,
    /// The length of the whole transfer, and the bytes of all that wait for this link.
    pub(crate) total: usize,
    pub(crate) backlog: usize,
}

#[derive(Clone, Copy)]
pub(crate) enum Action<'a> {
    Write(Place<'a>),
    /// With the local bytes again, for writing.
    Read(Place<'a>, SpanMut<'static>),
    /// An add, or with the expected value a compare-and-swap.
    Atomic(Place<'a>, u64, Option<u64>),
    /// Shows that earlier writes have landed.
    Probe,
    /// Lets the peer read the bytes. It may take any time over those of an `early` slice.
    Expose {
        early: bool,
    },
    /// Reads all that the peer has exposed under this key.
    Fetch(SliceKey, SpanMut<'static>),
}

/// An offset in a range that the peer has granted.
#[derive(Clone, Copy)]
pub(crate) struct Place<'a> {
    pub(crate) terms: &'a Terms,
    pub(crate) offset: usize,
}

/// What a link did with a slice.
pub(crate) enum Taken {
    /// It started this many bytes, and a [`SliceEvent`] will follow.
    Started(usize),
    /// It copied this many bytes, and needs them no longer.
    Copied(usize),
    /// Nothing, for lack of room.
    Busy,
    /// Nothing: the bytes must go in frames.
    Unable,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum SliceEvent {
    /// The peer may read the slice, until the exposure is ended. Then `Done` follows.
    Exposed(SliceKey),
    /// With an atomic's old value.
    Done(u64),
    /// Its lane failed, and no packet of it can land any more.
    Lost,
    /// Its memory could not be registered.
    Unregistered,
    /// Its lane failed after an atomic had been posted.
    Uncertain,
}

/// What it takes to be sure that the puts which a link made itself have landed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Unflushed {
    #[default]
    Nothing,
    /// A probe.
    Writes,
    /// A flush that the peer answers.
    Frames,
}
