//! Work that the service thread does beside advancing engines, each piece when it is due or woken.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock};
use std::task::{Wake, Waker};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use crate::error::{Result, caught, contain_panic};
use crate::sys::{Timer, lock};

/// Does what it can without waiting, and says after how long it wants to run again unless it is woken.
type Work = Box<dyn FnMut(&Waker) -> Option<Duration> + Send>;

const NEVER: u64 = u64::MAX;
const AFTER_PANIC: Duration = Duration::from_millis(1);

/// The tasks of one service thread.
pub(super) struct Tasks {
    pub(super) timer: Timer,
    /// By the time when each is due, and then by its address.
    queue: Mutex<BTreeMap<(u64, usize), Arc<Task>>>,
    /// Times are nanoseconds since this.
    epoch: Instant,
    pub(super) thread: OnceLock<ThreadId>,
}

/// It keeps its work, and all which that holds, from [`Self::start`] until [`Self::stop`].
pub(crate) struct Task {
    tasks: Arc<Tasks>,
    /// Changed only under the queue's lock.
    due: AtomicU64,
    /// Locked while it runs.
    work: Mutex<Option<Work>>,
    is_stopped: AtomicBool,
}

impl Tasks {
    pub(super) fn new() -> Result<Self> {
        let (queue, thread) = Default::default();
        Ok(Self { timer: Timer::new()?, queue, epoch: Instant::now(), thread })
    }

    fn now(&self) -> u64 {
        self.epoch.elapsed().as_nanos() as u64
    }

    /// One that is woken meanwhile waits for the next call, so that engines get their turns.
    pub(super) fn run_due(&self) {
        let start = self.now();
        loop {
            let mut queue = lock(&self.queue);
            let first = queue.first_key_value().map(|((due, _), _)| *due);
            let Some((_, task)) = first.filter(|due| *due <= start).and_then(|_| queue.pop_first())
            else {
                let pause = |due: u64| Duration::from_nanos(due.saturating_sub(self.now()));
                return self.timer.set(first.map(pause));
            };
            task.due.store(NEVER, Relaxed);
            drop(queue);
            task.run();
        }
    }
}

impl Task {
    pub(super) fn new(tasks: Arc<Tasks>) -> Arc<Self> {
        let (work, is_stopped) = Default::default();
        Arc::new(Self { tasks, due: AtomicU64::new(NEVER), work, is_stopped })
    }

    /// `work` first runs when the task is woken. The waker that it is given wakes the task.
    pub(crate) fn start(&self, work: impl FnMut(&Waker) -> Option<Duration> + Send + 'static) {
        *lock(&self.work) = Some(Box::new(work));
    }

    /// Has it run after `pause` at the latest. That costs a system call only if no task is due sooner.
    pub(crate) fn wake_in(self: &Arc<Self>, pause: Duration) {
        let mut queue = lock(&self.tasks.queue);
        let due = self.tasks.now().saturating_add(pause.as_nanos().try_into().unwrap_or(NEVER));
        let (old, address) = (self.due.load(Relaxed), Arc::as_ptr(self).addr());
        if due >= old || self.is_stopped.load(Acquire) {
            return;
        }
        if queue.first_key_value().is_none_or(|((first, _), _)| due < *first) {
            self.tasks.timer.set(Some(pause));
        }
        self.due.store(due, Relaxed);
        queue.remove(&(old, address));
        queue.insert((due, address), self.clone());
    }

    /// Whether the caller is the service thread, which must not wait for a task.
    pub(crate) fn is_on_this_thread(&self) -> bool {
        self.tasks.thread.get() == Some(&thread::current().id())
    }

    /// Drops the work. If that is running, another thread waits for it, and the work itself does not.
    pub(crate) fn stop(self: &Arc<Self>) {
        self.is_stopped.store(true, Release);
        let mut queue = lock(&self.tasks.queue);
        queue.remove(&(self.due.load(Relaxed), Arc::as_ptr(self).addr()));
        drop(queue);
        let work = match self.is_on_this_thread() {
            true => self.work.try_lock().ok().and_then(|mut work| work.take()),
            false => lock(&self.work).take(),
        };
        drop(work);
    }

    fn run(self: Arc<Self>) {
        let mut work = lock(&self.work);
        // A user's waker or destructor may run in there, and its panic must not end the task.
        let pause = caught(|| work.as_mut()?(&self.clone().into())).unwrap_or(Some(AFTER_PANIC));
        if self.is_stopped.load(Acquire) {
            // Under the lock, so that `stop` returns only once the work is gone.
            contain_panic(|| *work = None);
        } else if let Some(pause) = pause {
            self.wake_in(pause);
        }
    }
}

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        self.wake_in(Duration::ZERO);
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.wake_in(Duration::ZERO);
    }
}
