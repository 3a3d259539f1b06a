//! The one cache line in which two ranks make their shortest calls.
//!
//! With a line each, a rank waits to take its own line back from the reader, and then for the other's.
//! A joint line brings the other rank's data together with the right to write one's own, and is often
//! still here for the next call. That saves a fifth to a half of a call between cores that share no cache.

use super::shape::Kind;

/// The most bytes that a rank can post there. It has two entries, each a flag and so much data.
pub(super) const BRIEF: usize = 8;

/// Who posts in a call that fits the line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Writers {
    Both,
    Only(usize),
}

impl Writers {
    /// For a call of a whole board with equal blocks of `len` bytes. `None` if it does not fit.
    #[inline(always)]
    pub fn of(kind: Kind, root: usize, len: usize, members: usize) -> Option<Self> {
        (members == 2 && len <= BRIEF).then_some(match kind {
            Kind::Broadcast | Kind::Scatter => Self::Only(root),
            Kind::Reduce | Kind::Gather => Self::Only(root ^ 1),
            _ => Self::Both,
        })
    }
}

/// A rank's account of the line. Both ranks come to the same choices, since they make the same calls.
#[derive(Default)]
pub(super) struct Joint {
    /// Whether the present call uses the line.
    pub in_use: bool,
    last: Option<Writers>,
    /// For each of the rank's entries, how many rounds the other must have finished before its next use.
    needs: [u64; 2],
}

impl Joint {
    /// A rank that posts call after call with no answer goes back to its heads, where it can run further ahead.
    #[inline(always)]
    pub fn begin(&mut self, writers: Option<Writers>) {
        let is_stream = writers != Some(Writers::Both) && writers == self.last;
        (self.in_use, self.last) = (writers.is_some() && !is_stream, writers);
    }

    /// Where in the line the flag of `member` lies. Its data follows.
    #[inline(always)]
    pub fn entry(member: usize, round: u64) -> usize {
        (member % 2 * 2 + (round % 2) as usize) * (size_of::<u64>() + BRIEF)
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
