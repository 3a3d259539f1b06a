//! What the links of one worker share: descriptors, a timer, and the state of each transport.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use super::shm::{self, Doorbell, doorbell};
use super::tcp::Streams;
use super::verbs::Fabric;
use crate::config::Config;
use crate::error::Result;
use crate::memory::registrar::Registrar;
use crate::sys::{Interest, Poller, Timer};

/// How a worker knows one of its links.
#[derive(Clone, Debug)]
pub(crate) struct LinkId {
    /// Small, and below 2^20.
    pub(crate) index: usize,
    /// Of its socket, in the worker's set of descriptors.
    pub(crate) token: u64,
    /// Has the link given a turn, from any thread.
    pub(crate) waker: Waker,
}

pub(crate) struct Io {
    pub(crate) poller: Arc<Poller>,
    pub(super) registrar: Arc<Registrar>,
    pub(super) doorbell: Option<Doorbell>,
    pub(super) shm: shm::Settings,
    pub(crate) streams: Streams,
    pub(crate) fabric: Fabric,
    timer: Timer,
    timer_at: Option<Instant>,
    /// The tokens of links that want to look at their rails again, and when.
    alarms: BTreeSet<(Instant, u64)>,
    /// The time of the last heartbeat, which a simulation sets ahead of the clock.
    pub(crate) last_beat: Instant,
    /// Counts polls.
    pub(crate) polls: u64,
    /// While above zero, operations leave their links to be flushed later.
    pub(crate) gathering: u32,
    /// Every event will make a descriptor ready.
    is_armed: bool,
    /// That has stopped being so, and somebody must see to it that the worker is polled.
    pub(crate) was_disarmed: bool,
    /// Rings written, each with a fence, since it was armed.
    pub(super) fenced_sends: u32,
}

impl Io {
    /// Adapters' descriptors get the tokens after the timer's.
    pub(crate) fn new(
        poller: Arc<Poller>,
        registrar: Arc<Registrar>,
        config: &Config,
        timer_token: u64,
    ) -> Result<Self> {
        let timer = Timer::new()?;
        poller.add(&timer, timer_token, Interest::IN)?;
        Ok(Self {
            fabric: Fabric::new(poller.clone(), timer_token + 1),
            poller,
            registrar,
            doorbell: None,
            shm: shm::Settings::of(config),
            streams: Streams::default(),
            timer,
            timer_at: None,
            alarms: BTreeSet::new(),
            last_beat: Instant::now(),
            polls: 0,
            gathering: 0,
            is_armed: false,
            was_disarmed: false,
            fenced_sends: 0,
        })
    }

    pub(super) fn now(&self) -> Instant {
        Instant::now().max(self.last_beat)
    }

    /// Has the timer fire at `when` at the latest.
    pub(crate) fn wake_at(&mut self, when: Instant) {
        if self.timer_at.is_none_or(|set| when < set) {
            self.timer_at = Some(when);
            self.timer.set(Some(when.saturating_duration_since(Instant::now())));
        }
    }

    /// Stops the timer. Whoever still wants it must ask again.
    pub(crate) fn reset_timer(&mut self) {
        self.timer_at = None;
        self.timer.set(None);
    }

    pub(super) fn set_alarm(&mut self, token: u64, when: Instant) {
        self.alarms.insert((when, token));
        self.wake_at(when);
    }

    /// The token of a link whose alarm is due.
    pub(crate) fn next_alarm(&mut self, now: Instant) -> Option<u64> {
        let &(when, token) = self.alarms.first()?;
        if when > now {
            self.wake_at(when);
            return None;
        }
        self.alarms.pop_first().map(|_| token)
    }

    #[inline(always)]
    pub(crate) fn has_notifications(&self) -> bool {
        self.doorbell.as_ref().is_some_and(|doorbell| doorbell::has_notifications(&doorbell.page))
    }

    /// Adds the indices, below `count`, of the links whose peers may have asked for a look.
    pub(crate) fn take_notifications(&self, count: usize, indices: &mut Vec<usize>) {
        if let Some(doorbell) = &self.doorbell {
            doorbell::answer(&doorbell.page, |first| {
                indices.extend((first..count).step_by(doorbell::BITS))
            });
        }
    }

    #[inline(always)]
    pub(crate) fn is_armed(&self) -> bool {
        self.is_armed
    }

    /// Makes every event ready a descriptor. False if there is work to do first.
    pub(crate) fn arm(&mut self) -> bool {
        if !self.fabric.arm() {
            return false;
        }
        if let Some(doorbell) = self.doorbell.as_ref().filter(|it| !doorbell::fall_asleep(&it.page))
        {
            doorbell::wake_up(&doorbell.page);
            return false;
        }
        (self.is_armed, self.fenced_sends) = (true, 0);
        true
    }

    /// Called on whatever could leave an event unnoticed unless somebody polls.
    #[inline(always)]
    pub(crate) fn disarm(&mut self) {
        if self.is_armed {
            (self.is_armed, self.was_disarmed) = (false, true);
            if let Some(doorbell) = &self.doorbell {
                doorbell::wake_up(&doorbell.page);
            }
        }
    }
}
