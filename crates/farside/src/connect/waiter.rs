//! How a handshake waits, under its one deadline: as a task, or by blocking the calling thread.

use std::os::fd::BorrowedFd;
use std::pin::pin;
use std::sync::{Arc, Mutex, mpsc};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use rustix::event::PollFlags;

use crate::error::{Error, ErrorKind, Result, caught};
use crate::sys::deadline::Deadline;
use crate::sys::pool::ThreadPool;
use crate::sys::tasks::Task;
use crate::sys::{Interest, future, lock, wait_ready};

#[derive(Clone)]
pub(super) struct Waiter {
    /// Without one, waits block.
    task: Option<Arc<Task>>,
    deadline: Arc<Deadline>,
    /// Waits time out this long before the deadline.
    reserve: Duration,
}

#[derive(Clone, Copy)]
pub(super) enum Ready {
    ToRead,
    ToWrite,
}

impl Waiter {
    pub(super) fn new(task: Option<Arc<Task>>, timeout: Duration) -> Self {
        Self { task, deadline: Arc::new(Deadline::after(timeout)), reserve: Duration::ZERO }
    }

    /// One with the same deadline, for a job on a pool's thread.
    pub(super) fn blocking(&self) -> Self {
        Self { task: None, ..self.clone() }
    }

    /// One that may use only the first of `parts` equal parts of the time left.
    pub(super) fn share(&self, parts: u32) -> Self {
        let left = self.time_left();
        Self { reserve: left - left / parts, ..self.clone() }
    }

    pub(super) fn time_left(&self) -> Duration {
        self.deadline.time_left()
    }

    /// Waits until it is worth trying the socket again.
    pub(super) async fn wait(&self, socket: BorrowedFd<'_>, ready: Ready) -> Result<()> {
        let pause = self.pause(
            "the peer did not answer in time (see whether it is running farside there, \
             or raise FARSIDE_CONNECT_TIMEOUT)",
        )?;
        let (interest, flags) = match ready {
            Ready::ToRead => (Interest::IN, PollFlags::IN),
            Ready::ToWrite => (Interest::OUT, PollFlags::OUT),
        };
        match &self.task {
            Some(task) => future::wait(task, Some((socket, interest)), Some(pause)).await?,
            None => _ = wait_ready([socket], flags, Some(pause)),
        }
        Ok(())
    }

    /// Runs a job that blocks on one of the pool's threads, or fails with the text `late`. If the
    /// wait ends before the job has started, the job is dropped then and there.
    pub(super) async fn offload<T: Send + 'static>(
        &self,
        pool: &ThreadPool,
        late: &str,
        job: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let Some(task) = &self.task else { return job() };
        let (job, (sender, outcome)) = (Arc::new(Mutex::new(Some(job))), mpsc::sync_channel(1));
        let (queued, waiting) = (Arc::downgrade(&job), task.clone());
        pool.run(move || {
            let Some(job) = queued.upgrade().and_then(|job| lock(&job).take()) else { return };
            let panicked =
                || Err(Error::new(ErrorKind::System, "a step of the handshake panicked"));
            _ = sender.send(caught(job).unwrap_or_else(panicked));
            waiting.wake_in(Duration::ZERO);
        })?;
        loop {
            if let Ok(outcome) = outcome.try_recv() {
                return outcome;
            }
            future::wait(task, None, Some(self.pause(late)?)).await?;
        }
    }

    fn pause(&self, late: &str) -> Result<Duration> {
        self.deadline.pause(self.reserve).ok_or_else(|| Error::new(ErrorKind::TimedOut, late))
    }
}

/// Runs steps whose [`Waiter`] blocks.
pub(super) fn block_on<T>(steps: impl Future<Output = T>) -> T {
    match pin!(steps).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(outcome) => outcome,
        Poll::Pending => unreachable!("a waiter without a task never yields"),
    }
}
