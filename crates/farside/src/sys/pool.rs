//! A bounded number of threads for work that blocks. They start on demand, and exit when idle.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use super::fd::Creator;
use super::lock;
use crate::error::{Error, Result, contain_panic};
use crate::sys::thread::spawn;

/// How long a thread waits for another job before it exits.
const IDLE: Duration = Duration::from_secs(1);

/// Dropping it does not wait. Jobs that are queued by then still run.
pub(crate) struct ThreadPool {
    name: &'static str,
    most: usize,
    shared: Arc<Shared>,
    creator: Creator,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    has_changed: Condvar,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<Box<dyn FnOnce() + Send>>,
    threads: usize,
    /// Threads that are inside a job. Each of the others looks at the queue before it exits.
    busy: usize,
    is_dropped: bool,
}

impl ThreadPool {
    /// A pool of at most `most` threads called `name`. It starts none yet.
    pub(crate) fn new(name: &'static str, most: usize) -> Self {
        Self { name, most: most.max(1), shared: Arc::default(), creator: Creator::now() }
    }

    /// Queues a job. Jobs start in order, and one that panics harms no other.
    ///
    /// Fails, and drops the job, only if the pool has no thread and cannot start one.
    pub(crate) fn run(&self, job: impl FnOnce() + Send + 'static) -> Result<()> {
        self.creator.check()?;
        let mut state = lock(&self.shared.state);
        if state.busy + state.jobs.len() >= state.threads && state.threads < self.most {
            let shared = self.shared.clone();
            match spawn(self.name, move || shared.work()) {
                Ok(_) => state.threads += 1,
                Err(_) if state.threads > 0 => {}
                Err(cause) => {
                    return Err(Error::system(format_args!("start a {} thread", self.name), cause));
                }
            }
        }
        state.jobs.push_back(Box::new(job));
        self.shared.has_changed.notify_one();
        Ok(())
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        // A forked child has none of the threads, and one of them may have held the lock.
        if self.creator.is_here() {
            lock(&self.shared.state).is_dropped = true;
            self.shared.has_changed.notify_all();
        }
    }
}

impl Shared {
    fn work(&self) {
        let mut state = lock(&self.state);
        loop {
            (state, _) = self
                .has_changed
                .wait_timeout_while(state, IDLE, |state| state.jobs.is_empty() && !state.is_dropped)
                .unwrap_or_else(PoisonError::into_inner);
            let Some(job) = state.jobs.pop_front() else { break };
            state.busy += 1;
            drop(state);
            contain_panic(job);
            state = lock(&self.state);
            state.busy -= 1;
        }
        state.threads -= 1;
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::channel;
    use std::sync::{Barrier, RwLock};

    use super::*;

    const PATIENCE: Duration = Duration::from_secs(60);

    #[test]
    fn jobs_run_in_order_past_a_panic_and_the_drop_of_the_pool() {
        let (pool, (sender, receiver)) = (ThreadPool::new("test", 1), channel());
        let gate = Arc::new(Barrier::new(2));
        let inside = gate.clone();
        pool.run(move || _ = inside.wait()).unwrap();
        pool.run(|| panic!("on purpose")).unwrap();
        for number in 0..10 {
            let sender = sender.clone();
            pool.run(move || sender.send(number).unwrap()).unwrap();
        }
        drop((pool, sender));
        gate.wait();
        assert!(receiver.iter().eq(0..10));
    }

    #[test]
    fn threads_start_on_demand_up_to_the_bound_and_exit_when_idle() {
        let pool = ThreadPool::new("test", 3);
        let threads = || lock(&pool.shared.state).threads;
        for _ in 0..2 {
            assert_eq!(threads(), 0);
            let (gate, (sender, started)) = (Arc::new(RwLock::new(())), channel());
            let closed = gate.write().unwrap();
            for _ in 0..8 {
                let (gate, sender) = (gate.clone(), sender.clone());
                pool.run(move || drop((sender.send(()), gate.read()))).unwrap();
            }
            (0..3).for_each(|_| started.recv_timeout(PATIENCE).unwrap());
            assert_eq!(threads(), 3);
            drop(closed);
            (3..8).for_each(|_| started.recv_timeout(PATIENCE).unwrap());
            let start = std::time::Instant::now();
            while threads() > 0 && start.elapsed() < PATIENCE {
                std::thread::sleep(IDLE / 10);
            }
        }
    }
}
