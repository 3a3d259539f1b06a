//! The connections, sends and receives of the present call.
//!
//! Their tag is the digest of the team's calls, so a message matches only if both ranks have made
//! the same calls all along. Between two ranks, a call's messages match in order.

use std::collections::VecDeque;
use std::time::Instant;

use super::{Blocked, Call, Private};
use crate::collective::group::Connecting;
use crate::collective::queue::Communicator;
use crate::collective::schedule::Step;
use crate::endpoint::Endpoint;
use crate::engine::Engine;
use crate::engine::operations::OperationId;
use crate::error::{Error, ErrorKind, Result};
use crate::lend::without_unwinding;
use crate::message::Tag;
use crate::protocol::matching::COLLECTIVE_SPACE;
use crate::worker::Shared;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Direction {
    Out,
    In,
}

/// A rank that is in the way.
pub(super) enum Wait {
    On(usize, Blocked),
    /// Its connection has ended or could not be made, with this cause.
    Broken(usize, Error),
}

#[derive(Default)]
pub(in crate::collective) struct Transfers {
    /// By rank in the team; as long as the highest that has been needed.
    endpoints: Vec<Option<Endpoint<Shared>>>,
    /// The ranks that are being dialled.
    dials: Vec<(usize, OperationId)>,
    /// By [`Direction`].
    queues: [Queue; 2],
    broken: Option<(usize, Error)>,
}

#[derive(Default)]
struct Queue {
    started: usize,
    /// Those that have an operation, oldest first.
    flights: VecDeque<Flight>,
}

#[derive(Clone, Copy)]
struct Flight {
    /// How many of the call's transfers in this direction came before it.
    number: usize,
    operation: OperationId,
    rank: usize,
    len: usize,
}

impl Transfers {
    /// Whether the engine has none of the call's memory.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.queues.iter().all(|queue| queue.flights.is_empty())
    }

    /// Dials all `peers` that have no endpoint yet, at once.
    pub(super) fn dial(&mut self, comm: &Communicator, peers: &[usize]) -> Result<()> {
        if let Some(&last) = peers.last().filter(|last| **last >= self.endpoints.len()) {
            self.endpoints.resize(last + 1, None);
        }
        peers.iter().try_for_each(|&rank| self.reach(comm, rank))
    }

    fn reach(&mut self, comm: &Communicator, rank: usize) -> Result<()> {
        if self.endpoints[rank].is_none() {
            match comm.group.connect(rank)? {
                Connecting::Done(endpoint) => self.endpoints[rank] = Some(endpoint),
                Connecting::Awaits(operation) => self.dials.push((rank, operation)),
            }
        }
        Ok(())
    }

    /// `None` once every peer has its endpoint, and none has failed.
    #[inline]
    pub(super) fn connect(&mut self, comm: &Communicator) -> Result<Option<Wait>> {
        while let (Some(&(rank, operation)), None) = (self.dials.last(), &self.broken) {
            let Some(outcome) = comm.worker.0.enter()?.take(operation) else {
                return Ok(Some(Wait::On(rank, Blocked::Operation(operation))));
            };
            self.dials.pop();
            match outcome {
                Ok(_) => self.reach(comm, rank)?,
                Err(error) => self.broken = Some((rank, error)),
            }
        }
        Ok(self.broken.clone().map(|(rank, cause)| Wait::Broken(rank, cause)))
    }

    /// Starts the transfers that `steps` begins with, as one chain, and says how many they are.
    pub(super) fn start(
        &mut self,
        comm: &Communicator,
        call: &Call,
        memory: Private,
        steps: &[Step],
    ) -> Result<usize> {
        let mut engine = comm.worker.0.enter()?;
        // The engine keeps each span until its operation is done, so none may go unrecorded.
        Ok(without_unwinding(|| {
            engine.begin_gathering();
            let begin = |step: &&Step| self.begin(&mut engine, call, memory, **step);
            let count = steps.iter().take_while(begin).count();
            engine.end_gathering();
            count
        }))
    }

    /// False if the step is no transfer.
    #[inline]
    fn begin(&mut self, engine: &mut Engine, call: &Call, memory: Private, step: Step) -> bool {
        let id =
            |rank: usize| self.endpoints[rank].as_ref().expect("peers are connected first").0.id;
        let (direction, rank, len, started) = match step {
            Step::Send { rank, from } => {
                let started =
                    engine.send(id(rank), COLLECTIVE_SPACE, call.digest, memory.source(from));
                (Direction::Out, rank, from.len, started)
            }
            Step::Recv { rank, to } => {
                let pattern = Tag::from(call.digest).pattern(COLLECTIVE_SPACE, id(rank));
                (Direction::In, rank, to.len, engine.receive(pattern, memory.target(to)).map(Some))
            }
            _ => return false,
        };
        let queue = &mut self.queues[direction as usize];
        if let Some(operation) =
            started.unwrap_or_else(|error| Some(engine.done_operation(Err(error))))
        {
            queue.flights.push_back(Flight { number: queue.started, operation, rank, len });
        }
        queue.started += 1;
        true
    }

    /// Takes the outcomes of the call's first `count` transfers in one direction. `None` once it has all.
    pub(super) fn collect(
        &mut self,
        comm: &Communicator,
        call: &Call,
        direction: Direction,
        count: usize,
    ) -> Result<Option<Wait>> {
        let flights = &mut self.queues[direction as usize].flights;
        let is_wanted = |flight: &Flight| flight.number < count;
        if !flights.front().is_some_and(is_wanted) {
            return Ok(None);
        }
        let mut engine = comm.worker.0.enter()?;
        while let Some(Flight { operation, rank, len, .. }) =
            flights.front().copied().filter(is_wanted)
        {
            let Some(outcome) = engine.take(operation) else {
                return Ok(Some(Wait::On(rank, Blocked::Operation(operation))));
            };
            flights.pop_front();
            match (direction, outcome) {
                (Direction::Out, Ok(_)) => {}
                (Direction::In, Ok(done)) => {
                    call.check_length(comm, rank, done.value as usize, len)?
                }
                (Direction::In, Err(error)) if error.kind() == ErrorKind::Truncated => {
                    call.check_length(comm, rank, usize::MAX, len)?
                }
                (_, Err(error)) => {
                    self.broken = Some((rank, error.clone()));
                    return Ok(Some(Wait::Broken(rank, error)));
                }
            }
        }
        Ok(None)
    }

    /// Has every transfer end. Endpoints are shared with other teams, so one is given up only if its
    /// bytes stand still.
    #[cold]
    pub(super) fn cancel_all(&mut self, comm: &Communicator) {
        let (Ok(mut engine), now) = (comm.worker.0.enter(), Instant::now()) else { return };
        self.dials.drain(..).for_each(|(_, operation)| engine.detach(operation, None));
        for flight in self.queues.iter().flat_map(|queue| &queue.flights) {
            engine.set_deadline(flight.operation, now);
        }
    }

    /// Throws away the outcomes of cancelled transfers. Returns one that has not ended yet.
    #[inline]
    pub(super) fn drain(&mut self, comm: &Communicator) -> Option<OperationId> {
        for queue in &mut self.queues {
            while let Some(&Flight { operation, .. }) = queue.flights.front() {
                if comm
                    .worker
                    .0
                    .enter()
                    .ok()
                    .and_then(|mut engine| engine.take(operation))
                    .is_none()
                {
                    return Some(operation);
                }
                queue.flights.pop_front();
            }
        }
        None
    }

    /// Makes ready for the next call.
    #[inline]
    pub(super) fn rewind(&mut self) {
        self.queues.iter_mut().for_each(|queue| queue.started = 0);
        self.broken = None;
    }
}
