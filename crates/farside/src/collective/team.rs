//! A fixed set of ranks, and how one comes to be.

use std::fmt;
use std::sync::Arc;

use super::bootstrap::{self, Launch, Meeting};
use super::signature::Purpose;
use super::state::State;
use super::wire::malformed;
use super::{Collective, ledger, progress};
use crate::error::printable;
use crate::{
    Context, Endpoint, Error, ErrorKind, Key, Region, RemoteRegion, Result, Shared, Worker,
};

/// The most ranks in a job.
const MOST_RANKS: usize = 1 << 20;

/// Ranks that run collectives together.
///
/// Every rank must make the same calls in the same order, though each may make a call blocking,
/// started or planned as it likes. A call with bad arguments fails alone and does not count. A lost
/// rank, a disagreement or an abort fails the team on all ranks, for good.
///
/// Clones are handles to the same team, which this rank leaves when the last is dropped.
///
/// ```
/// use farside::{Op::Sum, Team};
///
/// let team = Team::from_env()?;
/// let mut gradients = [1.0f32, 2.0];
/// team.allreduce(&mut gradients, Sum)?;
/// assert_eq!(gradients[0], team.size() as f32);
/// # Ok::<(), farside::Error>(())
/// ```
#[derive(Clone)]
pub struct Team(Arc<Membership>);

/// The progress thread shares the state, but must not keep the rank in the team.
struct Membership(Arc<State>);

impl Team {
    /// Joins the job that `farside run`, mpirun, mpiexec, srun or torchrun started this process in.
    /// Without a launcher, it makes a team of one.
    pub fn from_env() -> Result<Self> {
        Self::from_env_in(&Context::new()?)
    }

    /// As [`Self::from_env`], with the given context's settings and devices.
    pub fn from_env_in(context: &Context) -> Result<Self> {
        let alone = Launch { rank: 0, size: 1, job: String::new(), root: None };
        Self::meet(context, &bootstrap::detect(context.config().root.as_deref())?.unwrap_or(alone))
    }

    /// Whether a launcher started this process as a rank.
    pub fn is_launched() -> bool {
        bootstrap::is_launched()
    }

    /// Joins a team of `size` ranks, whose rank 0 listens at `root` until all have come.
    pub fn join(context: &Context, rank: usize, size: usize, root: &str) -> Result<Self> {
        Self::meet(context, &Launch { rank, size, job: "explicit".into(), root: Some(root.into()) })
    }

    fn meet(context: &Context, launch: &Launch) -> Result<Self> {
        check_rank(launch.rank, launch.size)?;
        let meeting = Meeting::join(launch, context.config())?;
        bootstrap::whole_job(
            context,
            launch.rank,
            launch.size,
            meeting.proven_address(),
            &mut |own| meeting.exchange(own),
        )
    }

    /// Forms a team of processes that can already talk, as through a key-value store.
    ///
    /// `exchange` is called a few times, equally often on all ranks. It must publish the bytes that
    /// it is given and return every rank's, in rank order, or fail in bounded time.
    pub fn from_exchange(
        context: &Context,
        rank: usize,
        size: usize,
        mut exchange: impl FnMut(
            &[u8],
        )
            -> Result<Vec<Vec<u8>>, Box<dyn std::error::Error + Send + Sync>>,
    ) -> Result<Self> {
        check_rank(rank, size)?;
        bootstrap::whole_job(context, rank, size, None, &mut |own| {
            exchange(own).map_err(|cause| {
                let kind = cause.downcast_ref().map_or(ErrorKind::Unreachable, Error::kind);
                Error::new(kind, format!("cannot form a team, since the exchange failed: {cause}"))
            })
        })
    }

    pub(super) fn new(state: State) -> Self {
        Self(Arc::new(Membership(Arc::new(state))))
    }

    #[inline(always)]
    pub(super) fn state(&self) -> &Arc<State> {
        &self.0.0
    }

    /// This process's number, from 0.
    #[inline]
    pub fn rank(&self) -> usize {
        self.state().facts.ledger.rank
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.state().facts.ledger.members.len()
    }

    /// The context that the team lives in.
    pub fn context(&self) -> &Context {
        self.state().facts.mesh.context()
    }

    /// The worker of the team's endpoints, for receiving from any rank.
    pub fn worker(&self) -> &Worker<Shared> {
        self.state().facts.mesh.worker()
    }

    /// The endpoint to `rank`, which is connected on first use with no call needed on that side.
    ///
    /// Its messages never mix with collectives. Teams that were split from one another share it, and
    /// closing it fails them. What a rank sends to itself is received through [`Self::worker`].
    pub fn endpoint(&self, rank: usize) -> Result<Endpoint<Shared>> {
        let facts = &self.state().facts;
        facts.creator.check()?;
        check_rank(rank, self.size())?;
        facts.mesh.endpoint(facts.ledger.members[rank])
    }

    /// Makes a team of the ranks that give the same `color`, ordered by `key` and then by their ranks
    /// here. It is a collective call. The new team works on when ranks outside it fail.
    pub fn split(&self, color: u32, key: i64) -> Result<Self> {
        bootstrap::split(self, color, key)
    }

    /// Gives every rank access to each rank's `region`, its own included. It is a collective call,
    /// and connects all pairs of ranks.
    pub fn share(&self, region: &Region) -> Result<Vec<RemoteRegion<Shared>>> {
        let facts = &self.state().facts;
        let keys = self.allgather_bytes(&region.key().to_bytes(), Purpose::Share)?;
        facts.ledger.members.iter().for_each(|member| _ = facts.mesh.dial(*member));
        let unpack =
            |(rank, key): (usize, &Vec<u8>)| self.endpoint(rank)?.unpack(&Key::from_bytes(key)?);
        let remotes: Result<_> = keys.iter().enumerate().map(unpack).collect();
        let remotes = remotes.map_err(|error| facts.fail(facts.ledger.issued(), error))?;
        // No rank may drop its region while another is still unpacking.
        self.run_in_place(&Collective::barrier().part_of(Purpose::Share), &mut []).map(|()| remotes)
    }

    /// Fails the team on all ranks: calls that wait end with [`ErrorKind::Cancelled`] and `reason`,
    /// and so do later ones. Any thread may call it at any time.
    pub fn abort(&self, reason: &str) {
        let facts = &self.state().facts;
        if facts.creator.is_here() {
            let text =
                format!("rank {} aborted the team: {}", self.rank(), printable(reason.as_bytes()));
            facts.fail(0, Error::new(ErrorKind::Cancelled, text));
        }
    }

    /// The error that the next call would end with, if it is known already.
    pub fn check(&self) -> Result<()> {
        let facts = &self.state().facts;
        facts.creator.check()?;
        facts.ledger.verdict_on(facts.ledger.issued()).map_or(Ok(()), |verdict| Err(verdict.error))
    }

    /// An allgather of short strings of any lengths.
    pub(super) fn allgather_bytes(&self, own: &[u8], purpose: Purpose) -> Result<Vec<Vec<u8>>> {
        let mut lens = vec![0u16; self.size()];
        let len = own.len().try_into().or(Err(malformed(self.rank())))?;
        self.run(&Collective::allgather().part_of(purpose), &[len], &mut lens)?;
        let lens: Vec<_> = lens.into_iter().map(usize::from).collect();
        let mut all = vec![0; lens.iter().sum()];
        self.run(&Collective::allgatherv(&lens).part_of(purpose), own, &mut all)?;
        let mut rest = all.into_iter();
        Ok(lens.into_iter().map(|len| rest.by_ref().take(len).collect()).collect())
    }
}

fn check_rank(rank: usize, size: usize) -> Result<()> {
    let text = match size {
        1..=MOST_RANKS if rank < size => return Ok(()),
        1..=MOST_RANKS => {
            format!("there is no rank {rank} in a team of {size} (ranks go from 0 to {})", size - 1)
        }
        _ => format!("a team cannot have {size} ranks (it can have 1 to {MOST_RANKS})"),
    };
    Err(Error::new(ErrorKind::InvalidInput, text))
}

impl Drop for Membership {
    fn drop(&mut self) {
        let facts = &self.0.facts;
        if !facts.creator.is_here() {
            // The child has no progress thread, and must leave the parent's connections alone.
            return std::mem::forget(self.0.clone());
        }
        facts.ledger.condemn(ledger::left(facts.ledger.rank, facts.ledger.finished()));
        progress::stop(&self.0);
        facts.mesh.leave(&facts.ledger);
    }
}

impl fmt::Debug for Team {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Team")
            .field("rank", &self.rank())
            .field("size", &self.size())
            .finish_non_exhaustive()
    }
}
