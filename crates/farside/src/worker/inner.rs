//! What all handles of one worker share, and the one place where they enter its engine.

use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::Mode;
use super::calls::UserCode;
use super::crowding::Crowding;
use super::mode::sealed::Sharing;
use crate::context::Context;
use crate::engine::operations::OperationId;
use crate::engine::{Core, Entered};
use crate::error::Result;
use crate::sys::EventFd;
use crate::sys::deadline::Deadline;

/// How long a worker that is dropped waits for a silent peer to which it has sent nothing.
const CLOSE_GRACE: Duration = Duration::from_secs(2);

pub type Handle<M> = <M as Sharing>::Handle<WorkerInner<M>>;

#[expect(missing_debug_implementations, reason = "public only in name, for sealed traits")]
pub struct WorkerInner<M: Mode> {
    pub(super) core: Arc<Core>,
    pub(super) user_code: M::Cell<UserCode<M>>,
    /// How many of the handles are a `Worker`.
    pub(super) workers: AtomicUsize,
    /// For the user's event loop.
    pub(super) event_fd: OnceLock<Arc<EventFd>>,
    pub(super) crowding: Crowding,
    #[cfg(feature = "tokio")]
    pub(super) driver: OnceLock<super::tokio::Driver>,
    pub(crate) context: Context,
    owner: M::Owner,
}

impl<M: Mode> WorkerInner<M> {
    pub(super) fn new(context: &Context) -> Result<Self> {
        let core = context.engine()?;
        Ok(Self {
            owner: M::claim(&core),
            core,
            user_code: UserCode::default().into(),
            workers: AtomicUsize::new(1),
            event_fd: OnceLock::new(),
            crowding: Crowding::default(),
            #[cfg(feature = "tokio")]
            driver: OnceLock::new(),
            context: context.clone(),
        })
    }

    #[inline(always)]
    pub(crate) fn enter(&self) -> Result<Entered<'_>> {
        match M::owner(&self.owner) {
            Some(owner) => owner.enter(),
            None => self.core.enter(),
        }
    }

    /// Fails if the calling thread is inside the engine, as a log subscriber may be.
    pub(crate) fn refuse_reentry(&self) -> Result<()> {
        self.core.refuse_reentry()
    }

    /// For a short cut, whose caller otherwise takes the long way through [`Self::enter`].
    #[inline(always)]
    pub(crate) fn step_in(&self) -> Option<Entered<'_>> {
        match M::owner(&self.owner) {
            Some(owner) => owner.step_in(),
            None => self.core.enter().ok(),
        }
    }

    /// Closes every endpoint, for as long as that gets anywhere.
    fn close_endpoints(&self) -> Result<()> {
        // Heartbeats end an endpoint whose close stands still for the peer timeout.
        let timeout = self.context.config().peer_timeout;
        let restart = || Deadline::after(timeout.saturating_add(CLOSE_GRACE));
        let mut standstill = restart();
        loop {
            let mut engine = self.enter()?;
            if engine.close_all() {
                return Ok(());
            } else if engine.poll() {
                standstill = restart();
                continue;
            }
            let reserve = if engine.has_sent_anything() { Duration::ZERO } else { timeout };
            let Some(pause) = standstill.pause(reserve) else { return Ok(()) };
            if let Some(sleep) = engine.begin_sleep(OperationId::NONE, None) {
                drop(engine);
                sleep.until(Some(pause));
                if self.enter()?.end_sleep(sleep) {
                    standstill = restart();
                }
            }
        }
    }
}

impl<M: Mode> Drop for WorkerInner<M> {
    fn drop(&mut self) {
        // An event loop that waits for this worker should learn that it has gone.
        self.event_fd.get().inspect(|event_fd| event_fd.ring());
        self.forget_user_code();
        match self.close_endpoints().and_then(|()| self.enter()) {
            Ok(mut engine) => engine.stop(),
            // In a forked child nothing of the parent's may be undone.
            Err(_) => std::mem::forget(self.core.clone()),
        }
    }
}
