//! Advancing an engine one step at a time, in place of its threads and its clock.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use super::Engine;
use crate::sys::wait_readable;

impl Engine {
    /// Does one round of the service thread's work. False if the engine sleeps and nothing has
    /// woken it, so a wake-up that is lost stays lost.
    pub(crate) fn take_turn(&mut self) -> bool {
        let is_asleep = self.hand_over()
            && !wait_readable([self.mailbox.descriptors.as_fd()], Some(Duration::ZERO));
        if !is_asleep {
            self.poll_descriptors();
            self.progress();
        }
        self.is_busy = false;
        !is_asleep
    }

    /// Has the heart beat as if it were `now`. A time in the future keeps the real clock out.
    pub(crate) fn beat_at(&mut self, now: Instant) {
        self.beat_if_due(now);
    }
}
