//! Runs one call at a time, over the segment and over endpoints. It never waits: it says what
//! it is blocked on, and goes on from there later, on any thread.

mod memory;
mod transfers;

use std::sync::Arc;
use std::time::Instant;

use memory::{Memory, Private};
pub(super) use transfers::Transfers;
use transfers::{Direction, Wait};

use super::arithmetic::{combine_located, divide, kernel_for};
use super::call::Buffers;
use super::direct::{Exchange, Lists, Patience, Round, Short, Stage, Stop};
use super::element::ElementType;
use super::group::Stall;
use super::history::mismatch;
use super::lend::Scratch;
use super::operator::sealed::Reducer;
use super::position::Position;
use super::queue::Communicator;
use super::schedule::{Schedule, Step};
use super::segment::{Awaited, Segment};
use super::shape::{Counts, Displacements};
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
    /// Valid until the call has ended.
    pub buffers: Buffers<'static>,
    pub unit: usize,
    pub work: Work,
}

pub(super) enum Work {
    Direct { short: Short, counts: Option<Arc<Counts>>, displacements: Option<Arc<Displacements>> },
    Scheduled { schedule: Arc<Schedule>, element: Option<ElementType>, reducer: Reducer },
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
    round: u64,
    stores: StorePolicy,
    /// How far the present call has come on the direct path, or in its exchange.
    pub stage: Stage,
    exchange: Exchange,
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

const HAS_SEGMENT: &str = "only ranks that share a segment get work on it";

#[repr(align(64))]
struct Tile([u8; STREAMING_TILE]);

impl Executor {
    /// Takes a direct call from `stage` as far as it goes. Nothing in there fails, and no code of the user's runs.
    #[inline(always)]
    pub fn advance_direct(
        &mut self,
        (comm, segment): (&Communicator, &Segment),
        (short, lists, digest): (Short, Option<Lists>, u64),
        buffers: Buffers,
        stage: &mut Stage,
        (patience, end): (Patience, Option<Instant>),
    ) -> Result<(), Stop> {
        let stores = &self.stores;
        let first = Round { comm, segment, stores, round: self.round, digest, patience, end };
        self.round += first.advance(short, lists, buffers, stage, &mut self.exchange)?;
        Ok(())
    }

    /// Advances `call`, which is the oldest in the queue, if it is direct and sound. True if it has ended.
    #[inline(always)]
    pub fn try_direct(&mut self, comm: &Communicator, call: &Call, patience: Patience) -> bool {
        let has_ended = comm.log.allows(call.number)
            && self.resume_direct(comm, call, patience, None).is_some_and(|went| went.is_ok());
        if has_ended {
            comm.log.finish(call.number);
            (self.has_begun, self.stage, self.moves) = (false, 0, self.moves + 1);
        }
        has_ended
    }

    /// `None` if `call` has a schedule.
    #[inline(always)]
    fn resume_direct(
        &mut self,
        comm: &Communicator,
        call: &Call,
        patience: Patience,
        end: Option<Instant>,
    ) -> Option<Result<(), Stop>> {
        let (Work::Direct { short, counts, displacements }, Some(segment)) =
            (&call.work, &comm.segment)
        else {
            return None;
        };
        let (displacements, unit) = (displacements.as_deref(), call.unit);
        let lists = counts.as_deref().map(|counts| Lists { counts, displacements, unit });
        let (direct, mut stage) = ((*short, lists, call.digest), self.stage);
        let went =
            self.advance_direct((comm, segment), direct, call.buffers, &mut stage, (patience, end));
        self.reach(stage);
        Some(went)
    }

    #[inline(always)]
    fn reach(&mut self, stage: Stage) {
        self.moves += (stage - self.stage) as u64;
        self.stage = stage;
    }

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
            comm.log.finish(call.number);
        }
        (self.has_begun, self.stage, self.moves) = (false, 0, self.moves + 1);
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
        if !self.has_begun && self.stage == 0 {
            comm.admit(call.number)?;
        }
        let patience = Patience::Looks(turn.looks);
        let Work::Scheduled { schedule, element, reducer } = &call.work else {
            let went = self.resume_direct(comm, call, patience, turn.end).expect(HAS_SEGMENT);
            return went.map_or_else(|stop| self.stop_at(comm, call, stop), |()| Ok(None));
        };
        if !self.has_begun {
            self.scratch.reserve(comm.worker.context(), schedule.scratch, &self.transfers)?;
            self.transfers.dial(comm, &schedule.peers)?;
            self.has_begun = true;
        }
        if let Some(wait) = self.transfers.connect(comm)? {
            return self.stall_on(comm, call, wait);
        }
        let private = Private { buffers: call.buffers, scratch: self.scratch.span() };
        let segment = comm.segment.as_ref();
        while let Some(step) = self.position.step(schedule) {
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
                    match (reducer, *element) {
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
                    if let Some(element) = *element {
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
                Step::Exchange { input, output } => {
                    let (segment, stores) = (memory.segment(), &self.stores);
                    let (round, digest, end) = (self.round, call.digest, turn.end);
                    let first = Round { comm, segment, stores, round, digest, patience, end };
                    let (input, output) = (private.source(input), private.target(output));
                    let mut stage = self.stage;
                    if stage == 0 {
                        self.exchange.begin(schedule.pairs.iter().copied());
                    }
                    let went = self.exchange.advance(&first, input, output, &mut stage);
                    self.reach(stage);
                    match went {
                        Ok(rounds) => self.round += rounds,
                        Err(stop) => return self.stop_at(comm, call, stop),
                    }
                }
                Step::Repeat { .. } => unreachable!("a position unrolls loops"),
            }
            if let Some(awaited) =
                awaited.filter(|it| !segment.expect(HAS_SEGMENT).spin(*it, turn.looks))
            {
                return self.stop_at(comm, call, Stop::Late(awaited));
            }
            self.position.advance(taken);
            self.moves += 1;
            if may_pause && turn.end.is_some_and(|end| Instant::now() >= end) {
                return Ok(Some(Blocked::Turn));
            }
        }
        self.round += self.position.rounds(schedule);
        Ok(None)
    }

    fn stop_at(&mut self, comm: &Communicator, call: &Call, stop: Stop) -> Result<Option<Blocked>> {
        let neighbours = comm.topology.neighbours(comm.rank);
        match stop {
            Stop::Late(awaited) => {
                let member = comm.segment.as_ref().expect(HAS_SEGMENT).straggler(awaited);
                self.stall_on(comm, call, Wait::On(neighbours[member], Blocked::Slot(awaited)))
            }
            Stop::Turn => Ok(Some(Blocked::Turn)),
            Stop::Differs { member, sent, expected } => {
                Err(call.differs(comm, neighbours[member], sent, expected))
            }
        }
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
        if sent == expected { Ok(()) } else { Err(self.differs(comm, sender, sent, expected)) }
    }

    #[cold]
    fn differs(&self, comm: &Communicator, sender: usize, sent: usize, expected: usize) -> Error {
        let (number, me, count) = (self.number + 1, comm.rank, expected / self.unit);
        let sent = if sent > expected {
            format!("more than {count}")
        } else {
            (sent / self.unit).to_string()
        };
        mismatch(format!(
            "ranks disagree in call {number}: rank {sender} sends {sent} elements, but rank {me} expects {count}"
        ))
    }
}
