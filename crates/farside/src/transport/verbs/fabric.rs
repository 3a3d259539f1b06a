//! A worker's devices, and the completions that polling them gives.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use farside_verbs::raw::WorkCompletion;

use super::device::{Device, Queue};
use crate::error::{Error, Result};
use crate::route::{Adapter, from_verbs};
use crate::sys::{Interest, Poller};

const POLL_BATCH: usize = 64;
/// A device's descriptors, in the order of their tokens.
const INTERESTS: [Interest; 3] = [Interest::IN, Interest::IN, Interest::IN.union(Interest::ET)];

pub(crate) struct Fabric {
    /// A device lasts as long as the worker, so queue pairs know theirs by its place here.
    pub(super) devices: Vec<Device>,
    /// `entries[next..filled]` have been polled and not handed out.
    entries: Vec<WorkCompletion>,
    next: usize,
    filled: usize,
    /// Whether a port or a device has changed since the links last looked.
    has_changed: bool,
    poller: Arc<Poller>,
    first_token: u64,
}

/// A completion, whose id is laid out by [`Completion::id`].
#[derive(Clone, Copy)]
pub(crate) struct Completion(pub(super) WorkCompletion);

impl Completion {
    pub(super) const RECEIVE: u64 = 1 << 63;

    /// The upper bits of a queue pair's ids. The lower 32 are a send request's number.
    pub(super) fn id(link: usize, lane: usize) -> u64 {
        (link as u64) << 40 | (lane as u64) << 32
    }

    /// The index of its link.
    #[inline(always)]
    pub(crate) fn link(&self) -> usize {
        ((self.0.id() & !Self::RECEIVE) >> 40) as usize
    }

    #[inline(always)]
    pub(super) fn lane(&self) -> usize {
        usize::from((self.0.id() >> 32) as u8)
    }

    /// A send request's number. A receive has none.
    #[inline(always)]
    pub(super) fn number(&self) -> Option<u32> {
        (self.0.id() & Self::RECEIVE == 0).then_some(self.0.id() as u32)
    }
}

impl Fabric {
    pub(crate) fn new(poller: Arc<Poller>, first_token: u64) -> Self {
        let (devices, entries) = Default::default();
        Self { devices, entries, next: 0, filled: 0, has_changed: false, poller, first_token }
    }

    #[inline(always)]
    pub(crate) fn is_open(&self) -> bool {
        !self.devices.is_empty()
    }

    /// The place of the adapter's device.
    pub(super) fn open(&mut self, adapter: &Arc<Adapter>) -> Result<usize> {
        self.check_health(adapter)?;
        if let Some(place) = self.find(adapter) {
            return Ok(place);
        }
        let (device, place) = (Device::new(adapter)?, self.devices.len());
        let tokens = self.first_token + (place * INTERESTS.len()) as u64..;
        let watch = |((fd, on), token)| self.poller.add(fd, token, on);
        let added = descriptors(&device).into_iter().zip(INTERESTS).zip(tokens).try_for_each(watch);
        added.inspect_err(|_| descriptors(&device).iter().for_each(|fd| self.poller.remove(fd)))?;
        self.devices.push(device);
        Ok(place)
    }

    /// An error if this worker can never use the adapter again.
    pub(super) fn check_health(&self, adapter: &Arc<Adapter>) -> Result<()> {
        let failure = self.find(adapter).and_then(|place| self.devices[place].failure.clone());
        adapter.check_health().and(failure.map_or(Ok(()), Err))
    }

    fn find(&self, adapter: &Arc<Adapter>) -> Option<usize> {
        self.devices.iter().position(|device| Arc::ptr_eq(&device.adapter, adapter))
    }

    /// Fetches a batch of completions from each queue, unless some are left.
    #[inline]
    pub(crate) fn poll(&mut self) {
        if self.next < self.filled {
            return;
        }
        (self.next, self.filled) = (0, 0);
        for place in 0..self.devices.len() {
            if self.devices[place].failure.is_none() {
                (0..self.devices[place].queues.len())
                    .for_each(|queue| _ = self.poll_queue(place, queue));
            }
        }
    }

    /// True if there may be more.
    #[inline(always)]
    fn poll_queue(&mut self, place: usize, queue: usize) -> bool {
        let end = self.filled + POLL_BATCH;
        if self.entries.len() < end {
            self.entries.resize(end, WorkCompletion::default());
        }
        let room = &mut self.entries[self.filled..end];
        match self.devices[place].queues[queue].completions.poll_raw(room) {
            Ok(count) => self.filled += count.min(POLL_BATCH),
            Err(error) => self.fail(place, from_verbs(error)),
        }
        self.filled == end
    }

    #[inline(always)]
    pub(crate) fn next_completion(&mut self) -> Option<Completion> {
        let entry = self.entries[..self.filled].get(self.next)?;
        self.next += 1;
        Some(Completion(*entry))
    }

    /// Takes out, in order, all completions of the queue pair whose ids start like `id`.
    pub(super) fn extract(&mut self, place: usize, queue: usize, id: u64) -> Vec<Completion> {
        while self.poll_queue(place, queue) {}
        let is_its =
            |entry: &mut WorkCompletion| (entry.id() & !Completion::RECEIVE) >> 32 == id >> 32;
        let found = self.entries.extract_if(self.next..self.filled, is_its);
        let found: Vec<_> = found.map(Completion).collect();
        self.filled -= found.len();
        found
    }

    /// Whether every link should [review](crate::transport::link::Driver::review) its rails.
    #[inline(always)]
    pub(crate) fn take_change(&mut self) -> bool {
        std::mem::take(&mut self.has_changed)
    }

    /// Makes the next completion ready a descriptor. False if there is work to do first.
    pub(crate) fn arm(&mut self) -> bool {
        for place in 0..self.devices.len() {
            let mut queues = self.devices[place].queues.iter_mut().filter(|queue| !queue.is_armed);
            let arm = |queue: &mut Queue| {
                queue.is_armed = true;
                queue.completions.arm()
            };
            if let Err(error) = queues.try_for_each(arm) {
                self.fail(place, from_verbs(error));
            }
        }
        self.poll();
        self.next == self.filled && !self.has_changed
    }

    /// Takes what one of a device's descriptors holds.
    pub(crate) fn acknowledge(&mut self, token: u64) {
        let number = (token - self.first_token) as usize;
        let (place, descriptor) = (number / INTERESTS.len(), number % INTERESTS.len());
        let Some(device) = self.devices.get_mut(place) else { return };
        let taken = if descriptor == 0 {
            device.queues.iter_mut().for_each(|queue| queue.is_armed = false);
            device.channel.drain().map(drop).map_err(from_verbs)
        } else {
            device.adapter.take_events()
        };
        self.has_changed |= descriptor == 2;
        if let Err(error) = taken {
            self.fail(place, error);
        }
    }

    #[cold]
    fn fail(&mut self, place: usize, error: Error) {
        let device = &mut self.devices[place];
        descriptors(device).iter().for_each(|fd| self.poller.remove(fd));
        self.has_changed |= device.failure.is_none();
        device.failure.get_or_insert(error);
    }
}

fn descriptors(device: &Device) -> [BorrowedFd<'_>; 3] {
    let [events, changes] = device.adapter.descriptors();
    [device.channel.as_fd(), events, changes]
}
