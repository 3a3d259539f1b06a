//! One round of polling, and arming the descriptors for when nobody polls.

use std::mem::{replace, take};
use std::time::Instant;

use super::mailbox::{Mail, attention};
use super::peer::PeerId;
use super::{Engine, Peers, token};
use crate::sys::{Interest, Poller};
use crate::transport::Link;
use crate::transport::shm::doorbell;

/// This many rings stay polled however quiet they are.
const ALWAYS_POLLED: usize = 2;

impl Engine {
    /// Does what can be done without waiting. True if that was anything.
    #[inline]
    pub(crate) fn progress(&mut self) -> bool {
        self.waits += 1;
        let news = self.operations.news;
        self.disarm();
        if !self.dirty.is_empty() {
            self.pump_all();
        }
        if self.doorbell.as_ref().is_some_and(|doorbell| doorbell::has_knocks(&doorbell.page)) {
            self.answer_doorbell();
        }
        let mut position = 0;
        while let Some(&id) = self.hot.get(position) {
            if self.poll_hot(id) {
                position += 1;
            } else {
                self.hot.swap_remove(position);
            }
        }
        if self.fabric.is_open() {
            self.poll_adapters();
        }
        // A system call takes as long as several messages through a ring, and news should not wait for it.
        let has_time = self.hot.is_empty() && self.operations.news == news;
        if self.streams > 0 && (has_time || self.waits.is_multiple_of(16)) {
            self.poll_streams();
        }
        if !self.watches.is_empty() {
            self.check_watches();
        }
        if !self.operations.ended.is_empty() {
            self.settle();
        }
        if !self.dirty.is_empty() {
            self.pump_all();
        }
        take(&mut self.busy)
    }

    /// A poll by a user's thread, which tells the service thread that it is not needed.
    #[inline(always)]
    pub(crate) fn poll(&mut self) -> bool {
        self.mailbox.count_poll();
        self.progress()
    }

    /// Does what polling leaves out, for the reasons given. True if that was anything.
    #[cold]
    pub(crate) fn attend(&mut self, reasons: u8) -> bool {
        if reasons & attention::MAIL != 0 {
            self.read_mail();
        }
        if reasons & attention::DESCRIPTORS != 0 {
            self.poll_descriptors();
        }
        if reasons & attention::TICK != 0 {
            self.confirm_all();
            self.cool_quiet_rings();
        }
        !self.rest.armed && self.gathering == 0 && self.progress()
    }

    pub(crate) fn poll_descriptors(&mut self) {
        self.read_muted_stream();
        let mut ready = take(&mut self.ready);
        self.mailbox.descriptors.poll(false, |token, events| ready.push((token, events)));
        self.busy |= ready.len() == Poller::BATCH;
        for (token, events) in ready.drain(..) {
            self.disarm();
            match token {
                token::PEER.. => self.on_socket(PeerId(token - token::PEER), events),
                token::ADAPTER.. => self
                    .fabric
                    .acknowledge((token - token::ADAPTER) as usize, &self.mailbox.descriptors),
                token::TIMER => self.on_timer(),
                token::MAIL => self.read_mail(),
            }
        }
        self.ready = ready;
    }

    fn read_mail(&mut self) {
        self.disarm();
        for mail in self.mailbox.collect() {
            match mail {
                Mail::Handshake(event) => self.on_handshake(event),
                Mail::Retired(peer, handle) => self.announce_retirement(peer, handle),
            }
        }
    }

    /// Has the timer fire at `when` at the latest.
    pub(super) fn wake_at(&mut self, when: Instant) {
        if self.timer_at.is_none_or(|set| when < set) {
            self.timer_at = Some(when);
            self.timer.set(Some(when.saturating_duration_since(Instant::now())));
        }
    }

    fn on_timer(&mut self) {
        self.timer_at = None;
        let now = Instant::now();
        let wanted = [self.beat_if_due(now), self.expire_deadlines(now)];
        match wanted.into_iter().flatten().chain(self.timer_at.take()).min() {
            Some(when) => self.wake_at(when),
            None => self.timer.set(None),
        }
    }

    #[cold]
    fn answer_doorbell(&mut self) {
        let mut knocked = take(&mut self.knocked);
        if let Some(doorbell) = &self.doorbell {
            doorbell::answer(&doorbell.page, |number| knocked.push(number));
        }
        for number in knocked.drain(..) {
            for index in (number..self.peers.capacity()).step_by(doorbell::BITS) {
                if let Some(peer) = self.peers.get(index) {
                    self.heat(peer.id);
                }
            }
        }
        self.knocked = knocked;
    }

    /// Has a peer's ring, or its stream's buffer, polled.
    pub(super) fn heat(&mut self, id: PeerId) {
        let Some(peer) = self.peers.live(id) else { return };
        if let Link::Shm(link) = &peer.link {
            link.start_polling();
        }
        if !replace(&mut peer.hot, true) {
            self.hot.push(id);
        }
        self.disarm();
    }

    fn cool_quiet_rings(&mut self) {
        if self.hot.len() > ALWAYS_POLLED {
            self.cool(|heard| !heard);
        }
    }

    fn cool(&mut self, should: impl Fn(bool) -> bool) {
        self.hot.retain(|&id| {
            let Some(peer) = self.peers.live(id) else { return false };
            if let Link::Shm(link) = &peer.link
                && should(take(&mut peer.liveness.heard.1))
            {
                peer.hot = !link.stop_polling();
            }
            peer.hot
        });
    }

    fn confirm_all(&mut self) {
        for id in self.unconfirmed.drain(..) {
            if let Some(peer) = self.peers.live(id) {
                peer.unconfirmed = false;
                if let Link::Shm(link) = &peer.link {
                    link.confirm();
                }
            }
        }
    }

    /// Makes every event ready a descriptor. False if there is work to do first.
    pub(super) fn arm(&mut self) -> bool {
        if self.rest.armed {
            return true;
        }
        self.settle();
        self.pump_all();
        self.confirm_all();
        self.cool(|_| true);
        self.unmute();
        let quiet = self.hot.is_empty()
            && self.operations.ended.is_empty()
            && self.await_room()
            && self.fabric.arm();
        if !quiet || !self.arm_watches() {
            return false;
        }
        if let Some(doorbell) =
            self.doorbell.as_ref().filter(|doorbell| !doorbell::fall_asleep(&doorbell.page))
        {
            doorbell::wake_up(&doorbell.page);
            return false;
        }
        (self.rest.armed, self.rest.fenced_sends) = (true, 0);
        true
    }

    /// Asks for an event when a link that is full has room. False if one has already.
    fn await_room(&mut self) -> bool {
        self.dirty.iter().all(|&id| match self.peers.live(id).map(|peer| &mut peer.link) {
            Some(Link::Shm(link)) => link.await_room(),
            Some(Link::Tcp(link)) => {
                self.mailbox.descriptors.change(
                    link.socket(),
                    token::PEER + id.0,
                    Interest::IN | Interest::OUT,
                );
                true
            }
            _ => true,
        })
    }

    /// Called on whatever could leave an event unnoticed unless somebody polls.
    #[inline(always)]
    pub(super) fn disarm(&mut self) {
        if self.rest.armed {
            (self.rest.armed, self.operations.aftermath) = (false, true);
            if let Some(doorbell) = &self.doorbell {
                doorbell::wake_up(&doorbell.page);
            }
        }
    }
}
