//! Collectives over several hosts: slots within each, and messages between one leader of each.

use super::{by_messages, slots};
use crate::collective::schedule::{Builder, Extent};
use crate::collective::shape::{Blocks, Kind, Shape, Topology};

/// Returns false, with nothing emitted, where leaders would only add copies.
pub(super) fn compile(
    b: &mut Builder,
    shape: &Shape,
    topology: &Topology,
    input: Extent,
    output: Extent,
) -> bool {
    if topology.hosts.len() == topology.size() {
        return false;
    }
    let (host, member) = topology.places[b.me];
    // A root leads its own host, which saves a hop.
    let (root_host, root_member) = topology.places[shape.root];
    let leader = if host == root_host { root_member } else { 0 };
    let mut leaders: Vec<_> = topology.hosts.iter().map(|ranks| ranks[0]).collect();
    leaders[root_host] = shape.root;

    let members = &topology.hosts[host];
    let within = |b: &mut Builder, phase: &dyn Fn(&mut Builder)| {
        if members.len() > 1 {
            b.among(members.clone(), member, phase);
        }
    };
    let between = |b: &mut Builder, shape: &Shape, input, output| {
        if member == leader {
            let shape = Shape { root: root_host, ..shape.clone() };
            b.among(leaders.clone(), host, |b| by_messages(b, &shape, None, input, output));
        }
    };
    // What a leader has after the first phase, given where that phase leaves it.
    let combined = |place| if members.len() > 1 { place } else { input };

    match shape.kind {
        Kind::Barrier | Kind::Allreduce => {
            within(b, &|b| slots::reduce(b, input, output, Some(leader)));
            between(b, shape, combined(output), output);
            within(b, &|b| slots::broadcast(b, output, output, leader));
        }
        Kind::Reduce => {
            let relays = member == leader && host != root_host && members.len() > 1;
            let partial = if relays { b.scratch(input.len) } else { output };
            within(b, &|b| slots::reduce(b, input, partial, Some(leader)));
            between(b, shape, combined(partial), output);
        }
        Kind::Broadcast => {
            between(b, shape, input, output);
            within(b, &|b| slots::broadcast(b, output, output, leader));
        }
        // A host's blocks must lie side by side to travel as one.
        Kind::Allgather if topology.places.is_sorted() => {
            let blocks = shape.blocks(topology.size());
            let len =
                |ranks: &Vec<usize>| blocks.start(ranks[0] + ranks.len()) - blocks.start(ranks[0]);
            let local = Blocks::new(members.iter().map(|rank| blocks.len(*rank)));
            let ours = blocks.run(output, members[0], members[0] + members.len());
            within(b, &|b| slots::gather(b, input, ours, &local, Some(leader)));
            between(b, &shape.with_blocks(topology.hosts.iter().map(len)), combined(ours), output);
            within(b, &|b| slots::broadcast(b, output, output, leader));
        }
        _ => return false,
    }
    true
}
