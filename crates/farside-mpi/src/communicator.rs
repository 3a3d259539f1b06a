//! The team of a communicator, and when it gets one.

use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use farside::{Context, Team};

use crate::sys::{Handle, Mpi};
use crate::{Failure, Result};

/// Forming a team takes milliseconds, which a communicator that is used a few times and freed would
/// never win back. So the MPI keeps this many calls of each, `MPI_COMM_WORLD` apart.
const CALLS_BEFORE_FORMING: usize = 16;
/// Each team holds descriptors, which the program may need.
const MOST_TEAMS: usize = 32;

static TEAMS: AtomicUsize = AtomicUsize::new(0);

/// An intracommunicator of several ranks.
pub struct Communicator {
    pub handle: Handle,
    pub rank: usize,
    pub size: usize,
    calls: AtomicUsize,
    /// `None` if the MPI keeps all its calls.
    team: OnceLock<Option<Team>>,
}

impl Communicator {
    pub fn new(handle: Handle, rank: usize, size: usize) -> Self {
        Self { handle, rank, size, calls: AtomicUsize::new(0), team: OnceLock::new() }
    }

    /// The team for a call that all ranks could take. All get one, or none does.
    pub fn team(&self, mpi: &'static Mpi, context: &Context) -> Option<&Team> {
        if let Some(team) = self.team.get() {
            return team.as_ref();
        } else if self.handle != mpi.world
            && self.calls.fetch_add(1, Relaxed) < CALLS_BEFORE_FORMING
        {
            return None;
        }
        let form = || match self.form(mpi, context) {
            Ok(team) => team,
            Err(Failure::Mpi(_)) => None,
            Err(Failure::Other(why)) => {
                tracing::warn!("the MPI keeps the collectives of a communicator: {why}");
                None
            }
        };
        self.team.get_or_init(form).as_ref()
    }

    fn form(&self, mpi: &'static Mpi, context: &Context) -> Result<Option<Team>> {
        let all_agree = |own: bool| {
            mpi.allgather(self.handle, &[own.into()]).map(|all| all.iter().all(|one| one == &[1]))
        };
        // Another job's processes may not have this library.
        if !mpi.is_within_world(self.handle)? || !all_agree(TEAMS.load(Relaxed) < MOST_TEAMS)? {
            tracing::info!(self.size, "the MPI keeps the collectives of a communicator");
            return Ok(None);
        }
        let team = Team::from_exchange(context, self.rank, self.size, |own| {
            mpi.allgather(self.handle, own).map_err(|_| "MPI_Allgather failed".into())
        });
        let (is_whole, team) = (all_agree(team.is_ok())?, team?);
        if !is_whole {
            return Ok(None);
        }
        // Another rank may need this one's MPI to go on before it can come to the collective.
        team.while_waiting(move || mpi.progress())?;
        TEAMS.fetch_add(1, Relaxed);
        tracing::debug!(self.rank, self.size, "formed a team for a communicator");
        Ok(Some(team))
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        if self.team.get().is_some_and(Option::is_some) {
            TEAMS.fetch_sub(1, Relaxed);
        }
    }
}
