//! Lets long sends over TCP within one machine lend their pages, which saves one copy of two.
//!
//! The receiver then reads the sender's own memory, at some time after the send is done. So the call
//! ends with two barriers. The first ends once every byte has been read. The second shows that every
//! rank saw the first end, and so had not failed and reused its buffers while they were being read.

use super::reduce;
use crate::collective::schedule::{Area, Builder, Extent, Step};
use crate::collective::shape::{Shape, Topology};
use crate::collective::tuning::{LENDING, SHORTEST_LENT};

/// Whether the call is long enough to repay the barriers. All ranks must know its blocks.
pub(super) fn suits(shape: &Shape, topology: &Topology) -> bool {
    topology.is_looped
        && topology.hosts.len() == topology.size()
        && shape.blocks(topology.size()).largest() >= LENDING
}

/// Turns the steps so far into ones that lend.
pub(super) fn lend(b: &mut Builder) {
    b.rewrite(0, mark_sends);
    b.await_all();
    let nothing = Extent::new(Area::Scratch, 0);
    for _ in 0..2 {
        reduce::doubling(b, nothing, nothing);
    }
}

/// Marks the long sends of bytes that no later step writes.
fn mark_sends(mut steps: Vec<Step>) -> Vec<Step> {
    // In each area, from the first byte that is still to be written to the last.
    let mut written: Vec<Extent> = Vec::new();
    for step in steps.iter_mut().rev() {
        match step {
            Step::Send { from, lend, .. } => {
                *lend = from.len >= SHORTEST_LENT && !written.iter().any(|to| to.overlaps(*from));
            }
            Step::Recv { to, .. } | Step::Copy { to, .. } | Step::Reduce { to, .. } => {
                match written.iter_mut().find(|hull| hull.area == to.area) {
                    Some(hull) => {
                        let end = (hull.offset + hull.len).max(to.offset + to.len);
                        hull.offset = hull.offset.min(to.offset);
                        hull.len = end - hull.offset;
                    }
                    None => written.push(*to),
                }
            }
            _ => {}
        }
    }
    steps
}
