//! Runs a state machine that is written as an `async fn`, as a task of the service thread.
//!
//! Cancelling one never waits for it, so that is safe anywhere, inside an engine too.

use std::mem::replace;
use std::os::fd::BorrowedFd;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::Duration;

use super::events::Interest;
use super::fd::Creator;
use super::lock;
use super::tasks::{Task, Tasks};
use crate::error::{Result, caught};

/// Dropping it drops the future: at once, or as soon as it next waits if it is running.
pub(crate) struct Spawned {
    task: Arc<Task>,
    state: Arc<Mutex<State>>,
    creator: Creator,
}

enum State {
    Waiting(Pin<Box<dyn Future<Output = ()> + Send>>),
    Running,
    Ended,
}

/// Starts the future that `make` returns. It is given its task, to [`wait`] with.
pub(crate) fn spawn<F>(tasks: &Arc<Tasks>, make: impl FnOnce(Arc<Task>) -> F) -> Spawned
where
    F: Future<Output = ()> + Send + 'static,
{
    let task = Task::new(tasks.clone());
    let state = Arc::new(Mutex::new(State::Waiting(Box::pin(make(task.clone())))));
    let own = state.clone();
    task.start(move |waker| {
        resume(&own, &mut Context::from_waker(waker));
        None
    });
    task.wake_in(Duration::ZERO);
    Spawned { task, state, creator: Creator::now() }
}

fn resume(state: &Mutex<State>, context: &mut Context<'_>) {
    let mut locked = lock(state);
    let State::Waiting(mut future) = replace(&mut *locked, State::Running) else {
        return *locked = State::Ended;
    };
    drop(locked);
    let polled = caught(|| future.as_mut().poll(context));
    let mut locked = lock(state);
    *locked = match (&*locked, polled) {
        (State::Running, Some(Poll::Pending)) => State::Waiting(future),
        _ => State::Ended,
    };
}

/// Waits until the descriptor is ready, the time is up or the task is woken. It may end sooner.
pub(crate) async fn wait(
    task: &Arc<Task>,
    descriptor: Option<(BorrowedFd<'_>, Interest)>,
    timeout: Option<Duration>,
) -> Result<()> {
    let _watch = descriptor.map(|(fd, interest)| task.wake_on(fd, interest)).transpose()?;
    if let Some(timeout) = timeout {
        task.wake_in(timeout);
    }
    let mut turns = [Poll::Pending].into_iter();
    std::future::poll_fn(|_| turns.next().unwrap_or(Poll::Ready(Ok(())))).await
}

impl Spawned {
    pub(crate) fn has_ended(&self) -> bool {
        matches!(*lock(&self.state), State::Ended)
    }
}

impl Drop for Spawned {
    fn drop(&mut self) {
        // In a forked child nothing of the parent's may be undone.
        if self.creator.is_here() {
            self.task.unschedule();
            let state = replace(&mut *lock(&self.state), State::Ended);
            drop(state);
        }
    }
}
