//! Which calls take the direct path, and where their blocks lie.
//!
//! It takes only valid calls. Any other goes on to `call`, which says what is wrong with it.

use crate::collective::call::{Buffers, Recipe};
use crate::collective::element::ElementType;
use crate::collective::operator::Op;
use crate::collective::schedule::INLINE;
use crate::collective::shape::{Counts, Displacements};
use crate::collective::signature::Signature;
use crate::collective::tuning::{DIRECT, MOST_MEMBERS, reduces_flat};
use crate::config::algorithms::Kind;
use crate::memory::shared::Span;

/// A call that the direct path takes. It is copied out of the recipe before the team is locked, since
/// the compiler forgets at a lock what it knew of memory.
#[derive(Clone, Copy)]
pub(in crate::collective) struct Short {
    pub(super) kind: Kind,
    root: u16,
    pub(super) reduction: Option<(ElementType, Op)>,
    /// The bytes of a block, or of the longest if all ranks give the same counts.
    len: u32,
}

impl Short {
    #[inline(always)]
    pub fn of(
        recipe: &Recipe,
        buffers: &Buffers,
        rank: usize,
        size: usize,
    ) -> Option<(Self, Signature)> {
        if recipe.unit == 0 || recipe.unit > INLINE || recipe.root >= size {
            return None;
        }
        let (kind, root, reduction) = (recipe.kind, recipe.root, recipe.element.zip(recipe.op()));
        let (len, signature) = match Lists::of(recipe) {
            Some(lists) => {
                let lens = (buffers.input.len(), buffers.output.len());
                let len = lists.longest(kind, root, lens, buffers.in_place, rank, size)?;
                (len, recipe.signature_for(0).with_counts(lists.counts.common()))
            }
            None => {
                let len = block_len(recipe, buffers, rank, size)?;
                (len, recipe.signature_for(len))
            }
        };
        Some((Self { kind, root: root as u16, reduction, len: len as u32 }, signature))
    }

    #[inline(always)]
    pub(super) fn root(self) -> usize {
        self.root.into()
    }

    #[inline(always)]
    pub(super) fn len(self) -> usize {
        self.len as usize
    }
}

/// For a call with equal counts.
#[inline(always)]
fn block_len(recipe: &Recipe, buffers: &Buffers, rank: usize, size: usize) -> Option<usize> {
    let (input, output, in_place) = (buffers.input.len(), buffers.output.len(), buffers.in_place);
    let is_root = rank == recipe.root;
    let has_kernel = || {
        recipe.op().zip(recipe.element).is_some_and(|(op, element)| {
            op != Op::Average && (op.takes_floats() || !element.is_float())
        })
    };
    // For a rank with one block in one buffer, and every rank's in the other.
    let share = |one: usize, all: usize| {
        let len = if in_place { all / size } else { one };
        (len, len.checked_mul(size) == Some(all))
    };
    let (len, fits) = match recipe.kind {
        _ if recipe.displacements.is_some() => return None,
        Kind::Barrier => (0, true),
        Kind::Broadcast => (output, input == output || !is_root),
        Kind::Reduce | Kind::Allreduce => {
            let has_room = input == output || recipe.kind == Kind::Reduce && !is_root;
            (input, has_room && has_kernel() && reduces_flat(size, input))
        }
        Kind::Gather if !is_root => (input, true),
        Kind::Gather | Kind::Allgather => share(input, output),
        Kind::Scatter if !is_root => (output, output.saturating_mul(size) <= DIRECT),
        Kind::Scatter | Kind::ReduceScatter => {
            let (len, fits) = share(output, input);
            (len, fits && input <= DIRECT && (recipe.kind == Kind::Scatter || has_kernel()))
        }
        Kind::Alltoall => {
            let len = input / size;
            (len, input == output && len * size == input && input <= DIRECT)
        }
        Kind::Scan | Kind::ExclusiveScan => return None,
    };
    (fits && len <= DIRECT && len.is_multiple_of(recipe.unit)).then_some(len)
}

/// The counts and displacements of a variable-count form.
#[derive(Clone, Copy)]
pub(in crate::collective) struct Lists<'a> {
    pub counts: &'a Counts,
    pub displacements: Option<&'a Displacements>,
    pub unit: usize,
}

impl<'a> Lists<'a> {
    #[inline(always)]
    pub fn of(recipe: &'a Recipe) -> Option<Self> {
        let (counts, displacements) = (recipe.counts.as_deref()?, recipe.displacements.as_deref());
        Some(Self { counts, displacements, unit: recipe.unit })
    }

    #[inline(always)]
    pub(super) fn input(self) -> Varied<'a> {
        let starts = self.displacements.and_then(|given| given.input.get());
        Varied { counts: &self.counts.blocks, starts, unit: self.unit }
    }

    #[inline(always)]
    pub(super) fn output(self) -> Varied<'a> {
        let starts = self.displacements.and_then(|given| given.output.get());
        Varied { counts: self.counts.of_output(), starts, unit: self.unit }
    }

    /// As [`block_len`], for buffers of these lengths.
    fn longest(
        self,
        kind: Kind,
        root: usize,
        (input, output): (usize, usize),
        in_place: bool,
        rank: usize,
        size: usize,
    ) -> Option<usize> {
        let (sent, received) = (self.input(), self.output());
        if sent.counts.len() != size || received.counts.len() != size {
            return None;
        }
        if kind == Kind::Alltoall {
            let (reads, writes) = (sent.end()?, received.end()?);
            let fits = match in_place {
                // All that the rank sends must be posted before any of it is overwritten.
                true => {
                    let is_loose = sent.starts.is_some() || received.starts.is_some();
                    holds(output, reads.max(writes), is_loose) && sent.total()? <= DIRECT
                }
                false => {
                    holds(input, reads, sent.starts.is_some())
                        && holds(output, writes, received.starts.is_some())
                }
            };
            return (fits && sent.counts[rank] == received.counts[rank] && received.are_apart())
                .then_some(0);
        }
        let longest = sent.counts.iter().max()?.checked_mul(self.unit)?;
        let (all, unused, posted, one, whole) = match kind {
            Kind::Scatter => (sent, received, longest.checked_mul(size)?, output, input),
            _ => (received, sent, longest, input, output),
        };
        if posted > DIRECT || unused.starts.is_some() {
            return None;
        }
        let has_own = one == sent.counts[rank] * self.unit;
        let fits = match rank == root || kind == Kind::Allgather {
            true => {
                holds(whole, all.end()?, all.starts.is_some())
                    && (in_place || has_own)
                    && (kind == Kind::Scatter || all.are_apart())
            }
            false => has_own,
        };
        fits.then_some(longest)
    }
}

/// Whether a buffer of `len` bytes suits blocks that end at `end`.
fn holds(len: usize, end: usize, is_displaced: bool) -> bool {
    len == end || len > end && is_displaced
}

/// A part of a buffer, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Block {
    pub start: usize,
    pub len: usize,
}

impl Block {
    #[inline(always)]
    pub(super) fn of<const WRITE: bool>(self, whole: Span<'_, WRITE>) -> Span<'_, WRITE> {
        whole.skip(self.start).first(self.len)
    }
}

/// How a buffer is divided among the members.
pub(super) trait Layout: Copy {
    fn block(self, member: usize) -> Block;

    /// Those of the members other than `me`, in order.
    fn others(self, me: usize, members: usize) -> impl Iterator<Item = (usize, Block)>;
}

/// Blocks of so many bytes each.
#[derive(Clone, Copy)]
pub(super) struct Equal(pub usize);

impl Layout for Equal {
    #[inline(always)]
    fn block(self, member: usize) -> Block {
        Block { start: member * self.0, len: self.0 }
    }

    #[inline(always)]
    fn others(self, me: usize, members: usize) -> impl Iterator<Item = (usize, Block)> {
        super::others(me, members).map(move |member| (member, self.block(member)))
    }
}

/// Its blocks make sense once [`Self::end`] has given a value.
#[derive(Clone, Copy)]
pub(super) struct Varied<'a> {
    counts: &'a [usize],
    starts: Option<&'a [usize]>,
    unit: usize,
}

impl Varied<'_> {
    #[inline(always)]
    pub fn blocks(self) -> impl Iterator<Item = Block> {
        let mut end = 0;
        self.counts.iter().enumerate().map(move |(member, count)| {
            // An empty block may have any displacement.
            let start = self.starts.map_or(end, |starts| starts[member].wrapping_mul(self.unit));
            let len = count * self.unit;
            end += len;
            Block { start, len }
        })
    }

    /// `None` if no memory holds so much.
    #[inline(always)]
    fn total(self) -> Option<usize> {
        let count = self.counts.iter().try_fold(0, |sum: usize, count| sum.checked_add(*count))?;
        count.checked_mul(self.unit).filter(|total| *total <= isize::MAX as usize / 4)
    }

    /// Where the last block ends.
    #[inline(always)]
    fn end(self) -> Option<usize> {
        let total = self.total()?;
        let Some(starts) = self.starts else { return Some(total) };
        let blocks = self.counts.iter().zip(starts).filter(|(count, _)| **count > 0);
        let end = blocks.map(|(count, start)| start.saturating_add(*count)).max().unwrap_or(0);
        end.checked_mul(self.unit).filter(|_| starts.len() == self.counts.len())
    }

    #[inline(always)]
    fn are_apart(self) -> bool {
        self.starts.is_none_or(|starts| are_apart(starts, self.counts))
    }
}

fn are_apart(starts: &[usize], counts: &[usize]) -> bool {
    const { assert!(MOST_MEMBERS <= 1 << u8::BITS) };
    let ascend = |members: &mut dyn Iterator<Item = usize>| {
        let next = |end, at: usize| (starts[at] >= end).then(|| starts[at] + counts[at]);
        members.filter(|at| counts[*at] > 0).try_fold(0, next).is_some()
    };
    ascend(&mut (0..counts.len())) || {
        let order = &mut std::array::from_fn::<_, MOST_MEMBERS, _>(|at| at as u8)[..counts.len()];
        order.sort_unstable_by_key(|at| starts[usize::from(*at)]);
        ascend(&mut order.iter().map(|at| usize::from(*at)))
    }
}

impl Layout for Varied<'_> {
    #[inline(always)]
    fn block(self, member: usize) -> Block {
        self.blocks().nth(member).unwrap_or_default()
    }

    #[inline(always)]
    fn others(self, me: usize, _: usize) -> impl Iterator<Item = (usize, Block)> {
        self.blocks().enumerate().filter(move |(member, _)| *member != me)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::collective::description::Collective;

    #[test]
    fn it_takes_every_short_valid_call_and_no_other() {
        let (mut random, mut valid) = (fastrand::Rng::with_seed(1), [0; 14]);
        for _ in 0..200_000 {
            let size = random.usize(2..4);
            let (rank, root) = (random.usize(..size), random.usize(..=size));
            let [sent, received, from, to] = [2, 2, 4, 4].map(|limit| {
                let len = size + usize::from(random.u8(..) < 8);
                let mut entry =
                    || if random.u8(..) < 4 { usize::MAX } else { random.usize(..limit) };
                (0..len).map(|_| entry()).collect::<Vec<_>>()
            });
            let form = random.usize(..valid.len());
            let mut collective = match form {
                0 => Collective::<u16>::broadcast(root),
                1 => Collective::reduce(Op::Sum, root),
                2 => Collective::allreduce(Op::Max),
                3 => Collective::reduce_scatter(Op::Min),
                4 => Collective::gather(root),
                5 => Collective::scatter(root),
                6 => Collective::allgather(),
                7 => Collective::alltoall(),
                8 => Collective::gatherv(&sent, root),
                9 => Collective::scatterv(&sent, root),
                10 => Collective::allgatherv(&sent),
                _ => Collective::alltoallv(&sent, &received),
            };
            if random.u8(..4) == 0 {
                collective = collective.input_displacements(&from);
            }
            if random.u8(..4) == 0 {
                collective = collective.output_displacements(&to);
            }
            let (input, output) = (&[0; 9][..random.usize(..9)], &mut [0; 9][..random.usize(..9)]);
            let buffers = match random.bool() {
                true => Buffers::in_place(Span::of_mut(output)),
                false => Buffers::apart(Span::of(input), Span::of_mut(output)),
            };
            let recipe = &collective.recipe;
            let checked = recipe.shape(&buffers, rank, size).map(|shape| recipe.signature(&shape));
            let taken = Short::of(recipe, &buffers, rank, size).map(|(_, signature)| signature);
            assert_eq!(taken, checked.ok(), "{recipe:?} on {buffers:?}, rank {rank} of {size}");
            valid[form] += usize::from(taken.is_some());
        }
        assert!(valid.iter().all(|count| *count > 50), "{valid:?}");
    }
}
