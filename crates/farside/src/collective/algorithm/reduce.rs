//! Reductions by messages. Rooted ones have their root at position 0.

use std::collections::VecDeque;

use super::{Binomial, gather};
use crate::collective::schedule::{Builder, Extent};
use crate::collective::shape::Blocks;
use crate::collective::tuning::{PIECES_AHEAD, piece_for};

/// Scratch through which a peer's data passes in pieces, each reduced while the next ones travel.
pub(super) struct Staging {
    /// No piece is shorter, unless it is all that there is. None is twice as long.
    shortest: usize,
    /// The room for one piece in `ring`.
    room: usize,
    ring: Extent,
    /// The pieces that have been asked for since the ring was last empty.
    posted: usize,
    /// Those that are not reduced yet, oldest first: each one's receive, its place in the ring, and its use.
    pending: VecDeque<(usize, Extent, Intake)>,
}

/// Data to take in: `to` becomes `own` combined with what `position` sends.
#[derive(Clone, Copy)]
pub(super) struct Intake {
    pub position: usize,
    pub own: Extent,
    pub to: Extent,
}

impl Staging {
    const DEPTH: usize = PIECES_AHEAD + 1;

    /// For intakes of up to `len` bytes, in a call on `whole` bytes.
    pub fn new(b: &mut Builder, len: usize, whole: usize) -> Self {
        let shortest = piece_for(whole).next_multiple_of(b.unit);
        let room = len.min(2 * shortest);
        let ring = b.scratch(Self::DEPTH * room);
        Self { shortest, room, ring, posted: 0, pending: VecDeque::new() }
    }

    /// How many pieces `data` makes.
    fn count(&self, data: Extent) -> usize {
        (data.len / self.shortest).max(1)
    }

    /// The last piece takes what is left over.
    fn piece(&self, data: Extent, index: usize) -> Extent {
        let end =
            if index + 1 == self.count(data) { data.len } else { (index + 1) * self.shortest };
        data.part(index * self.shortest..end)
    }

    /// Sends and takes in, side by side.
    pub fn exchange(
        &mut self,
        b: &mut Builder,
        send: Option<(usize, Extent)>,
        intake: Option<Intake>,
    ) {
        self.overlap(b, send, intake);
        self.finish(b);
    }

    /// The same, but it leaves the last pieces to be reduced while the next exchange's first ones travel.
    fn overlap(&mut self, b: &mut Builder, send: Option<(usize, Extent)>, intake: Option<Intake>) {
        let sent = send.map_or(0, |(_, extent)| self.count(extent));
        let taken = intake.map_or(0, |intake| self.count(intake.own));
        let earlier = self.pending.back().map_or(0, |(arrival, ..)| *arrival);
        for index in 0..sent.max(taken) {
            if let Some(Intake { position, own, to }) = intake.filter(|_| index < taken) {
                let (own, to) = (self.piece(own, index), self.piece(to, index));
                let staged = self.ring.piece(self.posted % Self::DEPTH, self.room).first(own.len);
                self.pending.push_back((
                    b.recv(position, staged),
                    staged,
                    Intake { position, own, to },
                ));
                self.posted += 1;
            }
            if let Some((position, extent)) = send.filter(|_| index < sent) {
                let piece = self.piece(extent, index);
                let is_needed = |&(arrival, _, intake): &(usize, Extent, Intake)| {
                    arrival <= earlier && intake.to.overlaps(piece)
                };
                let needed = self.pending.iter().rposition(is_needed).map_or(0, |last| last + 1);
                self.reduce(b, needed);
                b.send(position, piece);
            }
            self.reduce(b, self.pending.len().saturating_sub(PIECES_AHEAD));
        }
    }

    fn finish(&mut self, b: &mut Builder) {
        self.reduce(b, self.pending.len());
        self.posted = 0;
    }

    /// Reduces the oldest `count` pieces.
    fn reduce(&mut self, b: &mut Builder, count: usize) {
        for (arrival, staged, Intake { position, own, to }) in self.pending.drain(..count) {
            b.await_recvs(arrival);
            // Two ranks that combine the same pair put the lower one's data on the left.
            let (left, right) = if b.me < position { (own, staged) } else { (staged, own) };
            b.reduce(to, left, right, false);
        }
    }
}

/// Runs `core` among the first power of two positions. The rest hand in their data and get the result.
fn among_power_of_two(
    b: &mut Builder,
    input: Extent,
    output: Extent,
    core: impl FnOnce(&mut Builder, &mut Staging, usize, Extent),
) {
    let count = 1 << b.size().ilog2();
    let mut staging = Staging::new(b, input.len, input.len);
    if b.me >= count {
        staging.exchange(b, Some((b.me - count, input)), None);
        b.recv_now(b.me - count, output);
    } else if b.me + count < b.size() {
        let position = b.me + count;
        staging.exchange(b, None, Some(Intake { position, own: input, to: output }));
        core(b, &mut staging, count, output);
        b.send(position, output);
    } else {
        core(b, &mut staging, count, input);
    }
}

/// Recursive doubling: log N steps, each with all the data.
pub(super) fn doubling(b: &mut Builder, input: Extent, output: Extent) {
    among_power_of_two(b, input, output, |b, staging, count, mut own| {
        for bit in 0..count.ilog2() {
            let position = b.me ^ (1 << bit);
            staging.exchange(b, Some((position, own)), Some(Intake { position, own, to: output }));
            own = output;
        }
    });
}

/// Recursive halving and then doubling: 2 log N steps, and under twice the data in all.
pub(super) fn halving(b: &mut Builder, input: Extent, output: Extent) {
    among_power_of_two(b, input, output, |b, staging, count, mut source| {
        let blocks = Blocks::even(input.len, b.unit, count);
        let half = |whole, position: usize, bit: u32| {
            let first = position >> bit << bit;
            blocks.run(whole, first, first + (1 << bit))
        };
        for bit in (0..count.ilog2()).rev() {
            let position = b.me ^ (1 << bit);
            let intake =
                Intake { position, own: half(source, b.me, bit), to: half(output, b.me, bit) };
            staging.exchange(b, Some((position, half(source, position, bit))), Some(intake));
            source = output;
        }
        for bit in 0..count.ilog2() {
            let position = b.me ^ (1 << bit);
            let count = b.recv(position, half(output, position, bit));
            b.send(position, half(output, b.me, bit));
            b.await_recvs(count);
        }
    });
}

/// Each block travels the ring and ends at its owner. `partial` says where a step leaves a block.
fn ring(b: &mut Builder, input: Extent, blocks: &Blocks, partial: impl Fn(usize, usize) -> Extent) {
    let mut staging = Staging::new(b, blocks.largest(), input.len);
    let mut outgoing = blocks.of(input, b.before(1));
    for step in 0..b.size() - 1 {
        let block = b.before(step + 2);
        let intake = Intake {
            position: b.before(1),
            own: blocks.of(input, block),
            to: partial(step, block),
        };
        staging.overlap(b, Some((b.after(1), outgoing)), Some(intake));
        outgoing = intake.to;
    }
    staging.finish(b);
}

pub(super) fn ring_scatter(b: &mut Builder, input: Extent, output: Extent, blocks: &Blocks) {
    let (me, largest) = (b.me, blocks.largest());
    let spare = b.scratch(largest * (b.size() - 2).min(2));
    ring(b, input, blocks, |step, block| match block == me {
        true => output,
        false => spare.piece(step % 2, largest).first(blocks.len(block)),
    });
}

pub(super) fn ring_to_all(b: &mut Builder, input: Extent, output: Extent) {
    let blocks = Blocks::even(input.len, b.unit, b.size());
    ring(b, input, &blocks, |_, block| blocks.of(output, block));
    gather::ring(b, blocks.of(output, b.me), output, &blocks);
}

pub(super) fn ring_to_root(b: &mut Builder, input: Extent, output: Extent) {
    let blocks = Blocks::even(input.len, b.unit, b.size());
    let own = if b.me == 0 { blocks.of(output, 0) } else { b.scratch(blocks.len(b.me)) };
    ring_scatter(b, input, own, &blocks);
    gather::direct(b, own, output, &blocks, 0);
}

/// Only the root's `output` is written.
pub(super) fn tree(b: &mut Builder, input: Extent, output: Extent) {
    let tree = Binomial::new(b);
    let inner = tree.children().next().is_some();
    let len = if inner { input.len } else { 0 };
    let mut staging = Staging::new(b, len, input.len);
    let to = if b.me == 0 { output } else { b.scratch(len) };
    let mut own = input;
    for position in tree.children() {
        staging.exchange(b, None, Some(Intake { position, own, to }));
        own = to;
    }
    if let Some(parent) = tree.parent() {
        staging.exchange(b, Some((parent, own)), None);
    }
}
