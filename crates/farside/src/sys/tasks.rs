//! Work that the service thread does beside advancing engines, each piece when it is due or woken.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock};
use std::task::{Wake, Waker};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use crate::error::{Result, caught, contain_panic};
use crate::sys::{Interest, Poller, Timer, lock};

/// Does what it can without waiting, and says after how long it wants to run again unless it is woken.
type Work = Box<dyn FnMut(&Waker) -> Option<Duration> + Send>;

/// After this long, tasks that are still due let the engines have a turn.
const TURN: Duration = Duration::from_micros(500);
/// The timer's token. Any other is a descriptor's number.
const TIMER: u64 = u64::MAX;
const NEVER: u64 = u64::MAX;
const AFTER_PANIC: Duration = Duration::from_millis(1);

/// The tasks of one service thread. Its descriptor is readable while one is due.
pub(crate) struct Tasks {
    poller: Poller,
    timer: Timer,
    /// Who waits for each descriptor in `poller`.
    watchers: Mutex<BTreeMap<u64, Arc<Task>>>,
    /// By the time when each is due, and then by its address.
    queue: Mutex<BTreeMap<(u64, usize), Arc<Task>>>,
    /// Times are nanoseconds since this.
    epoch: Instant,
    pub(crate) thread: OnceLock<ThreadId>,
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
    pub(crate) fn new() -> Result<Self> {
        let (poller, timer) = (Poller::new()?, Timer::new()?);
        poller.add(&timer, TIMER, Interest::IN)?;
        let (watchers, queue, thread) = Default::default();
        Ok(Self { poller, timer, watchers, queue, epoch: Instant::now(), thread })
    }

    pub(crate) fn are_on_this_thread(&self) -> bool {
        self.thread.get() == Some(&thread::current().id())
    }

    fn now(&self) -> u64 {
        self.epoch.elapsed().as_nanos() as u64
    }

    /// One that is woken meanwhile waits for the next call, so that engines get their turns.
    pub(crate) fn run_due(&self) {
        self.poller.poll(false, |token, _| {
            lock(&self.watchers).get(&token).inspect(|task| task.wake_in(Duration::ZERO));
        });
        let start = self.now();
        loop {
            let mut queue = lock(&self.queue);
            let first = queue.first_key_value().map(|((due, _), _)| *due);
            let is_due = |due: &u64| *due <= start && self.now() - start < TURN.as_nanos() as u64;
            let Some((_, task)) = first.filter(is_due).and_then(|_| queue.pop_first()) else {
                let pause = |due: u64| Duration::from_nanos(due.saturating_sub(self.now()));
                return self.timer.set(first.map(pause));
            };
            task.due.store(NEVER, Relaxed);
            drop(queue);
            task.run();
        }
    }
}

impl AsFd for Tasks {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}

impl Task {
    pub(crate) fn new(tasks: Arc<Tasks>) -> Arc<Self> {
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

    /// Has it run once when the descriptor is ready, unless the result is dropped first.
    pub(crate) fn wake_on<'a>(
        self: &'a Arc<Self>,
        fd: BorrowedFd<'a>,
        interest: Interest,
    ) -> Result<Watch<'a>> {
        let (token, mut watchers) = (fd.as_raw_fd() as u64, lock(&self.tasks.watchers));
        self.tasks.poller.add(fd, token, interest | Interest::ONESHOT)?;
        watchers.insert(token, self.clone());
        Ok(Watch { tasks: &self.tasks, fd })
    }

    /// Whether the caller is the service thread, which must not wait for a task.
    pub(crate) fn is_on_this_thread(&self) -> bool {
        self.tasks.are_on_this_thread()
    }

    /// Keeps it from being woken again, and does not wait for a run that has begun.
    pub(crate) fn unschedule(self: &Arc<Self>) {
        self.is_stopped.store(true, Release);
        lock(&self.tasks.queue).remove(&(self.due.load(Relaxed), Arc::as_ptr(self).addr()));
    }

    /// Drops the work. If that is running, another thread waits for it, and the work itself does not.
    pub(crate) fn stop(self: &Arc<Self>) {
        self.unschedule();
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

/// A task's wait for a descriptor.
pub(crate) struct Watch<'a> {
    tasks: &'a Tasks,
    fd: BorrowedFd<'a>,
}

impl Drop for Watch<'_> {
    fn drop(&mut self) {
        self.tasks.poller.remove(self.fd);
        lock(&self.tasks.watchers).remove(&(self.fd.as_raw_fd() as u64));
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
