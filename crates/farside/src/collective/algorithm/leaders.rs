//! Collectives over several hosts: slots within each, and messages between one leader of each.

use super::{alltoall, by_messages, slots};
use crate::collective::schedule::{Builder, Extent};
use crate::collective::shape::{Blocks, Shape};
use crate::collective::topology::Topology;
use crate::collective::tuning::{LEADER_BLOCK, MOST_REGROUPED, MOST_STAGED};
use crate::config::algorithms::Kind;

pub(super) fn compile(
    b: &mut Builder,
    shape: &Shape,
    topology: &Topology,
    input: Extent,
    output: Extent,
) {
    let hierarchy = Hierarchy::new(shape, topology, b.me);
    match shape.kind {
        Kind::Barrier | Kind::Allreduce => {
            let combined = hierarchy.reduce(b, input, output);
            hierarchy.between(b, shape, combined, output);
            hierarchy.broadcast(b, output);
        }
        Kind::Reduce => {
            let forwards = b.me != shape.root && hierarchy.members.len() > 1;
            let partial = if forwards { hierarchy.stage(b, input.len) } else { output };
            let combined = hierarchy.reduce(b, input, partial);
            hierarchy.between(b, shape, combined, output);
        }
        Kind::Broadcast => {
            hierarchy.between(b, shape, input, output);
            hierarchy.broadcast(b, output);
        }
        Kind::Gather | Kind::Allgather => hierarchy.gather(b, input, output),
        Kind::Scatter => hierarchy.scatter(b, input, output),
        Kind::ReduceScatter => {
            let partial = hierarchy.stage(b, input.len);
            let combined = hierarchy.reduce(b, input, partial);
            hierarchy.scatter(b, combined, output);
        }
        Kind::Alltoall => hierarchy.alltoall(b, input, output),
        Kind::Scan | Kind::ExclusiveScan => unreachable!("a scan is never worth leaders"),
    }
}

/// Where each block crosses the network once in any case, leaders save messages and no bytes.
pub(super) fn is_worth_leaders(shape: &Shape, topology: &Topology) -> bool {
    let size = topology.size();
    let total = || shape.blocks(size).total();
    let is_short = || total() <= MOST_STAGED.min(size * LEADER_BLOCK);
    match shape.kind {
        Kind::Barrier | Kind::Broadcast | Kind::Reduce | Kind::Allreduce => true,
        // A result depends on the order of the ranks, which hosts need not keep.
        Kind::Scan | Kind::ExclusiveScan => false,
        Kind::Allgather => topology.is_grouped() || total() <= MOST_STAGED,
        Kind::Gather | Kind::Scatter | Kind::ReduceScatter => is_short(),
        Kind::Alltoall => {
            let most = topology.widest();
            is_short() && most * size <= MOST_REGROUPED && most * total() <= MOST_STAGED
        }
    }
}

/// One rank's part in a call that goes through leaders.
struct Hierarchy<'a> {
    shape: &'a Shape,
    topology: &'a Topology,
    /// The rank's host, that host's ranks, and the places of this rank and its leader among them.
    host: usize,
    members: &'a [usize],
    member: usize,
    leader: usize,
}

impl<'a> Hierarchy<'a> {
    fn new(shape: &'a Shape, topology: &'a Topology, rank: usize) -> Self {
        let ((host, member), (root_host, root_member)) =
            (topology.places[rank], topology.places[shape.root]);
        // A root leads its own host, which saves a hop.
        let leader = if host == root_host { root_member } else { 0 };
        Self { shape, topology, host, members: &topology.hosts[host], member, leader }
    }

    fn leads(&self) -> bool {
        self.member == self.leader
    }

    /// Scratch that only a leader has.
    fn stage(&self, b: &mut Builder, len: usize) -> Extent {
        b.scratch(if self.leads() { len } else { 0 })
    }

    /// Runs `phase` on the host's segment. False if the rank is alone there.
    fn within(&self, b: &mut Builder, phase: impl FnOnce(&mut Builder)) -> bool {
        let has_company = self.members.len() > 1;
        if has_company {
            b.among(self.members.to_vec(), self.member, phase);
        }
        has_company
    }

    fn among_leaders(&self, b: &mut Builder, phase: impl FnOnce(&mut Builder)) {
        if self.leads() {
            let mut leaders: Vec<_> = self.topology.hosts.iter().map(|ranks| ranks[0]).collect();
            leaders[self.topology.places[self.shape.root].0] = self.shape.root;
            b.among(leaders, self.host, phase);
        }
    }

    fn between(&self, b: &mut Builder, shape: &Shape, input: Extent, output: Extent) {
        let shape = Shape { root: self.topology.places[shape.root].0, ..shape.clone() };
        self.among_leaders(b, |b| by_messages(b, &shape, None, input, output));
    }

    /// Returns where the leader has the host's combined data: in `place`, unless it is alone.
    fn reduce(&self, b: &mut Builder, input: Extent, place: Extent) -> Extent {
        if self.within(b, |b| slots::reduce(b, input, place, Some(self.leader))) {
            place
        } else {
            input
        }
    }

    /// The same for the members' blocks, side by side.
    fn collect(&self, b: &mut Builder, input: Extent, place: Extent, local: &Blocks) -> Extent {
        let phase = |b: &mut Builder| slots::gather(b, input, place, local, Some(self.leader));
        if self.within(b, phase) { place } else { input }
    }

    fn distribute(&self, b: &mut Builder, ours: Extent, output: Extent, local: &Blocks) {
        if !self.within(b, |b| slots::scatter(b, ours, output, local, self.leader)) {
            b.copy(output, ours);
        }
    }

    fn broadcast(&self, b: &mut Builder, data: Extent) {
        self.within(b, |b| slots::broadcast(b, data, data, self.leader));
    }

    /// The blocks of the team's ranks and of this host's, and the call with one block for each host.
    fn blocks(&self) -> (Blocks, Blocks, Shape) {
        let all = self.shape.blocks(self.topology.size());
        let len = |ranks: &Vec<usize>| ranks.iter().map(|rank| all.len(*rank)).sum();
        let by_host = self.shape.with_blocks(self.topology.hosts.iter().map(len));
        let local = Blocks::new(self.members.iter().map(|rank| all.len(*rank)));
        (all, local, by_host)
    }

    /// Pairs each run of consecutive ranks on a host, as it lies in `ranked`, with its place in
    /// `grouped`. There a host's blocks are side by side, and can travel as one.
    fn runs(&self, blocks: &Blocks, ranked: Extent, grouped: Extent) -> Vec<(Extent, Extent)> {
        let runs = self.topology.hosts.iter().flat_map(|ranks| ranks.chunk_by(|a, b| a + 1 == *b));
        let mut end = 0;
        let pair = |run: &[usize]| {
            let run = blocks.run(ranked, run[0], run[0] + run.len());
            end += run.len;
            (run, grouped.part(end - run.len..end))
        };
        runs.map(pair).collect()
    }

    /// To the root, or to all.
    fn gather(&self, b: &mut Builder, input: Extent, output: Extent) {
        let (all, local, by_host) = self.blocks();
        let is_for_all = self.shape.kind == Kind::Allgather;
        let gets_all = self.leads() && (is_for_all || b.me == self.shape.root);
        let is_in_order = !gets_all || self.topology.is_grouped();
        let grouped = if is_in_order { output } else { b.scratch(output.len) };
        let place = match gets_all {
            true => by_host.blocks(self.topology.hosts.len()).of(grouped, self.host),
            false => self.stage(b, local.total()),
        };
        let ours = self.collect(b, input, place, &local);
        self.between(b, &by_host, ours, grouped);
        if !is_in_order {
            self.runs(&all, output, grouped).into_iter().for_each(|(to, from)| b.copy(to, from));
        }
        if is_for_all {
            self.broadcast(b, output);
        }
    }

    /// The root's `whole`, or in a reduce-scatter the combination of every leader's.
    fn scatter(&self, b: &mut Builder, mut whole: Extent, output: Extent) {
        let (all, local, by_host) = self.blocks();
        if self.leads() && !self.topology.is_grouped() {
            let grouped = b.scratch(whole.len);
            self.runs(&all, whole, grouped).into_iter().for_each(|(from, to)| b.copy(to, from));
            whole = grouped;
        }
        let ours = self.stage(b, local.total());
        self.between(b, &by_host, whole, ours);
        self.distribute(b, ours, output, &local);
    }

    /// All that one host has for another is one message, in the order of senders and then of receivers.
    fn alltoall(&self, b: &mut Builder, input: Extent, output: Extent) {
        let (len, members, hosts) = (self.shape.len, self.members.len(), &self.topology.hosts);
        let rows = Blocks::new(self.members.iter().map(|_| input.len));
        let [held, outgoing, incoming] = [(); 3].map(|()| self.stage(b, rows.total()));
        let sent = self.collect(b, input, held, &rows);
        self.among_leaders(b, |b| {
            let by_host = Blocks::new(hosts.iter().map(|ranks| members * ranks.len() * len));
            let mut end = 0;
            for (ranks, sender) in
                hosts.iter().flat_map(|ranks| (0..members).map(move |at| (ranks, at)))
            {
                for run in ranks.chunk_by(|a, b| a + 1 == *b) {
                    let blocks =
                        rows.of(sent, sender).part(run[0] * len..(run[0] + run.len()) * len);
                    b.copy(outgoing.part(end..end + blocks.len), blocks);
                    end += blocks.len;
                }
            }
            if hosts.iter().all(|ranks| ranks.len() == members) {
                let even = Shape { len: by_host.len(0), ..self.shape.clone() };
                by_messages(b, &even, None, outgoing, incoming);
            } else {
                alltoall::direct(b, outgoing, incoming, &by_host, &by_host, &[]);
            }
            for (index, &sender) in hosts.iter().flatten().enumerate() {
                for receiver in 0..members {
                    let block = incoming.piece(index * members + receiver, len);
                    b.copy(rows.of(held, receiver).piece(sender, len), block);
                }
            }
        });
        self.distribute(b, held, output, &rows);
    }
}
