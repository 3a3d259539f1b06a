//! Chooses how to copy long pieces into shared memory, and out of it.
//!
//! Between cores that share a cache, plain stores are the fastest. Between those that do not, taking
//! each line back from the reader costs several times as much as streaming through main memory. The
//! C library's copy may overwrite lines without fetching them, which beats plain stores on some CPUs
//! and is far slower on others. Threads and virtual CPUs move, so the writer keeps timing each way.

use std::cell::Cell;
use std::sync::atomic::{Ordering::SeqCst, fence};
use std::time::Instant;

use super::bulk;
use super::interleave::{Move, interleave};
use super::shared::{Span, SpanMut};
use crate::sys::Timings;

/// For a shorter piece, the way through main memory takes longer than it saves.
const SHORTEST: usize = 2 << 10;
/// After this many bytes a piece is timed, in each way by turns. No piece counts for more than a 64th.
const PERIOD: usize = 1 << 20;
/// Streaming starts once the better of the other ways costs this many tenths of it. It also slows the reader.
const START: u64 = 15;
/// It stops below this many. While it lasts, the other ways find no line in any cache, and look worse.
const STOP: u64 = 22;
/// Some alignments alone make the library twenty times slower, which a median would miss. So one
/// copy that costs this many times a plain one rules it out, until it has been timed so often again.
const FAR_SLOWER: u64 = 4;
const PROBATION: u8 = 16;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Way {
    #[default]
    Plain,
    Library,
    Streamed,
}

/// One thread's experience with its copies.
#[derive(Debug, Default)]
pub(crate) struct StorePolicy {
    inward: Choice<3>,
    /// These never stream, since the cost of that falls on the program's next read.
    outward: Choice<2>,
}

/// The choice among the first `WAYS` ways.
#[derive(Debug, Default)]
struct Choice<const WAYS: usize> {
    way: Cell<Way>,
    /// What has been written since the last timed piece, and in which way that was.
    untimed: Cell<usize>,
    last_timed: Cell<Way>,
    probation: Cell<u8>,
    timings: [Cell<Timings>; 3],
}

impl StorePolicy {
    /// Writes a piece that another core is about to read.
    #[inline(always)]
    pub(crate) fn copy(&self, to: SpanMut<'_>, from: Span<'_>) {
        self.inward.copy(to, from);
    }

    /// Writes a piece that the program itself is about to read.
    #[inline(always)]
    pub(crate) fn copy_out(&self, to: SpanMut<'_>, from: Span<'_>) {
        self.outward.copy(to, from);
    }

    /// As [`interleave()`], where the last copy is the one that another core reads.
    pub(crate) fn interleave<const N: usize>(&self, mut copies: [Move<'_>; N]) -> bool {
        let way = self.inward.way.get();
        copies[N - 1].stream = way == Way::Streamed;
        let is_interleaved = way != Way::Library && !self.inward.is_due() && interleave(copies);
        if is_interleaved {
            self.inward.count(copies[N - 1].from.len());
        }
        is_interleaved
    }

    /// Whether the lines for a next piece of `len` should be fetched ahead. That would only hinder
    /// the other ways, and would hide the cost of a piece that is timed.
    #[inline(always)]
    pub(crate) fn wants_lines(&self, len: usize) -> bool {
        len < SHORTEST || self.inward.way.get() == Way::Plain && !self.inward.is_due()
    }
}

impl<const WAYS: usize> Choice<WAYS> {
    #[inline(always)]
    fn copy(&self, to: SpanMut<'_>, from: Span<'_>) {
        match from.len().min(to.len()) {
            ..SHORTEST => to.copy_from(from),
            len => self.copy_long(to.without_registry(), from.first(len).without_registry()),
        }
    }

    #[inline(always)]
    fn count(&self, len: usize) {
        self.untimed.update(|bytes| bytes + len.min(PERIOD / 64));
    }

    #[inline(always)]
    fn is_due(&self) -> bool {
        self.untimed.get() >= PERIOD
    }

    #[inline(never)]
    fn copy_long(&self, to: SpanMut<'_>, from: Span<'_>) {
        let copy = |way| match way {
            Way::Plain => to.copy_from(from),
            Way::Library => to.memmove(from),
            Way::Streamed => bulk::stream(to, from),
        };
        if !self.is_due() {
            self.count(from.len());
            return copy(self.way.get());
        }
        self.untimed.set(0);
        let ways = [Way::Plain, Way::Library, Way::Streamed];
        self.last_timed.update(|way| ways[(way as usize + 1) % WAYS]);
        // Stores count once they have left the core.
        fence(SeqCst);
        let start = Instant::now();
        copy(self.last_timed.get());
        fence(SeqCst);
        self.learn(self.last_timed.get(), Timings::cost(from.len(), start.elapsed()));
    }

    fn learn(&self, way: Way, cost: u32) {
        self.timings[way as usize].update(|timings| timings.with(cost));
        let [plain, library, streamed] = self.timings.each_ref().map(|it| it.get().median());
        if way == Way::Library {
            let is_far_slower = plain > 0 && u64::from(cost) > FAR_SLOWER * plain;
            self.probation
                .update(|left| if is_far_slower { PROBATION } else { left.saturating_sub(1) });
        }
        let (cached, cost) = match self.probation.get() == 0 && (1..plain).contains(&library) {
            true => (Way::Library, library),
            false => (Way::Plain, plain),
        };
        let tenths = if self.way.get() == Way::Streamed { STOP } else { START };
        let streams = streamed > 0 && cost * 10 > streamed * tenths;
        self.way.set(if streams { Way::Streamed } else { cached });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The way after each round of timings, by its first letter. Streaming costs 50.
    fn choices(costs: impl IntoIterator<Item = (u32, u32)>) -> String {
        let choice = Choice::<3>::default();
        let choose = |(plain, library)| {
            choice.learn(Way::Plain, plain);
            choice.learn(Way::Library, library);
            choice.learn(Way::Streamed, 50);
            ['p', 'l', 's'][choice.way.get() as usize]
        };
        costs.into_iter().map(choose).collect()
    }

    #[test]
    fn it_follows_a_lasting_change_of_cost_and_no_single_outlier() {
        let costs = [50, 50, u32::MAX, 50, 50, 250, 250, 250, 50, 250, 250, 60, 60];
        assert_eq!(choices(costs.map(|plain| (plain, 300))), "ppppppssssssp");
    }

    #[test]
    fn one_very_slow_copy_rules_the_library_out_for_a_while() {
        let costs = [30, 30, 30, 90, 30, 600].into_iter().chain([30; 17]);
        let expected = format!("pllll{}ll", "p".repeat(PROBATION.into()));
        assert_eq!(choices(costs.map(|library| (50, library))), expected);
    }
}
