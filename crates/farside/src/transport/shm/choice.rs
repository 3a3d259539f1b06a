//! Chooses how a peer's long messages come: through the ring, or by a single copy.
//!
//! The ring has both cores copy at once, and a read has one core pin pages and copy. Which is faster depends
//! on the CPU, and on whether the sender's core has other work. So the receiver keeps timing both.

use std::time::Duration;

/// This many bytes make one timing.
const SAMPLE: u64 = 1 << 20;
/// The slower way gets about one part in this many of the time.
const TRIAL_SHARE: u64 = 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Way {
    Ring,
    Read,
}

#[derive(Debug, Default)]
pub(super) struct Choice {
    ways: [Timings; 2],
    /// The nanoseconds that the slower way may take now. Below zero it must wait.
    trial: i64,
}

#[derive(Debug, Default)]
struct Timings {
    /// The bytes and nanoseconds of the timing in progress.
    open: (u64, u64),
    /// The last few, in nanoseconds a MiB.
    costs: [u64; 3],
    count: usize,
}

impl Timings {
    /// The median passes over a timing that met page faults or a busy CPU.
    fn cost(&self) -> u64 {
        let mut costs = self.costs;
        costs.sort_unstable();
        costs[1]
    }
}

impl Choice {
    pub(super) fn next(&self) -> Way {
        match self.faster() {
            None if self.ways[0].count <= self.ways[1].count => Way::Ring,
            None => Way::Read,
            Some(way) if self.trial <= 0 => way,
            Some(Way::Ring) => Way::Read,
            Some(Way::Read) => Way::Ring,
        }
    }

    /// `None` until both have been timed enough.
    fn faster(&self) -> Option<Way> {
        let [ring, read] = &self.ways;
        (ring.count.min(read.count) >= ring.costs.len())
            .then(|| if read.cost() < ring.cost() { Way::Read } else { Way::Ring })
    }

    pub(super) fn record(&mut self, way: Way, bytes: usize, time: Duration) {
        let (faster, timings) = (self.faster(), &mut self.ways[way as usize]);
        // By the median, so that one long pause does not end the trials, or pay for many.
        let usual = (timings.cost().saturating_mul(bytes as u64) >> 20) as i64;
        let earned = if faster == Some(way) { usual / TRIAL_SHARE as i64 } else { -usual };
        let nanoseconds = time.min(Duration::from_secs(1)).as_nanos() as u64;
        let (bytes, nanoseconds) =
            (timings.open.0 + bytes as u64, timings.open.1.saturating_add(nanoseconds));
        timings.open = (bytes, nanoseconds);
        if bytes >= SAMPLE {
            timings.costs[timings.count % timings.costs.len()] =
                nanoseconds.saturating_mul(1 << 20) / bytes;
            (timings.open, timings.count) = ((0, 0), timings.count + 1);
        }
        let is_settled = faster.is_some() && faster == self.faster();
        self.trial = if is_settled { self.trial.saturating_add(earned) } else { -usual };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 1,000 messages are read, if each way takes so many microseconds a MiB.
    fn reads(choice: &mut Choice, mebibytes: usize, [ring, read]: [u64; 2]) -> usize {
        let mut receive = || {
            let way = choice.next();
            let time = Duration::from_micros(if way == Way::Read { read } else { ring });
            (0..mebibytes).for_each(|_| choice.record(way, 1 << 20, time));
            way == Way::Read
        };
        (0..1000).filter(|_| receive()).count()
    }

    #[test]
    fn the_faster_way_takes_nearly_all_messages_of_any_length_and_a_change_is_followed() {
        for mebibytes in [1, 3, 1000] {
            let choice = &mut Choice::default();
            assert!((950..990).contains(&reads(choice, mebibytes, [150, 100])));
            assert!((10..120).contains(&reads(choice, mebibytes, [70, 100])));
            assert!((1..15).contains(&reads(choice, mebibytes, [70, 700])));
            assert!(reads(choice, mebibytes, [70, 50]) > 400);
        }
    }
}
