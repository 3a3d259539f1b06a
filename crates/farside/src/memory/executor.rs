//! Atomics run by an adapter on behalf of the CPU, through a queue pair that is connected to itself.

#![allow(unsafe_code, reason = "has an adapter change a region's words")]

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use farside_verbs::raw::{Piece, Registration, SendChain, SendFlags, WorkCompletion};
use farside_verbs::{self as verbs, CompletionQueue, QueuePair, RemoteAddress};

use super::atomic::{Operator, Update};
use super::registry::{RegisteredPages, register};
use super::shared::SpanMut;
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::route::{Adapter, Route, from_verbs};
use crate::sys::lock;

/// An adapter that has not answered itself in this time never will.
const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub(super) struct Executor {
    pub(super) adapter: Arc<Adapter>,
    // Fields are dropped in this order, so the adapter stops before its memory goes.
    queue: Mutex<(QueuePair, CompletionQueue, SendChain)>,
    target: Registration,
    result: RegisteredPages,
}

impl Executor {
    /// # Safety
    /// `bytes` must stay allocated until the executor has been dropped.
    pub(super) unsafe fn new(
        adapter: &Arc<Adapter>,
        config: &Config,
        bytes: SpanMut<'_>,
    ) -> Result<Self> {
        let route = Route::loopback(adapter, config)?;
        let result = RegisteredPages::new(adapter, 8, verbs::Access::LOCAL_WRITE)?;
        // SAFETY: the bytes outlive the registration, and are only ever reached through spans.
        let target = unsafe {
            register(adapter, bytes.readable(), bytes.address(), verbs::Access::REMOTE_ATOMIC)
        }?;
        let completions = adapter.device.completion_queue(2).map_err(from_verbs)?;
        let pair = adapter
            .domain
            .queue_pair(&completions)
            .sends(1)
            .receives(1)
            .port(route.port())
            .build()
            .map_err(from_verbs)?;
        route.connect(&pair, 0, pair.number(), 0)?;
        let queue = Mutex::new((pair, completions, SendChain::with_capacity(1)));
        Ok(Self { adapter: adapter.clone(), queue, target, result })
    }

    /// Changes the aligned word at `offset`, and returns its old value.
    pub(super) fn run(&self, offset: usize, update: Update) -> Result<u64> {
        if update.wide && update.operator == Operator::Add {
            return self.issue(offset, update.operand, None);
        }
        // An adapter has only 64-bit words, so a narrow one is changed as a half of the word around it.
        let is_high = !update.wide && (offset % 8 == 4) == cfg!(target_endian = "little");
        let (shift, mask) =
            (if is_high { 32 } else { 0 }, if update.wide { u64::MAX } else { u32::MAX.into() });
        let mut word = self.issue(offset & !7, 0, None)?;
        loop {
            let old = word >> shift & mask;
            let new = word & !(mask << shift) | (update.applied_to(old) & mask) << shift;
            match self.issue(offset & !7, new, Some(word))? {
                seen if seen == word => return Ok(old),
                seen => word = seen,
            }
        }
    }

    /// Adds `operand`, or with `expected` swaps it in.
    fn issue(&self, offset: usize, operand: u64, expected: Option<u64>) -> Result<u64> {
        let (pair, completions, chain) = &mut *lock(&self.queue);
        let start = self.target.remote_address();
        let word = RemoteAddress { address: start.address + offset as u64, ..start };
        let result =
            Piece { address: self.result.span().address(), len: 8, key: self.result.local_key() };
        chain.clear();
        match expected {
            Some(expected) => {
                chain.compare_swap(0, result, word, expected, operand, SendFlags::SIGNALED)
            }
            None => chain.fetch_add(0, result, word, operand, SendFlags::SIGNALED),
        }
        // SAFETY: the result's page outlives the queue pair, and no reference covers it.
        unsafe { pair.post_raw(chain) }.map_err(|failure| from_verbs(failure.into()))?;
        let (mut completion, start) = ([WorkCompletion::default()], Instant::now());
        while completions.poll_raw(&mut completion).map_err(from_verbs)? == 0 {
            if start.elapsed() > TIMEOUT {
                // A late answer must not pass for the next request's.
                _ = pair.move_to_error();
                let text = format!(
                    "{} did not answer its own atomic within {TIMEOUT:?} (run \"farside doctor\")",
                    self.adapter.name
                );
                return Err(Error::new(ErrorKind::TimedOut, text));
            }
            std::thread::yield_now();
        }
        completion[0].check().map_err(from_verbs)?;
        Ok(self.result.span().read().unwrap_or_default())
    }
}
