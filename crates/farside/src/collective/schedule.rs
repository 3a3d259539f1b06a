//! A collective as one rank's list of steps, and the builder that algorithms write it with.

use std::collections::VecDeque;
use std::ops::Range;

use super::direct::Pair;
use super::tuning::IN_FLIGHT;

/// How many bytes fit in a slot's head, in the cache line of its flag.
pub(super) const INLINE: usize = 56;

/// A piece of memory that a step can name. Rounds count from the start of the call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Area {
    Input,
    Output,
    Scratch,
    Slot { member: u16, round: u32, inline: bool },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Extent {
    pub area: Area,
    pub offset: usize,
    pub len: usize,
}

impl Extent {
    pub fn new(area: Area, len: usize) -> Self {
        Self { area, offset: 0, len }
    }

    /// As much of `range` as lies inside. So no part reaches outside the extent that it came from.
    pub fn part(self, range: Range<usize>) -> Self {
        let start = range.start.min(self.len);
        let len = range.end.clamp(start, self.len) - start;
        Self { area: self.area, offset: self.offset + start, len }
    }

    /// The `index`th piece of `size` bytes; short or empty at the end.
    pub fn piece(self, index: usize, size: usize) -> Self {
        self.part(index * size..(index + 1) * size)
    }

    pub fn first(self, len: usize) -> Self {
        self.part(0..len)
    }

    pub fn overlaps(self, other: Self) -> bool {
        let end = (self.offset + self.len).min(other.offset + other.len);
        self.area == other.area && self.offset.max(other.offset) < end
    }
}

/// How many pieces `len` bytes make. Even none make one, so that ranks still meet.
pub(super) fn pieces(len: usize, size: usize) -> usize {
    len.div_ceil(size.max(1)).max(1)
}

/// The extents of one step are equally long. A target either equals an operand or lies apart from it.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Step {
    Send {
        rank: usize,
        from: Extent,
    },
    Recv {
        rank: usize,
        to: Extent,
    },
    /// Waits until the call's first so many sends are done.
    AwaitSends(usize),
    /// Waits until the call's first so many receives are done.
    AwaitRecvs(usize),
    Copy {
        to: Extent,
        from: Extent,
        stream: bool,
    },
    /// The next two or three steps are copies, the last into the rank's slot, that may go on at once.
    Interleave(usize),
    Reduce {
        to: Extent,
        left: Extent,
        right: Extent,
        stream: bool,
    },
    /// Turns sums into averages.
    Divide(Extent),
    /// Waits until nobody still reads what the rank's own slot for `round` held before.
    Claim {
        round: u32,
        inline: bool,
    },
    Publish {
        round: u32,
    },
    /// Waits until `member` has published `round`.
    Expect {
        member: u16,
        round: u32,
    },
    /// Says that the rank has read all that it will of the first so many rounds.
    Release {
        rounds: u32,
    },
    /// Goes back to step `from`, with private memory `stride` bytes and slots `rounds` further on, until
    /// the laps cover `len` bytes.
    Repeat {
        from: usize,
        len: usize,
        stride: usize,
        rounds: u32,
    },
    /// Exchanges the schedule's `pairs` within the host. No other step of the call uses the segment.
    Exchange {
        input: Extent,
        output: Extent,
    },
}

#[derive(Debug, Default)]
pub(crate) struct Schedule {
    pub steps: Vec<Step>,
    pub scratch: usize,
    /// How many rounds of the segment the call takes if nothing repeats; the same for every member.
    pub rounds: u32,
    /// The ranks that it exchanges messages with.
    pub peers: Vec<usize>,
    /// By member: the blocks of a [`Step::Exchange`].
    pub pairs: Vec<Pair>,
}

/// The sends or the receives that may still be in flight at the end of the steps so far.
#[derive(Default)]
struct Open {
    awaited: usize,
    extents: VecDeque<Extent>,
}

impl Open {
    fn started(&self) -> usize {
        self.awaited + self.extents.len()
    }

    /// How many must be done before `extent` is free of them.
    fn clear_of(&self, extent: Extent) -> usize {
        self.extents
            .iter()
            .rposition(|open| open.overlaps(extent))
            .map_or(0, |at| self.awaited + at + 1)
    }

    /// Whether that needs a wait.
    fn settle(&mut self, count: usize) -> bool {
        let more = count.saturating_sub(self.awaited);
        self.extents.drain(..more);
        self.awaited += more;
        more > 0
    }
}

/// Collects steps, and puts a wait before any that touches memory which a transfer still uses.
pub(super) struct Builder {
    schedule: Schedule,
    sends: Open,
    recvs: Open,
    /// The team's ranks that take part in the present phase. Algorithms name them by position.
    ranks: Vec<usize>,
    /// This rank's position among them.
    pub me: usize,
    /// The size of an element, which no piece may split.
    pub unit: usize,
    /// Whether results should bypass the caches.
    pub streaming: bool,
}

impl Builder {
    pub fn new(rank: usize, size: usize, unit: usize) -> Self {
        Self {
            schedule: Schedule::default(),
            sends: Open::default(),
            recvs: Open::default(),
            ranks: (0..size).collect(),
            me: rank,
            unit,
            streaming: false,
        }
    }

    pub fn size(&self) -> usize {
        self.ranks.len()
    }

    /// Runs `phase` among `ranks`, of which this rank is the `me`th.
    pub fn among(&mut self, ranks: Vec<usize>, me: usize, phase: impl FnOnce(&mut Self)) {
        let outer =
            (std::mem::replace(&mut self.ranks, ranks), std::mem::replace(&mut self.me, me));
        phase(self);
        (self.ranks, self.me) = outer;
    }

    /// Runs `phase` with the positions turned so that `root` is 0.
    pub fn rooted(&mut self, root: usize, phase: impl FnOnce(&mut Self)) {
        let mut ranks = self.ranks.clone();
        ranks.rotate_left(root);
        self.among(ranks, self.before(root), phase);
    }

    /// The position `distance` after this rank's, round the ring.
    pub fn after(&self, distance: usize) -> usize {
        (self.me + distance) % self.size()
    }

    pub fn before(&self, distance: usize) -> usize {
        self.after(self.size() - distance % self.size())
    }

    /// The most whole elements that fit in `len` bytes, and whole cache lines too where they can be.
    pub fn whole(&self, len: usize) -> usize {
        let grain = if len >= 64 * self.unit { 64 * self.unit } else { self.unit };
        (len / grain).max(1) * grain
    }

    pub fn scratch(&mut self, len: usize) -> Extent {
        let offset = self.schedule.scratch.next_multiple_of(64);
        self.schedule.scratch = offset + len;
        Extent { area: Area::Scratch, offset, len }
    }

    pub fn send(&mut self, position: usize, from: Extent) {
        self.will_read(from);
        self.await_sends((self.sends.started() + 1).saturating_sub(IN_FLIGHT));
        self.sends.extents.push_back(from);
        self.schedule.peers.push(self.ranks[position]);
        self.push(Step::Send { rank: self.ranks[position], from });
    }

    /// Returns the count to give to [`Self::await_recvs`].
    pub fn recv(&mut self, position: usize, to: Extent) -> usize {
        self.will_write(to);
        self.await_recvs((self.recvs.started() + 1).saturating_sub(IN_FLIGHT));
        self.recvs.extents.push_back(to);
        self.schedule.peers.push(self.ranks[position]);
        self.push(Step::Recv { rank: self.ranks[position], to });
        self.recvs.started()
    }

    /// Receives and waits, even for no bytes.
    pub fn recv_now(&mut self, position: usize, to: Extent) {
        let count = self.recv(position, to);
        self.await_recvs(count);
    }

    pub fn await_recvs(&mut self, count: usize) {
        if self.recvs.settle(count) {
            self.push(Step::AwaitRecvs(count));
        }
    }

    fn await_sends(&mut self, count: usize) {
        if self.sends.settle(count) {
            self.push(Step::AwaitSends(count));
        }
    }

    fn will_read(&mut self, extent: Extent) {
        self.await_recvs(self.recvs.clear_of(extent));
    }

    fn will_write(&mut self, extent: Extent) {
        self.will_read(extent);
        self.await_sends(self.sends.clear_of(extent));
    }

    pub fn copy(&mut self, to: Extent, from: Extent) {
        self.copy_as(to, from, false);
    }

    /// A copy whose target this call will not read again soon.
    pub fn copy_result(&mut self, to: Extent, from: Extent) {
        self.copy_as(to, from, self.streaming);
    }

    fn copy_as(&mut self, to: Extent, from: Extent, stream: bool) {
        assert!(to.len == from.len && (to == from || !to.overlaps(from)));
        if to != from && to.len > 0 {
            self.will_read(from);
            self.will_write(to);
            self.push(Step::Copy { to, from, stream });
        }
    }

    /// `last` says that this call will not read `to` again soon.
    pub fn reduce(&mut self, to: Extent, left: Extent, right: Extent, last: bool) {
        for operand in [left, right] {
            assert!(to.len == operand.len && (to == operand || !to.overlaps(operand)));
            self.will_read(operand);
        }
        if to.len > 0 {
            self.will_write(to);
            let is_private = !matches!(to.area, Area::Slot { .. });
            let stream = self.streaming && last && is_private && to != left && to != right;
            self.push(Step::Reduce { to, left, right, stream });
        }
    }

    pub fn divide(&mut self, sums: Extent) {
        self.will_write(sums);
        self.push(Step::Divide(sums));
    }

    /// Sets aside `count` rounds of the segment, and returns the first.
    pub fn take_rounds(&mut self, count: usize) -> usize {
        let first = self.schedule.rounds as usize;
        self.schedule.rounds += count as u32;
        first
    }

    pub fn push(&mut self, step: Step) {
        self.schedule.steps.push(step);
    }

    /// Has the steps of `lap`, which may transfer nothing, [repeated](Step::Repeat).
    pub fn repeat(&mut self, len: usize, stride: usize, lap: impl FnOnce(&mut Self)) {
        let (from, before) = (self.mark(), self.schedule.rounds);
        lap(self);
        self.push(Step::Repeat { from, len, stride, rounds: self.schedule.rounds - before });
    }

    /// The team's number for a position.
    pub fn rank(&self, position: usize) -> usize {
        self.ranks[position]
    }

    /// The blocks of `pairs` must lie apart from those that transfers write.
    pub fn exchange(&mut self, input: Extent, output: Extent, pairs: Vec<Pair>) {
        self.schedule.pairs = pairs;
        self.push(Step::Exchange { input, output });
    }

    /// Where the next step will stand.
    pub fn mark(&self) -> usize {
        self.schedule.steps.len()
    }

    /// Replaces the steps since `mark`.
    pub fn rewrite(&mut self, mark: usize, change: impl FnOnce(Vec<Step>) -> Vec<Step>) {
        let steps = change(self.schedule.steps.split_off(mark));
        self.schedule.steps.extend(steps);
    }

    pub fn await_all(&mut self) {
        self.await_recvs(self.recvs.started());
        self.await_sends(self.sends.started());
    }

    pub fn finish(mut self) -> Schedule {
        self.await_all();
        self.schedule.peers.sort_unstable();
        self.schedule.peers.dedup();
        self.schedule
    }
}
