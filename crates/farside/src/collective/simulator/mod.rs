//! Runs all ranks' schedules in one thread, under the least that the executor promises.
//!
//! A send's bytes are read only when it is received, and it is not done until then.
//! Ranks take turns in a seeded order. An element is a `u32`, and reducing adds.

mod predictions;
mod tests;
mod timing;

use std::collections::{HashMap, VecDeque};

use super::direct::{Block, Pair};
use super::position::Position;
use super::schedule::{Area, Extent, INLINE, Schedule, Step};
use super::topology::Topology;
use super::tuning::{BODIES, FRAGMENT, HEADS};

pub(super) const UNIT: usize = 4;

#[derive(Default)]
pub(super) struct Rank {
    pub schedule: Schedule,
    pub input: Vec<u32>,
    pub output: Vec<u32>,
    scratch: Vec<u32>,
    position: Position,
    /// For each transfer that has ended, how many messages in a row led to it.
    sends: Vec<Option<usize>>,
    recvs: Vec<Option<usize>>,
    awaited: (usize, usize),
    released: u64,
    /// The round last published in each head.
    stamps: HashMap<u64, u32>,
    /// The contents of each head and body.
    slots: HashMap<(bool, u64), Vec<u32>>,
    /// By member: what the rank has for it, once it has come to its exchange.
    offered: Vec<Vec<u32>>,
    /// The longest chain of messages that this rank has waited for.
    pub depth: usize,
    pub bytes_sent: usize,
}

impl Rank {
    pub fn new(schedule: Schedule, input: Vec<u32>, output: Vec<u32>) -> Self {
        let scratch = vec![0xdead_beef; schedule.scratch.div_ceil(UNIT)];
        Self { schedule, input, output, scratch, ..Self::default() }
    }
}

/// A transfer's number, its memory, and its rank's depth when it began.
type Waiting = VecDeque<(usize, Extent, usize)>;

pub(super) struct Simulator<'a> {
    topology: &'a Topology,
    ranks: Vec<Rank>,
    /// The unmatched sends and receives from one rank to another.
    wires: HashMap<(usize, usize), (Waiting, Waiting)>,
}

/// Panics on deadlock, on a stray access, and on anything left over.
pub(super) fn run(topology: &Topology, ranks: Vec<Rank>, mut seed: u64) -> Vec<Rank> {
    let mut world = Simulator { topology, ranks, wires: HashMap::new() };
    let mut running: Vec<_> = (0..topology.size()).collect();
    while !running.is_empty() {
        for index in 1..running.len() {
            seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            running.swap(index, (seed >> 33) as usize % (index + 1));
        }
        let mut moved = false;
        running.retain(|&rank| {
            while let Some(step) = world.next_step(rank) {
                if !world.step(rank, step) {
                    return true;
                }
                world.ranks[rank].position.advance(1);
                moved = true;
            }
            false
        });
        assert!(moved || running.is_empty(), "ranks {running:?} are deadlocked");
    }
    assert!(world.wires.is_empty(), "a message was left behind");
    for (index, rank) in world.ranks.iter().enumerate() {
        assert_eq!(rank.awaited, (rank.sends.len(), rank.recvs.len()));
        let leader = &world.ranks[topology.neighbours(index)[0]];
        assert_eq!(rank.released, leader.position.rounds(&leader.schedule));
        assert_eq!(rank.position.rounds(&rank.schedule), rank.released);
    }
    world.ranks
}

impl Simulator<'_> {
    fn next_step(&mut self, rank: usize) -> Option<Step> {
        let own = &mut self.ranks[rank];
        own.position.step(&own.schedule)
    }

    /// Returns false if the step must wait.
    fn step(&mut self, me: usize, step: Step) -> bool {
        let neighbours = self.topology.neighbours(me);
        let own = &mut self.ranks[me];
        match step {
            Step::Send { rank, from } => {
                self.wires.entry((me, rank)).or_default().0.push_back((
                    own.sends.len(),
                    from,
                    own.depth,
                ));
                own.sends.push(None);
                own.bytes_sent += from.len;
                self.deliver(me, rank);
            }
            Step::Recv { rank, to } => {
                self.wires.entry((rank, me)).or_default().1.push_back((
                    own.recvs.len(),
                    to,
                    own.depth,
                ));
                own.recvs.push(None);
                // Until it is done, a receive may have written anything.
                self.memory(me, to).fill(0xbad);
                self.deliver(rank, me);
            }
            Step::AwaitSends(count) => {
                if own.sends[own.awaited.0..count].contains(&None) {
                    return false;
                }
                own.awaited.0 = count;
            }
            Step::AwaitRecvs(count) => {
                let recvs = &own.recvs[own.awaited.1..count];
                if recvs.contains(&None) {
                    return false;
                }
                own.depth =
                    recvs.iter().flatten().fold(own.depth, |depth, other| depth.max(*other));
                own.awaited.1 = count;
            }
            Step::Copy { to, from, .. } => {
                let data = self.memory(me, from).to_vec();
                self.memory(me, to).copy_from_slice(&data);
            }
            Step::Reduce { to, left, right, .. } => {
                let mut sums = self.memory(me, left).to_vec();
                let right = self.memory(me, right);
                sums.iter_mut().zip(right).for_each(|(sum, other)| *sum = sum.wrapping_add(*other));
                self.memory(me, to).copy_from_slice(&sums);
            }
            Step::Interleave(count) => {
                let copies = (1..=count).map(|ahead| own.position.copy_ahead(&own.schedule, ahead));
                let copies = copies.map(|(to, from, _)| (to, from));
                for (index, (to, _)) in copies.clone().enumerate() {
                    let clashes = |(other, (target, source)): (usize, (Extent, Extent))| {
                        to.overlaps(source) || other != index && to.overlaps(target)
                    };
                    assert!(
                        !copies.clone().enumerate().any(clashes),
                        "{to:?} is interleaved in use"
                    );
                }
            }
            Step::Exchange { input, output } => return self.exchange(me, input, output),
            Step::Repeat { .. } => unreachable!("a position unrolls loops"),
            Step::Divide(_) => unreachable!("the simulated calls only add"),
            Step::Claim { round, inline } => {
                let depth = if inline { HEADS } else { BODIES };
                return neighbours
                    .iter()
                    .all(|rank| self.ranks[*rank].released + depth > u64::from(round));
            }
            Step::Publish { round } => _ = own.stamps.insert(u64::from(round) % HEADS, round),
            Step::Expect { member, round } => {
                let writer = &self.ranks[neighbours[usize::from(member)]];
                return writer.stamps.get(&(u64::from(round) % HEADS)) == Some(&round);
            }
            Step::Release { rounds } => {
                assert!(own.released <= u64::from(rounds));
                own.released = u64::from(rounds);
            }
        }
        true
    }

    /// It ends once the whole host has begun it. Tests with real ranks cover its rounds.
    fn exchange(&mut self, me: usize, input: Extent, output: Extent) -> bool {
        let (neighbours, pairs) =
            (self.topology.neighbours(me), self.ranks[me].schedule.pairs.clone());
        let part = |whole: Extent, Block { start, len }| whole.part(start..start + len);
        if self.ranks[me].offered.is_empty() {
            let offer = |pair: &Pair| self.memory(me, part(input, pair.sent)).to_vec();
            self.ranks[me].offered = pairs.iter().map(offer).collect();
        }
        if neighbours.iter().any(|rank| self.ranks[*rank].offered.is_empty()) {
            return false;
        }
        for (rank, pair) in neighbours.iter().zip(pairs) {
            let data = self.ranks[*rank].offered[self.topology.places[me].1].clone();
            self.memory(me, part(output, pair.received)).copy_from_slice(&data);
        }
        true
    }

    fn deliver(&mut self, sender: usize, receiver: usize) {
        let (sends, recvs) = self.wires.get_mut(&(sender, receiver)).unwrap();
        let Some((&(send, from, depth), &(recv, to, _))) = sends.front().zip(recvs.front()) else {
            return;
        };
        sends.pop_front();
        recvs.pop_front();
        if sends.is_empty() && recvs.is_empty() {
            self.wires.remove(&(sender, receiver));
        }
        let data = self.memory(sender, from).to_vec();
        self.memory(receiver, to).copy_from_slice(&data);
        self.ranks[sender].sends[send] = Some(depth);
        self.ranks[receiver].recvs[recv] = Some(depth + 1);
    }

    fn memory(&mut self, me: usize, extent: Extent) -> &mut [u32] {
        assert!(
            extent.offset.is_multiple_of(UNIT) && extent.len.is_multiple_of(UNIT),
            "{extent:?} splits an element"
        );
        let range = extent.offset / UNIT..(extent.offset + extent.len) / UNIT;
        let words = match extent.area {
            Area::Input => &mut self.ranks[me].input,
            Area::Output => &mut self.ranks[me].output,
            Area::Scratch => &mut self.ranks[me].scratch,
            Area::Slot { member, round, inline } => {
                let neighbours = self.topology.neighbours(me);
                let (depth, room) = if inline { (HEADS, INLINE) } else { (BODIES, FRAGMENT) };
                assert!(extent.offset + extent.len <= room, "{extent:?} overflows its slot");
                assert!(self.ranks[me].released <= u64::from(round), "{extent:?} was released");
                let (owner, index) = (usize::from(member), u64::from(round) % depth);
                let words = self.ranks[neighbours[owner]].slots.entry((inline, index)).or_default();
                words.resize(words.len().max(range.end), 0xbad);
                words
            }
        };
        &mut words[range]
    }
}
