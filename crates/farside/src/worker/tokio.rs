//! A task that runs a shared worker's handlers and callbacks.

#![allow(unsafe_code, reason = "registers a descriptor with tokio")]

use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::{Arc, Weak};

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::{WorkerInner, progress};
use crate::context::Context;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::EventFd;
use crate::worker::{Shared, Worker};

struct Descriptor(Arc<EventFd>);

impl AsRawFd for Descriptor {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_fd().as_raw_fd()
    }
}

impl Context {
    /// Makes a [shared worker](Self::shared_worker), with a task on the current tokio runtime that
    /// runs its handlers and callbacks. The task ends with the worker.
    ///
    /// Await the `start_` forms of operations: they can be spawned, and dropped in a `select!`.
    ///
    /// # Panics
    /// If the runtime was built without `enable_io`, as tokio's own sockets do.
    pub fn tokio_worker(&self) -> Result<Worker<Shared>> {
        let runtime = tokio::runtime::Handle::try_current().map_err(|_| {
            Error::new(
                ErrorKind::InvalidInput,
                "cannot make a tokio worker outside a tokio runtime (call this from async code)",
            )
        })?;
        let worker = self.shared_worker()?;
        let descriptor = Descriptor(worker.0.bell()?.clone());
        // SAFETY: the bell owns its descriptor, and keeps it open and the same while it lives.
        let descriptor = unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) };
        runtime.spawn(drive(
            Arc::downgrade(&worker.0),
            descriptor.map_err(|cause| Error::system("register with tokio", cause))?,
        ));
        Ok(worker)
    }
}

async fn drive(worker: Weak<WorkerInner<Shared>>, descriptor: AsyncFd<Descriptor>) {
    // A handler's panic is its message's problem, as a task's is its own.
    let turn = |worker| {
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            progress::<Shared>(&worker).and_then(|_| worker.arm())
        }))
    };
    while let Some(outcome) = worker.upgrade().map(turn) {
        match outcome.unwrap_or(Ok(false)) {
            Ok(false) => tokio::task::yield_now().await,
            Ok(true)
                if descriptor.readable().await.map(|mut ready| ready.clear_ready()).is_ok() => {}
            _ => return,
        }
    }
}
