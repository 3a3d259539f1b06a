//! The short cut for small blocking calls on one host: one round of the board, with no schedule.
//!
//! It is inlined into each typed call, where the kind, type and operator are constants. While
//! ranks keep pace it makes no allocation or system call, and a call of up to 56
//! bytes costs one cache line handed over. It writes and reads just what `algorithm::slots` would,
//! so other ranks may make the same call in any form.

use super::algorithm::slice_position;
use super::arithmetic::kernel_for;
use super::board::{Awaited, Board};
use super::call::{Buffers, Recipe};
use super::pair::Venue;
use super::patience::{Patience, Stall};
use super::schedule::INLINE;
use super::shape::Kind;
use super::state::Facts;
use super::tuning::{DIRECT, reduces_flat};
use crate::Result;
use crate::memory::shared::Span;

/// The bytes of a block, if the call is valid and one that the short cut takes.
#[inline(always)]
pub(super) fn block_len(
    recipe: &Recipe,
    buffers: &Buffers,
    rank: usize,
    size: usize,
) -> Option<usize> {
    let (input, output, in_place) = (buffers.input.len(), buffers.output.len(), buffers.in_place);
    if recipe.counts.is_some() || recipe.unit == 0 || recipe.unit > INLINE {
        return None;
    }
    let (len, fits) = match recipe.kind {
        Kind::Barrier => (0, true),
        Kind::Broadcast => (output, recipe.root < size && (input == output || rank != recipe.root)),
        Kind::Allreduce => {
            let (op, element) = recipe.op().zip(recipe.element)?;
            let valid = op != super::Op::Average && (op.takes_floats() || !element.is_float());
            (input, valid && input == output && reduces_flat(size, input))
        }
        Kind::Allgather if !in_place => (input, input.checked_mul(size) == Some(output)),
        Kind::Allgather | Kind::Alltoall => {
            let len = if size == 2 { input / 2 } else { input / size };
            (len, input == output && len * size == input && input <= DIRECT)
        }
        _ => return None,
    };
    (fits && len <= DIRECT && len.is_multiple_of(recipe.unit)).then_some(len)
}

/// One call's round.
pub(super) struct Round<'a> {
    pub facts: &'a Facts,
    pub board: &'a mut Board,
    pub call: u64,
    pub digest: u64,
}

impl Round<'_> {
    /// `len` is what [`block_len`] gave.
    #[inline(always)]
    pub fn run(mut self, recipe: &Recipe, buffers: Buffers, len: usize) -> Result<()> {
        let Buffers { input, output, in_place } = buffers;
        let (me, members) = (self.board.me, self.board.members);
        let block = |member: usize| output.skip(member * len).first(len);
        self.board.begin(Venue::of(recipe.kind, recipe.root, len, members));
        match recipe.kind {
            Kind::Broadcast if me == recipe.root => {
                self.post(&[input])?;
                if !in_place {
                    output.copy_from(input);
                }
            }
            Kind::Broadcast => {
                self.board.prefetch_next(len);
                self.expect(recipe.root)?;
                output.copy_from(self.slot(recipe.root, len));
            }
            Kind::Allreduce => {
                self.post(&[input])?;
                let kernel =
                    recipe.element.zip(recipe.op()).map(|(element, op)| kernel_for(element, op));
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
        self.board.round += 1;
        self.board.release(self.board.round);
        Ok(())
    }

    #[inline(always)]
    fn others(&self) -> impl Iterator<Item = usize> + use<> {
        let me = self.board.me;
        (0..self.board.members - 1).map(move |index| index + usize::from(index >= me))
    }

    #[inline(always)]
    fn slot(&self, member: usize, len: usize) -> Span<'_> {
        self.board.slot(member, self.board.round, len <= INLINE).first(len).readable()
    }

    /// What `member` gives to a reduction. `own` saves the rank reading its own slot.
    #[inline(always)]
    fn operand<'a>(&'a self, member: usize, own: Option<Span<'a>>, len: usize) -> Span<'a> {
        match own {
            Some(own) if member == self.board.me => own,
            _ => self.slot(member, len),
        }
    }

    #[inline(always)]
    fn post(&mut self, parts: &[Span<'_>]) -> Result<()> {
        let len = parts.iter().map(|part| part.len()).sum();
        let (round, inline) = (self.board.round, len <= INLINE);
        self.wait(Awaited::Room { round, inline })?;
        let mut rest = self.board.slot(self.board.me, round, inline);
        for &part in parts.iter().filter(|part| !part.is_empty()) {
            self.board.fill(rest, part);
            rest = rest.skip(part.len());
        }
        self.board.publish(round, self.digest);
        self.board.prefetch_next(len);
        Ok(())
    }

    #[inline(always)]
    fn expect(&mut self, member: usize) -> Result<()> {
        self.wait(Awaited::Flag { member, round: self.board.round, digest: self.digest })
    }

    #[inline(always)]
    fn expect_all(&mut self) -> Result<()> {
        for member in self.others() {
            self.expect(member)?;
        }
        self.board.all_have_begun();
        Ok(())
    }

    #[inline(always)]
    fn wait(&mut self, awaited: Awaited) -> Result<()> {
        if self.board.spin(awaited) {
            Ok(())
        } else {
            wait_long(self.facts, self.board, self.call, awaited)
        }
    }
}

#[cold]
fn wait_long(facts: &Facts, board: &mut Board, call: u64, awaited: Awaited) -> Result<()> {
    let waited = Stall::default().on_board(facts, call, board, awaited, Patience::Forever);
    waited.map(drop).map_err(|error| facts.fail(call, error))
}
