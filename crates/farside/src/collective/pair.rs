//! The two ways in which a team of two saves hand-overs of cache lines.
//!
//! With slots of its own, a rank takes each line back from the reader to write it, and the reader then
//! fetches it again. If a rank instead writes where it has just read, a line carries data each time
//! that it moves. That counts most between cores that share no cache.

use super::shape::Kind;
use super::tuning::{BRIEF, LONGEST_FOLDED, SHORTEST_FOLDED, TRADED};
use crate::memory::cpu;
use crate::memory::fold::STRIP;

/// The part of a board's layout that follows the CPU. All members must use the same.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    /// Whether the joint entries share a cache line.
    pub one_line: bool,
    /// Whether the slots of short reductions are folded.
    pub folds: bool,
}

impl Layout {
    pub fn for_this_cpu() -> Self {
        Self { one_line: cpu::reads_take_lines(), folds: cpu::hands_over_slowly() }
    }

    pub fn encode(self) -> u8 {
        u8::from(self.one_line) | u8::from(self.folds) << 1
    }

    pub fn decode(bits: u8) -> Self {
        Self { one_line: bits & 1 != 0, folds: bits & 2 != 0 }
    }
}

/// Where the ranks post in a call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Venue {
    /// Each in its own slots.
    #[default]
    Own,
    /// In two brief entries each, which share a cache line if reading takes it. With a rank, only that one posts.
    Joint(Option<usize>),
    /// Each in the body that it read [`TRADED`] rounds ago. Both must post and read in every round.
    Traded,
    /// The same, for a reduction in one round. Its slots may be [folded](crate::memory::fold).
    Folded,
}

impl Venue {
    /// For a call of a whole board, with equal blocks of `len` bytes and elements of `unit`.
    #[inline(always)]
    pub fn of(kind: Kind, root: usize, len: usize, unit: usize, members: usize) -> Self {
        let folds = matches!(kind, Kind::Allreduce | Kind::ReduceScatter)
            && (SHORTEST_FOLDED..=LONGEST_FOLDED).contains(&len)
            && STRIP.is_multiple_of(unit);
        let writer = match kind {
            Kind::Broadcast | Kind::Scatter => Some(root),
            Kind::Reduce | Kind::Gather => Some(root ^ 1),
            _ => None,
        };
        match writer {
            _ if members != 2 => Self::Own,
            _ if len <= BRIEF => Self::Joint(writer),
            None if folds => Self::Folded,
            None => Self::Traded,
            Some(_) => Self::Own,
        }
    }

    #[inline(always)]
    pub fn trades(self) -> bool {
        matches!(self, Self::Traded | Self::Folded)
    }
}

/// A rank's account of those places. Both come to the same choices, since they make the same calls.
#[derive(Default)]
pub(super) struct Pair {
    /// That of the present call, and the one that it asked for.
    venue: Venue,
    wanted: Venue,
    /// The present call's first round, and how many rounds before it were not traded.
    first: u64,
    untraded: u64,
    /// For each of the rank's entries, how many rounds the other must have finished before its next use.
    needs: [u64; 2],
}

impl Pair {
    /// Begins a call at `round`. A rank that posts call after call with no answer leaves the joint entries
    /// for its own slots, where it can run further ahead.
    #[inline(always)]
    pub fn begin(&mut self, wanted: Venue, round: u64) {
        if !self.trades() {
            self.untraded += round - self.first;
        }
        let is_stream = matches!(wanted, Venue::Joint(Some(_))) && wanted == self.wanted;
        self.venue = if is_stream { Venue::Own } else { wanted };
        (self.wanted, self.first) = (wanted, round);
    }

    #[inline(always)]
    pub fn is_joint(&self) -> bool {
        matches!(self.venue, Venue::Joint(_))
    }

    #[inline(always)]
    pub fn trades(&self) -> bool {
        self.venue.trades()
    }

    #[inline(always)]
    pub fn may_fold(&self) -> bool {
        self.venue == Venue::Folded
    }

    /// Which of the `2 * TRADED` bodies `member` posts in.
    #[inline(always)]
    pub fn body(&self, member: usize, round: u64) -> usize {
        ((round.wrapping_sub(self.untraded) + member as u64 * TRADED) % (2 * TRADED)) as usize
    }

    /// Which of the four joint entries `member` posts in.
    #[inline(always)]
    pub fn entry(member: usize, round: u64) -> usize {
        member % 2 * 2 + (round % 2) as usize
    }

    #[inline(always)]
    pub fn needs(&self, round: u64) -> u64 {
        self.needs[(round % 2) as usize]
    }

    #[inline(always)]
    pub fn occupy(&mut self, round: u64) {
        self.needs[(round % 2) as usize] = round + 1;
    }
}
