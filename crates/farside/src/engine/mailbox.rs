//! What other threads may touch of an engine without entering it: its mail, and the state that
//! decides who advances it.
//!
//! Whenever nobody is inside an engine, one of three things holds: its ticks run, a user's thread
//! sleeps on its descriptors, or it is armed and the service thread watches them.

use std::os::fd::AsFd;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};
use std::sync::{Arc, Mutex, Weak};
use std::task::{Wake, Waker};
use std::time::Duration;

use super::accept::HandshakeEvent;
use super::peer::PeerId;
use super::token;
use crate::error::Result;
use crate::memory::grant::{Grant, Observer, WordId};
use crate::protocol::frame::Terms;
use crate::sys::{EventFd, Interest, Poller, Timer, lock};

/// How long gathered frames may wait, and how soon an absent owner is first missed.
pub(crate) const TICK: Duration = Duration::from_millis(1);

/// Reasons for whoever next enters the engine to look around.
pub(crate) mod attention {
    pub(crate) const TICK: u8 = 1;
    pub(crate) const DESCRIPTORS: u8 = 2;
    pub(crate) const MAIL: u8 = 4;
}

pub(crate) enum Mail {
    Handshake(HandshakeEvent),
    /// A grant has ended that this peer holds under this handle.
    Retired(PeerId, u32),
    /// The grant that a peer's unpack request with this id names has been registered.
    Registered(PeerId, u32, Arc<Grant>, Box<Result<Terms>>),
    /// This peer's link wants a turn.
    Link(PeerId),
    /// Another worker has served a signal to this word.
    Signal(WordId),
}

pub(crate) struct Mailbox {
    pub(crate) attention: AtomicU8,
    /// Counts the polls of users' threads. While it moves, the service thread stays out.
    pub(crate) polls: AtomicU64,
    /// `polls` when the service thread last looked.
    pub(crate) polls_seen: AtomicU64,
    pub(crate) ticking: AtomicBool,
    /// Whether the next tick is more than [`TICK`] away.
    pub(crate) slow: AtomicBool,
    /// Whether frames were left to gather since the last tick.
    pub(crate) hurried: AtomicBool,
    pub(crate) watching: AtomicBool,
    pub(crate) ticks: Timer,
    /// All that the engine waits for.
    pub(crate) descriptors: Arc<Poller>,
    /// Wakes the thread that sleeps on `descriptors`, when another has taken its news.
    pub(crate) sleeper: EventFd,
    /// `None` once the engine has stopped.
    mail: Mutex<Option<Vec<Mail>>>,
    mail_fd: EventFd,
    service: Arc<Poller>,
    /// The service thread's tokens for this engine are twice this, and that plus one.
    pub(crate) number: u64,
}

impl Mailbox {
    pub(crate) fn new(service: Arc<Poller>, number: u64) -> Result<Self> {
        let mailbox = Self {
            attention: AtomicU8::new(0),
            polls: AtomicU64::new(0),
            polls_seen: AtomicU64::new(0),
            ticking: AtomicBool::new(false),
            slow: AtomicBool::new(false),
            hurried: AtomicBool::new(false),
            watching: AtomicBool::new(true),
            ticks: Timer::new()?,
            descriptors: Arc::new(Poller::new()?),
            sleeper: EventFd::new()?,
            mail: Mutex::new(Some(Vec::new())),
            mail_fd: EventFd::new()?,
            service,
            number,
        };
        mailbox.descriptors.add(&mailbox.mail_fd, token::MAIL, Interest::IN)?;
        mailbox.service.add(&mailbox.ticks, 2 * number, Interest::IN | Interest::ET)?;
        mailbox.service.add(
            &mailbox.descriptors,
            2 * number + 1,
            Interest::IN | Interest::ONESHOT,
        )?;
        Ok(mailbox)
    }

    #[inline(always)]
    pub(crate) fn count_poll(&self) {
        self.polls.store(self.polls.load(Relaxed).wrapping_add(1), Relaxed);
    }

    /// The count of polls, for comparing with one that is not much older.
    pub(crate) fn polls(&self) -> u32 {
        self.polls.load(Relaxed) as u32
    }

    pub(crate) fn keep_ticking(&self) {
        if !self.ticking.load(Relaxed) && !self.ticking.swap(true, AcqRel) {
            self.ticks.set(Some(TICK));
        }
    }

    /// For the service thread: sets the next tick.
    pub(crate) fn tick_in(&self, pause: Duration) {
        self.ticking.store(true, Release);
        self.slow.store(pause > TICK, Relaxed);
        self.ticks.set(Some(pause));
    }

    /// Makes sure of a visit within about [`TICK`].
    pub(crate) fn hurry(&self) {
        self.hurried.store(true, Relaxed);
        if self.slow.load(Relaxed) && self.slow.swap(false, Relaxed) {
            self.ticks.set(Some(TICK));
        }
    }

    /// Has the service thread step in at the next event, however lately the engine was polled.
    pub(crate) fn watch(&self) {
        self.polls_seen.store(self.polls.load(Relaxed), Relaxed);
        if !self.watching.swap(true, AcqRel) {
            let interest = Interest::IN | Interest::ONESHOT;
            self.service.change(self.descriptors.as_fd(), 2 * self.number + 1, interest);
        }
    }

    pub(crate) fn is_watched(&self) -> bool {
        self.watching.load(Acquire)
    }

    pub(crate) fn post(&self, mail: Mail) {
        if let Some(inbox) = lock(&self.mail).as_mut() {
            inbox.push(mail);
            self.attention.fetch_or(attention::MAIL, Release);
            self.mail_fd.ring();
        }
    }

    /// Has a peer's link given a turn when it is woken.
    pub(super) fn waker_for(self: &Arc<Self>, peer: PeerId) -> Waker {
        struct ForLink(Weak<Mailbox>, PeerId);

        impl Wake for ForLink {
            fn wake(self: Arc<Self>) {
                self.0.upgrade().inspect(|mailbox| mailbox.post(Mail::Link(self.1)));
            }
        }

        Arc::new(ForLink(Arc::downgrade(self), peer)).into()
    }

    pub(crate) fn collect(&self) -> Vec<Mail> {
        self.mail_fd.silence();
        lock(&self.mail).as_mut().map(std::mem::take).unwrap_or_default()
    }

    pub(crate) fn stop(&self) {
        let unread = lock(&self.mail).take();
        drop(unread);
        self.service.remove(&self.ticks);
        self.service.remove(&self.descriptors);
    }
}

impl Observer for Mailbox {
    fn retired(&self, (peer, handle): (u64, u32)) {
        self.post(Mail::Retired(PeerId(peer), handle));
    }

    fn signalled(&self, word: WordId) {
        self.post(Mail::Signal(word));
    }
}
