//! A worker's doorbell: one shared page on which peers say which of its unpolled rings need a look.
//!
//! Every peer can write the page, so it is only a hint. Each heartbeat looks at all rings.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use super::ring::Words;

/// A bit for each word of `NOTIFIED` that has a bit set.
const SUMMARY: usize = 0;
/// Set while nobody watches the summary.
const ASLEEP: usize = 128;
const NOTIFIED: usize = 256;

/// Peers whose numbers differ by a multiple of this share a bit.
pub(crate) const BITS: usize = 64 * 64;
pub(crate) const LEN: usize = NOTIFIED + BITS / 8;

/// Notifies the owner of a ring. True if the owner sleeps, and must be woken through its socket.
pub(crate) fn notify(doorbell: &impl Words, number: usize) -> bool {
    let (word, bit) = (number % BITS / 64, number % 64);
    doorbell.fetch_or(NOTIFIED + 8 * word, 1 << bit, Release);
    doorbell.fetch_or(SUMMARY, 1 << word, Release);
    // Pairs with the fence in `fall_asleep`: one of us sees the other's store.
    doorbell.fence();
    doorbell.load(ASLEEP, Relaxed) != 0 && doorbell.swap(ASLEEP, 0, Relaxed) != 0
}

#[inline(always)]
pub(crate) fn has_notifications(doorbell: &impl Words) -> bool {
    doorbell.load(SUMMARY, Relaxed) != 0
}

/// Calls `each` with every number that was notified.
pub(crate) fn answer(doorbell: &impl Words, mut each: impl FnMut(usize)) {
    for word in set_bits(doorbell.swap(SUMMARY, 0, Acquire)) {
        set_bits(doorbell.swap(NOTIFIED + 8 * word, 0, AcqRel))
            .for_each(|bit| each(word * 64 + bit));
    }
}

/// Asks to be woken by the next notification. False if there is one already.
pub(crate) fn fall_asleep(doorbell: &impl Words) -> bool {
    doorbell.store(ASLEEP, 1, Relaxed);
    doorbell.fence();
    !has_notifications(doorbell)
}

pub(crate) fn wake_up(doorbell: &impl Words) {
    doorbell.store(ASLEEP, 0, Relaxed);
}

fn set_bits(word: u64) -> impl Iterator<Item = usize> {
    let rest = |&word: &u64| Some(word & word.wrapping_sub(1));
    std::iter::successors(Some(word), rest)
        .take_while(|&word| word != 0)
        .map(|word| word.trailing_zeros() as usize)
}
