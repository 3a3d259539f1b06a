//! Two real verbs links on two of the stand-in's rails, advanced by hand. Each seed runs one kind of
//! operation, cuts a rail at one of its steps, and leaves the rest of the order to chance.
//!
//! `STAND_IN_DEVICES=rail0,rail1 tools/stand-in/run cargo test -p farside --lib -- --ignored simulation::rails`

#[path = "../../../../../tools/stand-in/control.rs"]
mod control;

use control::PortState;
use fastrand::Rng;

use super::wire::Wire;
use super::{contents, outcome, seeds};
use crate::config::Config;
use crate::harness::Node;
use crate::memory::access::Access;
use crate::memory::atomic::{Atomic, Signal};
use crate::message::Tag;
use crate::region::Region;
use crate::remote::RemoteRegion;
use crate::request::{Outcome, Request};
use crate::route::Route;
use crate::route::tests::proven_routes;
use crate::transport::link::Link;
use crate::transport::verbs::VerbsLink;
use crate::worker::Local;

const DEVICES: [&str; 2] = ["rail0", "rail1"];
/// The region has a signal, a counter, and then data.
const DATA: usize = 16;
/// Short, in several pieces, and in a slice for each rail.
const LENS: [usize; 3] = [8, 20_000, 280_000];
const REUSED: u8 = 0xee;

#[derive(Clone, Copy, Debug)]
enum Kind {
    /// Each with its length, and whether its buffer stays registered.
    Message(usize, bool),
    Put(usize, bool),
    PutSignal(usize, bool),
    Get(usize, bool),
    FetchAdd,
    Add,
    Unpack,
    Close,
}

fn kinds() -> Vec<Kind> {
    let buffers = [(LENS[0], false), (LENS[1], false), (LENS[2] / 2, true), (LENS[2], false)];
    let transfers = [Kind::Message, Kind::Put, Kind::PutSignal, Kind::Get];
    let transfers =
        transfers.into_iter().flat_map(|kind| buffers.map(|(len, is_kept)| kind(len, is_kept)));
    transfers.chain([Kind::FetchAdd, Kind::Add, Kind::Unpack, Kind::Close]).collect()
}

struct World {
    nodes: [Node; 2],
    wire: Wire,
    random: Rng,
    /// Steps so far, and the one before which a rail is cut.
    steps: usize,
    cut_at: usize,
    /// The socket shares the first rail's cable.
    states: [PortState; 2],
    /// Whether it may cut again, once all works again.
    may_cut_again: bool,
}

impl World {
    fn new(routes: &[Vec<Route>; 2], mut random: Rng) -> Self {
        let (sockets, wire) = Wire::between_sockets(16 << 10);
        let (allows_tcp, mut routes) = (random.bool(), routes.iter().cloned());
        let link = |socket| {
            Link::Verbs(Box::new(VerbsLink::new(socket, routes.next().unwrap(), allows_tcp)))
        };
        let nodes = sockets.map(link).map(|link| Node::new(link, 1 << 20));
        let (states, may_cut_again) = ([PortState::Up; 2], random.u8(..4) == 0);
        Self { nodes, wire, random, steps: 0, cut_at: usize::MAX, states, may_cut_again }
    }

    fn set(&mut self, rail: usize, state: PortState) {
        self.states[rail] = state;
        control::set_port(DEVICES[rail], state);
    }

    fn cut(&mut self) {
        let (rail, state) = (
            self.random.usize(..2),
            [PortState::Down, PortState::Dropping][self.random.usize(..2)],
        );
        self.set(rail, state);
    }

    /// Lets one of the five parts act. False if it had nothing to do.
    fn act(&mut self, part: usize, choice: u64) -> bool {
        match part {
            0 | 1 => self.nodes[part].take_turn(),
            2 => control::step(choice),
            _ => self.states[0] == PortState::Up && self.wire.carry(part - 3, 1 << 16),
        }
    }

    /// Until the cut, the parts act in a fixed order, so that each step has its number.
    fn step(&mut self) {
        if self.steps < self.cut_at {
            let moved = (0..5).any(|offset| self.act((self.steps + offset) % 5, 0));
            assert!(moved, "it hangs with no cut");
        } else if self.steps == self.cut_at {
            self.cut();
        } else {
            let (roll, choice) = (self.random.usize(..400), self.random.u64(..));
            match roll {
                0 | 1 => self.nodes[roll].beat(),
                2 | 3 => self.set(roll - 2, PortState::Up),
                4 if self.may_cut_again && self.is_whole() => self.cut(),
                _ => _ = self.act(roll % 5, choice),
            }
        }
        self.steps += 1;
    }

    fn is_whole(&self) -> bool {
        let works = |node: &Node| node.endpoint.rails().iter().all(|rail| rail.failure.is_none());
        self.states == [PortState::Up; 2] && self.nodes.iter().all(works)
    }

    fn run_until(&mut self, mut holds: impl FnMut() -> bool) {
        while !holds() {
            assert!(
                self.steps < 200_000,
                "it hangs: {:?}",
                self.nodes.each_ref().map(|it| it.endpoint.rails())
            );
            self.step();
        }
    }

    fn finish<T: Outcome<Local>>(&mut self, request: Request<T>) -> T {
        self.run_until(|| request.has_ended());
        outcome(request).unwrap()
    }

    /// Mends the rails, and lets every late packet land that still can.
    fn settle(&mut self) {
        (0..2).for_each(|rail| self.set(rail, PortState::Up));
        // An engine may still send something as it falls asleep.
        let mut is_at_rest = |_| (0..10).filter(|part| self.act(part % 5, 0)).count() == 0;
        assert!((0..100_000).any(&mut is_at_rest), "they never came to rest");
    }
}

fn read(region: &Region, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    region.read(DATA, &mut bytes).unwrap();
    bytes
}

/// Starts an operation on a vector, or on a registered buffer, and waits for it.
macro_rules! with_buffer {
    ($world:ident, $side:literal, $bytes:expr, $is_kept:expr, |$buffer:ident| $body:expr) => {
        if $is_kept {
            let $buffer = $world.nodes[$side].worker.context().register($bytes);
            $body
        } else {
            let $buffer = $bytes;
            $body
        }
    };
}

/// Runs an operation and checks it. Returns how many bytes of the region the owner may now reuse.
fn operate(world: &mut World, kind: Kind, region: &Region, remote: &RemoteRegion) -> usize {
    let [user, owner] = world.nodes.each_ref().map(|node| node.endpoint.clone());
    match kind {
        Kind::Message(len, is_kept) => with_buffer!(world, 0, contents(1, len), is_kept, |data| {
            with_buffer!(world, 1, vec![0; len], is_kept, |buffer| {
                let (receive, send) = (owner.start_recv(1, buffer), user.start_send(1, data));
                // The sender reuses its buffer at once.
                world.finish(send).fill(REUSED);
                assert!(world.finish(receive).buffer[..] == contents(1, len));
            })
        }),
        Kind::Put(len, is_kept) => with_buffer!(world, 0, contents(1, len), is_kept, |data| {
            let (put, flush) = (remote.start_put(DATA, data), user.start_flush());
            world.finish(put).fill(0);
            world.finish(flush);
            assert!(read(region, len) == contents(1, len), "a flush came before its put");
            return len;
        }),
        Kind::PutSignal(len, is_kept) => {
            with_buffer!(world, 0, contents(1, len), is_kept, |data| {
                drop(remote.start_put_signal(DATA, data, Signal::add(0, 1)));
                world.run_until(|| region.load(0).unwrap() > 0);
                assert!(read(region, len) == contents(1, len), "a signal came before its data");
                return len;
            })
        }
        Kind::Get(len, is_kept) => with_buffer!(world, 0, vec![0; len], is_kept, |buffer| {
            region.write(DATA, &contents(1, len)).unwrap();
            assert!(world.finish(remote.start_get(DATA, buffer))[..] == contents(1, len));
        }),
        Kind::FetchAdd => assert_eq!(world.finish(remote.start_fetch(8, Atomic::Add(1u64))), 0),
        Kind::Add => {
            drop(remote.start_atomic(8, Atomic::Add(1u64)));
            world.finish(user.start_flush());
        }
        Kind::Unpack => {
            assert_eq!(world.finish(user.start_unpack(&region.key())).len(), region.len())
        }
        Kind::Close => world.finish(user.start_close()),
    }
    0
}

/// Returns how many steps the operation took.
fn simulate(routes: &[Vec<Route>; 2], kind: Kind, cut_at: usize, seed: u64) -> usize {
    let mut world = World::new(routes, Rng::with_seed(seed));
    let builder = world.nodes[1].worker.context().region_builder(Access::ALL).revocable(true);
    let region = builder.build(DATA + LENS[2]).unwrap();
    let [user, owner] = world.nodes.each_ref().map(|node| node.endpoint.clone());
    let (unpack, first) = (user.start_unpack(&region.key()), user.start_send(2, vec![0u64]));
    world.settle();
    let remote = outcome(first).and(outcome(unpack)).unwrap();

    (world.steps, world.cut_at) = (0, cut_at);
    drop(user.start_send(2, vec![1u64]));
    let reused = operate(&mut world, kind, &region, &remote);
    let steps = world.steps;
    region.write(DATA, &vec![REUSED; reused]).unwrap();
    let last = if matches!(kind, Kind::Close) {
        1
    } else {
        world.finish(user.start_send(2, vec![2u64]))[0]
    };
    for number in 0..=last {
        assert_eq!(world.finish(owner.start_recv(2, vec![9u64])).buffer, [number]);
    }
    // Whatever is still to be repeated, or on its way, gets its chance.
    if cut_at != usize::MAX {
        (0..100).for_each(|_| world.step());
    }
    world.settle();
    assert!(read(&region, reused).iter().all(|&byte| byte == REUSED), "a late packet landed");
    let expected =
        [matches!(kind, Kind::PutSignal(..)), matches!(kind, Kind::FetchAdd | Kind::Add)];
    assert_eq!([0, 8].map(|offset| region.load(offset).unwrap()), expected.map(u64::from));
    assert!(matches!(kind, Kind::Close) || owner.probe(Tag::ANY).unwrap().is_none());
    steps
}

#[test]
#[ignore = "needs tools/stand-in"]
fn stand_in_a_cut_at_any_step_of_any_operation_changes_no_result() {
    let mut config = Config::default();
    config.set("devices", &DEVICES.join(",")).unwrap();
    let routes = proven_routes(&config);
    control::set_manual(true);
    let steps = |kind| (0..simulate(&routes, kind, usize::MAX, 0)).map(move |step| (kind, step));
    let cases = Vec::from_iter(kinds().into_iter().flat_map(steps));
    let seeds = seeds(10_000);
    println!("{} steps of {} kinds of operation", cases.len(), kinds().len());
    assert!(cases.len() < 10_000, "a step would be left out");
    for seed in seeds {
        let (kind, step) = cases[seed as usize % cases.len()];
        let run = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            simulate(&routes, kind, step, seed)
        }));
        assert!(run.is_ok(), "{kind:?}, cut at step {step}, failed with FARSIDE_TEST_SEED={seed}");
    }
    assert_eq!(control::total("receiver_not_ready"), 0);
}
