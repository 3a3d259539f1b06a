//! Who the ranks are: how they become a team, reach each other, and learn of a failure.
//!
//! `bootstrap` brings a launcher's processes together, and `form` makes a team of them, or of a part
//! of one. All teams of a job share its `connections`, on which notices of `failure` travel. A team's
//! calls go to a queue of `collective`, which sees the rest only through `member`.

mod blocking;
mod bootstrap;
mod connections;
mod contact;
mod failure;
mod form;
mod member;
mod plan;
mod send_recv;
mod shrink;
mod status;
mod tuning;
mod wire;

use std::fmt;
use std::sync::Arc;

use bootstrap::launcher::{self, Launch};
use member::Member;
pub use plan::{Pending, Plan};
use tuning::MOST_RANKS;
use wire::malformed;
#[cfg(any(test, fuzzing))]
pub use {bootstrap::fuzz::bootstrap, failure::fuzz::notice};

use crate::collective::description::Collective;
use crate::collective::group::Group;
use crate::collective::lend::Handle;
use crate::collective::queue::Queue;
use crate::collective::signature::Purpose;
use crate::collective::topology::Topology;
use crate::context::Context;
use crate::endpoint::Endpoint;
use crate::error::{Error, ErrorKind, Result, printable};
use crate::memory::key::Key;
use crate::region::Region;
use crate::remote::RemoteRegion;
use crate::sys::Creator;
use crate::worker::{Shared, Worker};

/// Ranks that run collectives together.
///
/// Every rank must make the same calls in the same order, though each may make a call blocking,
/// started or planned as it likes. A call with bad arguments fails alone and does not count. A lost
/// rank, a disagreement or an abort fails the team on all ranks, for good. The survivors can go on
/// in the team that [`shrink`](Self::shrink) gives.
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

/// The service thread shares the queue, but must not keep the rank in the team.
struct Membership {
    queue: Arc<Queue>,
    member: Arc<Member>,
    creator: Creator,
}

impl Team {
    /// Joins the job that `farside run`, mpirun, mpiexec, srun or torchrun started this process in.
    /// Without a launcher, it makes a team of one.
    pub fn from_env() -> Result<Self> {
        Self::from_env_in(&Context::new()?)
    }

    /// As [`Self::from_env`], with the given context's settings and devices.
    pub fn from_env_in(context: &Context) -> Result<Self> {
        let alone = Launch { size: 1, ..Launch::default() };
        Self::meet(context, &launcher::detect(context.config().root.as_deref())?.unwrap_or(alone))
    }

    /// Whether a launcher started this process as a rank.
    pub fn is_launched() -> bool {
        launcher::is_launched()
    }

    /// Joins a team of `size` ranks, whose rank 0 listens at `root` until all have come.
    pub fn join(context: &Context, rank: usize, size: usize, root: &str) -> Result<Self> {
        let (job, root) = ("explicit".into(), Some(root.into()));
        Self::meet(context, &Launch { rank, size, job, root, spans_hosts: false })
    }

    fn meet(context: &Context, launch: &Launch) -> Result<Self> {
        check_rank(launch.rank, launch.size)?;
        bootstrap::join(context, launch)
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
        form::through(context, rank, &mut |own: &[u8]| {
            let all = exchange(own).map_err(|cause| {
                let kind = cause.downcast_ref().map_or(ErrorKind::Unreachable, Error::kind);
                Error::new(kind, format!("cannot form a team, since the exchange failed: {cause}"))
            })?;
            if all.len() != size {
                let text =
                    format!("the exchange gave {} entries for a team of {size} ranks", all.len());
                return Err(Error::new(ErrorKind::InvalidInput, text));
            }
            Ok(all)
        })
    }

    fn new(member: Arc<Member>, queue: Arc<Queue>) -> Self {
        Self(Arc::new(Membership { queue, member, creator: Creator::now() }))
    }

    fn member(&self) -> &Member {
        &self.0.member
    }

    #[inline]
    fn topology(&self) -> &Topology {
        &self.queue().comm.topology
    }

    /// This process's number, from 0.
    #[inline]
    pub fn rank(&self) -> usize {
        self.queue().comm.rank
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.topology().size()
    }

    /// The context that the team lives in.
    pub fn context(&self) -> &Context {
        self.worker().context()
    }

    /// The worker of the team's endpoints, for receiving from any rank.
    pub fn worker(&self) -> &Worker<Shared> {
        &self.queue().comm.worker
    }

    /// The endpoint to `rank`, which is connected on first use with no call needed on that side.
    ///
    /// Its messages never mix with collectives. Teams that were split from one another share it, and
    /// closing it fails them. What a rank sends to itself is received through [`Self::worker`].
    pub fn endpoint(&self, rank: usize) -> Result<Endpoint<Shared>> {
        self.0.creator.check()?;
        check_rank(rank, self.size())?;
        let Member { status, connections } = self.member();
        connections.endpoint(status.members[rank]).map_err(|error| error.with_rank(rank))
    }

    /// Makes a team of the ranks that give the same `color`, ordered by `key` and then by their ranks
    /// here. It is a collective call. The new team works on when ranks outside it fail.
    pub fn split(&self, color: u32, key: i64) -> Result<Self> {
        form::split(self, color, key)
    }

    /// Makes a team of the ranks that are still there, in their order, and lists the others by their
    /// ranks here. Every survivor calls it once, typically after an error, and all get the same list.
    ///
    /// It fails this team for the calls that this rank has not made, which brings the other ranks
    /// here too. A rank that has dropped the team counts as lost. One that dies meanwhile is either
    /// listed, or a member of the new team, which then fails and can be shrunk in turn.
    ///
    /// ```
    /// use farside::{Op::Sum, Team};
    ///
    /// let mut team = Team::from_env()?;
    /// if team.allreduce(&mut [1u32], Sum).is_err() {
    ///     let (smaller, lost) = team.shrink()?;
    ///     eprintln!("going on without ranks {lost:?}");
    ///     team = smaller;
    /// }
    /// team.barrier()?;
    /// # Ok::<(), farside::Error>(())
    /// ```
    pub fn shrink(&self) -> Result<(Self, Vec<usize>)> {
        self.0.creator.check()?;
        self.worker().0.refuse_reentry()?;
        shrink::shrink(self)
    }

    /// Gives every rank access to each rank's `region`, its own included. It is a collective call,
    /// and connects all pairs of ranks.
    pub fn share(&self, region: &Region) -> Result<Vec<RemoteRegion<Shared>>> {
        self.0.creator.check()?;
        let Member { status, connections } = self.member();
        // All ranks are dialled while the keys travel, and all are asked before any answer is awaited.
        status.members.iter().for_each(|member| _ = connections.dial(*member));
        let keys = self.allgather_bytes(&region.key().to_bytes(), Purpose::Share)?;
        let ask = |(rank, key): (usize, &Vec<u8>)| {
            Ok(self.endpoint(rank)?.start_unpack(&Key::from_bytes(key)?))
        };
        let asked: Result<Vec<_>> = keys.iter().enumerate().map(ask).collect();
        let remotes =
            asked.and_then(|asked| asked.into_iter().map(|request| request.wait()).collect());
        let remotes = remotes.map_err(|error| self.member().fail(status.log.issued(), error))?;
        // No rank may drop its region while another is still unpacking.
        self.run_in_place(&Collective::barrier().part_of(Purpose::Share), &mut []).map(|()| remotes)
    }

    /// Fails the team on all ranks: calls that wait end with [`ErrorKind::Cancelled`] and `reason`,
    /// and so do later ones. Any thread may call it at any time.
    ///
    /// If a call of this rank is waiting, the error names it and the rank that it waits for. So an
    /// abort after [`Pending::wait_timeout`] says who was late.
    pub fn abort(&self, reason: &str) {
        if self.0.creator.is_here() {
            let (me, reason) = (self.rank(), printable(reason.as_bytes()));
            let mut text = format!("rank {me} aborted the team: {reason}");
            if let Some((call, name, rank)) = self.member().status.log.waiting() {
                text += &format!(" (in call {}, its {name} was waiting for rank {rank})", call + 1);
            }
            self.member().fail(0, Error::new(ErrorKind::Cancelled, text).with_rank(me));
        }
    }

    /// Has a thread that waits for one of this team's collectives call `hook` every few
    /// microseconds, with no lock held. It serves another library that needs polling meanwhile, such
    /// as an MPI. The thread then yields its CPU instead of sleeping, unless others compute on it.
    ///
    /// A team takes one hook, which its sub-teams do not inherit. The hook must make no collective
    /// call. If it panics, the team fails.
    pub fn while_waiting(&self, hook: impl Fn() + Send + Sync + 'static) -> Result<()> {
        self.queue().comm.hook.set(Box::new(hook)).map_err(|_| {
            Error::new(ErrorKind::InvalidInput, "the team has a hook already (have one call both)")
        })
    }

    /// The error that the next call would end with, if it is known already.
    pub fn check(&self) -> Result<()> {
        self.0.creator.check()?;
        let status = &self.member().status;
        status.failure_at(status.log.issued()).map_or(Ok(()), |failure| Err(failure.error))
    }

    /// An allgather of short strings of any lengths.
    fn allgather_bytes(&self, own: &[u8], purpose: Purpose) -> Result<Vec<Vec<u8>>> {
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

impl Handle for Team {
    #[inline(always)]
    fn queue(&self) -> &Queue {
        &self.0.queue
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
        if !self.creator.is_here() {
            // The child has no service thread, and must leave the parent's connections alone.
            return std::mem::forget((self.queue.clone(), self.member.clone()));
        }
        let Member { status, connections } = &*self.member;
        status.record(status::left(status.rank, status.log.finished()));
        self.queue.close();
        connections.leave(status);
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
