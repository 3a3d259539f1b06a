//! Which lane gets the next slice: the one that would finish it first, by its load and its measured rate.

use std::time::{Duration, Instant};

/// The bytes that a lane may have in flight. That fills 400 Gb/s for 80 us, which is also the longest
/// that anything short waits behind them.
const WINDOW: usize = 4 << 20;
const SHORTEST_SLICE: usize = 64 << 10;
const LONGEST_SLICE: usize = 1 << 20;
/// The time of a shorter slice is mostly latency, and says nothing about the rate.
const SHORTEST_TIMED: usize = 32 << 10;
/// What was measured counts half after this many more bytes.
const MEMORY: usize = 32 << 20;
/// Measurements are noisy, so a lane that reaches this part of the best one's pace counts as level.
const LEVEL: f64 = 2.0 / 3.0;

#[derive(Debug)]
struct Load {
    /// The rate that the ports claim, in bytes a second.
    nominal: f64,
    /// The rate that slices are shared out by.
    rate: f64,
    in_flight: usize,
    /// How many slices in flight are timed, and when time was last counted.
    timed: usize,
    since: Option<Instant>,
    bytes: usize,
    time: Duration,
}

/// The lanes of one endpoint. A set of them is a bit mask.
#[derive(Debug)]
pub(crate) struct Striping(Vec<Load>);

impl Striping {
    pub(crate) fn new(speeds: impl Iterator<Item = u64>) -> Self {
        let load = |speed: u64| {
            let (nominal, time) = (speed.max(1) as f64, Duration::ZERO);
            Load { nominal, rate: nominal, in_flight: 0, timed: 0, since: None, bytes: 0, time }
        };
        Self(speeds.map(load).collect())
    }

    /// How long the slices of a transfer of `total` bytes are, so that each of `lanes` gets some.
    pub(crate) fn slice_len(total: usize, lanes: u64) -> usize {
        match lanes.count_ones() as usize {
            0 | 1 => LONGEST_SLICE,
            count => (total / (2 * count).max(8)).next_multiple_of(SHORTEST_SLICE),
        }
        .clamp(SHORTEST_SLICE, LONGEST_SLICE)
    }

    /// The one of `lanes` that should take `len` bytes now, which are the first of `backlog`. If the
    /// best lane is full, another takes them unless it would then be the last to finish.
    pub(crate) fn choose(&self, lanes: u64, len: usize, backlog: usize) -> Option<usize> {
        let has_room = |lane: &usize| self.0[*lane].in_flight + len <= WINDOW;
        if lanes.is_power_of_two() {
            return members(lanes).find(has_room);
        }
        let finish = |lane: usize| (self.0[lane].in_flight + len) as f64 / self.0[lane].rate;
        let sooner = |a: &usize, b: &usize| finish(*a).total_cmp(&finish(*b));
        let (bytes, rate) = members(lanes).fold((backlog, 0.0), |(bytes, rate), lane| {
            (bytes.saturating_add(self.0[lane].in_flight), rate + self.0[lane].rate)
        });
        let latest = finish(members(lanes).min_by(sooner)?).max(bytes as f64 / rate);
        members(lanes).filter(has_room).min_by(sooner).filter(|&lane| finish(lane) <= latest)
    }

    pub(crate) fn start(&mut self, lane: usize, len: usize, now: impl FnOnce() -> Instant) {
        let is_timed = self.is_timed(len);
        let load = &mut self.0[lane];
        load.in_flight += len;
        if is_timed {
            load.timed += 1;
            load.since.get_or_insert_with(now);
        }
    }

    pub(crate) fn finish(&mut self, lane: usize, len: usize, now: impl FnOnce() -> Instant) {
        self.0[lane].in_flight -= len;
        if !self.is_timed(len) {
            return;
        }
        let (load, now) = (&mut self.0[lane], now());
        load.timed -= 1;
        load.time += load.since.map_or(Duration::ZERO, |since| now - since);
        (load.since, load.bytes) = ((load.timed > 0).then_some(now), load.bytes + len);
        if load.bytes > MEMORY {
            (load.bytes, load.time) = (load.bytes / 2, load.time / 2);
        }
        self.revise();
    }

    /// Forgets what was measured of a lane that has nothing in flight, so that it gets another chance.
    pub(crate) fn forget(&mut self, lane: usize) {
        let load = &mut self.0[lane];
        if load.in_flight == 0 && load.bytes > 0 {
            (load.bytes, load.time) = (0, Duration::ZERO);
            self.revise();
        }
    }

    fn is_timed(&self, len: usize) -> bool {
        self.0.len() > 1 && len >= SHORTEST_TIMED
    }

    fn revise(&mut self) {
        let pace = |load: &Load| {
            (!load.time.is_zero())
                .then(|| load.bytes as f64 / load.time.as_secs_f64() / load.nominal)
        };
        let best = self.0.iter().filter_map(pace).fold(0.0, f64::max);
        for load in &mut self.0 {
            let part = pace(load).map(|pace| pace / best).filter(|&part| part < LEVEL);
            load.rate = load.nominal * part.unwrap_or(1.0);
        }
    }
}

/// The lanes in a set.
pub(crate) fn members(mut lanes: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (lanes != 0).then(|| lanes.trailing_zeros() as usize);
        lanes &= lanes.wrapping_sub(1);
        lane
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The part of many transfers that the second of two lanes carries, if it takes `slowness` times as long.
    fn share(total: usize, slowness: u32) -> f64 {
        let (mut striping, mut now) = (Striping::new([1, 1].into_iter()), Instant::now());
        let (len, mut carried) = (Striping::slice_len(total, 3), [0, 0]);
        for _ in 0..100 {
            let (mut left, mut free_at, mut flights) = (total, [now; 2], Vec::new());
            loop {
                while let Some(lane) = striping.choose(3, len, left).filter(|_| left > 0) {
                    let cost = Duration::from_nanos(len as u64) * [1, slowness][lane];
                    free_at[lane] = free_at[lane].max(now) + cost;
                    striping.start(lane, len, || now);
                    flights.push((free_at[lane], lane));
                    (left, carried[lane]) = (left - len, carried[lane] + 1);
                }
                flights.sort_by(|a, b| b.cmp(a));
                let Some((end, lane)) = flights.pop() else { break };
                now = end;
                striping.finish(lane, len, || now);
            }
        }
        f64::from(carried[1]) / f64::from(carried[0] + carried[1])
    }

    #[test]
    fn lanes_carry_in_proportion_to_their_real_rates() {
        for total in [16 << 20, 256 << 20] {
            assert_eq!(share(total, 1), 0.5);
            assert!((0.15..0.26).contains(&share(total, 4)), "{}", share(total, 4));
        }
        assert!(share(1 << 20, 100) < 0.02);
    }
}
