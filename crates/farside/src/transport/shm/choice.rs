//! Chooses how a peer's long messages come: through the ring, or by a single copy.
//!
//! The ring has both cores copy at once, and a read has one core pin pages and copy. Which is faster depends
//! on the CPU, and on whether the sender's core has other work. So the receiver keeps timing both.

use std::time::Duration;

use crate::sys::Timings;

/// This many bytes make one timing.
const SAMPLE: usize = 256 << 10;
/// The slower way gets about one part in this many of the time.
const TRIAL_SHARE: i64 = 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Way {
    Ring,
    Read,
}

#[derive(Debug, Default)]
pub(super) struct Choice {
    timings: [Timings; 2],
    /// The bytes and the time of each way's timing in progress.
    open: [(usize, Duration); 2],
    /// The nanoseconds that the slower way may take now. Below zero it must wait.
    trial: i64,
}

impl Choice {
    pub(super) fn next(&self) -> Way {
        match self.faster() {
            None if self.timings[Way::Ring as usize].is_full() => Way::Read,
            None => Way::Ring,
            Some(way) if self.trial <= 0 => way,
            Some(Way::Ring) => Way::Read,
            Some(Way::Read) => Way::Ring,
        }
    }

    /// `None` until both have been timed enough.
    fn faster(&self) -> Option<Way> {
        let [ring, read] = self.timings;
        (ring.is_full() && read.is_full())
            .then(|| if read.median() < ring.median() { Way::Read } else { Way::Ring })
    }

    pub(super) fn record(&mut self, way: Way, bytes: usize, time: Duration) {
        let faster = self.faster();
        let (timings, open) = (&mut self.timings[way as usize], &mut self.open[way as usize]);
        // By the median, so that one long pause does not end the trials, or pay for many.
        let usual = (timings.median().saturating_mul(bytes as u64) >> 20) as i64;
        let earned = if faster == Some(way) { usual / TRIAL_SHARE } else { -usual };
        *open = (open.0 + bytes, open.1 + time);
        if open.0 >= SAMPLE {
            let (bytes, time) = std::mem::take(open);
            *timings = timings.with(Timings::cost(bytes, time));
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
