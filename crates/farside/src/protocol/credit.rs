//! Credit: how a receiver keeps the messages that nobody has asked for yet under its cap.
//!
//! A worker gives windows out of one [`Budget`]. A sender spends its window on whole messages, and
//! gets it back as they are received. A window starts empty and grows when its sender asks, so idle
//! endpoints hold next to nothing. A sender that is told no only announces its messages. A few
//! announcements are free and the others cost credit, and without that it holds its messages back.

use super::violation;
use crate::error::Result;

/// What an idle sender keeps, so that its next small message needs no round trip.
const IDLE: usize = 32 << 10;
const FIRST_WINDOW: usize = 256 << 10;
/// A sender may have this many tagged messages announced without credit, and as many active ones.
pub(crate) const UNPAID_OFFERS: usize = 64;

/// What a message costs: its bytes, and the memory that indexes it.
#[inline(always)]
pub(crate) fn cost(len: usize) -> usize {
    len + 256
}

/// What the announcement of a message with such a header costs.
pub(crate) fn offer_cost(header_len: usize) -> usize {
    cost(header_len + 64)
}

/// The part of a worker's cap that is in no window.
#[derive(Debug)]
pub(crate) struct Budget {
    free: usize,
    cap: usize,
}

impl Budget {
    pub(crate) fn new(cap: usize) -> Self {
        Self { free: cap, cap }
    }

    pub(crate) fn cap(&self) -> usize {
        self.cap
    }

    /// Takes back the cost of a message whose sender has gone.
    pub(crate) fn repay(&mut self, cost: usize) {
        self.free += cost;
    }
}

/// The receiver's account of one sender.
#[derive(Debug, Default)]
pub(crate) struct Window {
    size: usize,
    /// What the sender may still spend, counting messages on their way.
    open: usize,
    /// Freed, and not yet told to the sender.
    owed: usize,
}

impl Window {
    #[inline(always)]
    pub(crate) fn charge(&mut self, cost: usize) -> Result<()> {
        if self.try_charge(cost) { Ok(()) } else { Err(violation("a message beyond its credit")) }
    }

    #[inline(always)]
    pub(crate) fn try_charge(&mut self, cost: usize) -> bool {
        self.open.checked_sub(cost).map(|open| self.open = open).is_some()
    }

    pub(crate) fn covers(&self, cost: usize) -> bool {
        self.open >= cost
    }

    /// Frees a received message's cost. Returns credit to send, once that is worth a frame.
    #[inline(always)]
    pub(crate) fn free(&mut self, cost: usize) -> Option<usize> {
        self.owed += cost;
        (self.owed >= self.size / 4).then(|| self.pay())
    }

    /// Answers a sender that wants to spend `cost`, with a larger window if the budget has room.
    pub(crate) fn answer(&mut self, cost: usize, budget: &mut Budget) -> usize {
        // Otherwise a few hundred senders of one small message each would use up the budget.
        let least = if budget.free > budget.cap / 2 { FIRST_WINDOW } else { 0 };
        let wanted = self.size.max(cost).saturating_mul(4).max(least).min(budget.cap / 2);
        // A quarter of what is left at most, so that latecomers get some too.
        let growth = wanted.saturating_sub(self.size).min(budget.free / 4);
        budget.free -= growth;
        self.size += growth;
        self.owed += growth;
        self.pay()
    }

    pub(crate) fn take_back(&mut self, amount: usize, budget: &mut Budget) -> Result<()> {
        self.charge(amount)?;
        let amount = amount + std::mem::take(&mut self.owed);
        self.size -= amount;
        budget.free += amount;
        Ok(())
    }

    /// Ends the account. Messages that still wait are repaid to the budget one by one.
    pub(crate) fn close(&mut self, budget: &mut Budget) {
        let window = std::mem::take(self);
        budget.free += window.open + window.owed;
    }

    fn pay(&mut self) -> usize {
        self.open += self.owed;
        std::mem::take(&mut self.owed)
    }
}

/// The sender's side of a window.
#[derive(Debug, Default)]
pub(crate) struct Credit {
    credit: usize,
    asked: Option<usize>,
    refused: bool,
    /// The credit at the last heartbeat.
    before: usize,
}

/// What a sender does with a message that it cannot pay for.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Short {
    Ask,
    Wait,
    Announce,
}

impl Credit {
    #[inline(always)]
    pub(crate) fn covers(&self, cost: usize) -> bool {
        self.credit >= cost
    }

    /// Only what [`Self::covers`] allows.
    #[inline(always)]
    pub(crate) fn spend(&mut self, cost: usize) {
        self.credit -= cost;
    }

    pub(crate) fn fall_short(&mut self, cost: usize) -> Short {
        if self.refused {
            Short::Announce
        } else if self.asked.is_some() {
            Short::Wait
        } else {
            self.asked = Some(cost);
            Short::Ask
        }
    }

    pub(crate) fn receive(&mut self, amount: usize, is_answer: bool) {
        self.credit = self.credit.saturating_add(amount);
        self.refused = is_answer && self.asked.take().is_some_and(|cost| !self.covers(cost));
    }

    /// Called at each heartbeat. Returns credit to give back if nothing was sent since the last.
    pub(crate) fn spare(&mut self) -> Option<usize> {
        let idle = self.credit == self.before && self.credit > IDLE && self.asked.is_none();
        let spare = idle.then(|| std::mem::replace(&mut self.credit, IDLE) - IDLE);
        (self.before, self.refused) = (self.credit, false);
        spare
    }
}
