//! Where operations end: completion queues and counters.

use std::collections::VecDeque;
use std::ffi::CString;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::Duration;

use crate::error::{Code, Result};
use crate::lock;
use crate::sys::constants::*;
use crate::wait::Waiters;

#[derive(Default)]
pub struct Completion {
    pub context: usize,
    pub flags: u64,
    pub len: usize,
    pub buffer: usize,
    pub data: u64,
    pub tag: u64,
    pub failure: Option<Box<Failure>>,
}

impl Completion {
    pub fn failed(failure: Box<Failure>) -> Self {
        Self { failure: Some(failure), ..Self::default() }
    }
}

pub struct Failure {
    pub code: Code,
    /// The bytes of a message that did not fit.
    pub overflow: usize,
    /// Empty if the code says it all.
    pub text: CString,
}

impl Failure {
    pub fn new(code: Code, text: &str) -> Box<Self> {
        Box::new(Self { code, overflow: 0, text: CString::new(text).unwrap_or_default() })
    }
}

/// It grows as needed, and so never overruns.
pub struct Queue {
    entries: Mutex<VecDeque<Completion>>,
    /// Of `entries`, so that an empty queue is polled without its lock.
    len: AtomicUsize,
    is_signalled: AtomicBool,
    pub waiters: Waiters,
}

impl Queue {
    pub fn new() -> Result<Self> {
        let (entries, len, is_signalled) = Default::default();
        Ok(Self { entries, len, is_signalled, waiters: Waiters::new()? })
    }

    pub fn push(&self, completion: Completion) {
        let mut entries = lock(&self.entries);
        entries.push_back(completion);
        self.len.store(entries.len(), Relaxed);
        drop(entries);
        self.waiters.wake();
    }

    /// Gives up to `most` completions to `deliver`, with their places. They stop at a failure.
    pub fn read(&self, most: usize, mut deliver: impl FnMut(usize, &Completion)) -> Result<usize> {
        if self.len.load(Relaxed) == 0 || most == 0 {
            // Serving a peer takes several steps that complete nothing, and the program may poll seldom.
            self.waiters.drain_until(|| self.len.load(Relaxed) > 0);
            if self.len.load(Relaxed) == 0 {
                return Err(FI_EAGAIN);
            }
        }
        let (mut entries, mut count) = (lock(&self.entries), 0);
        while let Some(next) = entries.pop_front_if(|next| count < most && next.failure.is_none()) {
            deliver(count, &next);
            count += 1;
        }
        self.len.store(entries.len(), Relaxed);
        match entries.front() {
            Some(Completion { failure: Some(_), .. }) if count == 0 => Err(FI_EAVAIL),
            None if count == 0 => Err(FI_EAGAIN),
            _ => Ok(count),
        }
    }

    pub fn read_failure(&self) -> Result<Completion> {
        let mut entries = lock(&self.entries);
        let failed = entries.pop_front_if(|next| next.failure.is_some());
        self.len.store(entries.len(), Relaxed);
        failed.ok_or(FI_EAGAIN)
    }

    /// Waits for a completion or a signal.
    pub fn wait(&self, timeout: Option<Duration>) {
        self.waiters.wait(timeout, || {
            !lock(&self.entries).is_empty() || self.is_signalled.swap(false, SeqCst)
        });
    }

    pub fn signal(&self) {
        self.is_signalled.store(true, SeqCst);
        self.waiters.wake();
    }
}

pub struct Counter {
    successes: AtomicU64,
    failures: AtomicU64,
    pub waiters: Waiters,
}

impl Counter {
    pub fn new() -> Result<Self> {
        Ok(Self { successes: 0.into(), failures: 0.into(), waiters: Waiters::new()? })
    }

    fn value(&self, of_failures: bool) -> &AtomicU64 {
        if of_failures { &self.failures } else { &self.successes }
    }

    pub fn read(&self, of_failures: bool) -> u64 {
        self.waiters.drain_until(|| false);
        self.value(of_failures).load(SeqCst)
    }

    pub fn add(&self, of_failures: bool, amount: u64) {
        self.value(of_failures).fetch_add(amount, SeqCst);
        self.waiters.wake();
    }

    pub fn set(&self, of_failures: bool, value: u64) {
        self.value(of_failures).store(value, SeqCst);
        self.waiters.wake();
    }

    pub fn wait(&self, threshold: u64, timeout: Option<Duration>) -> Result {
        let failures = self.failures.load(SeqCst);
        let is_reached = || self.successes.load(SeqCst) >= threshold;
        match self.waiters.wait(timeout, || is_reached() || self.failures.load(SeqCst) != failures)
        {
            _ if is_reached() => Ok(()),
            true => Err(FI_EAVAIL),
            false => Err(FI_ETIMEDOUT),
        }
    }
}
