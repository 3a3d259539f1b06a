//! Credit for posted receives, so that an adapter never has to answer "receiver not ready".
//!
//! Every send on a queue pair uses one credit. Its immediate data gives back credit, and acknowledges
//! pieces of frames. The last credit is kept for a send that gives back half a window, so two peers
//! that have both run out can always start each other again.

use super::violation;
use crate::error::Result;

/// The fewest receives that a queue pair has, and the most.
pub(crate) const LEAST_WINDOW: u32 = 4;
pub(crate) const MOST_WINDOW: u32 = COUNT;

const BITS: u32 = 12;
const COUNT: u32 = (1 << BITS) - 1;
const ASKS: u32 = 1 << 31;

/// What a send carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Content {
    /// A piece of a frame.
    Piece,
    /// A report on the sender's lanes.
    Report,
    /// Only the immediate data.
    Nothing,
    /// Nothing, and the receive that it uses need not be posted again.
    Returned,
}

/// Both directions of one queue pair.
#[derive(Debug, Default)]
pub(crate) struct ReceiveCredit {
    /// Sends that the peer has receives for.
    credit: u32,
    /// The receives on this side: posted, being read, or about to be posted.
    pub(crate) window: u32,
    /// Those that the peer knows of and has not been seen to use, and those that it does not know of.
    told: u32,
    untold: u32,
    unacknowledged: u32,
    is_asked: bool,
}

impl ReceiveCredit {
    /// Each side starts with the least window.
    pub(crate) fn new() -> Self {
        Self { credit: LEAST_WINDOW, window: LEAST_WINDOW, told: LEAST_WINDOW, ..Self::default() }
    }

    #[inline(always)]
    pub(crate) fn may_send(&self) -> bool {
        self.credit > 1
    }

    /// Whether the peer should be told now, by a send of its own if no other is at hand.
    #[inline(always)]
    pub(crate) fn is_due(&self) -> bool {
        self.untold >= self.window / 2 && self.credit > 0 || self.is_asked && self.may_send()
    }

    /// Whether the peer has used all that it knew of, and would be faster with more.
    #[inline(always)]
    pub(crate) fn peer_has_run_out(&self) -> bool {
        self.told <= 1
    }

    /// Whether the peer waits for an acknowledgement.
    pub(crate) fn is_asked(&self) -> bool {
        self.is_asked
    }

    pub(crate) fn has_excess(&self) -> bool {
        self.credit > LEAST_WINDOW
    }

    /// Spends a credit, and returns the send's immediate data. With `asks`, it is acknowledged at once.
    #[inline(always)]
    pub(crate) fn spend(&mut self, content: Content, asks: bool) -> u32 {
        let immediate = self.untold | self.unacknowledged << BITS | (content as u32) << (2 * BITS);
        (self.credit, self.told) = (self.credit - 1, self.told + self.untold);
        (self.untold, self.unacknowledged, self.is_asked) = (0, 0, false);
        immediate | if asks { ASKS } else { 0 }
    }

    /// Takes in a send's immediate data. Returns what came, and how many pieces it acknowledges.
    #[inline(always)]
    pub(crate) fn arrive(&mut self, immediate: u32) -> Result<(Content, u32)> {
        use Content::*;
        let content = [Piece, Report, Nothing, Returned][(immediate >> (2 * BITS) & 3) as usize];
        self.credit += immediate & COUNT;
        if self.told == 0 || self.credit > MOST_WINDOW {
            return Err(violation("a send beyond its credit"));
        }
        self.told -= 1;
        self.unacknowledged += u32::from(content == Piece);
        self.is_asked |= immediate & ASKS != 0;
        Ok((content, immediate >> BITS & COUNT))
    }

    #[inline(always)]
    pub(crate) fn count_posted(&mut self, count: u32) {
        self.untold += count;
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    #[test]
    fn two_senders_neither_overrun_nor_block_each_other_and_then_fall_silent() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut ends = [(); 2].map(|()| (ReceiveCredit::new(), random.u32(..100)));
            let mut wires = [VecDeque::new(), VecDeque::new()];
            for _ in 0..5000 {
                let side = random.usize(..2);
                let (end, left) = &mut ends[side];
                if let Some(immediate) = wires[1 - side].pop_front_if(|_| random.bool()) {
                    end.arrive(immediate).unwrap();
                    let growth = if end.peer_has_run_out() { random.u32(..2) } else { 0 };
                    end.window += growth;
                    end.count_posted(1 + growth);
                } else if *left > 0 && end.may_send() {
                    wires[side].push_back(end.spend(Content::Piece, random.u8(..4) == 0));
                    *left -= 1;
                } else if end.is_due() {
                    wires[side].push_back(end.spend(Content::Nothing, false));
                }
            }
            assert!(ends.iter().all(|(end, left)| *left == 0 && !end.is_due()), "seed {seed}");
            assert!(wires.iter().all(VecDeque::is_empty), "seed {seed}");
        }
    }
}
