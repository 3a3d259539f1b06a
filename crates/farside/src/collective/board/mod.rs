//! The shared slots through which the ranks of one host talk.
//!
//! All members count the same rounds. In a round a member may fill its slot and then store the
//! slot's flag; readers wait for the flag and read the slot where it lies. Each member also says how
//! many rounds it has finished reading, and a slot is reused only when all have passed it.
//!
//! A flag is the digest of the team's calls plus the round, so one word says both "ready" and "we
//! agree". Nothing read from here is used as an index or a length.

mod short_cuts;
#[cfg(test)]
mod tests;

use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::{Duration, Instant};

use rustix::thread::futex;

use super::pair::{Layout, Pair, Venue};
use super::schedule::INLINE;
use super::tuning::*;
use crate::memory::bulk::{self, prefetch_for_write};
use crate::memory::cpu;
use crate::memory::fold;
use crate::memory::shared::{Span, SpanMut};
use crate::memory::store_policy::StorePolicy;
use crate::memory::weave::{Strand, weave};

/// Two cache lines, since CPUs fetch them in pairs.
const APART: usize = 128;
const JOINT: usize = APART;
/// A joint entry: a flag, and then its data.
const ENTRY: usize = size_of::<u64>() + BRIEF;
/// On the next page, out of reach of a prefetcher that follows the joint entries.
const COUNTS: usize = 4096;
/// A traded body holds a fragment, or folded data.
const TRADED_BODY: usize = fold::room(LONGEST_FOLDED);
const _: () = assert!(PAIR_FRAGMENT <= TRADED_BODY);

/// The memory holds the bell, the joint entries, each member's count of rounds, each one's heads, each
/// one's bodies, and for two members the bodies that they trade.
pub(super) struct Board {
    base: NonNull<u8>,
    heads: usize,
    bodies: usize,
    fragment: usize,
    pub me: usize,
    pub members: usize,
    /// The first round of the present call.
    pub round: u64,
    /// Every member is known to have finished reading the rounds before this one.
    floor: u64,
    spins: u32,
    /// From one joint entry to the next.
    spacing: usize,
    folds: bool,
    pair: Pair,
    /// For copies into the member's own slots. A traded body is in its cache already, and needs none.
    store_policy: StorePolicy,
    _mapping: Box<dyn Send>,
}

// SAFETY: the memory is shared anyway, and lives as long as `_mapping`, which is `Send`.
unsafe impl Send for Board {}

/// Something that a member waits for.
#[derive(Clone, Copy, Debug)]
pub(super) enum Awaited {
    /// That `member` has published `round` of the call with this digest.
    Flag { member: usize, round: u64, digest: u64 },
    /// That the rank's own slot for `round` is free.
    Room { round: u64, inline: bool },
}

impl Board {
    fn offsets(members: usize) -> (usize, usize) {
        let heads = (COUNTS + members * APART).next_multiple_of(4096);
        (heads, (heads + members * HEADS as usize * APART).next_multiple_of(4096))
    }

    pub fn len(members: usize) -> usize {
        let traded = if members == 2 { 2 * TRADED as usize * TRADED_BODY } else { 0 };
        Self::offsets(members).1 + members * BODIES as usize * fragment(members) + traded
    }

    /// `crowded` says that ranks outnumber cores, so that spinning only keeps the awaited one off its core.
    ///
    /// # Safety
    /// `base` must start `Self::len(members)` writable bytes that are aligned to a page, and stay
    /// mapped while `mapping` lives. `me` must be below `members`.
    pub unsafe fn new(
        base: NonNull<u8>,
        mapping: Box<dyn Send>,
        me: usize,
        members: usize,
        crowded: bool,
        layout: Layout,
    ) -> Self {
        let (heads, bodies) = Self::offsets(members);
        let (fragment, spins) = (fragment(members), if crowded { 0 } else { SPINS });
        Self {
            base,
            heads,
            bodies,
            fragment,
            me,
            members,
            round: 0,
            floor: 0,
            spins,
            spacing: if layout.one_line { ENTRY } else { APART },
            folds: layout.folds,
            pair: Pair::default(),
            store_policy: StorePolicy::default(),
            _mapping: mapping,
        }
    }

    /// Odd while a member sleeps on it.
    #[inline(always)]
    fn bell(&self) -> &AtomicU32 {
        // SAFETY: the word is aligned, inside the mapping, and only ever accessed atomically.
        unsafe { self.base.cast().as_ref() }
    }

    #[inline(always)]
    fn finished(&self, member: usize) -> &AtomicU64 {
        assert!(member < self.members);
        // SAFETY: as for the bell.
        unsafe { self.base.add(COUNTS + member * APART).cast().as_ref() }
    }

    #[inline(always)]
    fn head(&self, member: usize, round: u64) -> usize {
        assert!(member < self.members);
        self.heads + (member * HEADS as usize + (round % HEADS) as usize) * APART
    }

    #[inline(always)]
    fn joint(&self, member: usize, round: u64) -> usize {
        JOINT + Pair::entry(member, round) * self.spacing
    }

    #[inline(always)]
    fn has_one_line(&self) -> bool {
        self.spacing == ENTRY
    }

    /// Every call begins with this, and with the same `venue` on all members.
    #[inline(always)]
    pub fn begin(&mut self, venue: Venue) {
        self.pair.begin(venue, self.round);
    }

    #[inline(always)]
    fn flag(&self, member: usize, round: u64) -> &AtomicU64 {
        let offset = match self.pair.is_joint() {
            true => self.joint(member, round),
            false => self.head(member, round),
        };
        // SAFETY: as for the bell.
        unsafe { self.base.add(offset).cast().as_ref() }
    }

    #[inline(always)]
    fn traded_body(&self, member: usize, round: u64) -> usize {
        let first = self.bodies + 2 * BODIES as usize * PAIR_FRAGMENT;
        first + self.pair.body(member, round) * TRADED_BODY
    }

    /// Where a slot's body starts, and its length.
    #[inline(always)]
    fn body(&self, member: usize, round: u64) -> (usize, usize) {
        if self.pair.trades() && self.members == 2 {
            return (self.traded_body(member, round), TRADED_BODY);
        }
        let index = member * BODIES as usize + (round % BODIES) as usize;
        (self.bodies + index * self.fragment, self.fragment)
    }

    /// A slot's data: the bytes beside its flag, or else its body.
    #[inline(always)]
    pub fn slot(&self, member: usize, round: u64, inline: bool) -> SpanMut<'_> {
        let (start, len) = match (self.head(member, round), inline) {
            _ if self.pair.is_joint() => (self.joint(member, round) + size_of::<u64>(), BRIEF),
            (head, true) => (head + 64 - INLINE, INLINE),
            _ => self.body(member, round),
        };
        // SAFETY: `head` checked the member, so the slot is inside the mapping, which no reference covers.
        unsafe { SpanMut::new(self.base.add(start), len) }
    }

    /// Whether the present call's slots are folded. Then each holds one block.
    #[inline(always)]
    pub fn is_folded(&self) -> bool {
        self.pair.may_fold() && self.folds
    }

    /// Copies into the member's slot, unless that is folded.
    #[inline(always)]
    pub fn fill(&self, to: SpanMut<'_>, from: Span<'_>) {
        match self.pair.trades() {
            false => self.store_policy.copy(to, from),
            // Beyond that, `rep movsb` is faster again.
            true if from.len() <= DIRECT => bulk::hand_over(to, from),
            true => to.copy_from(from),
        }
    }

    /// Copies out of a slot.
    #[inline(always)]
    pub fn drain(&self, to: SpanMut<'_>, from: Span<'_>) {
        match self.pair.trades() && from.len() > DIRECT && !cpu::reads_take_lines() {
            true => bulk::take_over(to, from),
            false => to.copy_from(from),
        }
    }

    /// As [`weave()`], where the last strand fills the member's slot.
    pub fn weave<const N: usize>(&self, strands: [Strand<'_>; N]) -> bool {
        if self.pair.trades() { weave(strands) } else { self.store_policy.weave(strands) }
    }

    #[inline(always)]
    pub fn publish(&mut self, round: u64, digest: u64) {
        if self.pair.is_joint() {
            self.pair.occupy(round);
        }
        // Pairs with the load in `is_ready`.
        self.flag(self.me, round).store(digest.wrapping_add(round), Release);
        self.ring();
    }

    /// Says that this member will read nothing more from the rounds before `round`.
    #[inline(always)]
    pub fn release(&self, round: u64) {
        // Pairs with the load in `raise_floor`.
        self.finished(self.me).store(round, Release);
        self.ring();
    }

    /// Notes that every member has published a round of the present call, and so finished all the
    /// calls before. That saves reading their counts.
    #[inline(always)]
    pub fn all_have_begun(&mut self) {
        self.floor = self.floor.max(self.round);
    }

    /// Fetches the lines that a like call will write next, so that its stores need not wait for them.
    #[inline(always)]
    pub fn prefetch_next(&self, len: usize) {
        if self.pair.is_joint() {
            return;
        }
        prefetch_for_write(self.flag(self.me, self.round + 1).as_ptr().cast());
        let wants_lines = || match self.pair.trades() {
            true => !cpu::reads_take_lines(),
            false => self.store_policy.wants_lines(len),
        };
        if len > INLINE && wants_lines() {
            let body = self.slot(self.me, self.round + 1, false).start().as_ptr();
            let most = if self.pair.trades() { TRADED_PREFETCH } else { PREFETCH };
            (0..len.min(most)).step_by(64).for_each(|at| prefetch_for_write(body.wrapping_add(at)));
        }
    }

    /// No fence precedes the look at the bell, so it can miss a member that is falling asleep at
    /// this very moment. The sleeper covers that with a short first nap.
    #[inline(always)]
    fn ring(&self) {
        let bell = self.bell().load(Relaxed);
        if bell % 2 == 1 {
            self.wake(bell);
        }
    }

    #[cold]
    fn wake(&self, bell: u32) {
        if self.bell().compare_exchange(bell, bell.wrapping_add(1), SeqCst, Relaxed).is_ok() {
            _ = futex::wake(self.bell(), futex::Flags::empty(), i32::MAX as u32);
        }
    }

    #[inline(always)]
    pub fn is_ready(&mut self, awaited: Awaited) -> bool {
        match awaited {
            Awaited::Flag { member, round, digest } => {
                let flag = self.flag(member, round);
                if self.pair.is_joint() && self.has_one_line() {
                    // The rank's next post goes into the same line.
                    prefetch_for_write(flag.as_ptr().cast());
                }
                let is_ready = flag.load(Acquire) == digest.wrapping_add(round);
                if is_ready && self.members == 2 {
                    self.all_have_begun();
                }
                is_ready
            }
            Awaited::Room { round, inline } => {
                let needed = match self.pair.is_joint() {
                    true => self.pair.needs(round),
                    false if inline || self.pair.trades() => (round + 1).saturating_sub(HEADS),
                    false => (round + 1).saturating_sub(BODIES),
                };
                self.floor >= needed || self.raise_floor() >= needed
            }
        }
    }

    fn raise_floor(&mut self) -> u64 {
        let counts = (0..self.members).map(|member| self.finished(member).load(Acquire));
        self.floor = counts.min().unwrap_or(0);
        self.floor
    }

    /// The member that `awaited` depends on.
    pub fn culprit(&self, awaited: Awaited) -> usize {
        match awaited {
            Awaited::Flag { member, .. } => member,
            Awaited::Room { .. } => (0..self.members)
                .min_by_key(|member| self.finished(*member).load(Relaxed))
                .unwrap_or(0),
        }
    }

    #[inline(always)]
    pub fn is_joint(&self) -> bool {
        self.pair.is_joint()
    }

    /// The first stage of a wait, with no system call and no clock.
    #[inline(always)]
    pub fn spin(&mut self, awaited: Awaited) -> bool {
        if self.is_ready(awaited) {
            return true;
        }
        if self.pair.is_joint() && self.has_one_line() {
            // A look takes the line from the other rank, which needs a moment to write to it.
            std::hint::spin_loop();
        }
        for _ in 0..self.spins {
            std::hint::spin_loop();
            if self.is_ready(awaited) {
                return true;
            }
        }
        false
    }

    /// The second stage: lets other ranks have the core, for about `limit` at most.
    pub fn give_way(&mut self, awaited: Awaited, limit: Duration) -> bool {
        let mut start = None;
        loop {
            for _ in 0..YIELDS_PER_CLOCK {
                std::thread::yield_now();
                if self.is_ready(awaited) {
                    return true;
                }
            }
            if start.get_or_insert_with(Instant::now).elapsed() >= limit {
                return false;
            }
        }
    }

    /// The last stage: sleeps until any member publishes or releases, or for about `limit`.
    pub fn sleep(&mut self, awaited: Awaited, limit: Duration) -> bool {
        let bell = self.bell().fetch_or(1, SeqCst) | 1;
        for nap in [FIRST_NAP.min(limit), limit.saturating_sub(FIRST_NAP)] {
            if self.is_ready(awaited) {
                return true;
            }
            let nap = futex::Timespec::try_from(nap).unwrap_or_default();
            // It returns at once if the bell has rung since.
            _ = futex::wait(self.bell(), futex::Flags::empty(), bell, Some(&nap));
        }
        self.is_ready(awaited)
    }
}
