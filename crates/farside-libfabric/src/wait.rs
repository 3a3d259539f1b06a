//! Advancing the endpoints of a queue or a counter, and sleeping until they have news.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::Wake;
use std::time::{Duration, Instant};

use farside::{Shared, Worker};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

use crate::endpoint::Endpoint;
use crate::error::{Result, system};
use crate::lock;

/// An MPI polls without a pause. After this many idle polls, which cover a round trip, others get
/// its CPU.
const POLLS_BEFORE_YIELD: u32 = 128;
const POLLS_PER_YIELD: u32 = 8;
/// For all but the [`LAST_BUSY`].
const POLLS_PER_OTHER_YIELD: u32 = 1024;
/// A yield that takes this long has lost a time slice to a thread that computes. Only a sleeper gets
/// its CPU back from such a thread, so the next idle polls sleep instead, for no longer than this.
const SLICE: Duration = Duration::from_millis(1);
/// How many naps follow such a yield. The number grows between these while yields stay slow.
const NAPS: (u32, u32) = (4, 1024);
/// Of several threads that sleep on one descriptor, one may take another's wake-up.
const LONGEST_SLEEP: Duration = Duration::from_millis(50);
/// A stream of arrivals must not hold one call for ever.
const MOST_STEPS: usize = 1024;

/// The address of the [`Waiters`] that were busy last. An MPI may poll several in turn, and news
/// is most likely to come to these.
static LAST_BUSY: AtomicUsize = AtomicUsize::new(0);

/// The endpoints that are bound to something, which stays open while there are any.
#[derive(Default)]
pub struct Bound(Mutex<Vec<Arc<Endpoint>>>);

impl Bound {
    pub fn list(&self) -> MutexGuard<'_, Vec<Arc<Endpoint>>> {
        lock(&self.0)
    }

    pub fn add(&self, endpoint: &Arc<Endpoint>) {
        self.remove(endpoint);
        self.list().push(endpoint.clone());
    }

    pub fn remove(&self, endpoint: &Arc<Endpoint>) {
        self.list().retain(|other| !Arc::ptr_eq(other, endpoint));
    }
}

pub struct Waiters {
    pub endpoints: Bound,
    wake_up: WakeUp,
    sleepers: AtomicUsize,
    idle_polls: AtomicU32,
    /// How many naps followed the last yield, and how many of them are left.
    naps: AtomicU32,
    naps_left: AtomicU32,
}

impl Waiters {
    pub fn new() -> Result<Self> {
        let (endpoints, sleepers, idle_polls, naps, naps_left) = Default::default();
        Ok(Self { endpoints, wake_up: WakeUp::new()?, sleepers, idle_polls, naps, naps_left })
    }

    /// Takes each endpoint one step on. True if any had something to do.
    fn step(&self) -> bool {
        self.endpoints.list().iter().fold(false, |is_busy, it| it.poll() | is_busy)
    }

    /// A step for a program that polls.
    fn poll(&self) -> bool {
        let is_busy = self.step();
        let idle = if is_busy { 0 } else { self.idle_polls.load(Relaxed).wrapping_add(1) };
        self.idle_polls.store(idle, Relaxed);
        if is_busy && LAST_BUSY.load(Relaxed) != self.address() {
            LAST_BUSY.store(self.address(), Relaxed);
        } else if idle >= POLLS_BEFORE_YIELD && idle.is_multiple_of(POLLS_PER_YIELD) {
            self.give_way(idle);
        }
        is_busy
    }

    fn address(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    #[cold]
    fn give_way(&self, idle: u32) {
        if LAST_BUSY.load(Relaxed) != self.address() {
            if idle.is_multiple_of(POLLS_PER_OTHER_YIELD) {
                std::thread::yield_now();
            }
        } else if let Some(left) = self.naps_left.load(Relaxed).checked_sub(1)
            && let [worker] = &self.workers()[..]
        {
            self.naps_left.store(left, Relaxed);
            _ = worker.wait(SLICE);
        } else {
            let start = Instant::now();
            std::thread::yield_now();
            let more = (self.naps.load(Relaxed) * 4).clamp(NAPS.0, NAPS.1);
            let naps = if start.elapsed() < SLICE { 0 } else { more };
            [&self.naps, &self.naps_left].into_iter().for_each(|count| count.store(naps, Relaxed));
        }
    }

    fn workers(&self) -> Vec<Worker<Shared>> {
        self.endpoints.list().iter().flat_map(|it| it.worker()).collect()
    }

    /// Polls until there is nothing to do, or `is_enough`.
    pub fn drain_until(&self, is_enough: impl Fn() -> bool) {
        _ = (0..MOST_STEPS).all(|_| self.poll() && !is_enough());
    }

    pub fn wake(&self) {
        if self.sleepers.load(SeqCst) > 0 {
            self.wake_up.ring();
        }
    }

    /// False if the time has passed first. Whoever makes `is_ready` true must then call `wake`.
    pub fn wait(&self, timeout: Option<Duration>, mut is_ready: impl FnMut() -> bool) -> bool {
        let start = Instant::now();
        let mut was_ready = is_ready();
        while !was_ready {
            let left = timeout.map_or(LONGEST_SLEEP, |all| all.saturating_sub(start.elapsed()));
            self.sleepers.fetch_add(1, SeqCst);
            self.wake_up.sleep(&self.workers(), left.min(LONGEST_SLEEP), || {
                let is_busy = self.step();
                was_ready = is_ready();
                is_busy || was_ready
            });
            self.sleepers.fetch_sub(1, SeqCst);
            if left.is_zero() {
                break;
            }
        }
        was_ready
    }
}

/// Ends a sleep on any number of workers, for a cause that is none of theirs.
pub struct WakeUp(OwnedFd);

impl WakeUp {
    pub fn new() -> Result<Self> {
        let made = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        made.map(Self).map_err(|cause| system("make an eventfd", cause))
    }

    pub fn ring(&self) {
        _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    /// Sleeps until it rings or a worker has news, unless `has_work` finds what came before.
    pub fn sleep(
        &self,
        workers: &[Worker<Shared>],
        most: Duration,
        has_work: impl FnOnce() -> bool,
    ) {
        workers.iter().for_each(|worker| _ = worker.progress());
        if has_work() || workers.iter().any(|worker| matches!(worker.arm(), Ok(false))) {
            return;
        }
        let descriptors = workers.iter().flat_map(Worker::descriptor).chain([self.0.as_fd()]);
        let mut watched: Vec<_> =
            descriptors.map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN)).collect();
        _ = poll(&mut watched, Timespec::try_from(most).ok().as_ref());
        _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl Wake for WakeUp {
    fn wake(self: Arc<Self>) {
        self.ring();
    }
}
