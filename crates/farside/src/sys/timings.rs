//! What a way of copying has cost lately.

use std::time::Duration;

/// The last three timings, in nanoseconds a MiB.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Timings([u32; 3]);

impl Timings {
    /// The nanoseconds a MiB of a copy of at least one byte.
    pub(crate) fn cost(bytes: usize, time: Duration) -> u32 {
        ((time.as_nanos() << 20) / bytes as u128).try_into().unwrap_or(u32::MAX)
    }

    pub(crate) fn with(self, cost: u32) -> Self {
        Self([cost, self.0[0], self.0[1]])
    }

    pub(crate) fn is_full(self) -> bool {
        self.0[2] > 0
    }

    /// It passes over a copy that met an interrupt or a page fault, and is 0 until there have been two.
    pub(crate) fn median(mut self) -> u64 {
        self.0.sort_unstable();
        self.0[1].into()
    }
}
