//! When a writer uses all of its ring's bulk area, and not only the start.
//!
//! On some CPUs, lines pass faster once they have left the writer's and the reader's own caches, so
//! a stream wants a ring that is larger than those. But the first touch of so many pages takes
//! milliseconds, and a thousand such rings would take gigabytes.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::memory::cpu;

/// A stream that has come this far will probably repay the pages.
const PROVEN: usize = 64 << 20;
/// How many more of this process's rings may go wide.
static PLACES: AtomicUsize = AtomicUsize::new(4);

/// One writer's record since its ring was last idle.
#[derive(Debug, Default)]
pub(super) struct Width {
    written: usize,
    has_place: bool,
}

impl Width {
    /// Counts a piece of a long payload.
    pub(super) fn count(&mut self, len: usize) {
        self.written += len;
        if self.written >= PROVEN {
            let take = || {
                cpu::prefers_cold_lines()
                    && PLACES.try_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok()
            };
            (self.written, self.has_place) = (0, self.has_place || take());
        }
    }

    pub(super) fn is_wide(&self) -> bool {
        self.has_place
    }
}

impl Drop for Width {
    fn drop(&mut self) {
        PLACES.fetch_add(self.has_place.into(), Relaxed);
    }
}
