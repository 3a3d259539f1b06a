//! Entering and leaving an engine, and sleeping beside it.

#![allow(unsafe_code, reason = "an owner enters its engine without a lock")]

use std::mem::{ManuallyDrop, take};
use std::ops::{Deref, DerefMut};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::task::Waker;
use std::thread::{self, Thread};
use std::time::Duration;

use super::Engine;
use super::mailbox::Mailbox;
use super::operations::Extra;
use crate::error::{Result, contain_panic};
use crate::resources::Resources;
use crate::sys::biased_lock::{BiasedLock, Guard};
use crate::sys::{Creator, EventFd, wait_readable};

/// An engine, as the threads that advance it share it.
pub(crate) struct Core {
    lock: BiasedLock<Engine>,
    pub(crate) mailbox: Arc<Mailbox>,
}

impl Core {
    pub(crate) fn new(
        resources: Arc<Resources>,
        mailbox: Mailbox,
        has_owner: bool,
    ) -> Result<Self> {
        let mailbox = Arc::new(mailbox);
        Ok(Self {
            lock: BiasedLock::new(Engine::new(resources, mailbox.clone())?, has_owner),
            mailbox,
        })
    }

    /// # Safety
    /// `shared` must be the same in every call, and unless it is set, so must the calling thread.
    #[inline(always)]
    pub(crate) unsafe fn enter(&self, shared: bool) -> Result<Entered<'_>> {
        let guard = match shared {
            true => self.lock.lock(),
            // SAFETY: the caller's promise.
            false => unsafe { self.lock.lock_as_owner() },
        };
        let mut engine = Entered(ManuallyDrop::new(guard?));
        if self.mailbox.attention.load(Relaxed) != 0 {
            engine.attend(self.mailbox.attention.swap(0, Acquire));
        }
        Ok(engine)
    }

    /// Enters as the owner, if that takes nothing but stepping in. With no error to carry, the
    /// shortest operations keep all their state in registers.
    ///
    /// # Safety
    /// As for [`Self::enter`], without `shared`.
    #[inline(always)]
    pub(crate) unsafe fn step_in(&self) -> Option<Entered<'_>> {
        if self.mailbox.attention.load(Relaxed) != 0 {
            return None;
        }
        // SAFETY: the caller's promise.
        Some(Entered(ManuallyDrop::new(unsafe { self.lock.try_lock_as_owner() }?)))
    }

    /// Enters from the service thread, if nobody else is there.
    pub(crate) fn visit(&self) -> Option<Entered<'_>> {
        self.lock.try_lock().map(|guard| Entered(ManuallyDrop::new(guard)))
    }

    /// Fails if the calling thread is inside.
    pub(crate) fn refuse_reentry(&self) -> Result<()> {
        self.lock.refuse_reentry()
    }

    pub(crate) fn creator(&self) -> Creator {
        self.lock.creator()
    }

    #[inline]
    pub(crate) fn is_wanted(&self) -> bool {
        self.lock.is_wanted()
    }
}

/// Who waits for an engine from outside, and what leaving it has to do.
#[derive(Default)]
pub(super) struct Waiters {
    /// A thread sleeps on the descriptors; and it has been woken.
    leader: Option<bool>,
    /// Threads that sleep until there is news, or the leader's place is free.
    followers: Vec<Thread>,
    /// Makes the user's own event loop wake.
    event_loop: Option<Arc<EventFd>>,
    /// The count of news when the sleepers last heard, and when `Worker::progress` last returned.
    news_told: u64,
    news_seen: u64,
    /// Wakers to wake and buffers to drop. Both run the user's code, which must wait until we are outside.
    pub(super) leftovers: Vec<Extra>,
}

/// Sole access to an engine.
pub(crate) struct Entered<'a>(ManuallyDrop<Guard<'a, Engine>>);

impl Deref for Entered<'_> {
    type Target = Engine;

    #[inline(always)]
    fn deref(&self) -> &Engine {
        &self.0
    }
}

impl DerefMut for Entered<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Engine {
        &mut self.0
    }
}

impl Drop for Entered<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: this is the field's last use.
        let guard = unsafe { ManuallyDrop::take(&mut self.0) };
        if guard.operations.aftermath | guard.peers.io.was_disarmed {
            leave_with_care(guard);
        }
    }
}

#[cold]
#[inline(never)]
fn leave_with_care(mut engine: Guard<'_, Engine>) {
    engine.settle();
    engine.alert_others();
    if engine.waiters.leftovers.is_empty() {
        return;
    }
    // Most often there is one, and the list keeps its memory.
    let last = engine.waiters.leftovers.pop();
    let others = if engine.waiters.leftovers.is_empty() {
        Vec::new()
    } else {
        take(&mut engine.waiters.leftovers)
    };
    drop(engine);
    for mut leftover in others.into_iter().chain(last) {
        // One task's panic must not cost the others their wake-ups.
        contain_panic(move || {
            leftover.waker.take().into_iter().for_each(Waker::wake);
            drop(leftover);
        });
    }
}

/// How a thread that has nothing to do sleeps.
pub(crate) enum Sleep {
    Leader(Arc<Mailbox>),
    Follower,
}

impl Sleep {
    pub(crate) fn until(&self, timeout: Option<Duration>) {
        match (self, timeout) {
            (Self::Leader(mailbox), _) => {
                _ = wait_readable([mailbox.descriptors.as_fd(), mailbox.sleeper.as_fd()], timeout)
            }
            (Self::Follower, Some(timeout)) => thread::park_timeout(timeout),
            (Self::Follower, None) => thread::park(),
        }
    }
}

impl Engine {
    /// Wakes whoever has news, and makes sure that somebody will advance the engine.
    fn alert_others(&mut self) {
        let (waiters, is_armed) = (&mut self.waiters, self.peers.io.is_armed());
        self.peers.io.was_disarmed = false;
        let has_news =
            std::mem::replace(&mut waiters.news_told, self.operations.news) != self.operations.news;
        if has_news || waiters.leader.is_none() {
            waiters.followers.drain(..).for_each(|follower| follower.unpark());
        }
        if has_news && let Some(bell) = waiters.event_loop.take() {
            bell.ring();
        }
        match &mut waiters.leader {
            Some(woken @ false) if has_news || !is_armed => {
                *woken = true;
                self.mailbox.sleeper.ring();
            }
            Some(_) => {}
            None if is_armed && self.mailbox.is_watched() => {}
            None => self.mailbox.keep_ticking(),
        }
        self.operations.aftermath = waiters.leader.is_some() || waiters.event_loop.is_some();
    }

    /// Prepares the calling thread to sleep outside. `None` if there is work to do first.
    pub(crate) fn lie_down(&mut self) -> Option<Sleep> {
        let news = self.operations.news;
        if self.waiters.leader.is_none() && !self.arm() || self.operations.news != news {
            return None;
        }
        // News so far is for the others.
        self.alert_others();
        self.operations.aftermath = true;
        if self.waiters.leader.is_some() {
            self.waiters.followers.push(thread::current());
            return Some(Sleep::Follower);
        }
        self.waiters.leader = Some(false);
        Some(Sleep::Leader(self.mailbox.clone()))
    }

    /// True if the thread woke to traffic, and not to a timer or a heartbeat.
    pub(crate) fn get_up(&mut self, sleep: Sleep) -> bool {
        match sleep {
            Sleep::Follower => {
                self.waiters.followers.retain(|follower| follower.id() != thread::current().id())
            }
            Sleep::Leader(mailbox) => {
                if self.waiters.leader.take() == Some(true) {
                    mailbox.sleeper.silence();
                }
                self.peers.io.disarm();
                self.poll_descriptors();
            }
        }
        self.is_busy
    }

    /// Leaves the engine to the service thread at once, for a caller that will not poll. False if
    /// there is work to do first.
    pub(crate) fn hand_over(&mut self) -> bool {
        let armed = self.arm();
        if armed && self.waiters.leader.is_none() {
            self.mailbox.watch();
        }
        armed
    }

    /// For the service thread: stops the ticks if nothing needs them. False if there is work to do.
    pub(crate) fn park(&mut self) -> bool {
        let parked = self.waiters.leader.is_some() || self.hand_over();
        if parked {
            self.mailbox.ticking.store(false, Release);
            self.mailbox.slow.store(false, Relaxed);
        }
        parked
    }

    /// Changes whenever something happens that a waiter could be waiting for.
    #[inline(always)]
    pub(crate) fn news(&self) -> u64 {
        self.operations.news
    }

    pub(crate) fn has_sleeper(&self) -> bool {
        self.waiters.leader.is_some()
    }

    /// The user has had a chance to see all news so far. True if any was new.
    pub(crate) fn mark_news_seen(&mut self) -> bool {
        std::mem::replace(&mut self.waiters.news_seen, self.operations.news) != self.operations.news
    }

    /// Has `bell` rung at the next news. False if there is some that the user has not seen.
    pub(crate) fn arm_event_loop(&mut self, bell: &Arc<EventFd>) -> bool {
        if !self.hand_over() || self.waiters.news_seen != self.operations.news {
            // Whatever stood in the way, the next call must not overlook it.
            self.mailbox.attention.fetch_or(super::mailbox::attention::DESCRIPTORS, Relaxed);
            return false;
        }
        self.alert_others();
        bell.silence();
        self.waiters.event_loop = Some(bell.clone());
        self.operations.aftermath = true;
        true
    }
}
