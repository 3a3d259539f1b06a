//! One round of polling, and arming the descriptors for when nobody polls.

use std::mem::take;
use std::time::Instant;

use super::mailbox::{Mail, attention};
use super::{Engine, token};
use crate::sys::{Interest, Poller};

impl Engine {
    /// Does what can be done without waiting. True if that was anything.
    #[inline]
    pub(crate) fn progress(&mut self) -> bool {
        self.peers.io.polls += 1;
        let news = self.operations.news;
        self.peers.io.disarm();
        // A peer that could go on has had its turn in this round.
        let has_had_turns = self.take_turns();
        if self.peers.io.has_notifications() {
            self.peers.answer_doorbell(&mut self.scratch.indices);
        }
        if self.peers.io.fabric.is_open() {
            self.poll_adapters();
        }
        let mut position = 0;
        while let Some(&id) = self.peers.hot.get(position) {
            if self.poll_hot(id) {
                position += 1;
            } else {
                self.peers.hot.swap_remove(position);
            }
        }
        // A system call takes as long as several messages through a ring, and news should not wait for it.
        let has_time = self.peers.hot.is_empty() && self.operations.news == news;
        if !self.peers.io.streams.is_empty()
            && (has_time || has_had_turns || self.peers.io.polls.is_multiple_of(16))
        {
            self.poll_streams();
        }
        if !self.watches.is_empty() {
            self.is_busy |= self.watches.check(&mut self.operations);
        }
        if !self.operations.ended.is_empty() {
            self.settle();
        }
        if !has_had_turns {
            self.take_turns();
        }
        take(&mut self.is_busy)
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
            self.peers.confirm_all();
            self.peers.cool_quiet();
        }
        !self.peers.io.is_armed() && self.peers.io.gathering == 0 && self.progress()
    }

    fn poll_streams(&mut self) {
        match self.peers.io.streams.likeliest(self.peers.io.polls) {
            Some(token) => self.on_socket(token::peer(token), Interest::empty()),
            None => self.poll_descriptors(),
        }
    }

    pub(crate) fn poll_descriptors(&mut self) {
        // This stands in for epoll's report, so that nothing which follows can take the peer for silent.
        if let Some(token) = self.peers.io.streams.muted() {
            self.on_socket(token::peer(token), Interest::empty());
        }
        let mut ready = take(&mut self.scratch.ready);
        self.peers.io.poller.poll(false, |token, events| ready.push((token, events)));
        self.is_busy |= ready.len() == Poller::BATCH;
        for (token, events) in ready.drain(..) {
            self.peers.io.disarm();
            match token {
                token::PEER.. => self.on_socket(token::peer(token), events),
                token::ADAPTER.. => self.peers.io.fabric.acknowledge(token),
                token::TIMER => self.on_timer(),
                token::MAIL => self.read_mail(),
            }
        }
        self.scratch.ready = ready;
    }

    fn read_mail(&mut self) {
        self.peers.io.disarm();
        for mail in self.mailbox.collect() {
            match mail {
                Mail::Handshake(event) => self.on_handshake(event),
                Mail::Retired(id, handle) => {
                    _ = self.peers.tell(id, |peer| peer.announce_retirement(handle))
                }
                Mail::Registered(id, request, grant, terms) => {
                    self.peers
                        .tell(id, |peer| peer.answer_unpack(request, grant, *terms, &self.mailbox));
                }
                Mail::Signal(word) => self.watches.check_word(word, &mut self.operations),
                Mail::Link(id) => {
                    self.is_busy = true;
                    self.peers.mark_dirty(id);
                }
            }
        }
    }

    fn on_timer(&mut self) {
        self.peers.io.reset_timer();
        let now = Instant::now();
        if self.peers.io.fabric.is_open() {
            // What has arrived on a rail must count before anybody is taken for silent.
            self.poll_adapters();
        }
        while let Some(token) = self.peers.io.next_alarm(now) {
            self.review_link(token::peer(token));
        }
        self.is_busy |= self.watches.on_timer(now, &mut self.operations, &mut self.peers.io);
        for when in [self.beat_if_due(now), self.expire_deadlines(now)].into_iter().flatten() {
            self.peers.io.wake_at(when);
        }
    }

    /// Makes every event ready a descriptor. False if there is work to do first.
    pub(super) fn arm(&mut self) -> bool {
        if self.peers.io.is_armed() {
            return true;
        }
        self.settle();
        let is_unfinished = self.take_turns();
        let peers = &mut self.peers;
        peers.confirm_all();
        peers.cool(|_| true);
        peers.io.streams.unmute(&peers.io.poller);
        let is_quiet = !is_unfinished
            && peers.hot.is_empty()
            && self.operations.ended.is_empty()
            && peers.await_room();
        is_quiet
            && self.watches.arm(&self.mailbox, &mut self.operations, &mut peers.io)
            && peers.io.arm()
    }
}
