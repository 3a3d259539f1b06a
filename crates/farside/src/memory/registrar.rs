//! The threads that register memory, so that no engine waits for the kernel to pin pages.

use std::mem::replace;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::task::Waker;

use crate::sys::lock;
use crate::sys::pool::ThreadPool;

pub(crate) struct Registrar {
    /// For slices, which take microseconds. They must not queue behind grants, which can take seconds.
    slices: ThreadPool,
    grants: ThreadPool,
    /// For a simulation, in which no other thread may decide when anything happens.
    pub(crate) is_inline: AtomicBool,
}

/// Work on an operation's buffer. Once this has been dropped, the work is over or will never start.
pub(crate) struct Job<T>(Arc<Mutex<State<T>>>);

enum State<T> {
    Queued(Box<dyn FnOnce() -> T + Send>),
    Done(T),
    Over,
}

impl Registrar {
    pub(crate) fn new() -> Self {
        // One thread pins about a third of what a fast adapter moves.
        let most = std::thread::available_parallelism().map_or(1, usize::from).clamp(2, 8);
        Self {
            slices: ThreadPool::new("farside-register", most),
            grants: ThreadPool::new("farside-register", most),
            is_inline: AtomicBool::new(false),
        }
    }

    /// Has `work` run, and `waker` woken after it.
    pub(crate) fn start<T: Send + 'static>(
        &self,
        waker: Waker,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Job<T> {
        let job = Job(Arc::new(Mutex::new(State::Queued(Box::new(work)))));
        let state = job.0.clone();
        self.run(&self.slices, move || {
            let mut state = lock(&state);
            if let State::Queued(work) = replace(&mut *state, State::Over) {
                *state = State::Done(work());
            }
            drop(state);
            waker.wake_by_ref();
        });
        job
    }

    /// Has `work` run, which keeps its own memory and may take seconds.
    pub(crate) fn start_long(&self, work: impl FnOnce() + Clone + Send + 'static) {
        self.run(&self.grants, work);
    }

    /// A process that can start no thread is slower, and no worse.
    fn run(&self, pool: &ThreadPool, work: impl FnOnce() + Clone + Send + 'static) {
        if self.is_inline.load(Relaxed) || pool.run(work.clone()).is_err() {
            work();
        }
    }
}

impl<T> Job<T> {
    /// The result, once, if it is there.
    pub(crate) fn take(&self) -> Option<T> {
        let mut state = self.0.try_lock().ok()?;
        match replace(&mut *state, State::Over) {
            State::Done(result) => Some(result),
            other => {
                *state = other;
                None
            }
        }
    }
}

impl<T> Drop for Job<T> {
    fn drop(&mut self) {
        *lock(&self.0) = State::Over;
    }
}
