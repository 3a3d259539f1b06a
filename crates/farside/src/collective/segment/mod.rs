//! The shared memory through which the ranks of one host talk. Each has a slot there for each round.
//!
//! All members count the same rounds. In a round a member may fill its slot and then store the
//! slot's flag; readers wait for the flag and read the slot where it lies. Each member also says how
//! many rounds it has finished reading, and a slot is reused only when all have passed it.
//!
//! A flag is the digest of the team's calls plus the round, so one word says both "ready" and "we
//! agree".

mod memory;

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

pub(crate) use memory::SharedMemory;
use rustix::thread::futex;

use super::schedule::INLINE;
use super::tuning::{BODIES, FIRST_SLEEP, FRAGMENT, HEADS, PREFETCH};
use crate::memory::bulk::prefetch_for_write;
use crate::memory::shared::SpanMut;
use crate::memory::store_policy::StorePolicy;

/// Two cache lines, since CPUs fetch them in pairs.
const APART: usize = 128;
/// What each member has before the bodies: its count of rounds and its futex, and then its heads.
const CONTROL: usize = (1 + HEADS as usize) * APART;
const INSIDE: &str = "`new` checked the length, and members are below the count";

/// A slot has a head, which is its flag and room for a few bytes, and a body for more.
pub(crate) struct Segment {
    memory: SharedMemory,
    /// Where the bodies start.
    bodies: usize,
    pub(super) me: usize,
    pub(super) members: usize,
    /// Every member is known to have finished reading the rounds before this one.
    floor: AtomicU64,
}

/// Something that a member waits for.
#[derive(Clone, Copy, Debug)]
pub(super) enum Awaited {
    /// That `member` has published `round` of the call with this digest.
    Flag { member: usize, round: u64, digest: u64 },
    /// That the rank's own slot for `round` is free.
    Room { round: u64, inline: bool },
}

impl Segment {
    /// The bytes that `members` need. Only the pages that calls use become resident.
    pub fn len(members: usize) -> usize {
        Self::bodies(members) + members * BODIES as usize * FRAGMENT
    }

    fn bodies(members: usize) -> usize {
        (members * CONTROL).next_multiple_of(4096)
    }

    /// `None` if the memory is too short, or `me` is no member.
    pub fn new(memory: SharedMemory, me: usize, members: usize) -> Option<Self> {
        let (bodies, floor) = (Self::bodies(members), AtomicU64::new(0));
        (me < members && memory.span().len() >= Self::len(members)).then_some(Self {
            memory,
            bodies,
            me,
            members,
            floor,
        })
    }

    #[inline(always)]
    fn finished(&self, member: usize) -> &AtomicU64 {
        self.memory.span().word(member * CONTROL).expect(INSIDE)
    }

    /// Odd while somebody sleeps until `member` publishes or releases.
    #[inline(always)]
    fn futex(&self, member: usize) -> &AtomicU32 {
        self.memory.span().half_word(member * CONTROL + 8).expect(INSIDE)
    }

    #[inline(always)]
    fn head(&self, member: usize, round: u64) -> SpanMut<'_> {
        let start = member * CONTROL + (1 + (round % HEADS) as usize) * APART;
        self.memory.span().get(start, 64).expect(INSIDE)
    }

    #[inline(always)]
    fn flag(&self, member: usize, round: u64) -> &AtomicU64 {
        self.head(member, round).word(0).expect(INSIDE)
    }

    /// A slot's data: the bytes beside its flag, or else its body.
    #[inline(always)]
    pub(super) fn slot(&self, member: usize, round: u64, inline: bool) -> SpanMut<'_> {
        if inline {
            return self.head(member, round).skip(64 - INLINE);
        }
        let index = member * BODIES as usize + (round % BODIES) as usize;
        self.memory.span().get(self.bodies + index * FRAGMENT, FRAGMENT).expect(INSIDE)
    }

    #[inline(always)]
    pub(super) fn publish(&self, round: u64, digest: u64) {
        // Pairs with the load in `is_ready`.
        self.flag(self.me, round).store(digest.wrapping_add(round), Release);
        self.wake_sleepers();
    }

    /// Says that this member will read nothing more from the rounds before `round`.
    #[inline(always)]
    pub(super) fn release(&self, round: u64) {
        // Pairs with the load in `raise_floor`.
        self.finished(self.me).store(round, Release);
        self.wake_sleepers();
    }

    /// Notes that every member has published the first `round` of a call, and so finished all the
    /// calls before. That saves reading their counts.
    #[inline(always)]
    pub(super) fn all_have_begun(&self, round: u64) {
        self.floor.store(round, Release);
    }

    /// Fetches the lines for a post of `len` bytes in `round`, so that its stores need not wait for them.
    #[inline(always)]
    pub(super) fn prefetch(&self, round: u64, len: usize, stores: &StorePolicy) {
        prefetch_for_write(self.head(self.me, round).start().as_ptr());
        if len > INLINE && stores.wants_lines(len) {
            let body = self.slot(self.me, round, false).start().as_ptr();
            (0..len.min(PREFETCH))
                .step_by(64)
                .for_each(|at| prefetch_for_write(body.wrapping_add(at)));
        }
    }

    /// No fence precedes the look at the futex, so it can miss a member that is falling asleep at
    /// this very moment. The sleeper covers that with a short first sleep.
    #[inline(always)]
    fn wake_sleepers(&self) {
        #[cold]
        fn wake(word: &AtomicU32, value: u32) {
            if word.compare_exchange(value, value.wrapping_add(1), SeqCst, Relaxed).is_ok() {
                _ = futex::wake(word, futex::Flags::empty(), i32::MAX as u32);
            }
        }

        let word = self.futex(self.me);
        let value = word.load(Relaxed);
        if value % 2 == 1 {
            wake(word, value);
        }
    }

    #[inline(always)]
    pub(super) fn is_ready(&self, awaited: Awaited) -> bool {
        match awaited {
            Awaited::Flag { member, round, digest } => {
                self.flag(member, round).load(Acquire) == digest.wrapping_add(round)
            }
            Awaited::Room { round, inline } => {
                let depth = if inline { HEADS } else { BODIES };
                round < self.floor.load(Acquire).wrapping_add(depth)
                    || round < self.raise_floor().saturating_add(depth)
            }
        }
    }

    #[inline(never)]
    fn raise_floor(&self) -> u64 {
        let counts = (0..self.members).map(|member| self.finished(member).load(Acquire));
        let floor = counts.min().unwrap_or(0);
        self.floor.store(floor, Release);
        floor
    }

    /// The member that `awaited` depends on.
    pub(super) fn straggler(&self, awaited: Awaited) -> usize {
        match awaited {
            Awaited::Flag { member, .. } => member,
            Awaited::Room { .. } => (0..self.members)
                .min_by_key(|member| self.finished(*member).load(Relaxed))
                .unwrap_or(0),
        }
    }

    /// Looks so many times, with no system call and no clock.
    #[inline(always)]
    pub(super) fn spin(&self, awaited: Awaited, looks: u32) -> bool {
        for _ in 1..looks {
            if self.is_ready(awaited) {
                return true;
            }
            std::hint::spin_loop();
        }
        self.is_ready(awaited)
    }

    /// Sleeps until the straggler publishes or releases, or for about `limit`.
    pub(super) fn sleep(&self, awaited: Awaited, limit: Duration) {
        let straggler = self.straggler(awaited);
        let value = self.futex(straggler).fetch_or(1, SeqCst) | 1;
        for time in [FIRST_SLEEP.min(limit), limit.saturating_sub(FIRST_SLEEP)] {
            if self.is_ready(awaited) || self.straggler(awaited) != straggler {
                return;
            }
            let time = futex::Timespec::try_from(time).unwrap_or_default();
            // It returns at once if the sleepers have been woken since.
            _ = futex::wait(self.futex(straggler), futex::Flags::empty(), value, Some(&time));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Config;
    use crate::context::Context;

    #[test]
    fn memory_that_is_too_short_makes_no_segment() {
        let context = Context::with_config(Config::default()).unwrap();
        let segment = |len, me| Segment::new(SharedMemory::create(&context, len).unwrap().0, me, 3);
        assert!(segment(Segment::len(3), 2).is_some());
        assert!(segment(Segment::len(3) - 1, 2).is_none() && segment(Segment::len(3), 3).is_none());
    }
}
