//! Who waits for an engine from outside, and how each is woken.
//!
//! Of the threads that sleep, at most one, the leader, does so on the descriptors. The others are
//! followers, and each is woken by the end of its own operation. While another thread polls, a leader
//! would only be in its way. One follower then takes naps, to notice when the polling stops.

use std::collections::BTreeMap;
use std::mem::replace;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::task::Waker;
use std::thread::{self, Thread};
use std::time::Duration;

use super::Engine;
use super::mailbox::{Mailbox, attention};
use super::operations::{Extra, OperationId};
use crate::sys::{EventFd, wait_readable};

/// What a follower waits for, which is any news if it is [`OperationId::NONE`], and a serial number.
type Place = (OperationId, u64);

#[derive(Default)]
pub(super) struct Waiters {
    /// A thread sleeps on the descriptors; and it has been woken.
    leader: Option<bool>,
    followers: BTreeMap<Place, Follower>,
    serial: u64,
    /// The threads in [long waits](Engine::begin_long_wait) that need no waking to look at the engine
    /// again: all but the followers that take no naps. While there are followers, there is such a thread.
    watchful: usize,
    has_napper: bool,
    /// Makes the user's own event loop wake.
    event_loop: Option<Arc<EventFd>>,
    /// The task that runs handlers and callbacks, while it sleeps.
    driver: Option<Waker>,
    /// How many operations have a waker.
    pub(super) wakers: usize,
    /// The count of news when the sleepers last heard, and when `Worker::progress` last returned.
    news_told: u64,
    news_seen: u64,
    /// Wakers to wake and buffers to drop. Both run the user's code, which must wait until we are outside.
    pub(super) leftovers: Vec<Extra>,
}

struct Follower {
    thread: Thread,
    naps: bool,
}

impl Waiters {
    pub(super) fn wake_followers_of(&mut self, operation: OperationId) {
        let places = (operation, 0)..=(operation, u64::MAX);
        while let Some((&place, _)) = self.followers.range(places.clone()).next() {
            self.remove_follower(place).inspect(Thread::unpark);
        }
    }

    fn remove_follower(&mut self, place: Place) -> Option<Thread> {
        let follower = self.followers.remove(&place)?;
        self.watchful += usize::from(!follower.naps);
        self.has_napper &= !follower.naps;
        Some(follower.thread)
    }
}

/// How a thread that has nothing to do sleeps.
pub(crate) enum Sleep {
    Leader(Arc<Mailbox>),
    /// With the length of its nap, if it takes one.
    Follower(Place, Option<Duration>),
}

impl Sleep {
    pub(crate) fn until(&self, timeout: Option<Duration>) {
        match self {
            Self::Leader(mailbox) => {
                _ = wait_readable([mailbox.descriptors.as_fd(), mailbox.sleeper.as_fd()], timeout)
            }
            Self::Follower(_, nap) => timeout
                .into_iter()
                .chain(*nap)
                .min()
                .map_or_else(thread::park, thread::park_timeout),
        }
    }
}

impl Engine {
    /// Wakes whoever has news, and makes sure that somebody will advance the engine.
    pub(super) fn alert_others(&mut self) {
        if self.has_calls() {
            self.wake_driver();
        }
        let (waiters, is_armed) = (&mut self.waiters, self.peers.io.is_armed());
        self.peers.io.was_disarmed = false;
        let has_news =
            replace(&mut waiters.news_told, self.operations.news) != self.operations.news;
        if has_news {
            waiters.wake_followers_of(OperationId::NONE);
            waiters.event_loop.take().inspect(|event_fd| event_fd.ring());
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
        let awaits_news = waiters
            .followers
            .last_key_value()
            .is_some_and(|((awaited, _), _)| *awaited == OperationId::NONE);
        self.operations.has_deferred = awaits_news
            || waiters.leader.is_some()
            || waiters.event_loop.is_some()
            || waiters.driver.is_some();
    }

    /// A thread must call this before it first sleeps in a wait, unless no other can be waiting.
    pub(crate) fn begin_long_wait(&mut self) {
        self.waiters.watchful += 1;
    }

    pub(crate) fn end_long_wait(&mut self) {
        let waiters = &mut self.waiters;
        waiters.watchful -= 1;
        if waiters.watchful == 0
            && let Some((&place, _)) = waiters.followers.first_key_value()
        {
            waiters.remove_follower(place).inspect(Thread::unpark);
        }
    }

    /// Prepares the calling thread to sleep outside, until `awaited` ends or, if that is
    /// [`OperationId::NONE`], until any news. With a `nap` it leaves the engine to a thread that is
    /// polling. `None` if there is work to do first.
    pub(crate) fn begin_sleep(
        &mut self,
        awaited: OperationId,
        nap: Option<Duration>,
    ) -> Option<Sleep> {
        let (news, leads) = (self.operations.news, self.waiters.leader.is_none() && nap.is_none());
        if leads && !self.arm() || self.operations.news != news {
            return None;
        }
        // News so far is for the others.
        self.alert_others();
        self.operations.has_deferred = true;
        let waiters = &mut self.waiters;
        if leads {
            waiters.leader = Some(false);
            return Some(Sleep::Leader(self.mailbox.clone()));
        }
        if let Some(operation) = self.operations.pending(awaited) {
            operation.extra().listeners.has_follower = true;
        }
        let nap = nap.filter(|_| !replace(&mut waiters.has_napper, true));
        waiters.watchful -= usize::from(nap.is_none());
        waiters.serial += 1;
        let place = (awaited, waiters.serial);
        waiters
            .followers
            .insert(place, Follower { thread: thread::current(), naps: nap.is_some() });
        Some(Sleep::Follower(place, nap))
    }

    /// True if the thread woke to traffic, and not to a timer or a heartbeat.
    pub(crate) fn end_sleep(&mut self, sleep: Sleep) -> bool {
        match sleep {
            Sleep::Follower(place, _) => _ = self.waiters.remove_follower(place),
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
        replace(&mut self.waiters.news_seen, self.operations.news) != self.operations.news
    }

    /// Has `event_fd` rung at the next news. False if there is some that the user has not seen.
    pub(crate) fn arm_event_loop(&mut self, event_fd: &Arc<EventFd>) -> bool {
        if !self.hand_over() || self.waiters.news_seen != self.operations.news {
            // Whatever stood in the way, the next call must not overlook it.
            self.mailbox.attention.fetch_or(attention::DESCRIPTORS, Relaxed);
            return false;
        }
        self.alert_others();
        event_fd.silence();
        self.waiters.event_loop = Some(event_fd.clone());
        self.operations.has_deferred = true;
        true
    }

    /// Has the driver woken when a call is due. False if there is work to do first.
    #[cfg(feature = "tokio")]
    pub(crate) fn rest_driver(&mut self, waker: &mut Option<Waker>) -> bool {
        if !self.hand_over() || self.has_calls() {
            return false;
        }
        std::mem::swap(&mut self.waiters.driver, waker);
        self.operations.has_deferred = true;
        true
    }

    /// Whether a task or a handler waits for the engine to be advanced.
    #[cfg(feature = "tokio")]
    pub(crate) fn is_awaited(&self) -> bool {
        self.waiters.wakers > 0 || !self.inbox.handlers.is_empty()
    }

    pub(crate) fn wake_driver(&mut self) {
        if let waker @ Some(_) = self.waiters.driver.take() {
            self.leave_for_later(Extra { waker, ..Extra::default() });
        }
    }
}
