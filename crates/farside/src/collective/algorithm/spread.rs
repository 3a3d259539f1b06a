//! Broadcast and scatter by messages.

use super::{Binomial, gather};
use crate::collective::schedule::{Builder, Extent};
use crate::collective::shape::Blocks;

/// Broadcast from position 0 down a binomial tree.
pub(super) fn tree(b: &mut Builder, data: Extent) {
    down_tree(b, |_, _| data);
}

/// Broadcast from position 0: a scatter, then a ring. No rank sends more than twice the data.
pub(super) fn ring(b: &mut Builder, data: Extent) {
    let blocks = Blocks::even(data.len, b.unit, b.size());
    down_tree(b, |first, end| blocks.run(data, first, end));
    for step in 0..b.size() - 1 {
        // The root lacks nothing, so the ring is open before it.
        let count = (b.me > 0).then(|| b.recv(b.me - 1, blocks.of(data, b.before(step + 1))));
        if b.after(1) > 0 {
            b.send(b.me + 1, blocks.of(data, b.before(step)));
        }
        b.await_recvs(count.unwrap_or(0));
    }
}

/// Passes down what `share` gives for each subtree's run of positions.
fn down_tree(b: &mut Builder, share: impl Fn(usize, usize) -> Extent) {
    let tree = Binomial::new(b);
    if let Some(parent) = tree.parent() {
        b.recv_now(parent, share(b.me, tree.end(b.me)));
    }
    for child in tree.children().rev() {
        b.send(child, share(child, tree.end(child)));
    }
}

pub(super) fn scatter_tree(
    b: &mut Builder,
    input: Extent,
    output: Extent,
    blocks: &Blocks,
    root: usize,
) {
    b.rooted(root, |b| {
        let share = gather::subtree_scratch(b, &blocks.rotated(root));
        if b.me == 0 {
            gather::copy_rotated(b, share(0, b.size()), input, blocks.start(root));
        }
        down_tree(b, &share);
        b.copy(output, share(b.me, b.me + 1));
    });
}

pub(super) fn scatter_direct(
    b: &mut Builder,
    input: Extent,
    output: Extent,
    blocks: &Blocks,
    root: usize,
) {
    if b.me != root {
        return b.recv_now(root, output);
    }
    for distance in 1..b.size() {
        b.send(b.after(distance), blocks.of(input, b.after(distance)));
    }
    b.copy(output, blocks.of(input, root));
}
