//! Predicts how long a call takes, by running all ranks' schedules against clocks and moving no data.
//!
//! Each rank has a core of its own. Each host has one full-duplex link to a switch that never blocks.
//! A message holds its sender's and its receiver's link for as long as its bytes take. A long one
//! starts only after a round trip with its receive.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, VecDeque};

use crate::collective::position::Position;
use crate::collective::schedule::{Schedule, Step};
use crate::collective::topology::Topology;
use crate::collective::tuning::{BODIES, HEADS};

/// In nanoseconds.
pub(super) type Time = u64;

/// Rates are in bytes a nanosecond.
#[derive(Clone, Copy)]
pub(super) struct Network {
    pub name: &'static str,
    /// From the start of a short send to the end of its receive.
    pub latency: Time,
    /// The part of that which a rank's core spends on starting a send, and again on a receive.
    pub overhead: Time,
    pub rate: f64,
    /// The longest message that does not wait for its receive.
    pub eager: usize,
}

impl Network {
    fn time_for(self, len: usize) -> Time {
        (len as f64 / self.rate) as Time
    }
}

pub(super) const RDMA: Network =
    Network { name: "100 Gb/s, 2 us", latency: 2000, overhead: 200, rate: 12.5, eager: 64 << 10 };
pub(super) const TCP: Network =
    Network { name: "10 Gb/s, 20 us", latency: 20_000, overhead: 3000, rate: 1.25, eager: 1 << 20 };

/// How fast a core copies, or reduces.
const CORE_RATE: f64 = 20.0;
/// From one rank's flag until another on its host sees it.
const HAND_OVER: Time = 100;

#[derive(Default)]
struct Rank {
    position: Position,
    clock: Time,
    /// When each transfer ends, if that is known yet.
    sends: Vec<Option<Time>>,
    recvs: Vec<Option<Time>>,
    awaited: (usize, usize),
    /// When each round was published.
    published: HashMap<u32, Time>,
    /// When each round was released.
    released: Vec<Time>,
    is_blocked: bool,
}

/// A rank's transfer in one direction: its number among those, and when it was started.
type Transfer = (usize, Time);

/// A send and its receive, either of which may come first.
struct Message {
    sender: usize,
    receiver: usize,
    len: usize,
    send: Option<Transfer>,
    recv: Option<Transfer>,
    arrival: Option<Time>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    /// This rank takes its next step.
    Step(usize),
    /// This message begins to leave its host.
    Departure(usize),
}

struct Model<'a> {
    network: Network,
    topology: &'a Topology,
    ranks: Vec<Rank>,
    /// By host: when its link is free again, outward and inward.
    links: Vec<[Time; 2]>,
    messages: Vec<Message>,
    /// By sender and receiver: the messages that lack a send or a receive.
    unmatched: HashMap<(usize, usize), VecDeque<usize>>,
    events: BinaryHeap<Reverse<(Time, Event)>>,
}

/// When the last rank ends, if all begin at once.
pub(super) fn predict(network: Network, topology: &Topology, schedules: &[Schedule]) -> Time {
    let mut model = Model {
        network,
        topology,
        ranks: schedules.iter().map(|_| Rank::default()).collect(),
        links: vec![[0; 2]; topology.hosts.len()],
        unmatched: HashMap::new(),
        messages: Vec::new(),
        events: (0..schedules.len()).map(|rank| Reverse((0, Event::Step(rank)))).collect(),
    };
    let mut ended = 0;
    while let Some(Reverse((time, event))) = model.events.pop() {
        let me = match event {
            Event::Step(rank) => rank,
            Event::Departure(message) => {
                model.depart(message, time);
                continue;
            }
        };
        let Some(step) = model.ranks[me].position.step(&schedules[me]) else {
            ended += 1;
            continue;
        };
        let (end, own) = (model.step(me, step), &mut model.ranks[me]);
        own.is_blocked = end.is_none();
        if let Some(end) = end {
            own.clock = own.clock.max(end);
            own.position.advance(1);
            model.events.push(Reverse((own.clock, Event::Step(me))));
        }
    }
    assert_eq!(ended, schedules.len(), "ranks are deadlocked");
    model.ranks.iter().map(|rank| rank.clock).max().unwrap_or(0)
}

impl Model<'_> {
    /// When the step ends, or `None` if that depends on a step that another rank has not taken.
    fn step(&mut self, me: usize, step: Step) -> Option<Time> {
        let (neighbours, own) = (self.topology.neighbours(me), &mut self.ranks[me]);
        let now = own.clock;
        let latest =
            |ends: &[Option<Time>]| ends.iter().try_fold(now, |at, end| Some(at.max((*end)?)));
        Some(match step {
            Step::Send { rank, from } => self.post(me, rank, true, from.len),
            Step::Recv { rank, to } => self.post(rank, me, false, to.len),
            Step::AwaitSends(count) => {
                latest(&own.sends[own.awaited.0..count]).inspect(|_| own.awaited.0 = count)?
            }
            Step::AwaitRecvs(count) => {
                latest(&own.recvs[own.awaited.1..count]).inspect(|_| own.awaited.1 = count)?
            }
            Step::Copy { to, .. } | Step::Reduce { to, .. } | Step::Divide(to) => {
                now + (to.len as f64 / CORE_RATE) as Time
            }
            Step::Claim { round, inline } => {
                let depth = if inline { HEADS } else { BODIES };
                let Some(last) = (round as usize).checked_sub(depth as usize) else {
                    return Some(now);
                };
                let freed = |rank: &usize| self.ranks[*rank].released.get(last).copied();
                latest(&neighbours.iter().map(freed).collect::<Vec<_>>())?
            }
            Step::Expect { member, round } => {
                *self.ranks[neighbours[usize::from(member)]].published.get(&round)?
            }
            Step::Publish { round } => {
                own.published.insert(round, now + HAND_OVER);
                neighbours.iter().for_each(|rank| self.wake(*rank));
                now
            }
            Step::Release { rounds } => {
                own.released.resize(rounds as usize, now + HAND_OVER);
                neighbours.iter().for_each(|rank| self.wake(*rank));
                now
            }
            Step::Interleave(_) => now,
            Step::Exchange { .. } | Step::Repeat { .. } => unreachable!("{step:?} is not timed"),
        })
    }

    fn wake(&mut self, rank: usize) {
        if std::mem::take(&mut self.ranks[rank].is_blocked) {
            self.events.push(Reverse((self.ranks[rank].clock, Event::Step(rank))));
        }
    }

    /// Starts a send or a receive, and says when its rank can go on.
    fn post(&mut self, sender: usize, receiver: usize, is_send: bool, len: usize) -> Time {
        let Network { latency, overhead, eager, .. } = self.network;
        let own = &mut self.ranks[if is_send { sender } else { receiver }];
        let ends = if is_send { &mut own.sends } else { &mut own.recvs };
        let (number, now) = (ends.len(), own.clock + overhead);
        ends.push(None);

        let queue = self.unmatched.entry((sender, receiver)).or_default();
        let fits = queue.front().is_some_and(|old| self.messages[*old].send.is_none() == is_send);
        let matched = fits.then(|| queue.pop_front()).flatten();
        let index = matched.unwrap_or_else(|| {
            let (send, recv, arrival) = (None, None, None);
            queue.push_back(self.messages.len());
            self.messages.push(Message { sender, receiver, len, send, recv, arrival });
            self.messages.len() - 1
        });
        if queue.is_empty() {
            self.unmatched.remove(&(sender, receiver));
        }
        let message = &mut self.messages[index];
        *(if is_send { &mut message.send } else { &mut message.recv }) = Some((number, now));
        let start = match (message.send, message.recv) {
            _ if len <= eager && is_send => now,
            (Some((_, sent)), Some((_, asked))) if len > eager => {
                asked.max(sent + latency) + latency
            }
            _ if is_send => return now,
            _ => {
                self.ranks[receiver].recvs[number] = message.arrival;
                return now;
            }
        };
        let link = &mut self.links[self.topology.places[sender].0][0];
        let departure = start.max(*link);
        *link = departure + self.network.time_for(len);
        self.events.push(Reverse((departure, Event::Departure(index))));
        now
    }

    fn depart(&mut self, index: usize, now: Time) {
        let Network { latency, overhead, eager, .. } = self.network;
        let Message { sender, receiver, len, send, recv, .. } = self.messages[index];
        let link = &mut self.links[self.topology.places[receiver].0][1];
        *link = now.max(*link) + self.network.time_for(len);
        let arrival = *link + latency - overhead;
        self.messages[index].arrival = Some(arrival);
        let sent = if len <= eager { now } else { arrival + latency };
        send.inspect(|(number, _)| self.ranks[sender].sends[*number] = Some(sent));
        recv.inspect(|(number, _)| self.ranks[receiver].recvs[*number] = Some(arrival));
        self.wake(sender);
        self.wake(receiver);
    }
}
