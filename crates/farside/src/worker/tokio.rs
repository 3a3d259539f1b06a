//! A shared worker on tokio.
//!
//! Waking a task through the service thread takes tens of microseconds. So while there is traffic, one
//! task, the driver, polls the worker between the turns of the others. It also runs handlers and callbacks.

use std::future::poll_fn;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use tokio::runtime::{self, RuntimeFlavor};

use super::calls::run_calls;
use super::wait::SPIN;
use super::{Handle, Mode, Shared, Worker, WorkerInner};
use crate::context::Context;
use crate::engine::Entered;
use crate::engine::operations::OperationId;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::lock;

/// How long polling goes on without traffic. It covers a round trip to a peer that was asleep.
const LINGER: Duration = Duration::from_micros(200);
/// A turn of the runtime takes as long as about this many polls.
const POLLS_PER_TURN: u32 = 8;

/// What a worker knows of its driver.
pub(super) struct Driver {
    runtime: runtime::Id,
    has_threads: bool,
    /// Whether a task has asked for polling since the driver's last turn.
    is_wanted: AtomicBool,
    /// The latest request that was awaited outside the runtime's tasks, and since when.
    outsider: Mutex<Option<(OperationId, Instant)>>,
}

impl Context {
    /// Makes a [shared worker](Self::shared_worker), with a task on the current tokio runtime that
    /// runs its handlers and callbacks, and polls it while there is traffic. The task ends with the worker.
    ///
    /// Await the `start_` forms of operations: they can be spawned, and dropped in a `select!`.
    pub fn tokio_worker(&self) -> Result<Worker<Shared>> {
        let runtime = runtime::Handle::try_current().map_err(|_| {
            Error::new(
                ErrorKind::InvalidInput,
                "cannot make a tokio worker outside a tokio runtime (call this from async code)",
            )
        })?;
        let worker = self.shared_worker()?;
        worker.0.driver.get_or_init(|| Driver {
            runtime: runtime.id(),
            has_threads: runtime.runtime_flavor() != RuntimeFlavor::CurrentThread,
            is_wanted: AtomicBool::new(false),
            outsider: Mutex::new(None),
        });
        runtime.spawn(drive(worker.0.downgrade()));
        Ok(worker)
    }
}

impl Driver {
    /// Whether the driver can wake the caller's task without waking a thread. It cannot in `block_on`
    /// of a runtime with threads of its own.
    fn is_near(&self) -> bool {
        (!self.has_threads || tokio::task::try_id().is_some())
            && runtime::Handle::try_current().is_ok_and(|current| current.id() == self.runtime)
    }

    fn summon(&self, mut engine: Entered<'_>) {
        self.is_wanted.store(true, Relaxed);
        engine.wake_driver();
    }
}

impl<M: Mode> WorkerInner<M> {
    /// Has the worker polled for a task whose operation is pending, or else gives the engine back.
    /// `is_new` says that the task has not awaited it before.
    pub(crate) fn poll_for_task<'a>(
        &'a self,
        engine: Entered<'a>,
        operation: OperationId,
        is_new: bool,
        waker: &Waker,
    ) -> Result<Option<Entered<'a>>> {
        let Some(driver) = self.driver.get() else { return Ok(Some(engine)) };
        if driver.is_near() {
            driver.summon(engine);
            return Ok(None);
        }
        drop(engine);
        let mut outsider = lock(&driver.outsider);
        if is_new {
            *outsider = Some((operation, Instant::now()));
        }
        let since = outsider.filter(|&(latest, _)| latest == operation).map(|(_, since)| since);
        drop(outsider);
        if !since.is_some_and(|since| self.lingers(since)) {
            return self.enter().map(Some);
        }
        // Its thread has nothing else to do, and so polls for itself.
        waker.wake_by_ref();
        Ok(None)
    }

    /// A task has polled the engine, and leaves with its outcome. The others must not wait for a tick.
    pub(crate) fn leave_task(&self, mut engine: Entered<'_>) {
        match self.driver.get() {
            Some(driver) if driver.is_near() => driver.summon(engine),
            Some(driver) if engine.is_awaited() && !engine.hand_over() => driver.summon(engine),
            _ => {}
        }
    }

    /// Whether to poll again after being idle since then. It yields the CPU as a blocking wait does.
    fn lingers(&self, idle_since: Instant) -> bool {
        let now = Instant::now();
        let idle = now - idle_since;
        idle < LINGER
            && (idle < SPIN && !self.crowding.is_crowded() || self.crowding.yield_cpu(now))
    }
}

async fn drive(worker: impl Fn() -> Option<Handle<Shared>>) {
    let waker = poll_fn(|task| Poll::Ready(task.waker().clone())).await;
    let mut idle_since = Instant::now();
    // A handler's panic is its message's problem, as a task's is its own.
    while let Some(outcome) = worker().map(|worker| {
        let turn = || take_turn(&worker, &mut idle_since, &waker);
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(turn))
    }) {
        match outcome.unwrap_or(Ok(false)) {
            Ok(false) => tokio::task::yield_now().await,
            Ok(true) => {
                let mut states = [Poll::Pending].into_iter();
                poll_fn(|_| states.next().unwrap_or(Poll::Ready(()))).await;
            }
            Err(_) => return,
        }
    }
}

/// True if the driver may sleep until it is woken.
fn take_turn(worker: &Handle<Shared>, idle_since: &mut Instant, waker: &Waker) -> Result<bool> {
    let mut is_busy = worker.driver.get().is_some_and(|it| it.is_wanted.swap(false, Relaxed));
    let mut has_woken = false;
    for _ in 0..worker.quick_looks().min(POLLS_PER_TURN) {
        let mut engine = worker.enter()?;
        let (news, has_moved) = (engine.news(), engine.poll());
        let (has_news, has_calls) = (engine.news() != news, engine.has_calls());
        drop(engine);
        // News may be for a thread that polls for itself. A task that gets it asks for more.
        is_busy |= has_moved && !has_news || has_calls && run_calls::<Shared>(worker);
        has_woken = has_news || has_calls;
        if has_woken {
            break;
        }
    }
    if is_busy {
        *idle_since = Instant::now();
    }
    // Tasks that have been woken must get this thread before other threads get its CPU.
    if has_woken && idle_since.elapsed() < LINGER || worker.lingers(*idle_since) {
        return Ok(false);
    }
    // Cloning a waker and dropping one are the runtime's code, and so happen outside.
    let mut waker = Some(waker.clone());
    let may_sleep = worker.enter()?.rest_driver(&mut waker);
    Ok(may_sleep)
}
