//! What this process keeps from `MPI_Init` to `MPI_Finalize`.

use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use farside::{Config, Context};
use foldhash::HashMap;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::Failure;
use crate::collectives::Call;
use crate::communicator::Communicator;
use crate::sys::{Handle, Mpi, provider_endpoints, witness};

struct Job {
    mpi: Mpi,
    context: Context,
    rank: usize,
    /// `None` for one whose calls are all the MPI's.
    communicators: Mutex<HashMap<Handle, Option<Arc<Communicator>>>>,
    is_finished: AtomicBool,
    /// For the log. Threads that call at the same time may miss counts.
    taken: AtomicU64,
    left: AtomicU64,
}

static JOB: OnceLock<Job> = OnceLock::new();

pub fn start(init: impl FnOnce() -> c_int) -> c_int {
    let config = Config::from_env().unwrap_or_else(|error| give_up(error));
    start_log(&config);
    witness::start();
    let code = init();
    if code != 0 {
        return code;
    }
    let is = |name, value| std::env::var_os(name).is_some_and(|set| set == value);
    if is("FI_PROVIDER", "farside") && provider_endpoints().unwrap_or(0) == 0 {
        give_up(
            "this program's MPI does not use farside's libfabric provider \
             (use an MPI that was built with libfabric, or farside mpi --no-provider)",
        );
    } else if is("MPI_FARSIDE_COLLECTIVES", "off") {
        return code;
    }
    let Some(mpi) = Mpi::new() else {
        give_up(
            "this program's MPI has the ABI of neither Open MPI nor MPICH \
             (use farside mpi --no-collectives)",
        );
    };
    let context = Context::with_config(config).unwrap_or_else(|error| give_up(error));
    let rank = mpi.place_in(mpi.world).ok().flatten().map_or(0, |(rank, _)| rank);
    let (communicators, is_finished, taken, left) = Default::default();
    _ = JOB.set(Job { mpi, context, rank, communicators, is_finished, taken, left });
    code
}

/// The program's callbacks may still make collective calls within `finalize`.
pub fn finish(finalize: impl FnOnce() -> c_int) -> c_int {
    let code = finalize();
    witness::dismiss();
    if let Some(job) = JOB.get().filter(|job| !job.is_finished.swap(true, Relaxed)) {
        let communicators = std::mem::take(&mut *job.communicators());
        drop(communicators);
        let (taken, left) = (job.taken.load(Relaxed), job.left.load(Relaxed));
        tracing::info!(
            "rank {}: farside ran {taken} collectives, and left {left} to the MPI",
            job.rank
        );
    }
    code
}

/// Lets the MPI take in what has come during farside's collectives.
pub fn progress() {
    JOB.get().filter(|job| !job.is_finished.load(Relaxed)).inspect(|job| job.mpi.progress());
}

/// The MPI is freeing `comm`, and may give its handle to another.
pub fn forget(comm: Handle) {
    // Leaving a team takes a while, so the lock is released first.
    let forgotten = JOB.get().map(|job| job.communicators().remove(&comm));
    drop(forgotten);
}

/// Runs the call that `read` makes of the rank and the size, and gives its code. `None` leaves it
/// to the MPI.
pub fn take(
    name: &str,
    comm: Handle,
    read: impl FnOnce(&'static Mpi, usize, usize) -> Option<Call<'static>>,
) -> Option<c_int> {
    let job = JOB.get().filter(|job| !job.is_finished.load(Relaxed))?;
    let code = job.communicator(comm).and_then(|comm| {
        let call = read(&job.mpi, comm.rank, comm.size).filter(Call::has_data)?;
        Some(match call.run(comm.team(&job.mpi, &job.context)?) {
            Ok(()) => 0,
            Err(Failure::Mpi(code)) => code,
            Err(Failure::Other(why)) => {
                tracing::error!("{name} failed on rank {} of the job: {why}", job.rank);
                job.mpi.raise(comm.handle)
            }
        })
    });
    let count = if code.is_some() { &job.taken } else { &job.left };
    count.store(count.load(Relaxed) + 1, Relaxed);
    code
}

impl Job {
    fn communicators(&self) -> MutexGuard<'_, HashMap<Handle, Option<Arc<Communicator>>>> {
        self.communicators.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn communicator(&self, comm: Handle) -> Option<Arc<Communicator>> {
        let comm = self.mpi.communicator(comm)?;
        if let Some(known) = self.communicators().get(&comm) {
            return known.clone();
        }
        let place = self.mpi.place_in(comm).ok()?.filter(|(_, size)| *size > 1);
        let new = place.map(|(rank, size)| Arc::new(Communicator::new(comm, rank, size)));
        self.mpi.watch(comm).ok()?;
        self.communicators().insert(comm, new.clone());
        new
    }
}

fn start_log(config: &Config) {
    let filter = config.get("log").ok().and_then(|log| log.value().parse::<Targets>().ok());
    let format = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_ansi(false);
    _ = tracing_subscriber::registry().with(filter).with(format).try_init();
}

/// The launcher then ends the job, which must not run on something else in silence.
fn give_up(why: impl std::fmt::Display) -> ! {
    eprintln!("farside: {why}");
    std::process::exit(1)
}
