//! Atomics run by an adapter on behalf of the CPU, through a queue pair that is connected to itself.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use farside_verbs::{Buffer, CompletionQueue, QueuePair, RemoteAddress, Work};

use super::atomic::{Operator, Update};
use super::owned::Pinned;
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
    /// With the buffer for results, unless a request has kept it.
    queue: Mutex<(QueuePair, CompletionQueue, Option<Buffer>)>,
    target: Pinned,
}

impl Executor {
    pub(super) fn new(adapter: &Arc<Adapter>, config: &Config, target: Pinned) -> Result<Self> {
        let route = Route::loopback(adapter, config)?;
        let result = adapter.domain.buffer(8).map_err(from_verbs)?;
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
        let queue = Mutex::new((pair, completions, Some(result)));
        Ok(Self { adapter: adapter.clone(), queue, target })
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
        let (pair, completions, spare) = &mut *lock(&self.queue);
        let silent = || {
            let text = format!(
                "{} did not answer its own atomic within {TIMEOUT:?} (run \"farside doctor\")",
                self.adapter.name
            );
            Error::new(ErrorKind::TimedOut, text)
        };
        // After a silence there is no buffer, so a late answer cannot pass for another request's.
        let (result, start) = (spare.take().ok_or_else(silent)?, self.target.remote_address());
        let word = RemoteAddress { address: start.address + offset as u64, ..start };
        let work = match expected {
            Some(expected) => Work::compare_swap(result, word, expected, operand),
            None => Work::fetch_add(result, word, operand),
        };
        if let Err(mut refused) = pair.post(work) {
            *spare = refused.buffers.pop();
            return Err(from_verbs(refused.error));
        }
        let completion = completions.wait(TIMEOUT).map_err(|error| {
            _ = pair.move_to_error();
            if error.kind() == farside_verbs::ErrorKind::TimedOut {
                silent()
            } else {
                from_verbs(error)
            }
        })?;
        let old = completion.check().map(|()| completion.fetched().unwrap_or_default());
        *spare = Some(completion.into_buffer());
        old.map_err(from_verbs)
    }
}
