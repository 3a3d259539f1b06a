//! Gather and allgather by messages. Blocks may differ in size.

use super::Binomial;
use crate::collective::schedule::{Builder, Extent};
use crate::collective::shape::Blocks;

pub(super) fn direct(b: &mut Builder, input: Extent, output: Extent, blocks: &Blocks, root: usize) {
    if b.me != root {
        return b.send(root, input);
    }
    for distance in 1..b.size() {
        b.recv(b.after(distance), blocks.of(output, b.after(distance)));
    }
    b.copy(blocks.of(output, root), input);
}

pub(super) fn tree(b: &mut Builder, input: Extent, output: Extent, blocks: &Blocks, root: usize) {
    b.rooted(root, |b| {
        let tree = Binomial::new(b);
        let share = subtree_scratch(b, &blocks.rotated(root));
        let arrivals =
            tree.children().fold(0, |_, child| b.recv(child, share(child, tree.end(child))));
        b.copy(share(b.me, b.me + 1), input);
        b.await_recvs(arrivals);
        let subtree = share(b.me, tree.end(b.me));
        match tree.parent() {
            Some(parent) => b.send(parent, subtree),
            None => copy_rotated(b, output, subtree, output.len - blocks.start(root)),
        }
    });
}

/// Makes scratch for the blocks of this rank's subtree, and returns where a run of them lies.
pub(super) fn subtree_scratch(
    b: &mut Builder,
    blocks: &Blocks,
) -> impl Fn(usize, usize) -> Extent + use<> {
    let (blocks, base) = (blocks.clone(), blocks.start(b.me));
    let scratch = b.scratch(blocks.start(Binomial::new(b).end(b.me)) - base);
    move |first, end| scratch.part(blocks.start(first) - base..blocks.start(end) - base)
}

/// Copies so that the byte at `first` comes first.
pub(super) fn copy_rotated(b: &mut Builder, to: Extent, from: Extent, first: usize) {
    let rest = from.len - first;
    b.copy(to.first(rest), from.part(first..from.len));
    b.copy(to.part(rest..to.len), from.first(first));
}

/// Allgather in N - 1 steps between neighbours.
pub(super) fn ring(b: &mut Builder, input: Extent, output: Extent, blocks: &Blocks) {
    for step in 0..b.size() - 1 {
        let count = b.recv(b.before(1), blocks.of(output, b.before(step + 1)));
        if step == 0 {
            b.send(b.after(1), input);
            b.copy(blocks.of(output, b.me), input);
        } else {
            b.send(b.after(1), blocks.of(output, b.before(step)));
        }
        b.await_recvs(count);
    }
}

/// Allgather in log N steps, for any N. Each rank collects the blocks that follow its own.
pub(super) fn bruck(b: &mut Builder, input: Extent, output: Extent, blocks: &Blocks) {
    let turned = blocks.rotated(b.me);
    let all = b.scratch(output.len);
    b.copy(turned.of(all, 0), input);
    for have in (0..b.size().next_power_of_two().ilog2()).map(|bit| 1 << bit) {
        let more = have.min(b.size() - have);
        let count = b.recv(b.after(have), turned.run(all, have, have + more));
        b.send(b.before(have), turned.run(all, 0, more));
        b.await_recvs(count);
    }
    copy_rotated(b, output, all, output.len - blocks.start(b.me));
}
