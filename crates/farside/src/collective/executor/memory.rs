//! Finds the bytes that a schedule's extents name, and copies and reduces them.

use crate::collective::call::Buffers;
use crate::collective::schedule::{Area, Extent};
use crate::collective::segment::Segment;
use crate::memory::bulk;
use crate::memory::interleave::Move;
use crate::memory::shared::{Span, SpanMut};
use crate::memory::store_policy::StorePolicy;

/// The memory of a call that no other rank can reach.
#[derive(Clone, Copy)]
pub(super) struct Private {
    pub buffers: Buffers<'static>,
    pub scratch: SpanMut<'static>,
}

impl Private {
    #[inline(always)]
    pub fn source(self, extent: Extent) -> Span<'static> {
        match extent.area {
            Area::Input => self.buffers.input.skip(extent.offset).first(extent.len),
            _ => self.target(extent).readable(),
        }
    }

    /// No schedule writes its input or transfers a slot, so those give no bytes.
    #[inline(always)]
    pub fn target(self, extent: Extent) -> SpanMut<'static> {
        let whole = match extent.area {
            Area::Output => self.buffers.output,
            Area::Scratch => self.scratch,
            Area::Input | Area::Slot { .. } => Span::EMPTY,
        };
        whole.skip(extent.offset).first(extent.len)
    }
}

/// All that a call's steps can name.
pub(super) struct Memory<'a> {
    pub private: Private,
    pub segment: Option<&'a Segment>,
    pub stores: &'a StorePolicy,
    /// The call's first round.
    pub first: u64,
}

impl<'a> Memory<'a> {
    #[inline(always)]
    pub fn segment(&self) -> &'a Segment {
        self.segment.expect(super::HAS_SEGMENT)
    }

    /// The segment's number for a round of the call.
    #[inline(always)]
    pub fn round(&self, round: u32) -> u64 {
        self.first + u64::from(round)
    }

    #[inline(always)]
    pub fn copy(&self, to: Extent, from: Extent, stream: bool) {
        let (target, source) = (self.target(to), self.source(from));
        match to.area {
            Area::Slot { .. } => self.stores.copy(target, source),
            _ if stream => bulk::stream(target, source),
            _ => self.stores.copy_out(target, source),
        }
    }

    /// Makes `count` copies at once, of which the last fills a slot. False if they are better made in turn.
    pub fn interleave(&self, count: usize, nth: impl Fn(usize) -> (Extent, Extent, bool)) -> bool {
        let copy =
            |(to, from, stream)| Move { to: self.target(to), from: self.source(from), stream };
        match count {
            2 => self.stores.interleave([1, 2].map(&nth).map(copy)),
            3 => self.stores.interleave([1, 2, 3].map(&nth).map(copy)),
            _ => false,
        }
    }

    #[inline(always)]
    pub fn source(&self, extent: Extent) -> Span<'a> {
        match extent.area {
            Area::Slot { .. } => self.target(extent).readable(),
            _ => self.private.source(extent),
        }
    }

    #[inline(always)]
    pub fn target(&self, extent: Extent) -> SpanMut<'a> {
        let Area::Slot { member, round, inline } = extent.area else {
            return self.private.target(extent);
        };
        let slot = self.segment().slot(member.into(), self.round(round), inline);
        slot.skip(extent.offset).first(extent.len)
    }
}
