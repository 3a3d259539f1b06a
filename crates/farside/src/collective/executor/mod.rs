//! Runs one schedule at a time, over the board and over endpoints. It can stop at any wait, and go
//! on later on another thread.

mod memory;
mod transfers;

use std::sync::Arc;

use memory::{Memory, Private};
use transfers::{Direction, Transfers};

use super::ElementType;
use super::arithmetic::{divide, kernel_for};
use super::board::{Awaited, Board};
use super::call::Buffers;
use super::operator::sealed::Reducer;
use super::patience::{Patience, Stall};
use super::schedule::{Schedule, Step};
use super::state::Facts;
use super::tuning::{KEPT_SCRATCH, STREAMING_TILE};
use crate::error::caught;
use crate::memory::local::sealed::Write;
use crate::memory::shared::Span;
use crate::{Buf, Error, ErrorKind, Result};

const ON_BOARD: &str = "only ranks that share a board get steps on it";

/// A call that has its place in the team's order.
pub(super) struct Task {
    pub call: u64,
    /// Of the team's calls up to this one. It marks all the call's data.
    pub digest: u64,
    pub schedule: Arc<Schedule>,
    /// Valid until the call has ended.
    pub buffers: Buffers<'static>,
    pub element: Option<ElementType>,
    pub unit: usize,
    pub reducer: Reducer,
}

pub(super) struct Executor {
    pub board: Option<Board>,
    transfers: Transfers,
    /// The present call's next step, once it has all that it needs to begin.
    next: Option<usize>,
    stall: Stall,
    scratch: Option<Buf>,
    tile: Tile,
}

#[repr(align(64))]
struct Tile([u8; STREAMING_TILE]);

impl Executor {
    pub fn new(board: Option<Board>) -> Self {
        Self {
            board,
            transfers: Transfers::default(),
            next: None,
            stall: Stall::default(),
            scratch: None,
            tile: Tile([0; STREAMING_TILE]),
        }
    }

    /// False if patience ran out, and then the same task must come next. Otherwise the call has
    /// ended, and nothing uses its buffers any more. It does not unwind.
    pub fn advance(&mut self, facts: &Facts, task: &Task, patience: Patience) -> Result<bool> {
        // A user's operator, handlers and wakers run inside a call. If one panics, unwinding
        // further would free buffers that transfers are still using.
        let outcome = caught(|| self.take_steps(facts, task, patience));
        let outcome = match outcome.unwrap_or_else(|| Err(panicked(facts))) {
            Ok(false) => return Ok(false),
            Ok(true) => {
                if let Some(board) = &mut self.board {
                    board.round += u64::from(task.schedule.rounds);
                }
                facts.ledger.finish(task.call);
                Ok(true)
            }
            Err(error) => {
                let error = caught(|| facts.fail(task.call, error.clone())).unwrap_or(error);
                self.transfers.cancel_all(facts);
                Err(error)
            }
        };
        self.next = None;
        self.transfers.rewind();
        self.scratch.take_if(|scratch| scratch.len() > KEPT_SCRATCH);
        outcome
    }

    fn begin(&mut self, facts: &Facts, task: &Task, patience: Patience) -> Result<bool> {
        facts.admit(task.call)?;
        let needed = task.schedule.scratch;
        if self.scratch.as_ref().map_or(0, |scratch| scratch.len()) < needed {
            self.scratch = None;
            self.scratch = Some(facts.mesh.context().buf(needed)?);
        }
        let is_linked = self.transfers.connect(facts, task, &mut self.stall, patience)?;
        if is_linked && let Some(board) = &mut self.board {
            board.begin(task.schedule.venue);
        }
        Ok(is_linked)
    }

    fn take_steps(&mut self, facts: &Facts, task: &Task, patience: Patience) -> Result<bool> {
        if self.next.is_none() && !self.begin(facts, task, patience)? {
            return Ok(false);
        }
        let Self { board, transfers, next, stall, scratch, tile } = self;
        let next = next.get_or_insert(0);
        let scratch = scratch.as_mut().map_or(Span::EMPTY, Write::span_mut);
        // SAFETY: the scratch is replaced only between calls, when no transfer is in flight.
        let private = Private { buffers: task.buffers, scratch: unsafe { scratch.extend() } };
        let kernel = match (&task.reducer, task.element) {
            (Reducer::BuiltIn(op), Some(element)) => Some(kernel_for(element, *op)),
            _ => None,
        };
        let first = board.as_ref().map_or(0, |board| board.round);
        let absolute = |round: u32| first + u64::from(round);

        while let Some(&step) = task.schedule.steps.get(*next) {
            let memory = Memory { private, board: board.as_ref() };
            let mut awaited = None;
            match step {
                Step::Send { .. } | Step::Recv { .. } => {
                    *next +=
                        transfers.start(facts, task, private, &task.schedule.steps[*next..])?;
                    continue;
                }
                Step::AwaitSends(count) | Step::AwaitRecvs(count) => {
                    let direction = match step {
                        Step::AwaitSends(_) => Direction::Out,
                        _ => Direction::In,
                    };
                    if !transfers.wait(facts, task, direction, count, stall, patience)? {
                        return Ok(false);
                    }
                }
                Step::Copy { to, from, stream } => memory.copy(to, from, stream),
                Step::Weave(count) => {
                    if memory.weave(&task.schedule.steps[*next + 1..][..count]) {
                        *next += count;
                    }
                }
                Step::Reduce { to, left, right, stream } => match (kernel, &task.reducer) {
                    (Some(kernel), _) => {
                        let tile = stream.then(|| Span::of_mut(&mut tile.0));
                        memory.reduce(kernel, to, [left, right], tile);
                    }
                    (None, Reducer::Custom(function)) => {
                        memory.reduce_with(&**function, to, [left, right])
                    }
                    (None, _) => unreachable!("a reduction has an operator"),
                },
                Step::Divide(sums) => {
                    if let Some(element) = task.element {
                        divide(element, memory.target(sums), facts.topology.size());
                    }
                }
                Step::Claim { round, inline } => {
                    awaited = Some(Awaited::Room { round: absolute(round), inline });
                }
                Step::Expect { member, round } => {
                    let (member, round) = (member.into(), absolute(round));
                    awaited = Some(Awaited::Flag { member, round, digest: task.digest });
                }
                Step::Publish { round } => {
                    board.as_mut().expect(ON_BOARD).publish(absolute(round), task.digest)
                }
                Step::Release { rounds } => memory.board().release(absolute(rounds)),
            }
            if let Some((awaited, board)) = awaited.zip(board.as_mut()) {
                let is_ready = match patience {
                    Patience::None => board.is_ready(awaited),
                    _ => board.spin(awaited),
                };
                if !is_ready && !stall.on_board(facts, task.call, board, awaited, patience)? {
                    return Ok(false);
                }
                stall.end();
            }
            *next += 1;
        }
        Ok(true)
    }
}

#[cold]
fn panicked(facts: &Facts) -> Error {
    let text = format!(
        "an operator, handler or waker panicked on rank {} (see its output)",
        facts.ledger.rank
    );
    Error::new(ErrorKind::Cancelled, text)
}
