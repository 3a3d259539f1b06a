//! The direct path for calls on one host: one round of the segment, with no schedule.
//!
//! It takes short calls in any form, and an alltoallv of any length, which `exchange` may give more
//! rounds. It is inlined into each typed call, where the kind, type and operator are constants. While
//! ranks keep pace it makes no allocation or system call, and a call of up to 56 bytes costs one
//! cache line handed over. It writes and reads just what `algorithm::slots` would, so other ranks
//! may make the same call by a schedule.

mod exchange;
mod short;

use std::time::Instant;

pub(super) use exchange::Exchange;
pub(crate) use exchange::Pair;
pub(crate) use short::Block;
use short::{Equal, Layout};
pub(super) use short::{Lists, Short};

use super::algorithm::slice_position;
use super::arithmetic::kernel_for;
use super::call::Buffers;
use super::queue::Communicator;
use super::schedule::INLINE;
use super::segment::{Awaited, Segment};
use crate::config::algorithms::Kind;
use crate::memory::shared::{Span, SpanMut};
use crate::memory::store_policy::StorePolicy;
use crate::worker::wait::{Pace, watch_until};

/// How long to wait for another rank.
#[derive(Clone, Copy)]
pub(super) enum Patience {
    None,
    /// For so many looks at its slot.
    Looks(u32),
    /// Until it would be time to sleep, or to call the team's hook.
    Awake,
}

/// Why a call has not ended. It goes on from there when it is advanced again.
#[derive(Clone, Copy)]
pub(super) enum Stop {
    Late(Awaited),
    /// Its time is up.
    Turn,
    /// `member` has `sent` bytes for this rank, which expects another number.
    Differs {
        member: usize,
        sent: usize,
        expected: usize,
    },
}

/// The first round of a call.
#[derive(Clone, Copy)]
pub(super) struct Round<'a> {
    pub comm: &'a Communicator,
    pub segment: &'a Segment,
    pub stores: &'a StorePolicy,
    pub round: u64,
    pub digest: u64,
    pub patience: Patience,
    /// When a call of many rounds must pause.
    pub end: Option<Instant>,
}

/// How far a call has come. It starts at 0, and is 1 once the rank has posted its first round.
pub(super) type Stage = usize;

impl Round<'_> {
    /// Takes a call from `stage` as far as it goes. At its end, says how many rounds it took.
    #[inline(always)]
    pub fn advance(
        self,
        short: Short,
        lists: Option<Lists>,
        buffers: Buffers,
        stage: &mut Stage,
        exchange: &mut Exchange,
    ) -> Result<u64, Stop> {
        if let Some(lists) = lists {
            let mut reached = *stage;
            let advanced = self.advance_varied(short, lists, buffers, &mut reached, exchange);
            *stage = reached;
            return advanced;
        }
        self.advance_equal(short, buffers, stage).map_err(Stop::Late)?;
        self.segment.release(self.round + 1);
        Ok(1)
    }

    #[inline(always)]
    fn advance_equal(
        &self,
        short: Short,
        buffers: Buffers,
        stage: &mut Stage,
    ) -> Result<(), Awaited> {
        let (Short { kind, reduction, .. }, root, len) = (short, short.root(), short.len());
        let Buffers { input, output, in_place } = buffers;
        let (me, members, layout) = (self.segment.me, self.segment.members, Equal(len));
        match kind {
            Kind::Broadcast if me == root => {
                self.post_copy(stage, input)?;
                if !in_place {
                    output.copy_from(input);
                }
            }
            Kind::Broadcast => {
                self.segment.prefetch(self.round + 1, len, self.stores);
                self.expect(root)?;
                output.copy_from(self.slot(root, len));
            }
            Kind::Reduce if me != root => self.post_copy(stage, input)?,
            Kind::Reduce | Kind::Allreduce => {
                // In place, the first two members' data has overwritten a later member's by its turn.
                let own = (me < 2 || !in_place).then_some(input);
                if kind == Kind::Allreduce || own.is_none() {
                    self.post_copy(stage, input)?;
                }
                let kernel = reduction.map(|(element, op)| kernel_for(element, op));
                self.expect_all()?;
                if let Some(kernel) = kernel {
                    kernel.combine(output, self.operand(0, own, len), self.operand(1, own, len));
                    for member in 2..members {
                        kernel.combine(output, output.readable(), self.operand(member, own, len));
                    }
                }
            }
            Kind::ReduceScatter => {
                self.post_slices(stage, input, len)?;
                self.expect_all()?;
                let mut own = layout.block(me).of(input);
                let to = if in_place { layout.block(me).of(output) } else { output };
                if let Some(kernel) = reduction.map(|(element, op)| kernel_for(element, op)) {
                    for member in (me + 1..members).chain(0..me) {
                        kernel.combine(to, own, self.slice(member, len));
                        own = to.readable();
                    }
                }
            }
            Kind::Gather | Kind::Allgather => self.gather(short, layout, buffers, stage)?,
            Kind::Scatter => self.scatter(short, layout, buffers, stage)?,
            Kind::Alltoall => {
                self.post_slices(stage, input, len)?;
                if !in_place {
                    layout.block(me).of(output).copy_from(input.skip(me * len));
                }
                self.expect_all()?;
                for (member, block) in layout.others(me, members) {
                    block.of(output).copy_from(self.slice(member, len));
                }
            }
            _ => {
                if self.claim(*stage, 0)?.is_some() {
                    self.publish(stage, 0);
                }
                self.expect_all()?;
            }
        }
        Ok(())
    }

    #[inline(never)]
    fn advance_varied(
        self,
        short: Short,
        lists: Lists,
        buffers: Buffers,
        stage: &mut Stage,
        exchange: &mut Exchange,
    ) -> Result<u64, Stop> {
        match short.kind {
            Kind::Alltoall => {
                if *stage == 0 {
                    let blocks = lists.input().blocks().zip(lists.output().blocks());
                    exchange.begin(blocks.map(|(sent, received)| Pair { sent, received }));
                }
                return exchange.advance(&self, buffers.input, buffers.output, stage);
            }
            Kind::Scatter => self.scatter(short, lists.input(), buffers, stage),
            _ => self.gather(short, lists.output(), buffers, stage),
        }
        .map_err(Stop::Late)?;
        self.segment.release(self.round + 1);
        Ok(1)
    }

    /// To the root, or to all.
    #[inline(always)]
    fn gather(
        &self,
        short: Short,
        layout: impl Layout,
        Buffers { input, output, in_place }: Buffers,
        stage: &mut Stage,
    ) -> Result<(), Awaited> {
        let (me, kind, root) = (self.segment.me, short.kind, short.root());
        if kind == Kind::Gather && me != root {
            return self.post_copy(stage, input);
        }
        let own = layout.block(me).of(output);
        if kind == Kind::Allgather {
            self.post_copy(stage, if in_place { own.readable() } else { input })?;
        }
        if !in_place {
            own.copy_from(input);
        }
        self.expect_all()?;
        for (member, block) in layout.others(me, self.segment.members) {
            block.of(output).copy_from(self.slot(member, block.len));
        }
        Ok(())
    }

    #[inline(always)]
    fn scatter(
        &self,
        short: Short,
        layout: impl Layout,
        Buffers { input, output, in_place }: Buffers,
        stage: &mut Stage,
    ) -> Result<(), Awaited> {
        let (me, members) = (self.segment.me, self.segment.members);
        let (root, stride) = (short.root(), short.len());
        if me != root {
            self.expect(root)?;
            output.copy_from(self.slice(root, stride));
            return Ok(());
        }
        if let Some(slot) = self.claim(*stage, stride * (members - 1))? {
            for (member, block) in layout.others(me, members) {
                self.stores.copy(slot.skip(slice_position(me, member) * stride), block.of(input));
            }
            self.publish(stage, stride * (members - 1));
        }
        if !in_place {
            output.copy_from(layout.block(me).of(input));
        }
        Ok(())
    }

    #[inline(always)]
    fn slot(&self, member: usize, len: usize) -> Span<'_> {
        self.segment.slot(member, self.round, len <= INLINE).first(len).readable()
    }

    /// What `member` has posted for this rank, among slices of `stride` bytes.
    #[inline(always)]
    fn slice(&self, member: usize, stride: usize) -> Span<'_> {
        let slot = self.slot(member, stride * (self.segment.members - 1));
        slot.skip(slice_position(member, self.segment.me) * stride).first(stride)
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
    fn post_copy(&self, stage: &mut Stage, data: Span<'_>) -> Result<(), Awaited> {
        if let Some(slot) = self.claim(*stage, data.len())? {
            self.stores.copy(slot, data);
            self.publish(stage, data.len());
        }
        Ok(())
    }

    /// Posts the blocks of `len` bytes that are for the others.
    #[inline(always)]
    fn post_slices(&self, stage: &mut Stage, input: Span<'_>, len: usize) -> Result<(), Awaited> {
        let (own, posted) = (self.segment.me * len, (self.segment.members - 1) * len);
        if let Some(slot) = self.claim(*stage, posted)? {
            for (at, part) in [(0, input.first(own)), (own, input.skip(own + len))] {
                if !part.is_empty() {
                    self.stores.copy(slot.skip(at), part);
                }
            }
            self.publish(stage, posted);
        }
        Ok(())
    }

    /// The rank's slot for `len` bytes, unless it has posted already.
    #[inline(always)]
    fn claim(&self, stage: Stage, len: usize) -> Result<Option<SpanMut<'_>>, Awaited> {
        if stage > 0 {
            return Ok(None);
        }
        let (round, inline) = (self.round, len <= INLINE);
        self.wait(Awaited::Room { round, inline })?;
        Ok(Some(self.segment.slot(self.segment.me, round, inline)))
    }

    #[inline(always)]
    fn publish(&self, stage: &mut Stage, len: usize) {
        self.segment.publish(self.round, self.digest);
        self.segment.prefetch(self.round + 1, len, self.stores);
        *stage = 1;
    }

    #[inline(always)]
    fn expect(&self, member: usize) -> Result<(), Awaited> {
        self.wait(Awaited::Flag { member, round: self.round, digest: self.digest })
    }

    #[inline(always)]
    fn expect_all(&self) -> Result<(), Awaited> {
        for member in others(self.segment.me, self.segment.members) {
            self.expect(member)?;
        }
        self.segment.all_have_begun(self.round);
        Ok(())
    }

    #[inline(always)]
    fn wait(&self, awaited: Awaited) -> Result<(), Awaited> {
        let is_ready = self.segment.is_ready(awaited)
            || match self.patience {
                Patience::None => false,
                Patience::Looks(looks) => self.segment.spin(awaited, looks),
                Patience::Awake => wait_awake(self.comm, self.segment, awaited),
            };
        if is_ready { Ok(()) } else { Err(awaited) }
    }
}

#[inline(always)]
fn others(me: usize, members: usize) -> impl Iterator<Item = usize> {
    (0..members - 1).map(move |index| index + usize::from(index >= me))
}

#[inline(never)]
fn wait_awake(comm: &Communicator, segment: &Segment, awaited: Awaited) -> bool {
    let is_ready = || segment.is_ready(awaited);
    segment.spin(awaited, comm.quick_looks())
        || comm.hook.get().is_none()
            && watch_until(&comm.worker.0, &mut Pace::until(None), is_ready, |_| false)
}
