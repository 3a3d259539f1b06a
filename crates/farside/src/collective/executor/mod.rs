//! Runs one schedule at a time, over the segment and over endpoints. It never waits: it says what
//! it is blocked on, and goes on from there later, on any thread.

mod memory;
mod transfers;

use std::sync::Arc;
use std::time::Instant;

use memory::{Memory, Private};
pub(super) use transfers::Transfers;
use transfers::{Direction, Wait};
use zerocopy::IntoBytes;

use super::arithmetic::{combine_located, divide, kernel_for};
use super::call::Buffers;
use super::element::ElementType;
use super::group::Stall;
use super::history::mismatch;
use super::lend::Scratch;
use super::operator::sealed::Reducer;
use super::position::Position;
use super::queue::Communicator;
use super::schedule::{Announcement, Schedule, Step};
use super::segment::Awaited;
use super::tuning::{LONGEST_SLEEP, STREAMING_TILE};
use crate::engine::operations::OperationId;
use crate::error::{Error, ErrorKind, Result, caught};
use crate::memory::shared::Span;
use crate::memory::store_policy::StorePolicy;

/// A call that has its place in the team's order.
pub(super) struct Call {
    pub number: u64,
    /// Of the team's calls up to this one. It marks all the call's data.
    pub digest: u64,
    pub schedule: Arc<Schedule>,
    /// Valid until the call has ended.
    pub buffers: Buffers<'static>,
    pub element: Option<ElementType>,
    pub unit: usize,
    pub reducer: Reducer,
}

/// Why a call cannot go on now.
#[derive(Clone, Copy)]
pub(super) enum Blocked {
    Slot(Awaited),
    Operation(OperationId),
    /// A connection has ended. The cause may lie with a third rank, and news of that may be on its way.
    News,
    /// It could go on, but its turn is over.
    Turn,
}

/// How long one advance may take.
#[derive(Clone, Copy)]
pub(super) struct Turn {
    /// How often to look at a slot before giving up.
    pub looks: u32,
    pub end: Option<Instant>,
}

#[derive(Default)]
pub(super) struct Executor {
    /// The segment's first round of the present call.
    pub round: u64,
    pub stores: StorePolicy,
    /// Counts the steps taken and the calls ended.
    pub moves: u64,
    has_begun: bool,
    position: Position,
    transfers: Transfers,
    /// With `moves` as it was when the wait began.
    stall: Option<(u64, Stall)>,
    /// What the present call ends with, once its transfers have.
    failure: Option<Error>,
    scratch: Scratch,
}

#[repr(align(64))]
struct Tile([u8; STREAMING_TILE]);

impl Executor {
    /// If it is blocked, the same call must come next. Otherwise the call has ended with this
    /// outcome, and nothing uses its buffers any more. It does not unwind.
    pub fn advance(
        &mut self,
        comm: &Communicator,
        call: &Call,
        turn: Turn,
    ) -> Result<Result<()>, Blocked> {
        if self.failure.is_none() {
            // A user's operator runs inside a call. If it panics, unwinding further would free
            // buffers that transfers are still using.
            let error = match caught(|| self.take_steps(comm, call, turn)) {
                Some(Ok(Some(blocked))) => return Err(blocked),
                Some(Ok(None)) if self.transfers.is_idle() => None,
                Some(Ok(None)) => Some(Error::new(
                    ErrorKind::System,
                    "a schedule ended with transfers in flight (this is a bug in farside)",
                )),
                Some(Err(error)) => Some(error),
                None => Some(comm.panicked()),
            };
            if let Some(error) = error {
                let told = caught(|| comm.group.fail(call.number, error.clone()));
                self.failure = Some(told.unwrap_or(error));
                self.transfers.cancel_all(comm);
            }
        }
        if let Some(operation) = self.transfers.drain(comm) {
            return Err(Blocked::Operation(operation));
        }
        if self.failure.is_none() {
            self.round += self.position.rounds(&call.schedule);
            comm.log.finish(call.number);
        }
        (self.has_begun, self.moves) = (false, self.moves + 1);
        self.position.rewind();
        self.transfers.rewind();
        self.scratch.trim(&self.transfers);
        Ok(self.failure.take().map_or(Ok(()), Err))
    }

    /// `None` once all steps are taken.
    fn take_steps(
        &mut self,
        comm: &Communicator,
        call: &Call,
        turn: Turn,
    ) -> Result<Option<Blocked>> {
        if !self.has_begun {
            comm.admit(call.number)?;
            self.scratch.reserve(comm.worker.context(), call.schedule.scratch, &self.transfers)?;
            self.transfers.dial(comm, call)?;
            self.has_begun = true;
        }
        if let Some(wait) = self.transfers.connect(comm)? {
            return self.stall_on(comm, call, wait);
        }
        let private = Private { buffers: call.buffers, scratch: self.scratch.span() };
        let (segment, schedule) = (comm.segment.as_ref(), &*call.schedule);
        let me = segment.map_or(0, |segment| segment.me);
        while let Some(step) = self.position.step(schedule, me) {
            let memory = Memory { private, segment, stores: &self.stores, first: self.round };
            let (mut taken, mut awaited, mut may_pause) = (1, None, false);
            match step {
                Step::Send { .. } | Step::Recv { .. } => {
                    taken =
                        self.transfers.start(comm, call, private, self.position.rest(schedule))?;
                }
                Step::AwaitSends(count) | Step::AwaitRecvs(count) => {
                    let is_out = matches!(step, Step::AwaitSends(_));
                    let direction = if is_out { Direction::Out } else { Direction::In };
                    if let Some(wait) = self.transfers.collect(comm, call, direction, count)? {
                        return self.stall_on(comm, call, wait);
                    }
                    may_pause = true;
                }
                Step::Copy { to, from, stream } => memory.copy(to, from, stream),
                Step::Interleave(count) => {
                    if memory.interleave(count, |ahead| self.position.copy_ahead(schedule, ahead)) {
                        taken += count;
                    }
                }
                Step::Reduce { to, left, right, stream } => {
                    let (to, left, right) =
                        (memory.target(to), memory.source(left), memory.source(right));
                    match (&call.reducer, call.element) {
                        (Reducer::BuiltIn(op), Some(element)) if stream => {
                            let mut tile = Tile([0; STREAMING_TILE]);
                            kernel_for(element, *op).combine_streaming(
                                to,
                                left,
                                right,
                                Span::of_mut(&mut tile.0),
                            );
                        }
                        (Reducer::BuiltIn(op), Some(element)) => {
                            kernel_for(element, *op).combine(to, left, right)
                        }
                        (Reducer::Located(op, element), _) => {
                            combine_located(*element, *op, to, left, right)
                        }
                        (Reducer::Custom(function), _) => function.combine(to, left, right),
                        _ => unreachable!("a reduction has an operator"),
                    }
                }
                Step::Divide(sums) => {
                    if let Some(element) = call.element {
                        divide(element, memory.target(sums), comm.topology.size());
                    }
                }
                Step::Claim { round, inline } => {
                    awaited = Some(Awaited::Room { round: memory.round(round), inline });
                }
                Step::Expect { member, round } => {
                    let (member, round) = (member.into(), memory.round(round));
                    awaited = Some(Awaited::Flag { member, round, digest: call.digest });
                }
                Step::Publish { round } => {
                    memory.segment().publish(memory.round(round), call.digest)
                }
                Step::Release { rounds } => {
                    memory.segment().release(memory.round(rounds));
                    may_pause = true;
                }
                Step::Announce { to, block } => {
                    memory.target(to).copy_from(Span::of(block.as_bytes()))
                }
                Step::Verify { member, rank, from, len } => {
                    let block: Announcement = memory.source(from).read().unwrap_or_default();
                    call.check_length(comm, rank, block[1] as usize, len)?;
                    self.position.learn(member, block);
                }
                Step::Repeat { .. }
                | Step::Pack { .. }
                | Step::ExpectPart { .. }
                | Step::Unpack { .. } => {
                    unreachable!("a position turns these into other steps")
                }
            }
            if let Some(awaited) = awaited.filter(|it| !memory.segment().spin(*it, turn.looks)) {
                let rank = comm.topology.neighbours(comm.rank)[memory.segment().straggler(awaited)];
                return self.stall_on(comm, call, Wait::On(rank, Blocked::Slot(awaited)));
            }
            self.position.advance(taken);
            self.moves += 1;
            if may_pause && turn.end.is_some_and(|end| Instant::now() >= end) {
                return Ok(Some(Blocked::Turn));
            }
        }
        Ok(None)
    }

    /// Now and then, asks the team whether the wait would never end.
    fn stall_on(
        &mut self,
        comm: &Communicator,
        call: &Call,
        wait: Wait,
    ) -> Result<Option<Blocked>> {
        comm.admit(call.number)?;
        self.stall.take_if(|(moves, _)| *moves != self.moves);
        let (_, stall) = self.stall.get_or_insert_with(|| (self.moves, Stall::new()));
        let (rank, blocked) = match wait {
            Wait::On(rank, blocked) => (rank, blocked),
            Wait::Broken(rank, cause) => {
                if stall.broken.as_ref().is_none_or(|(known, ..)| *known != rank) {
                    stall.broken = Some((rank, cause, Instant::now()));
                }
                (rank, Blocked::News)
            }
        };
        comm.log.note_wait(call.number, rank);
        if stall.reviewed.elapsed() >= LONGEST_SLEEP {
            stall.reviewed = Instant::now();
            comm.group.review(stall, call.number, rank)?;
        }
        Ok(Some(blocked))
    }
}

impl Call {
    /// Only in an alltoallv can ranks agree on the call and differ on a length.
    #[inline]
    fn check_length(
        &self,
        comm: &Communicator,
        sender: usize,
        sent: usize,
        expected: usize,
    ) -> Result<()> {
        if sent == expected {
            return Ok(());
        }
        let (number, me, count) = (self.number + 1, comm.rank, expected / self.unit);
        let sent = if sent > expected {
            format!("more than {count}")
        } else {
            (sent / self.unit).to_string()
        };
        Err(mismatch(format!(
            "ranks disagree in call {number}: rank {sender} sends {sent} elements, but rank {me} expects {count}"
        )))
    }
}
