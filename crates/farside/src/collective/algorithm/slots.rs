//! Collectives among the members of one board.
//!
//! All are flat: in a round, members post a fragment and read the others' directly. So a rank that
//! gets a core can do a whole round's work, and data is reduced straight out of its writer's slot.
//! The blocking short cut in `direct` writes and reads the same bytes as a first round here.

use super::weave::weave;
use crate::collective::schedule::{Area, Builder, Extent, INLINE, Step, pieces};
use crate::collective::shape::Blocks;
use crate::collective::tuning::{ROUNDS_AHEAD, fragment, reduces_flat};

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
    let room = fragment(b.size()) / (b.size() - 1);
    if len <= room { len } else { b.whole(room) }
}

/// Runs `count` rounds, writing ahead of reading. Both get a fragment's index and its round, and
/// neither may depend on what the other does to a different fragment.
fn pipeline(
    b: &mut Builder,
    count: usize,
    write: impl Fn(&mut Builder, usize, usize),
    read: impl Fn(&mut Builder, usize, usize),
) {
    let first = b.take_rounds(count);
    for index in 0..count + ROUNDS_AHEAD {
        let (start, behind) = (b.mark(), index.checked_sub(ROUNDS_AHEAD));
        let write = |b: &mut Builder| (index < count).then(|| write(b, index, first + index));
        let Some(behind) = behind else {
            write(b);
            // Weaving delays the post, which costs a short call more than it saves.
            if b.venue.trades() && count > ROUNDS_AHEAD {
                b.rewrite(start, weave);
            }
            continue;
        };
        // A traded body is written as soon as it has been read.
        if b.venue.trades() {
            read(b, behind, first + behind);
            write(b);
        } else {
            write(b);
            read(b, behind, first + behind);
        }
        b.rewrite(start, weave);
        b.push(Step::Release { rounds: (first + behind + 1) as u32 });
    }
}

pub(super) fn broadcast(b: &mut Builder, input: Extent, output: Extent, root: usize) {
    let size = fragment(b.size());
    let write = |b: &mut Builder, index, round| {
        if b.me == root {
            post_copy(b, round, input.piece(index, size));
        }
    };
    pipeline(b, pieces(output.len, size), write, |b, index, round| {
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
    let size = fragment(b.size());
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
    pipeline(b, pieces(blocks.largest(), size), write, |b, index, round| {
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
    pipeline(b, pieces(blocks.largest(), stride), write, |b, index, round| {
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
    pipeline(b, pieces(blocks.len(0), stride), write, |b, index, round| {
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
        b.reduce(to, own, slice, b.size() == 2);
        own = to;
    }
}

pub(super) fn reduce_scatter(b: &mut Builder, input: Extent, output: Extent) {
    let stride = stride(b, output.len);
    let piece = |member, index| input.piece(member, output.len).piece(index, stride);
    let write = |b: &mut Builder, index, round| {
        post_slices(b, round, stride, |reader| piece(reader, index))
    };
    pipeline(b, pieces(output.len, stride), write, |b, index, round| {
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
    let room = fragment(b.size());
    let size = if input.len <= room { input.len } else { b.whole(room) };
    // In place, the first two members' data has overwritten a later member's by its turn.
    let reads_own_slot = b.me > 1 && input == output;
    let write = |b: &mut Builder, index, round| {
        if root != Some(b.me) || reads_own_slot {
            post_copy(b, round, input.piece(index, size));
        }
    };
    pipeline(b, pieces(input.len, size), write, |b, index, round| {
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
            b.reduce(to, left, right, b.size() == 2);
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
    let count = pieces(input.len, stride * members);
    let piece = |whole: Extent, member, index: usize| whole.piece(index * members + member, stride);
    let reads = root.is_none_or(|root| root == b.me);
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
}
