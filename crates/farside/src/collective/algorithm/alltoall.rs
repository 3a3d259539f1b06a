//! Alltoall by messages, and for blocks of any lengths within a host.

use super::gather::copy_rotated;
use crate::collective::direct::{Block, Pair};
use crate::collective::schedule::{Builder, Extent};
use crate::collective::shape::Blocks;

/// One message to each rank, except that the `neighbours` use their slots. Empty blocks are sent too:
/// that is how a receiver finds out that the sender's count differs from its own.
pub(super) fn direct(
    b: &mut Builder,
    mut input: Extent,
    output: Extent,
    sent: &Blocks,
    received: &Blocks,
    neighbours: &[usize],
) {
    if input.overlaps(output) {
        let copy = b.scratch(input.len);
        b.copy(copy, input);
        input = copy;
    }
    for distance in 1..b.size() {
        let (source, target) = (b.before(distance), b.after(distance));
        if neighbours.binary_search(&source).is_err() {
            b.recv(source, received.of(output, source));
        }
        if neighbours.binary_search(&target).is_err() {
            b.send(target, sent.of(input, target));
        }
    }
    if neighbours.len() < 2 {
        return b.copy(received.of(output, b.me), sent.of(input, b.me));
    }
    let block = |blocks: &Blocks, whole: Extent, rank| {
        let Extent { offset, len, .. } = blocks.of(whole, rank);
        Block { start: offset - whole.offset, len }
    };
    let pair =
        |&rank| Pair { sent: block(sent, input, rank), received: block(received, output, rank) };
    b.exchange(input, output, neighbours.iter().map(pair).collect());
}

/// log N steps: a block that has `distance` to go moves on in each step whose bit is set in it.
pub(super) fn bruck(b: &mut Builder, input: Extent, output: Extent, len: usize) {
    let size = b.size();
    let held = b.scratch(input.len);
    let (outgoing, incoming) = (b.scratch(size / 2 * len), b.scratch(size / 2 * len));
    copy_rotated(b, held, input, b.me * len);
    for hop in (0..size.next_power_of_two().ilog2()).map(|bit| 1 << bit) {
        // The blocks that move lie in runs of `hop`.
        let runs =
            || (1..size.div_ceil(hop)).step_by(2).map(|run| held.piece(run, hop * len)).enumerate();
        let bytes = runs().map(|(_, run)| run.len).sum();
        let count = b.recv(b.before(hop), incoming.first(bytes));
        for (index, run) in runs() {
            b.copy(outgoing.piece(index, hop * len).first(run.len), run);
        }
        b.send(b.after(hop), outgoing.first(bytes));
        b.await_recvs(count);
        for (index, run) in runs() {
            b.copy(run, incoming.piece(index, hop * len).first(run.len));
        }
    }
    for distance in 0..size {
        b.copy(output.piece(b.before(distance), len), held.piece(distance, len));
    }
}
