//! The algorithms. Each only emits a schedule, and this module picks among them.

mod alltoall;
mod choice;
mod gather;
mod interleave;
mod leaders;
mod packed;
mod pipeline;
mod reduce;
mod scan;
mod slots;
mod spread;

use packed::packed;
pub(super) use slots::slice_position;

use super::schedule::{Builder, Extent, Schedule};
use super::shape::Shape;
use super::topology::Topology;
use super::tuning::{FRAGMENT, STREAMING};
use crate::config::algorithms::{Algorithm, Forced, Kind};

/// The steps that `rank` takes in a call. Every choice rests on what all ranks know alike.
pub(super) fn compile(
    shape: &Shape,
    rank: usize,
    topology: &Topology,
    forced: &Forced,
) -> Schedule {
    let size = topology.size();
    let (input, output) = shape.extents(rank, size);
    let mut b = Builder::new(rank, size, shape.unit);
    b.streaming = output.len.saturating_mul(topology.neighbours(rank).len()) > STREAMING;
    let forced = forced.get(shape.kind);
    let has_slots = forced.is_none() && topology.hosts.len() < size;
    // A slice of a slot must hold an element. And only its two ends know the size of an alltoallv
    // block, so ranks could not plan its rounds.
    let has_slices = has_slots
        && shape.unit.saturating_mul(topology.widest()) <= FRAGMENT
        && shape.counts.as_ref().is_none_or(|counts| counts.received.get().is_none());
    if size == 1 {
        packed(&mut b, shape, input, output, |b, _, from, to| b.copy(to, from.first(to.len)));
    } else if has_slices && topology.hosts.len() == 1 {
        by_slots(&mut b, shape, input, output);
    } else if has_slices && leaders::is_worth_leaders(shape, topology) {
        packed(&mut b, shape, input, output, |b, shape, input, output| {
            leaders::compile(b, shape, topology, input, output)
        });
    } else if has_slots && shape.kind == Kind::Alltoall {
        let (sent, received) = (shape.blocks(size), shape.output_blocks(size));
        alltoall::direct(&mut b, input, output, &sent, &received, topology.neighbours(rank));
    } else {
        by_messages(&mut b, shape, forced, input, output);
    }
    if shape.average {
        b.divide(output);
    }
    b.finish()
}

fn by_slots(b: &mut Builder, shape: &Shape, input: Extent, output: Extent) {
    let (root, blocks) = (shape.root, shape.blocks(b.size()));
    match shape.kind {
        Kind::Barrier | Kind::Allreduce => slots::reduce(b, input, output, None),
        Kind::Reduce => slots::reduce(b, input, output, Some(root)),
        Kind::ReduceScatter => slots::reduce_scatter(b, input, output),
        Kind::Broadcast => slots::broadcast(b, input, output, root),
        Kind::Gather => slots::gather(b, input, output, &blocks, Some(root)),
        Kind::Allgather => slots::gather(b, input, output, &blocks, None),
        Kind::Scatter => slots::scatter(b, input, output, &blocks, root),
        Kind::Alltoall => slots::alltoall(b, input, output, &blocks),
        Kind::Scan => slots::scan(b, input, output, false),
        Kind::ExclusiveScan => slots::scan(b, input, output, true),
    }
}

fn by_messages(
    b: &mut Builder,
    shape: &Shape,
    forced: Option<Algorithm>,
    input: Extent,
    output: Extent,
) {
    use Algorithm::*;
    let (root, blocks) = (shape.root, shape.blocks(b.size()));
    if shape.kind == Kind::Alltoall && shape.counts.is_some() {
        return alltoall::direct(b, input, output, &blocks, &shape.output_blocks(b.size()), &[]);
    }
    let algorithm =
        forced.unwrap_or_else(|| choice::by_size(shape.kind, b.size(), shape.len, blocks.total()));
    if shape.displacements.is_some() && matches!(algorithm, Tree | Bruck) {
        return packed(b, shape, input, output, |b, shape, input, output| {
            by_messages(b, shape, forced, input, output)
        });
    }
    match (shape.kind, algorithm) {
        (Kind::Barrier | Kind::Allreduce, Tree) => {
            reduce::tree(b, input, output);
            spread::tree(b, output);
        }
        (Kind::Barrier | Kind::Allreduce, Halving) => reduce::halving(b, input, output),
        (Kind::Barrier | Kind::Allreduce, Ring) => reduce::ring_to_all(b, input, output),
        (Kind::Barrier | Kind::Allreduce, _) => reduce::doubling(b, input, output),
        (Kind::Reduce, Ring) => b.rooted(root, |b| reduce::ring_to_root(b, input, output)),
        (Kind::Reduce, Pipeline) => b.rooted(root, |b| pipeline::reduce(b, input, output)),
        (Kind::Reduce, _) => b.rooted(root, |b| reduce::tree(b, input, output)),
        (Kind::ReduceScatter, Ring) => reduce::ring_scatter(b, input, output, &blocks),
        (Kind::ReduceScatter, _) => {
            let all = b.scratch(input.len);
            let allreduce = if algorithm == Halving { reduce::halving } else { reduce::doubling };
            allreduce(b, input, all);
            b.copy(output, blocks.of(all, b.me));
        }
        (Kind::Broadcast, _) => b.rooted(root, |b| {
            let data = if b.me == 0 { input } else { output };
            match algorithm {
                Ring => spread::ring(b, data),
                Pipeline => pipeline::broadcast(b, data),
                _ => spread::tree(b, data),
            }
            b.copy(output, data);
        }),
        (Kind::Scatter, Tree) => spread::scatter_tree(b, input, output, &blocks, root),
        (Kind::Scatter, _) => spread::scatter_direct(b, input, output, &blocks, root),
        (Kind::Gather, Tree) => gather::tree(b, input, output, &blocks, root),
        (Kind::Gather, _) => gather::direct(b, input, output, &blocks, root),
        (Kind::Allgather, Bruck) => gather::bruck(b, input, output, &blocks),
        (Kind::Allgather, _) => gather::ring(b, input, output, &blocks),
        (Kind::Alltoall, Bruck) => alltoall::bruck(b, input, output, shape.len),
        (Kind::Alltoall, _) => alltoall::direct(b, input, output, &blocks, &blocks, &[]),
        (kind @ (Kind::Scan | Kind::ExclusiveScan), _) => {
            let scan = if algorithm == Ring { scan::ring } else { scan::doubling };
            scan(b, input, output, kind == Kind::ExclusiveScan)
        }
    }
}

/// The binomial tree over `size` positions with 0 as its root. A subtree is a run of positions.
struct Binomial {
    me: usize,
    size: usize,
}

impl Binomial {
    fn new(b: &Builder) -> Self {
        Self { me: b.me, size: b.size() }
    }

    fn parent(&self) -> Option<usize> {
        (self.me > 0).then(|| self.me & (self.me - 1))
    }

    /// Where the subtree of `position` ends.
    fn end(&self, position: usize) -> usize {
        match position {
            0 => self.size,
            _ => self.size.min(position + (1 << position.trailing_zeros())),
        }
    }

    /// From the smallest subtree to the largest.
    fn children(&self) -> impl DoubleEndedIterator<Item = usize> + use<> {
        let me = self.me;
        (0..(self.end(me) - me).next_power_of_two().ilog2()).map(move |bit| me + (1 << bit))
    }
}
