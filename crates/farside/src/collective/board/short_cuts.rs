//! A round of two members in the fewest instructions, each of which the other has to wait for.
//!
//! These write and read just what a schedule would, in `executor`.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::{Board, TRADED_BODY};
use crate::collective::tuning::HEADS;
use crate::memory::bulk::prefetch_for_write;
use crate::memory::fold;
use crate::memory::shared::{Span, SpanMut};

impl Board {
    /// The flag and the data that `member` has in its joint entry in the present round.
    #[inline(always)]
    fn entry(&self, member: usize) -> &[AtomicU64; 2] {
        // SAFETY: an entry is aligned and inside the mapping, and atomics may change under a reference.
        unsafe { self.base.add(self.joint(member, self.round)).cast().as_ref() }
    }

    /// Fills and publishes the member's entry. False if that is not known to be free.
    #[inline(always)]
    pub fn post_word(&mut self, word: u64, digest: u64) -> bool {
        let round = self.round;
        if self.floor < self.pair.needs(round) {
            return false;
        }
        self.pair.occupy(round);
        let [flag, data] = self.entry(self.me);
        data.store(word, Relaxed);
        flag.store(digest.wrapping_add(round), Release);
        self.ring();
        true
    }

    /// The other member's entry, unless spinning does not bring it.
    #[inline(always)]
    pub fn take_word(&mut self, digest: u64, has_data: bool) -> Option<u64> {
        let ([flag, data], expected) = (self.entry(self.me ^ 1), digest.wrapping_add(self.round));
        let one_line = self.has_one_line();
        let (mut spins, mut pauses) = (self.spins, 1 + u32::from(one_line));
        loop {
            if one_line {
                // The rank's next post goes into the same line.
                prefetch_for_write(flag.as_ptr().cast());
            }
            if flag.load(Acquire) == expected {
                break;
            }
            spins = spins.checked_sub(1)?;
            // A look takes the line from the other rank, which needs a moment to write to it.
            (0..pauses).for_each(|_| std::hint::spin_loop());
            pauses = 1;
        }
        // The line may be gone again by now, and the compiler keeps a load that nobody uses.
        let word = if has_data { data.load(Relaxed) } else { 0 };
        if !one_line {
            // The other rank has read the entry for the next post.
            prefetch_for_write(self.flag(self.me, self.round + 1).as_ptr().cast());
        }
        self.all_have_begun();
        Some(word)
    }

    /// The flag and the body that one of two members that trade has in `round`.
    #[inline(always)]
    fn traded(&self, member: usize, round: u64) -> (&AtomicU64, SpanMut<'_>) {
        assert!(self.members == 2);
        let body = self.traded_body(member, round);
        // SAFETY: with two members, both lie inside the mapping. The flag is aligned and only ever
        // accessed atomically, and no reference covers the body.
        unsafe {
            let flag = self.base.add(self.head(member, round)).cast().as_ref();
            (flag, SpanMut::new(self.base.add(body), TRADED_BODY))
        }
    }

    /// Fills and publishes the member's folded slot. False if that is not known to be free.
    #[inline(always)]
    pub fn post_folded(&self, data: Span<'_>, digest: u64) -> bool {
        let round = self.round;
        if self.floor + HEADS <= round {
            return false;
        }
        let (flag, body) = self.traded(self.me, round);
        fold::write(body, data);
        flag.store(digest.wrapping_add(round), Release);
        self.ring();
        prefetch_for_write(self.traded(self.me, round + 1).0.as_ptr().cast());
        true
    }

    /// Lets `read` have the other member's folded slot. False if spinning does not bring it.
    #[inline(always)]
    pub fn take_folded(&mut self, digest: u64, read: impl FnOnce(Span<'_>)) -> bool {
        let (flag, body) = self.traded(self.me ^ 1, self.round);
        let (expected, mut spins) = (digest.wrapping_add(self.round), self.spins);
        while flag.load(Acquire) != expected {
            let Some(left) = spins.checked_sub(1) else { return false };
            spins = left;
            std::hint::spin_loop();
        }
        read(body.readable());
        self.all_have_begun();
        true
    }
}
