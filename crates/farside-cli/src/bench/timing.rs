//! How long to run a row, and what comes of it.

use std::time::Instant;

use farside::{Counters, RailCounters};

use crate::failure::Result;

/// The most operations that are timed one by one.
const MOST_SAMPLES: u64 = 100_000;

#[derive(Debug, Default)]
pub struct Timing {
    /// The mean time of one round.
    pub seconds: f64,
    /// The times of single rounds, sorted. They include reading the clock, so the mean comes from a run without.
    pub samples: Vec<f64>,
    /// What the endpoint had counted before and after.
    pub counters: Option<[Counters; 2]>,
    /// The same for its rails.
    pub rails: [Vec<RailCounters>; 2],
}

impl Timing {
    /// Calls `batch`, which returns how long that many rounds took, until one takes about `seconds`.
    /// The shorter batches are the warm-up.
    pub fn of(seconds: f64, mut batch: impl FnMut(u64) -> Result<f64>) -> Result<Self> {
        let mut rounds = 1;
        batch(rounds)?;
        let mut elapsed = batch(rounds)?;
        while elapsed < seconds / 16.0 {
            rounds *= 2;
            elapsed = batch(rounds)?;
        }
        // One stall makes the estimate far too slow, and so the batch too short to report.
        loop {
            rounds = (((seconds / elapsed).min(16.0) * rounds as f64) as u64).max(2);
            elapsed = batch(rounds)?;
            if elapsed >= seconds / 2.0 {
                return Ok(Self { seconds: elapsed / rounds as f64, ..Self::default() });
            }
        }
    }

    /// How many rounds to time one by one.
    pub fn sample_count(&self, seconds: f64) -> u64 {
        ((seconds / 4.0 / self.seconds) as u64).clamp(2, MOST_SAMPLES)
    }

    pub fn sample(&mut self, count: u64, mut round: impl FnMut() -> Result) -> Result {
        self.samples = (0..count).map(|_| timed(&mut round)).collect::<Result<_>>()?;
        self.samples.sort_by(f64::total_cmp);
        Ok(())
    }

    pub fn percentile(&self, percent: f64) -> Option<f64> {
        self.samples.get((self.samples.len() as f64 * percent / 100.0) as usize).copied()
    }

    /// For a round trip, of which half is reported.
    pub fn halved(mut self) -> Self {
        self.samples.iter_mut().chain([&mut self.seconds]).for_each(|time| *time /= 2.0);
        self
    }
}

pub fn timed(work: impl FnOnce() -> Result) -> Result<f64> {
    let start = Instant::now();
    work().map(|()| start.elapsed().as_secs_f64())
}

#[cfg(test)]
mod tests {
    use super::Timing;

    #[test]
    fn a_stall_in_the_warm_up_does_not_shorten_the_reported_batch() {
        for stalled in 0..20 {
            let mut batches = Vec::new();
            let timing = Timing::of(0.2, |rounds| {
                let stall = if batches.len() == stalled { 0.025 } else { 0.0 };
                batches.push(rounds as f64 * 1e-7 + stall);
                Ok(batches[batches.len() - 1])
            });
            assert!(timing.is_ok_and(|timing| timing.seconds < 1.2e-7));
            assert!((0.1..0.25).contains(&batches[batches.len() - 1]), "{batches:?}");
        }
    }

    #[test]
    fn a_batch_that_a_coarse_clock_misses_is_followed_by_a_finite_one() {
        let mut readings = [0.0, 0.004, 0.0, 0.004].into_iter();
        let timing = Timing::of(0.001, |rounds| {
            assert!(rounds <= 32, "{rounds}");
            Ok(readings.next().unwrap())
        });
        assert!(timing.is_ok_and(|timing| timing.seconds == 0.004 / 32.0));
    }
}
