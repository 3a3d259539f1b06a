//! Finds the bytes that a schedule's extents name, and copies and reduces them.

use super::ON_BOARD;
use crate::collective::board::Board;
use crate::collective::call::Buffers;
use crate::collective::operator::sealed::Custom;
use crate::collective::schedule::{Area, Extent, Step};
use crate::memory::bulk;
use crate::memory::fold;
use crate::memory::reduce::Kernel;
use crate::memory::shared::{Span, SpanMut};
use crate::memory::weave::Strand;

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
    pub board: Option<&'a Board>,
}

impl<'a> Memory<'a> {
    #[inline(always)]
    pub fn board(&self) -> &'a Board {
        self.board.expect(ON_BOARD)
    }

    #[inline(always)]
    pub fn copy(&self, to: Extent, from: Extent, stream: bool) {
        let source = self.source(from);
        match (to.area, from.area) {
            _ if self.is_folded(to) => fold::write(self.whole_slot(to), source),
            (Area::Slot { .. }, _) => self.board().fill(self.target(to), source),
            _ if stream => bulk::stream(self.target(to), source),
            (_, Area::Slot { .. }) => self.board().drain(self.target(to), source),
            _ => self.target(to).copy_from(source),
        }
    }

    /// With a `tile`, the results go around the caches.
    #[inline(always)]
    pub fn reduce(
        &self,
        kernel: Kernel,
        to: Extent,
        mut operands: [Extent; 2],
        tile: Option<SpanMut<'_>>,
    ) {
        // Kernels are commutative bit for bit.
        if self.is_folded(operands[0]) {
            operands.reverse();
        }
        let (to, left, right) = (self.target(to), self.source(operands[0]), operands[1]);
        match tile {
            _ if self.is_folded(right) => {
                kernel.combine_folded(to, left, self.whole_slot(right).readable())
            }
            Some(tile) => kernel.combine_streaming(to, left, self.source(right), tile),
            None => kernel.combine(to, left, self.source(right)),
        }
    }

    pub fn reduce_with(&self, function: &dyn Custom, to: Extent, operands: [Extent; 2]) {
        let (to, mut spans) = (self.target(to), operands.map(|operand| self.source(operand)));
        let Some(folded) = operands.iter().position(|operand| self.is_folded(*operand)) else {
            return function.combine(to, spans[0], spans[1]);
        };
        let plain = spans[1 - folded];
        fold::read(self.whole_slot(operands[folded]).readable(), to.len(), |at, strip| {
            (spans[folded], spans[1 - folded]) = (strip, plain.skip(at));
            function.combine(to.skip(at), spans[0], spans[1]);
        });
    }

    /// Makes the copies at once. False if they are better made in turn.
    pub fn weave(&self, copies: &[Step]) -> bool {
        let strand = |step: &Step| match *step {
            Step::Copy { to, from, stream } => {
                Strand { to: self.target(to), from: self.source(from), stream }
            }
            _ => unreachable!("only copies are woven"),
        };
        let board = self.board();
        match copies {
            [first, post] => board.weave([first, post].map(strand)),
            [first, second, post] => board.weave([first, second, post].map(strand)),
            _ => false,
        }
    }

    #[inline(always)]
    fn source(&self, extent: Extent) -> Span<'a> {
        match extent.area {
            Area::Slot { .. } => self.target(extent).readable(),
            _ => self.private.source(extent),
        }
    }

    #[inline(always)]
    pub fn target(&self, extent: Extent) -> SpanMut<'a> {
        match extent.area {
            Area::Slot { .. } => self.whole_slot(extent).skip(extent.offset).first(extent.len),
            _ => self.private.target(extent),
        }
    }

    #[inline(always)]
    fn whole_slot(&self, extent: Extent) -> SpanMut<'a> {
        let Area::Slot { member, round, inline } = extent.area else { return Span::EMPTY };
        let board = self.board();
        board.slot(member.into(), board.round + u64::from(round), inline)
    }

    /// Such an extent is all that its slot holds. It is the target of a copy, or one operand of a reduction.
    #[inline(always)]
    fn is_folded(&self, extent: Extent) -> bool {
        matches!(extent.area, Area::Slot { .. }) && self.board().is_folded()
    }
}
