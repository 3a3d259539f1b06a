//! Collectives among the members of one segment.
//!
//! All are flat: in a round, members post a fragment and read the others' directly. So a rank that
//! gets a core can do a whole round's work, and data is reduced straight out of its writer's slot.
//! The path in `direct` writes and reads the same bytes as a first round here.

use std::ops::Range;

use super::interleave::interleave;
use crate::collective::schedule::{Area, Builder, Extent, INLINE, Step, pieces};
use crate::collective::shape::Blocks;
use crate::collective::tuning::{FRAGMENT, ROUNDS_AHEAD, batch, reduces_flat};

/// Where the slice for `reader` lies in a slot of `writer`, who has none for itself.
#[inline]
pub(in crate::collective) fn slice_position(writer: usize, reader: usize) -> usize {
    reader - usize::from(reader > writer)
}

fn slot(member: usize, round: usize, len: usize) -> Extent {
    Extent::new(
        Area::Slot { member: member as u16, round: round as u32, inline: len <= INLINE },
        len,
    )
}

/// Fills the rank's own slot, of `len` bytes, and publishes it.
fn post(b: &mut Builder, round: usize, len: usize, fill: impl FnOnce(&mut Builder, Extent)) {
    b.push(Step::Claim { round: round as u32, inline: len <= INLINE });
    fill(b, slot(b.me, round, len));
    b.push(Step::Publish { round: round as u32 });
}

fn post_copy(b: &mut Builder, round: usize, data: Extent) {
    post(b, round, data.len, |b, slot| b.copy(slot, data));
}

/// Posts what `piece` gives for each other member, `stride` bytes apart.
fn post_slices(b: &mut Builder, round: usize, stride: usize, piece: impl Fn(usize) -> Extent) {
    post(b, round, stride * (b.size() - 1), |b, slot| {
        for reader in others(b) {
            let piece = piece(reader);
            b.copy(slot.piece(slice_position(b.me, reader), stride).first(piece.len), piece);
        }
    });
}

fn expect(b: &mut Builder, member: usize, round: usize, len: usize) -> Extent {
    b.push(Step::Expect { member: member as u16, round: round as u32 });
    slot(member, round, len)
}

/// The first `len` bytes of this rank's slice in what `member` posts.
fn expect_slice(b: &mut Builder, member: usize, round: usize, stride: usize, len: usize) -> Extent {
    let slot = expect(b, member, round, stride * (b.size() - 1));
    slot.piece(slice_position(member, b.me), stride).first(len)
}

/// Starting after this rank, so that readers spread over the writers.
fn others(b: &Builder) -> impl Iterator<Item = usize> + use<> {
    let (me, size) = (b.me, b.size());
    (1..size).map(move |distance| (me + distance) % size)
}

/// How much of a block of `len` bytes goes into one slice.
fn stride(b: &Builder, len: usize) -> usize {
    let room = FRAGMENT / (b.size() - 1);
    if len <= room { len } else { b.whole(room) }
}

/// How blocks are cut: `stride` bytes of each at a time.
#[derive(Clone, Copy)]
struct Cuts {
    shortest: usize,
    longest: usize,
    stride: usize,
}

impl Cuts {
    fn equal(len: usize, stride: usize) -> Self {
        Self { shortest: len, longest: len, stride }
    }

    fn of(blocks: &Blocks, stride: usize) -> Self {
        Self { shortest: blocks.smallest(), longest: blocks.largest(), stride }
    }

    /// Has `run` emit the steps for ranges of cuts. Those that all blocks fill are one range that
    /// repeats, so that a schedule does not grow with its data.
    fn in_batches(self, b: &mut Builder, run: impl Fn(&mut Builder, Range<usize>)) {
        let (count, batch) = (pieces(self.longest, self.stride), batch(b.size()));
        let mut done = 0;
        if let laps @ 2.. = self.shortest / (batch * self.stride).max(1) {
            done = laps * batch;
            b.await_all();
            b.repeat(done * self.stride, batch * self.stride, |b| run(b, 0..batch));
        }
        if done < count {
            run(b, done..count);
        }
    }
}

/// Runs a round for each cut, writing ahead of reading. Both get a cut's index and its round, and
/// neither may depend on what the other does to a different cut.
fn pipeline(
    b: &mut Builder,
    cuts: Cuts,
    write: impl Fn(&mut Builder, usize, usize),
    read: impl Fn(&mut Builder, usize, usize),
) {
    cuts.in_batches(b, |b, cuts| {
        let first = b.take_rounds(cuts.len());
        for time in 0..cuts.len() + ROUNDS_AHEAD {
            let start = b.mark();
            if time < cuts.len() {
                write(b, cuts.start + time, first + time);
            }
            if let Some(behind) = time.checked_sub(ROUNDS_AHEAD) {
                read(b, cuts.start + behind, first + behind);
                b.rewrite(start, interleave);
                b.push(Step::Release { rounds: (first + behind + 1) as u32 });
            }
        }
    });
}

pub(super) fn broadcast(b: &mut Builder, input: Extent, output: Extent, root: usize) {
    let size = FRAGMENT;
    let write = |b: &mut Builder, index, round| {
        if b.me == root {
            post_copy(b, round, input.piece(index, size));
        }
    };
    pipeline(b, Cuts::equal(output.len, size), write, |b, index, round| {
        let to = output.piece(index, size);
        let from =
            if b.me == root { input.piece(index, size) } else { expect(b, root, round, to.len) };
        b.copy_result(to, from);
    });
}

/// To `root`, or to all.
pub(super) fn gather(
    b: &mut Builder,
    input: Extent,
    output: Extent,
    blocks: &Blocks,
    root: Option<usize>,
) {
    let size = FRAGMENT;
    let reads = root.is_none_or(|root| root == b.me);
    let write = |b: &mut Builder, index, round| {
        let piece = input.piece(index, size);
        if root != Some(b.me) && index < pieces(input.len, size) {
            post_copy(b, round, piece);
        }
        if reads {
            b.copy_result(blocks.of(output, b.me).piece(index, size), piece);
        }
    };
    pipeline(b, Cuts::of(blocks, size), write, |b, index, round| {
        for member in others(b).filter(|member| reads && index < pieces(blocks.len(*member), size))
        {
            let to = blocks.of(output, member).piece(index, size);
            let from = expect(b, member, round, to.len);
            b.copy_result(to, from);
        }
    });
}

pub(super) fn scatter(
    b: &mut Builder,
    input: Extent,
    output: Extent,
    blocks: &Blocks,
    root: usize,
) {
    let stride = stride(b, blocks.largest());
    let piece = |member, index| blocks.of(input, member).piece(index, stride);
    let write = |b: &mut Builder, index, round| {
        if b.me == root {
            post_slices(b, round, stride, |reader| piece(reader, index));
        }
    };
    pipeline(b, Cuts::of(blocks, stride), write, |b, index, round| {
        let to = output.piece(index, stride);
        let from = if b.me == root {
            piece(root, index)
        } else {
            expect_slice(b, root, round, stride, to.len)
        };
        b.copy_result(to, from);
    });
}

/// In place too: a fragment of every block is posted before any of it is overwritten.
pub(super) fn alltoall(b: &mut Builder, input: Extent, output: Extent, blocks: &Blocks) {
    let stride = stride(b, blocks.len(0));
    let piece = |whole, member, index| blocks.of(whole, member).piece(index, stride);
    let write = |b: &mut Builder, index, round| {
        post_slices(b, round, stride, |reader| piece(input, reader, index));
        b.copy_result(piece(output, b.me, index), piece(input, b.me, index));
    };
    pipeline(b, Cuts::of(blocks, stride), write, |b, index, round| {
        for member in others(b) {
            let to = piece(output, member, index);
            let from = expect_slice(b, member, round, stride, to.len);
            b.copy_result(to, from);
        }
    });
}

/// Combines `own` with this rank's slice of every other member's slot.
fn reduce_slices(b: &mut Builder, to: Extent, mut own: Extent, round: usize, stride: usize) {
    for member in others(b) {
        let slice = expect_slice(b, member, round, stride, to.len);
        b.reduce(to, own, slice, member == b.before(1));
        own = to;
    }
}

pub(super) fn reduce_scatter(b: &mut Builder, input: Extent, output: Extent) {
    let stride = stride(b, output.len);
    let piece = |member, index| input.piece(member, output.len).piece(index, stride);
    let write = |b: &mut Builder, index, round| {
        post_slices(b, round, stride, |reader| piece(reader, index))
    };
    pipeline(b, Cuts::equal(output.len, stride), write, |b, index, round| {
        reduce_slices(b, output.piece(index, stride), piece(b.me, index), round, stride);
    });
}

/// To `root`, or to all.
pub(super) fn reduce(b: &mut Builder, input: Extent, output: Extent, root: Option<usize>) {
    if reduces_flat(b.size(), input.len) {
        reduce_flat(b, input, output, root);
    } else {
        reduce_shared(b, input, output, root);
    }
}

/// Each reader combines everything, in the members' order.
fn reduce_flat(b: &mut Builder, input: Extent, output: Extent, root: Option<usize>) {
    let room = FRAGMENT;
    let size = if input.len <= room { input.len } else { b.whole(room) };
    // In place, the first two members' data has overwritten a later member's by its turn.
    let reads_own_slot = b.me > 1 && input == output;
    let write = |b: &mut Builder, index, round| {
        if root != Some(b.me) || reads_own_slot {
            post_copy(b, round, input.piece(index, size));
        }
    };
    pipeline(b, Cuts::equal(input.len, size), write, |b, index, round| {
        if root.is_some_and(|root| root != b.me) {
            return;
        }
        let to = output.piece(index, size);
        let operand = |b: &mut Builder, member| match member == b.me {
            true if reads_own_slot => slot(member, round, to.len),
            true => input.piece(index, size),
            false => expect(b, member, round, to.len),
        };
        let mut left = operand(b, 0);
        for member in 1..b.size() {
            let right = operand(b, member);
            b.reduce(to, left, right, member + 1 == b.size());
            left = to;
        }
    });
}

/// Each member reduces one slice of each stretch of the data, and posts the result.
///
/// Even rounds carry slices and odd ones results, numbered in the order in which they are read.
fn reduce_shared(b: &mut Builder, input: Extent, output: Extent, root: Option<usize>) {
    let members = b.size();
    let stride = stride(b, input.len.div_ceil(members * b.unit) * b.unit);
    let piece = |whole: Extent, member, index: usize| whole.piece(index * members + member, stride);
    let reads = root.is_none_or(|root| root == b.me);
    Cuts::equal(input.len, stride * members).in_batches(b, |b, cuts| {
        let count = cuts.len();
        let piece = |whole, member, index| piece(whole, member, cuts.start + index);
        let first = b.take_rounds(2 * (count + ROUNDS_AHEAD));
        let (slices, results) =
            (|index| first + 2 * index, |index| first + 2 * (index + ROUNDS_AHEAD) + 1);
        for time in 0..count + 2 * ROUNDS_AHEAD {
            let behind = |lag| time.checked_sub(lag).filter(|index| *index < count);
            if let Some(index) = behind(0) {
                post_slices(b, slices(index), stride, |reader| piece(input, reader, index));
            }
            if let Some(index) = behind(ROUNDS_AHEAD) {
                let own = piece(input, b.me, index);
                post(b, results(index), own.len, |b, sum| {
                    reduce_slices(b, sum, own, slices(index), stride)
                });
                if reads {
                    b.copy_result(piece(output, b.me, index), slot(b.me, results(index), own.len));
                }
            }
            if let Some(index) = behind(2 * ROUNDS_AHEAD).filter(|_| reads) {
                for member in others(b) {
                    let to = piece(output, member, index);
                    let from = expect(b, member, results(index), to.len);
                    b.copy_result(to, from);
                }
            }
            if let Some(index) = time.checked_sub(ROUNDS_AHEAD) {
                b.push(Step::Release { rounds: slices(index + 1) as u32 });
            }
        }
    });
}

pub(super) fn scan(b: &mut Builder, input: Extent, output: Extent, is_exclusive: bool) {
    let size = if input.len <= FRAGMENT { input.len } else { b.whole(FRAGMENT) };
    // Short data is posted as it is, and each member combines all before it. Otherwise a member
    // posts its running total, so that the next one reads one slot.
    let is_flat = reduces_flat(b.size(), input.len);
    let (me, has_next) = (b.me, b.me + 1 < b.size());
    let write = |b: &mut Builder, index, round| {
        let own = input.piece(index, size);
        if is_flat || me == 0 {
            post_copy(b, round, own);
        } else if has_next {
            let before = expect(b, me - 1, round, own.len);
            post(b, round, own.len, |b, total| b.reduce(total, before, own, false));
        }
    };
    pipeline(b, Cuts::equal(input.len, size), write, |b, index, round| {
        let (own, to) = (input.piece(index, size), output.piece(index, size));
        let mut operands = match (is_exclusive, me) {
            (true, 0) => return,
            (false, 0) => return b.copy_result(to, own),
            _ if is_flat => (0..me).map(|member| expect(b, member, round, to.len)).collect(),
            (false, _) if has_next => Vec::new(),
            _ => vec![expect(b, me - 1, round, to.len)],
        };
        if !is_exclusive {
            operands.push(if is_flat || has_next { slot(me, round, to.len) } else { own });
        }
        let mut total = operands[0];
        for &operand in &operands[1..] {
            b.reduce(to, total, operand, false);
            total = to;
        }
        b.copy_result(to, total);
    });
}
