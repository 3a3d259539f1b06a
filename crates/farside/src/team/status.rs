//! Who a team's ranks are, and whether it has failed. Any thread can read this without the team's lock.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use crate::collective::history::{CallLog, History, mismatch};
use crate::error::{Error, ErrorKind};
use crate::sys::lock;

/// Why a team can go no further.
#[derive(Clone, Debug)]
pub(super) struct Failure {
    /// The first call that fails, counting from 0. Earlier ones can still finish.
    pub from_call: u64,
    pub error: Error,
}

pub(super) struct Status {
    /// The same on all ranks, and on no other team.
    pub id: u64,
    pub rank: usize,
    /// The rank that each member has in the whole job.
    pub members: Vec<usize>,
    /// The rank before this one in the tree along which news travels.
    pub parent: Option<usize>,
    /// The team's ranks, in the job's order.
    ranks: Vec<usize>,
    pub log: Arc<CallLog>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    failure: Option<Failure>,
    /// A call has failed with the failure, so its words no longer change.
    is_reported: bool,
    /// The last rank to answer a stalled one, and how many calls it had finished.
    answer: Option<(usize, u64)>,
    /// How many calls both this rank and its parent had made when they last compared them.
    compared: u64,
    /// The last calls of the ranks that this one has seen leave.
    left: HashMap<usize, History>,
    is_shrinking: bool,
}

impl Status {
    pub fn new(id: u64, rank: usize, members: Vec<usize>, parent: Option<usize>) -> Self {
        let mut ranks: Vec<_> = (0..members.len()).collect();
        ranks.sort_by_key(|rank| members[*rank]);
        Self {
            id,
            rank,
            members,
            parent,
            ranks,
            log: Arc::new(CallLog::new()),
            state: Mutex::default(),
        }
    }

    /// The number that a rank of the job has in this team.
    pub fn rank_of(&self, member: usize) -> Option<usize> {
        self.ranks
            .binary_search_by_key(&member, |rank| self.members[*rank])
            .ok()
            .map(|at| self.ranks[at])
    }

    /// Finds the first call on which `rank` and this one are seen to disagree.
    pub fn compare(&self, rank: usize, theirs: &History) -> Option<Failure> {
        let ours = self.log.history();
        let mut state = lock(&self.state);
        state.answer = Some((rank, theirs.finished));
        if self.parent == Some(rank) {
            state.compared = state.compared.max(ours.end().min(theirs.end()));
        }
        drop(state);
        let (from_call, error) = ours.disagreement(self.rank, rank, theirs)?;
        Some(Failure { from_call, error })
    }

    /// Whether `rank` has said that it finished `call`.
    pub fn has_passed(&self, rank: usize, call: u64) -> bool {
        lock(&self.state).answer.is_some_and(|(who, finished)| who == rank && finished > call)
    }

    /// Whether the latest call has a root, so that it may end with no word from the parent, and has
    /// not been compared with the parent's.
    pub fn is_unconfirmed(&self) -> bool {
        let is_uncompared = |last| self.log.allows(last + 1) && lock(&self.state).compared <= last;
        self.log.latest_if_rooted().is_some_and(is_uncompared)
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
    pub fn note_departure(&self, rank: usize, history: History) -> Failure {
        let failure = self.compare(rank, &history).unwrap_or_else(|| left(rank, history.finished));
        lock(&self.state).left.insert(rank, history);
        failure
    }

    /// Fails the team if `member`, a rank of the job, is one of its ranks and had not left in good order.
    pub fn record_loss(&self, member: usize, cause: &Error) {
        if let Some(rank) =
            self.rank_of(member).filter(|rank| !lock(&self.state).left.contains_key(rank))
        {
            self.record(Failure { from_call: self.log.finished(), error: self.lost(rank, cause) });
        }
    }

    /// False if it has been called before.
    pub fn begin_shrinking(&self) -> bool {
        !std::mem::replace(&mut lock(&self.state).is_shrinking, true)
    }

    /// Why `call` cannot get what it needs from `rank`, whose endpoint has ended with `cause`.
    pub fn explain_silence(&self, rank: usize, call: u64, cause: &Error) -> Error {
        match self.last_calls_of(rank).map(|history| self.compare(rank, &history)) {
            Some(Some(failure)) => failure.error,
            Some(None) => self.unsent(rank, call),
            None if cause.kind() == ErrorKind::PeerLost => self.lost(rank, cause),
            None => {
                cause.context(format_args!("call {} needs rank {rank}", call + 1)).with_rank(rank)
            }
        }
    }

    /// `cause` names ranks as the job numbers them.
    fn lost(&self, rank: usize, cause: &Error) -> Error {
        let text = match self.members[rank] {
            member if member == rank => format!("rank {rank} is lost: {cause}"),
            member => format!("rank {rank} is lost, which is rank {member} of the job: {cause}"),
        };
        cause.with_text(text).with_kind(ErrorKind::PeerLost).with_rank(rank)
    }

    /// Takes the failure unless one as strict is known, and says whether it did.
    pub fn record(&self, mut failure: Failure) -> bool {
        let mut state = lock(&self.state);
        if let Some(known) = &state.failure {
            if known.from_call <= failure.from_call {
                return false;
            } else if state.is_reported {
                failure.error = known.error.clone();
            }
        }
        self.log.forbid_from(failure.from_call);
        state.failure = Some(failure);
        true
    }

    /// The failure, if it forbids `call`.
    pub fn failure_at(&self, call: u64) -> Option<Failure> {
        lock(&self.state).failure.clone().filter(|failure| call >= failure.from_call)
    }

    /// Fixes the failure's words. Returns false if they were fixed already.
    pub fn report(&self) -> bool {
        !std::mem::replace(&mut lock(&self.state).is_reported, true)
    }
}

/// The failure of a team that `rank` has left after finishing so many calls.
pub(super) fn left(rank: usize, finished: u64) -> Failure {
    let text = format!(
        "rank {rank} left the team before finishing call {} (every rank must make the same calls, and wait for them before it drops the team)",
        finished.saturating_add(1)
    );
    Failure { from_call: finished, error: Error::new(ErrorKind::Closed, text).with_rank(rank) }
}

/// The failure of a team that a rank left so long ago that it remembers nothing of it.
pub(super) fn forgotten(from_call: u64) -> Failure {
    let text =
        "a rank that this call needs has left the team (every rank must make the same calls)";
    Failure { from_call, error: Error::new(ErrorKind::Closed, text) }
}
