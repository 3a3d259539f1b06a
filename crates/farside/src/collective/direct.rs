//! The short cut for small blocking calls on one host: one round of the segment, with no schedule.
//!
//! It is inlined into each typed call, where the kind, type and operator are constants. While
//! ranks keep pace it makes no allocation or system call, and a call of up to 56
//! bytes costs one cache line handed over. It writes and reads just what `algorithm::slots` would,
//! so other ranks may make the same call in any form, and a call that would have to sleep can start
//! again as a schedule.

use super::algorithm::slice_position;
use super::arithmetic::kernel_for;
use super::call::{Buffers, Recipe};
use super::element::ElementType;
use super::operator::Op;
use super::schedule::INLINE;
use super::segment::{Awaited, Segment};
use super::signature::Signature;
use super::tuning::{DIRECT, reduces_flat};
use crate::config::algorithms::Kind;
use crate::memory::shared::Span;
use crate::memory::store_policy::StorePolicy;
use crate::worker::wait::{Pace, watch_until};
use crate::worker::{Shared, WorkerInner};

/// A call that the short cut takes. It is copied out of the recipe before the team is locked, since
/// the compiler forgets at a lock what it knew of memory.
#[derive(Clone, Copy)]
pub(super) struct Short {
    pub signature: Signature,
    kind: Kind,
    root: usize,
    reduction: Option<(ElementType, Op)>,
    /// The bytes of a block.
    len: usize,
}

impl Short {
    #[inline(always)]
    pub fn of(recipe: &Recipe, buffers: &Buffers, rank: usize, size: usize) -> Option<Self> {
        let len = block_len(recipe, buffers, rank, size)?;
        let (kind, root, reduction) = (recipe.kind, recipe.root, recipe.element.zip(recipe.op()));
        Some(Self { signature: recipe.signature_for(len), kind, root, reduction, len })
    }
}

/// The bytes of a block, if the call is valid and one that the short cut takes.
#[inline(always)]
fn block_len(recipe: &Recipe, buffers: &Buffers, rank: usize, size: usize) -> Option<usize> {
    let (input, output, in_place) = (buffers.input.len(), buffers.output.len(), buffers.in_place);
    if recipe.counts.is_some() || recipe.unit == 0 || recipe.unit > INLINE {
        return None;
    }
    let (len, fits) = match recipe.kind {
        Kind::Barrier => (0, true),
        Kind::Broadcast => (output, recipe.root < size && (input == output || rank != recipe.root)),
        Kind::Allreduce => {
            let (op, element) = recipe.op().zip(recipe.element)?;
            let valid = op != Op::Average && (op.takes_floats() || !element.is_float());
            (input, valid && input == output && reduces_flat(size, input))
        }
        Kind::Allgather if !in_place => (input, input.checked_mul(size) == Some(output)),
        Kind::Allgather | Kind::Alltoall => {
            let len = input / size;
            (len, input == output && len * size == input && input <= DIRECT)
        }
        _ => return None,
    };
    (fits && len <= DIRECT && len.is_multiple_of(recipe.unit)).then_some(len)
}

/// One call's round.
pub(super) struct Round<'a> {
    pub worker: &'a WorkerInner<Shared>,
    pub segment: &'a Segment,
    pub stores: &'a StorePolicy,
    pub round: u64,
    pub digest: u64,
}

impl Round<'_> {
    /// `None` if another rank is late. Nothing that the call reads has been overwritten then.
    #[inline(always)]
    pub fn run(self, short: Short, buffers: Buffers) -> Option<()> {
        let Short { kind, root, reduction, len, .. } = short;
        let Buffers { input, output, in_place } = buffers;
        let (me, members) = (self.segment.me, self.segment.members);
        let block = |member: usize| output.skip(member * len).first(len);
        match kind {
            Kind::Broadcast if me == root => {
                self.post(&[input])?;
                if !in_place {
                    output.copy_from(input);
                }
            }
            Kind::Broadcast => {
                self.segment.prefetch(self.round + 1, len, self.stores);
                self.expect(root)?;
                output.copy_from(self.slot(root, len));
            }
            Kind::Allreduce => {
                self.post(&[input])?;
                let kernel = reduction.map(|(element, op)| kernel_for(element, op));
                self.expect_all()?;
                // In place, the first two members' data has overwritten a later member's by its turn.
                let own = (me < 2 || !in_place).then_some(input);
                if let Some(kernel) = kernel {
                    kernel.combine(output, self.operand(0, own, len), self.operand(1, own, len));
                    for member in 2..members {
                        kernel.combine(output, output.readable(), self.operand(member, own, len));
                    }
                }
            }
            Kind::Allgather => {
                let input = if in_place { block(me).readable() } else { input };
                self.post(&[input])?;
                if !in_place {
                    block(me).copy_from(input);
                }
                self.expect_all()?;
                for member in self.others() {
                    block(member).copy_from(self.slot(member, len));
                }
            }
            Kind::Alltoall => {
                let posted = len * (members - 1);
                self.post(&[input.first(me * len), input.skip((me + 1) * len)])?;
                if !in_place {
                    block(me).copy_from(input.skip(me * len));
                }
                self.expect_all()?;
                for member in self.others() {
                    block(member).copy_from(
                        self.slot(member, posted).skip(slice_position(member, me) * len),
                    );
                }
            }
            _ => {
                self.post(&[])?;
                self.expect_all()?;
            }
        }
        self.segment.release(self.round + 1);
        Some(())
    }

    #[inline(always)]
    fn others(&self) -> impl Iterator<Item = usize> + use<> {
        let me = self.segment.me;
        (0..self.segment.members - 1).map(move |index| index + usize::from(index >= me))
    }

    #[inline(always)]
    fn slot(&self, member: usize, len: usize) -> Span<'_> {
        self.segment.slot(member, self.round, len <= INLINE).first(len).readable()
    }

    /// What `member` gives to a reduction. `own` saves the rank reading its own slot.
    #[inline(always)]
    fn operand<'a>(&'a self, member: usize, own: Option<Span<'a>>, len: usize) -> Span<'a> {
        match own {
            Some(own) if member == self.segment.me => own,
            _ => self.slot(member, len),
        }
    }

    #[inline(always)]
    fn post(&self, parts: &[Span<'_>]) -> Option<()> {
        let len = parts.iter().map(|part| part.len()).sum();
        let (round, inline) = (self.round, len <= INLINE);
        self.wait(Awaited::Room { round, inline })?;
        let mut rest = self.segment.slot(self.segment.me, round, inline);
        for &part in parts.iter().filter(|part| !part.is_empty()) {
            self.stores.copy(rest, part);
            rest = rest.skip(part.len());
        }
        self.segment.publish(round, self.digest);
        self.segment.prefetch(self.round + 1, len, self.stores);
        Some(())
    }

    #[inline(always)]
    fn expect(&self, member: usize) -> Option<()> {
        self.wait(Awaited::Flag { member, round: self.round, digest: self.digest })
    }

    #[inline(always)]
    fn expect_all(&self) -> Option<()> {
        for member in self.others() {
            self.expect(member)?;
        }
        self.segment.all_have_begun(self.round);
        Some(())
    }

    #[inline(always)]
    fn wait(&self, awaited: Awaited) -> Option<()> {
        (self.segment.is_ready(awaited) || wait_awake(self.worker, self.segment, awaited))
            .then_some(())
    }
}

#[inline(never)]
fn wait_awake(worker: &WorkerInner<Shared>, segment: &Segment, awaited: Awaited) -> bool {
    segment.spin(awaited, worker.quick_looks())
        || watch_until(worker, &mut Pace::until(None), || segment.is_ready(awaited), |_| false)
}
