//! Two real engines, a wire that splits, delays and cuts their streams, and random users whose
//! results are compared with simple models.
//!
//! A seed decides everything. `FARSIDE_TEST_SEED=7 cargo test -p farside --lib simulation` replays
//! one, and `FARSIDE_TEST_SEED=0..100000` searches further.

mod memory;
mod messages;
mod rails;
mod wire;

use std::ops::Range;

use fastrand::Rng;

use super::Node;
use crate::error::{Error, ErrorKind};
use crate::protocol::transport::Transport;
use crate::request::Request;
use memory::Memory;
use messages::Messages;
use wire::Wire;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Ending {
    /// Everything is received, and then the endpoint is closed.
    Drained,
    /// One side or both close in the middle of things.
    Closed,
    /// The wire is cut in the middle of things.
    Cut,
}

struct World {
    random: Rng,
    nodes: [Node; 2],
    wire: Wire,
}

impl World {
    fn new(transport: Transport, mut random: Rng) -> Self {
        let (links, wire) = Wire::new(transport, &mut random);
        let limits = [0, 4 << 10, 200 << 10, 64 << 20];
        let nodes = links.map(|link| Node::new(link, limits[random.usize(..limits.len())]));
        Self { random, nodes, wire }
    }

    /// Lets a little happen.
    fn stir(&mut self) {
        let side = self.random.usize(..2);
        match self.random.u8(..40) {
            0 => self.nodes[side].beat(),
            1..20 => _ = self.nodes[side].take_turn(),
            _ => _ = self.wire.carry(side, size(&mut self.random, 18).max(1)),
        }
    }

    /// Runs until both engines sleep and the wire is empty.
    fn settle(&mut self) {
        let mut busy = |side: usize| self.nodes[side].take_turn() | self.wire.carry(side, 1 << 16);
        // An engine may still send something as it falls asleep.
        let mut is_at_rest = |_| !(busy(0) | busy(1) | busy(0));
        assert!((0..100_000).any(&mut is_at_rest), "they never came to rest");
        for node in &self.nodes {
            assert!(!node.worker.0.enter().unwrap().progress(), "an engine slept with work to do");
        }
    }
}

/// Up to `1 << bits`, and as often tiny as huge.
fn size(random: &mut Rng, bits: u32) -> usize {
    let most = 1 << random.u32(..=bits);
    random.usize(..=most)
}

/// Bytes that tell which they are, and where they stand.
fn contents(number: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    Rng::with_seed(number as u64).fill(&mut bytes);
    bytes
}

fn outcome<T: crate::request::Outcome<crate::worker::Local>>(
    request: Request<T>,
) -> Result<T, Error> {
    assert!(request.is_done(), "a request hangs");
    request.wait().map_err(Into::into)
}

fn simulate(transport: Transport, ending: Ending, seed: u64) {
    let mut world = World::new(transport, Rng::with_seed(seed));
    let mut messages = [0, 1].map(|sender| Messages::new(sender, ending, &mut world.random));
    let mut memories = [0, 1].map(|user| Memory::new(user, &mut world));
    // Users that outrun the wire fill its queues.
    let haste = world.random.u8(1..8);
    for _ in 0..world.random.usize(..300) {
        let World { random, nodes, .. } = &mut world;
        let side = random.usize(..2);
        // Gathering keeps the real clock from deciding when bytes are written.
        match random.u8(..10) {
            roll if roll >= haste => world.stir(),
            _ if random.bool() => nodes[side].worker.gather(|| memories[side].act(random)),
            _ => nodes[side].worker.gather(|| messages[side].act(nodes, random)),
        }
    }
    let closes = end(&mut world, ending, &mut messages);
    let closed = closes.map(|close| close.map(outcome));
    for (node, closed) in world.nodes.iter().zip(&closed) {
        let error = node.endpoint.check().unwrap_err();
        assert!(ending == Ending::Cut || error.kind() == ErrorKind::Closed, "{error}");
        assert!(ending != Ending::Drained || closed.as_ref().is_none_or(Result::is_ok));
    }
    for (side, (messages, memory)) in messages.into_iter().zip(memories).enumerate() {
        let has_delivered = ending == Ending::Drained
            || ending == Ending::Closed && matches!(closed[side], Some(Ok(())));
        messages.check(has_delivered);
        memory.check(has_delivered);
    }
}

fn end(
    world: &mut World,
    ending: Ending,
    messages: &mut [Messages; 2],
) -> [Option<Request<()>>; 2] {
    if ending == Ending::Drained {
        world.settle();
        while messages.iter_mut().any(|messages| messages.receive_another(&world.nodes)) {
            world.settle();
        }
    }
    let closers = world.random.u8(u8::from(ending != Ending::Cut)..4);
    let closes = [0, 1].map(|side| {
        (0..world.random.u8(..12)).for_each(|_| world.stir());
        (closers >> side & 1 == 1).then(|| world.nodes[side].endpoint.start_close())
    });
    if ending == Ending::Cut && !world.wire.cut() {
        world.nodes[world.random.usize(..2)].endpoint.abort();
    }
    world.settle();
    // A close waits until its long messages have been received.
    while messages.iter_mut().any(|messages| messages.receive_another(&world.nodes)) {
        world.settle();
    }
    closes
}

fn seeds(count: u64) -> Range<u64> {
    let Ok(text) = std::env::var("FARSIDE_TEST_SEED") else { return 0..count };
    match text.split_once("..") {
        Some((first, end)) => first.parse().unwrap()..end.parse().unwrap(),
        None => text.parse().map(|seed| seed..seed + 1).unwrap(),
    }
}

fn search(ending: Ending) {
    for seed in seeds(100) {
        for transport in [Transport::Tcp, Transport::Shm] {
            let run = std::panic::catch_unwind(|| simulate(transport, ending, seed));
            assert!(run.is_ok(), "it failed over {transport} with FARSIDE_TEST_SEED={seed}");
        }
    }
}

#[test]
fn every_operation_agrees_with_the_model() {
    search(Ending::Drained);
}

#[test]
fn a_close_delivers_what_was_sent_and_ends_the_rest() {
    search(Ending::Closed);
}

#[test]
fn a_cut_ends_every_request_and_corrupts_nothing() {
    search(Ending::Cut);
}
