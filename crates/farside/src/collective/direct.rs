//! The short cut for small blocking calls on one host: one round of the board, with no schedule.
//!
//! It is inlined into each typed call, where the kind, type and operator are constants. While
//! ranks keep pace it makes no allocation or system call, and a call of up to 56
//! bytes costs one cache line handed over. It writes and reads just what `algorithm::slots` would,
//! so other ranks may make the same call in any form.

use zerocopy::IntoBytes;

use super::algorithm::slice_position;
use super::arithmetic::{combine_words, kernel_for};
use super::board::{Awaited, Board};
use super::call::{Buffers, Recipe};
use super::pair::Venue;
use super::patience::{Patience, Stall};
use super::schedule::INLINE;
use super::shape::Kind;
use super::signature::Signature;
use super::state::Facts;
use super::tuning::{DIRECT, reduces_flat};
use super::{ElementType, Op};
use crate::Result;
use crate::memory::shared::Span;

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
    unit: usize,
}

impl Short {
    #[inline(always)]
    pub fn of(recipe: &Recipe, buffers: &Buffers, rank: usize, size: usize) -> Option<Self> {
        let len = block_len(recipe, buffers, rank, size)?;
        let (kind, root, reduction) = (recipe.kind, recipe.root, recipe.element.zip(recipe.op()));
        Some(Self {
            signature: recipe.signature_for(len),
            kind,
            root,
            reduction,
            len,
            unit: recipe.unit,
        })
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
    #[inline(always)]
    pub fn run(mut self, short: Short, buffers: Buffers) -> Result<()> {
        let Short { kind, root, len, unit, .. } = short;
        self.board.begin(Venue::of(kind, root, len, unit, self.board.members));
        match self.board.is_joint() {
            true => self.in_joint_entries(short, buffers)?,
            false if short.kind == Kind::Allreduce && self.board.is_folded() => {
                self.in_folded_slots(short, buffers)?
            }
            false => self.in_slots(short, buffers)?,
        }
        self.board.round += 1;
        self.board.release(self.board.round);
        Ok(())
    }

    /// The data stays in registers. In one line, a rank that is quick enough ends this call and posts
    /// its next before the other takes the line back, so that one hand-over serves two calls.
    #[inline(always)]
    fn in_joint_entries(&mut self, short: Short, buffers: Buffers) -> Result<()> {
        let Short { kind, root, reduction, len, .. } = short;
        let Buffers { input, output, in_place } = buffers;
        let (own, others) = (self.board.me % 2 * len, (self.board.me ^ 1) % 2 * len);
        let load = |from: Span<'_>| {
            let mut word = 0_u64;
            Span::of_mut(word.as_mut_bytes()).copy_from(from.first(len));
            word
        };
        let store = |at: usize, word: u64| {
            output.skip(at).first(len).copy_from(Span::of(word.as_bytes()));
        };
        match kind {
            Kind::Broadcast if self.board.me == root => {
                self.post_word(load(input))?;
                if !in_place {
                    output.copy_from(input);
                }
            }
            Kind::Broadcast => store(0, self.take_word(true)?),
            Kind::Allreduce => {
                let word = load(input);
                self.post_word(word)?;
                let other = self.take_word(true)?;
                if let Some((element, op)) = reduction {
                    store(0, combine_words(element, op, word, other));
                }
            }
            Kind::Allgather => {
                let word = load(if in_place { input.skip(own) } else { input });
                self.post_word(word)?;
                store(own, word);
                store(others, self.take_word(true)?);
            }
            Kind::Alltoall => {
                self.post_word(load(input.skip(others)))?;
                store(own, load(input.skip(own)));
                store(others, self.take_word(true)?);
            }
            _ => {
                self.post_word(0)?;
                self.take_word(false)?;
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn post_word(&mut self, word: u64) -> Result<()> {
        while !self.board.post_word(word, self.digest) {
            let room = Awaited::Room { round: self.board.round, inline: true };
            wait_for_room(self.facts, self.board, self.call, room)?;
        }
        Ok(())
    }

    #[inline(always)]
    fn take_word(&mut self, has_data: bool) -> Result<u64> {
        loop {
            if let Some(word) = self.board.take_word(self.digest, has_data) {
                return Ok(word);
            }
            let (member, round) = (self.board.me ^ 1, self.board.round);
            let flag = Awaited::Flag { member, round, digest: self.digest };
            wait_long(self.facts, self.board, self.call, flag)?;
        }
    }

    /// An allreduce of two ranks.
    #[inline(always)]
    fn in_folded_slots(&mut self, short: Short, buffers: Buffers) -> Result<()> {
        let (member, round, digest) = (self.board.me ^ 1, self.board.round, self.digest);
        while !self.board.post_folded(buffers.input, digest) {
            wait_for_room(
                self.facts,
                self.board,
                self.call,
                Awaited::Room { round, inline: false },
            )?;
        }
        let kernel = short.reduction.map(|(element, op)| kernel_for(element, op));
        let reduce = |other: Span<'_>| {
            if let Some(kernel) = kernel {
                kernel.combine_folded(buffers.output, buffers.input, other);
            }
        };
        while !self.board.take_folded(digest, reduce) {
            wait_long(self.facts, self.board, self.call, Awaited::Flag { member, round, digest })?;
        }
        Ok(())
    }

    #[inline(always)]
    fn in_slots(&mut self, short: Short, buffers: Buffers) -> Result<()> {
        let Short { kind, root, reduction, len, .. } = short;
        let Buffers { input, output, in_place } = buffers;
        let (me, members) = (self.board.me, self.board.members);
        let block = |member: usize| output.skip(member * len).first(len);
        match kind {
            Kind::Broadcast if me == root => {
                self.post(&[input])?;
                if !in_place {
                    output.copy_from(input);
                }
            }
            Kind::Broadcast => {
                self.board.prefetch_next(len);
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
fn wait_for_room(facts: &Facts, board: &mut Board, call: u64, room: Awaited) -> Result<()> {
    if board.spin(room) { Ok(()) } else { wait_long(facts, board, call, room) }
}

#[cold]
fn wait_long(facts: &Facts, board: &mut Board, call: u64, awaited: Awaited) -> Result<()> {
    let waited = Stall::default().on_board(facts, call, board, awaited, Patience::Forever);
    waited.map(drop).map_err(|error| facts.fail(call, error))
}
