//! Chooses how to write long pieces that another core is about to read.
//!
//! Between cores that share a cache, plain stores are the fastest. Between those that do not, taking
//! each line back from the reader costs several times as much as streaming through main memory.
//! Threads and virtual CPUs move, so the writer keeps timing both ways.

use std::cell::Cell;
use std::sync::atomic::{Ordering::SeqCst, fence};
use std::time::Instant;

use super::bulk;
use super::interleave::{Move, interleave};
use super::shared::{Span, SpanMut};

/// For a shorter piece, the way through main memory takes longer than it saves.
const SHORTEST: usize = 2 << 10;
/// After this many bytes a piece is timed, in each way by turns. No piece counts for more than a 64th.
const PERIOD: usize = 1 << 20;
/// Streaming starts once plain stores cost this many tenths of it. It also slows the reader.
const START: u64 = 15;
/// It stops below this many. While it lasts, plain stores find no line in any cache, and look worse.
const STOP: u64 = 22;

/// One writer's experience with its readers.
#[derive(Debug, Default)]
pub(crate) struct StorePolicy {
    streams: Cell<bool>,
    /// What has been written since the last timed piece, and whether that was streamed.
    untimed: Cell<usize>,
    last_streamed: Cell<bool>,
    /// The last few costs of plain and of streamed stores, in nanoseconds a MiB.
    costs: [Cell<[u32; 3]>; 2],
}

impl StorePolicy {
    #[inline(always)]
    pub(crate) fn copy(&self, to: SpanMut<'_>, from: Span<'_>) {
        if from.len() < SHORTEST { to.copy_from(from) } else { self.copy_long(to, from) }
    }

    /// As [`interleave()`], where the last copy is the one that another core reads.
    pub(crate) fn interleave<const N: usize>(&self, mut copies: [Move<'_>; N]) -> bool {
        copies[N - 1].stream = self.streams.get();
        let is_interleaved = !self.is_timing() && interleave(copies);
        if is_interleaved {
            self.count(copies[N - 1].from.len());
        }
        is_interleaved
    }

    #[inline(always)]
    fn count(&self, len: usize) {
        self.untimed.update(|bytes| bytes + len.min(PERIOD / 64));
    }

    /// Whether the lines for a next piece of `len` should be fetched ahead. That would only hinder
    /// streaming, and would hide the cost of a piece that is timed.
    #[inline(always)]
    pub(crate) fn wants_lines(&self, len: usize) -> bool {
        len < SHORTEST || !self.streams.get() && !self.is_timing()
    }

    #[inline(always)]
    fn is_timing(&self) -> bool {
        self.untimed.get() >= PERIOD
    }

    #[inline(never)]
    fn copy_long(&self, to: SpanMut<'_>, from: Span<'_>) {
        let copy = |streams| if streams { bulk::stream(to, from) } else { to.copy_from(from) };
        if !self.is_timing() {
            self.count(from.len());
            return copy(self.streams.get());
        }
        self.untimed.set(0);
        self.last_streamed.update(|streamed| !streamed);
        // Stores count once they have left the core.
        fence(SeqCst);
        let start = Instant::now();
        copy(self.last_streamed.get());
        fence(SeqCst);
        let cost = (start.elapsed().as_nanos() << 20) / from.len() as u128;
        self.learn(self.last_streamed.get(), cost.try_into().unwrap_or(u32::MAX));
    }

    fn learn(&self, streamed: bool, cost: u32) {
        self.costs[usize::from(streamed)].update(|[last, before, _]| [cost, last, before]);
        // The median passes over a copy that met an interrupt or a page fault.
        let [plain, streamed] = self.costs.each_ref().map(|costs| {
            let mut costs = costs.get();
            costs.sort_unstable();
            u64::from(costs[1])
        });
        let tenths = if self.streams.get() { STOP } else { START };
        self.streams.set(streamed > 0 && plain * 10 > streamed * tenths);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_follows_a_lasting_change_of_cost_and_no_single_outlier() {
        let store_policy = StorePolicy::default();
        let streams_after = |plain, streamed| {
            store_policy.learn(false, plain);
            store_policy.learn(true, streamed);
            store_policy.streams.get()
        };
        let plain_costs = [50, 50, u32::MAX, 50, 50, 250, 250, 250, 50, 250, 250, 60, 60];
        let choices = plain_costs.map(|plain| u8::from(streams_after(plain, 50)));
        assert_eq!(choices, [0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 0]);
    }
}
