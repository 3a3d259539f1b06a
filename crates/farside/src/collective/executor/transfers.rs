//! The sends and receives of the present call.
//!
//! Their tag is the digest of the team's calls, so a message matches only if both ranks have made
//! the same calls all along. Between two ranks, a call's messages match in order.

use std::collections::VecDeque;
use std::time::Instant;

use super::{Private, Task};
use crate::collective::ledger::mismatch;
use crate::collective::mesh::DATA_SPACE;
use crate::collective::patience::{Patience, Stall};
use crate::collective::schedule::Step;
use crate::collective::state::Facts;
use crate::collective::tuning::NAP;
use crate::engine::Engine;
use crate::engine::operations::OperationId;
use crate::error::caught;
use crate::lend::without_unwinding;
use crate::worker::wait::{Pace, poll_until};
use crate::{Endpoint, Error, ErrorKind, Result, Shared, Tag};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Direction {
    Out,
    In,
}

#[derive(Default)]
pub(super) struct Transfers {
    /// By rank in the team; as long as the highest that has been needed.
    endpoints: Vec<Option<Endpoint<Shared>>>,
    /// By [`Direction`].
    queues: [Queue; 2],
}

#[derive(Default)]
struct Queue {
    started: usize,
    /// Those that have a slot, oldest first.
    flights: VecDeque<Flight>,
}

#[derive(Clone, Copy)]
struct Flight {
    /// How many of the call's transfers in this direction came before it.
    number: usize,
    slot: OperationId,
    rank: usize,
    len: usize,
}

/// Why a transfer failed.
enum Fault {
    /// Its endpoint ended. The cause may lie with a third rank, and news of that may be on its way.
    Link(usize, Error),
    Call(Error),
}

impl Transfers {
    /// Gets an endpoint to each of the call's peers. False if patience ran out.
    pub fn connect(
        &mut self,
        facts: &Facts,
        task: &Task,
        stall: &mut Stall,
        patience: Patience,
    ) -> Result<bool> {
        let (peers, members) = (&task.schedule.peers, &facts.ledger.members);
        if let Some(&last) = peers.last().filter(|last| **last >= self.endpoints.len()) {
            self.endpoints.resize(last + 1, None);
        }
        for &rank in peers {
            if self.endpoints[rank].is_none() {
                self.endpoints[rank] = facts.mesh.dial(members[rank]);
            }
        }
        for &rank in peers {
            let endpoint = &mut self.endpoints[rank];
            let is_linked = endpoint.is_some();
            let attempt = |stretch| {
                *endpoint = facts.mesh.await_endpoint(members[rank], stretch);
                endpoint.as_ref().map(|_| ()).ok_or(rank)
            };
            if !is_linked && !stall.wait(facts, task.call, patience, attempt)? {
                return Ok(false);
            }
        }
        stall.end();
        Ok(true)
    }

    /// Starts the transfers that `steps` begins with, as one chain, and says how many they are.
    pub fn start(
        &mut self,
        facts: &Facts,
        task: &Task,
        memory: Private,
        steps: &[Step],
    ) -> Result<usize> {
        let mut engine = facts.mesh.worker().0.enter()?;
        // The engine keeps each span until its slot is done, so none may go unrecorded.
        Ok(without_unwinding(|| {
            engine.begin_gathering();
            let begin = |step: &&Step| self.begin(&mut engine, task, memory, **step);
            let count = steps.iter().take_while(begin).count();
            engine.end_gathering();
            count
        }))
    }

    /// False if the step is no transfer.
    #[inline]
    fn begin(&mut self, engine: &mut Engine, task: &Task, memory: Private, step: Step) -> bool {
        let id =
            |rank: usize| self.endpoints[rank].as_ref().expect("peers are connected first").0.id;
        let (direction, rank, len, started) = match step {
            Step::Send { rank, from } => {
                let started = engine.send(id(rank), DATA_SPACE, task.digest, memory.source(from));
                (Direction::Out, rank, from.len, started)
            }
            Step::Recv { rank, to } => {
                let pattern = Tag::from(task.digest).pattern(DATA_SPACE, id(rank));
                (Direction::In, rank, to.len, engine.receive(pattern, memory.target(to)).map(Some))
            }
            _ => return false,
        };
        let queue = &mut self.queues[direction as usize];
        if let Some(slot) = started.unwrap_or_else(|error| Some(engine.done_operation(Err(error))))
        {
            queue.flights.push_back(Flight { number: queue.started, slot, rank, len });
        }
        queue.started += 1;
        true
    }

    /// Waits for the call's first `count` transfers in one direction. False if patience ran out.
    pub fn wait(
        &mut self,
        facts: &Facts,
        task: &Task,
        direction: Direction,
        count: usize,
        stall: &mut Stall,
        patience: Patience,
    ) -> Result<bool> {
        let queue = &mut self.queues[direction as usize];
        if queue.oldest(count).is_none() && stall.broken().is_none() {
            return Ok(true);
        }
        let mut pace = Pace::until(None);
        let mut attempt = |deadline| {
            let Some(Flight { mut rank, .. }) = queue.oldest(count) else { return Ok(Ok(())) };
            pace.postpone(deadline);
            let look = |engine: &mut Engine| {
                while let Some(flight) = queue.oldest(count) {
                    rank = flight.rank;
                    let outcome = engine.take(flight.slot)?;
                    queue.flights.pop_front();
                    let len = outcome.map(|done| done.value as usize);
                    if let Err(fault) = flight.check(facts, task, direction, len) {
                        return Some(Err(fault));
                    }
                }
                Some(Ok(()))
            };
            let home = &facts.mesh.worker().0;
            match poll_until::<Shared, _>(home, &mut pace, true, look) {
                Ok(Some(outcome)) => outcome.map(Ok),
                Ok(None) => Ok(Err(rank)),
                Err(error) => Err(Fault::Call(error)),
            }
        };
        loop {
            let stretch = patience.next(NAP);
            let rank = match stall.broken() {
                Some(rank) => {
                    std::thread::sleep(stretch.unwrap_or_default());
                    rank
                }
                None => match attempt(Instant::now() + stretch.unwrap_or_default()) {
                    Ok(Ok(())) => break,
                    Ok(Err(rank)) => rank,
                    Err(Fault::Link(rank, error)) => stall.break_off(rank, error),
                    Err(Fault::Call(error)) => return Err(error),
                },
            };
            if stretch.is_none() {
                return Ok(false);
            }
            stall.review(facts, task.call, rank)?;
        }
        stall.end();
        Ok(true)
    }

    /// Ends every transfer. Endpoints are shared with other teams, so one is given up only if its
    /// bytes stand still.
    #[cold]
    pub fn cancel_all(&mut self, facts: &Facts) {
        let home = &facts.mesh.worker().0;
        let mut slots: Vec<_> = self
            .queues
            .iter_mut()
            .flat_map(|queue| queue.flights.drain(..))
            .map(|flight| flight.slot)
            .collect();
        while !slots.is_empty() {
            let ending = || {
                let (mut engine, now) = (home.enter()?, Instant::now());
                slots.iter().for_each(|slot| engine.set_deadline(*slot, now));
                drop(engine);
                poll_until::<Shared, _>(home, &mut Pace::until(None), true, |engine| {
                    slots.retain(|slot| engine.take(*slot).is_none());
                    slots.is_empty().then_some(())
                })
            };
            // Entering fails only in a forked child, where nothing advances a transfer.
            if caught(ending).is_some() {
                break;
            }
        }
    }

    /// Makes ready for the next call.
    #[inline]
    pub fn rewind(&mut self) {
        self.queues.iter_mut().for_each(|queue| queue.started = 0);
    }
}

impl Queue {
    /// The oldest that is in flight among the call's first `count`.
    #[inline]
    fn oldest(&self, count: usize) -> Option<Flight> {
        self.flights.front().copied().filter(|flight| flight.number < count)
    }
}

impl Flight {
    /// Only in an alltoallv can ranks agree on the call and differ on a length.
    #[inline]
    fn check(
        self,
        facts: &Facts,
        task: &Task,
        direction: Direction,
        len: Result<usize>,
    ) -> Result<(), Fault> {
        let expected = self.len / task.unit;
        let sent = match (direction, len) {
            (Direction::In, Ok(len)) if len != self.len => (len / task.unit).to_string(),
            (_, Ok(_)) => return Ok(()),
            (Direction::In, Err(error)) if error.kind() == ErrorKind::Truncated => {
                format!("more than {expected}")
            }
            (_, Err(error)) => return Err(Fault::Link(self.rank, error)),
        };
        let (number, sender, me) = (task.call + 1, self.rank, facts.ledger.rank);
        Err(Fault::Call(mismatch(format!(
            "ranks disagree in call {number}: rank {sender} sends {sent} elements, but rank {me} expects {expected}"
        ))))
    }
}
