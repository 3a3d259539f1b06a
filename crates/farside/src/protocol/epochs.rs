//! Counting the work that a flush has to wait for.
//!
//! Work joins the open epoch. A flush closes that, and is due once its work, and that of all epochs
//! before it, has left. So later work never holds it up.

use std::collections::VecDeque;

/// The epoch that some work belongs to.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Epoch(u32);

/// Each closed epoch has a `T` that waits for it.
#[derive(Debug)]
pub(crate) struct Epochs<T> {
    /// The number of the oldest.
    first: u32,
    closed: VecDeque<(usize, T)>,
    open: usize,
}

impl<T> Default for Epochs<T> {
    fn default() -> Self {
        Self { first: 0, closed: VecDeque::new(), open: 0 }
    }
}

impl<T> Epochs<T> {
    #[inline]
    pub(crate) fn is_idle(&self) -> bool {
        self.open == 0 && self.closed.is_empty()
    }

    pub(crate) fn join(&mut self) -> Epoch {
        self.open += 1;
        Epoch(self.first.wrapping_add(self.closed.len() as u32))
    }

    /// Adds work to an epoch that still has some.
    pub(crate) fn rejoin(&mut self, epoch: Epoch) {
        *self.count(epoch) += 1;
    }

    pub(crate) fn leave(&mut self, epoch: Epoch) {
        *self.count(epoch) -= 1;
    }

    /// Closes the open epoch. What waits for it is the first work of the next, so waiters go in order.
    pub(crate) fn close(&mut self, waiter: T) {
        self.closed.push_back((std::mem::replace(&mut self.open, 1), waiter));
    }

    /// The next waiter that is due, and the epoch that it must leave when it is done.
    #[inline]
    pub(crate) fn next_due(&mut self) -> Option<(T, Epoch)> {
        let (_, waiter) = self.closed.pop_front_if(|(count, _)| *count == 0)?;
        self.first = self.first.wrapping_add(1);
        Some((waiter, Epoch(self.first)))
    }

    fn count(&mut self, Epoch(number): Epoch) -> &mut usize {
        let closed = self.closed.get_mut(number.wrapping_sub(self.first) as usize);
        closed.map_or(&mut self.open, |(count, _)| count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_waiter_waits_for_earlier_work_and_earlier_waiters_alone() {
        let mut epochs = Epochs::default();
        let early = epochs.join();
        epochs.close("first");
        epochs.close("second");
        let _late = epochs.join();
        assert!(epochs.next_due().is_none());
        epochs.leave(early);
        let (first, epoch) = epochs.next_due().unwrap();
        assert!(first == "first" && epochs.next_due().is_none());
        epochs.leave(epoch);
        assert_eq!(epochs.next_due().unwrap().0, "second");
    }
}
