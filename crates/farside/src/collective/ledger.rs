//! A team's record of its calls and of its end, which any thread can read without the team's lock.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};
use std::sync::{Arc, Mutex};

use super::shape::{Counts, Kind};
use super::signature::Signature;
use super::tuning::{HISTORY, LISTED, LISTS};
use crate::sys::lock;
use crate::{Error, ErrorKind};

/// Why a team can go no further.
#[derive(Clone, Debug)]
pub(super) struct Verdict {
    /// The first call that fails, counting from 0. Earlier ones can still finish.
    pub from_call: u64,
    pub error: Error,
}

/// The latest calls of one rank.
#[derive(Clone, Debug, Default)]
pub(super) struct History {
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
    fn end(&self) -> u64 {
        self.first.saturating_add(self.calls.len() as u64)
    }
}

pub(super) struct Ledger {
    /// The same on all ranks, and on no other team.
    pub id: u64,
    pub rank: usize,
    /// The rank that each member has in the whole job.
    pub members: Vec<usize>,
    /// The rank before this one in the tree along which news travels.
    pub parent: Option<usize>,
    /// The team's ranks, in the job's order.
    ranks: Vec<usize>,
    /// Only the holder of the team's lock writes this and `calls`.
    issued: AtomicU64,
    calls: [[AtomicU64; 3]; HISTORY],
    finished: AtomicU64,
    /// The verdict's `from_call`, or `u64::MAX`.
    limit: AtomicU64,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    verdict: Option<Verdict>,
    /// A call has failed with the verdict, so its words no longer change.
    told: bool,
    /// The last rank to answer a stalled one, and how many calls it had finished.
    answer: Option<(usize, u64)>,
    /// How many calls both this rank and its parent had made when they last compared them.
    compared: u64,
    /// The last calls of the ranks that this one has seen leave.
    left: HashMap<usize, History>,
    /// The counts of the latest calls that have them, newest first.
    lists: VecDeque<Arc<Counts>>,
}

impl Ledger {
    pub fn new(id: u64, rank: usize, members: Vec<usize>) -> Self {
        let mut ranks: Vec<_> = (0..members.len()).collect();
        ranks.sort_by_key(|rank| members[*rank]);
        Self {
            id,
            rank,
            members,
            parent: None,
            ranks,
            issued: AtomicU64::new(0),
            calls: std::array::from_fn(|_| Default::default()),
            finished: AtomicU64::new(0),
            limit: AtomicU64::new(u64::MAX),
            state: Mutex::default(),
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
    pub fn remember(&self, counts: &Arc<Counts>) {
        let lists = &mut lock(&self.state).lists;
        lists.retain(|known| known != counts);
        lists.truncate(LISTS - 1);
        lists.push_front(counts.clone());
    }

    #[inline(always)]
    pub fn finish(&self, call: u64) {
        self.finished.store(call + 1, Relaxed);
    }

    pub fn finished(&self) -> u64 {
        self.finished.load(Relaxed)
    }

    /// The number that a rank of the job has in this team.
    pub fn rank_of(&self, member: usize) -> Option<usize> {
        self.ranks
            .binary_search_by_key(&member, |rank| self.members[*rank])
            .ok()
            .map(|at| self.ranks[at])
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
        let (state, mut listed) = (lock(&self.state), 0);
        let lists = state.lists.iter().map(|counts| &counts.blocks).take_while(|list| {
            listed += 1 + list.len();
            listed <= LISTED
        });
        History { first, calls, finished: self.finished(), lists: lists.cloned().collect() }
    }

    /// Finds the first call on which `rank` and this one are seen to disagree.
    pub fn compare(&self, rank: usize, theirs: &History) -> Option<Verdict> {
        let ours = self.history();
        let mut state = lock(&self.state);
        state.answer = Some((rank, theirs.finished));
        if self.parent == Some(rank) {
            state.compared = state.compared.max(ours.end().min(theirs.end()));
        }
        drop(state);
        let (call, (own, _), (other, _)) =
            (ours.first..).zip(ours.calls).find_map(|(call, own)| {
                let other =
                    *theirs.calls.get(usize::try_from(call.checked_sub(theirs.first)?).ok()?)?;
                (own.1 != other.1).then_some((call, own, other))
            })?;
        let number = call + 1;
        let lists: Vec<_> = ours.lists.iter().chain(&theirs.lists).map(Vec::as_slice).collect();
        let (from_call, text) = match own.difference(self.rank, other, rank, &lists) {
            Some(difference) => {
                (call, format!("ranks disagree in call {number} ({}): {difference}", own.name()))
            }
            None => (
                0,
                format!("ranks {} and {rank} made different calls before call {number}", self.rank),
            ),
        };
        Some(Verdict { from_call, error: mismatch(text) })
    }

    /// Whether `rank` has said that it finished `call`.
    pub fn has_passed(&self, rank: usize, call: u64) -> bool {
        lock(&self.state).answer.is_some_and(|(who, finished)| who == rank && finished > call)
    }

    /// Whether the latest call has a root, so that it may end with no word from the parent, and has
    /// not been compared with the parent's.
    pub fn is_unconfirmed(&self) -> bool {
        let Some(last) = self.issued().checked_sub(1) else { return false };
        let form = self.calls[last as usize % HISTORY][0].load(Relaxed);
        self.allows(last + 1)
            && Signature { form, size: 0 }.kind().is_some_and(Kind::has_root)
            && lock(&self.state).compared <= last
    }

    /// What `rank` said of its calls when it left, if it has.
    pub fn last_calls_of(&self, rank: usize) -> Option<History> {
        lock(&self.state).left.get(&rank).cloned()
    }

    /// The error for a rank that has passed `call`, and is still awaited in it.
    pub fn unsent(&self, rank: usize, call: u64) -> Error {
        let (me, number) = (self.rank, call + 1);
        mismatch(format!(
            "rank {rank} finished call {number} without sending what rank {me} expects"
        ))
    }

    /// Notes that `rank` will finish no more calls, and returns what follows from that.
    pub fn see_off(&self, rank: usize, history: History) -> Verdict {
        let verdict = self.compare(rank, &history).unwrap_or_else(|| left(rank, history.finished));
        lock(&self.state).left.insert(rank, history);
        verdict
    }

    /// What follows from the loss of `rank`, unless it had left in good order.
    pub fn mourn(&self, rank: usize, cause: &Error) -> Option<Verdict> {
        let has_left = lock(&self.state).left.contains_key(&rank);
        (!has_left).then(|| Verdict { from_call: self.finished(), error: self.lost(rank, cause) })
    }

    /// Why `call` cannot get what it needs from `rank`, whose link has ended with `cause`.
    pub fn explain_silence(&self, rank: usize, call: u64, cause: &Error) -> Error {
        match self.last_calls_of(rank).map(|history| self.compare(rank, &history)) {
            Some(Some(verdict)) => verdict.error,
            Some(None) => self.unsent(rank, call),
            None if cause.kind() == ErrorKind::PeerLost => self.lost(rank, cause),
            None => cause.context(format_args!("call {} needs rank {rank}", call + 1)),
        }
    }

    /// `cause` names ranks as the job numbers them.
    fn lost(&self, rank: usize, cause: &Error) -> Error {
        let text = match self.members[rank] {
            member if member == rank => format!("rank {rank} is lost: {cause}"),
            member => format!("rank {rank} is lost, which is rank {member} of the job: {cause}"),
        };
        Error::new(ErrorKind::PeerLost, text)
    }

    /// Takes the verdict unless one as strict is known, and says whether it did.
    pub fn condemn(&self, mut verdict: Verdict) -> bool {
        let mut state = lock(&self.state);
        if let Some(known) = &state.verdict {
            if known.from_call <= verdict.from_call {
                return false;
            } else if state.told {
                verdict.error = known.error.clone();
            }
        }
        self.limit.store(verdict.from_call, Relaxed);
        state.verdict = Some(verdict);
        true
    }

    /// The verdict, if it forbids `call`.
    pub fn verdict_on(&self, call: u64) -> Option<Verdict> {
        lock(&self.state).verdict.clone().filter(|verdict| call >= verdict.from_call)
    }

    /// Fixes the verdict's words. Returns false if they were fixed already.
    pub fn tell(&self) -> bool {
        !std::mem::replace(&mut lock(&self.state).told, true)
    }
}

/// The verdict on a team that `rank` has left after finishing so many calls.
pub(super) fn left(rank: usize, finished: u64) -> Verdict {
    let text = format!(
        "rank {rank} left the team before finishing call {} (every rank must make the same calls, and wait for them before it drops the team)",
        finished.saturating_add(1)
    );
    Verdict { from_call: finished, error: Error::new(ErrorKind::Closed, text) }
}

/// The verdict on a team that a rank left so long ago that it remembers nothing of it.
pub(super) fn forgotten(from_call: u64) -> Verdict {
    let text =
        "a rank that this call needs has left the team (every rank must make the same calls)";
    Verdict { from_call, error: Error::new(ErrorKind::Closed, text) }
}

pub(super) fn mismatch(text: String) -> Error {
    Error::new(
        ErrorKind::Mismatch,
        format!("{text} (every rank must make the same calls in the same order)"),
    )
}
