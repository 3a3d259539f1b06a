//! A rank's record of its calls, which any thread can read without the team's lock.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

use super::signature::Signature;
use super::tuning::{HISTORY, LISTED, LISTS};
use crate::config::algorithms::Kind;
use crate::error::{Error, ErrorKind};
use crate::sys::lock;

/// No job has more ranks than fit.
const RANK_BITS: u32 = 20;

pub(crate) struct CallLog {
    /// Only the holder of the team's lock writes this and `calls`.
    issued: AtomicU64,
    calls: [[AtomicU64; 3]; HISTORY],
    finished: AtomicU64,
    /// The first call that must fail, or `u64::MAX`.
    limit: AtomicU64,
    /// The last call that had to wait, above the rank that it waited for.
    stalled: AtomicU64,
    /// The counts of the latest calls that have them, newest first.
    lists: Mutex<VecDeque<Vec<usize>>>,
    /// The hash of the newest.
    newest_list: AtomicU64,
}

impl CallLog {
    pub fn new() -> Self {
        Self {
            issued: AtomicU64::new(0),
            calls: std::array::from_fn(|_| Default::default()),
            finished: AtomicU64::new(0),
            limit: AtomicU64::new(u64::MAX),
            stalled: AtomicU64::new(u64::MAX),
            lists: Mutex::default(),
            newest_list: AtomicU64::new(0),
        }
    }

    /// The number of the next call.
    #[inline(always)]
    pub fn issued(&self) -> u64 {
        self.issued.load(Relaxed)
    }

    #[inline(always)]
    pub fn record(&self, call: u64, signature: Signature, digest: u64) {
        // Pairs with the fence in `history`: whoever sees these words sees the count before them.
        fence(Release);
        for (word, value) in
            self.calls[call as usize % HISTORY].iter().zip([signature.form, signature.size, digest])
        {
            word.store(value, Relaxed);
        }
        self.issued.store(call + 1, Release);
    }

    /// Keeps a list that all ranks must give, before its call is recorded.
    pub fn remember(&self, counts: &[usize], signature: Signature) {
        if (1..LISTED).contains(&counts.len()) && self.newest_list.load(Relaxed) != signature.size {
            let lists = &mut lock(&self.lists);
            let known = lists.iter().position(|known| known == counts);
            let mut list = lists.remove(known.unwrap_or(LISTS - 1)).unwrap_or_default();
            counts.clone_into(&mut list);
            lists.push_front(list);
            self.newest_list.store(signature.size, Relaxed);
        }
    }

    #[inline(always)]
    pub fn finish(&self, call: u64) {
        self.finished.store(call + 1, Relaxed);
    }

    #[inline]
    pub fn finished(&self) -> u64 {
        self.finished.load(Relaxed)
    }

    #[inline(always)]
    pub fn allows(&self, call: u64) -> bool {
        call < self.limit.load(Relaxed)
    }

    pub fn history(&self) -> History {
        let end = self.issued.load(Acquire);
        let start = end.saturating_sub(HISTORY as u64);
        let read = |call: u64| {
            let [form, size, digest] =
                self.calls[call as usize % HISTORY].each_ref().map(|word| word.load(Relaxed));
            (Signature { form, size }, digest)
        };
        let mut calls: Vec<_> = (start..end).map(read).collect();
        fence(Acquire);
        // Newer calls, and one that is being recorded, may have overwritten the oldest.
        let first = (self.issued() + 1).saturating_sub(HISTORY as u64).clamp(start, end);
        calls.drain(..(first - start) as usize);
        let (lists, mut listed) = (lock(&self.lists), 0);
        let lists = lists.iter().take_while(|list| {
            listed += 1 + list.len();
            listed <= LISTED
        });
        History { first, calls, finished: self.finished(), lists: lists.cloned().collect() }
    }

    pub fn note_wait(&self, call: u64, rank: usize) {
        self.stalled.store(call << RANK_BITS | rank as u64, Relaxed);
    }

    /// The number and name of the oldest unfinished call, and the rank that it last waited for.
    pub fn waiting(&self) -> Option<(u64, String, usize)> {
        let (call, stalled) = (self.finished(), self.stalled.load(Relaxed));
        let rank = stalled ^ call << RANK_BITS;
        (rank >> RANK_BITS == 0).then(|| (call, self.name_of(call), rank as usize))
    }

    pub fn name_of(&self, call: u64) -> String {
        let is_remembered = self.issued().saturating_sub(call) < HISTORY as u64;
        if is_remembered { self.form_of(call).name() } else { "collective".into() }
    }

    fn form_of(&self, call: u64) -> Signature {
        Signature { form: self.calls[call as usize % HISTORY][0].load(Relaxed), size: 0 }
    }

    pub fn forbid_from(&self, call: u64) {
        self.limit.store(call, Relaxed);
    }

    /// The number of the latest call, if that has a root or is a scan, and so may end with no word from some ranks.
    pub fn latest_if_rooted(&self) -> Option<u64> {
        let last = self.issued().checked_sub(1)?;
        let is_one_way = |kind: Kind| kind.has_root() || kind.is_scan();
        self.form_of(last).kind().is_some_and(is_one_way).then_some(last)
    }
}

/// The latest calls of one rank.
#[derive(Clone, Debug, Default)]
pub(crate) struct History {
    /// The number of the first in `calls`.
    pub first: u64,
    /// Each call's signature, and the digest up to and including it.
    pub calls: Vec<(Signature, u64)>,
    /// How many calls the rank has finished.
    pub finished: u64,
    /// The latest lists of counts, which signatures only hash.
    pub lists: Vec<Vec<usize>>,
}

impl History {
    /// How many calls the rank has made.
    pub fn end(&self) -> u64 {
        self.first.saturating_add(self.calls.len() as u64)
    }

    /// The first call on which `me`, whose calls these are, and `rank` are seen to disagree, and how.
    pub fn disagreement(&self, me: usize, rank: usize, theirs: &Self) -> Option<(u64, Error)> {
        let (call, (own, _), (other, _)) =
            (self.first..).zip(self.calls.iter().copied()).find_map(|(call, own)| {
                let other =
                    *theirs.calls.get(usize::try_from(call.checked_sub(theirs.first)?).ok()?)?;
                (own.1 != other.1).then_some((call, own, other))
            })?;
        let number = call + 1;
        let lists: Vec<_> = self.lists.iter().chain(&theirs.lists).map(Vec::as_slice).collect();
        let (from_call, text) = match own.difference(me, other, rank, &lists) {
            Some(difference) => {
                (call, format!("ranks disagree in call {number} ({}): {difference}", own.name()))
            }
            None => (0, format!("ranks {me} and {rank} made different calls before call {number}")),
        };
        Some((from_call, mismatch(text)))
    }
}

pub(crate) fn mismatch(text: String) -> Error {
    Error::new(
        ErrorKind::Mismatch,
        format!("{text} (every rank must make the same calls in the same order)"),
    )
}
