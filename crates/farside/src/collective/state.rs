//! What all handles of a team share: the queue of calls, and the right to advance it.
//!
//! Calls run one at a time, in order. Whoever holds the executor advances them: a caller that
//! waits, or else the progress thread.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar};

use super::algorithm::{Forced, compile};
use super::bias::{Biased, Guard};
use super::board::Board;
use super::call::{Buffers, Recipe};
use super::direct::{Round, Short};
use super::executor::{Executor, Task};
use super::ledger::{Ledger, Verdict};
use super::mesh::Mesh;
use super::patience::Patience;
use super::progress::Progress;
use super::schedule::Schedule;
use super::shape::{Kind, Shape, Topology};
use super::signature::Signature;
use super::ticket::Ticket;
use super::tuning::{CACHED_SCHEDULES, CACHED_STEPS, NAP};
use crate::error::contain_panic;
use crate::memory::shared::{Span, SpanMut};
use crate::sys::Creator;
use crate::{Error, Result};

/// The part of a team that needs no lock.
pub(super) struct Facts {
    pub ledger: Arc<Ledger>,
    pub mesh: Mesh,
    pub topology: Topology,
    pub forced: Forced,
    /// Whether the job has more ranks than cores on this host.
    pub crowded: bool,
    pub creator: Creator,
}

impl Facts {
    /// Ends the team at `call`, tells the other ranks, and returns the error for the caller.
    #[cold]
    pub fn fail(&self, call: u64, error: Error) -> Error {
        self.ledger.condemn(Verdict { from_call: call, error: error.clone() });
        let first = self.ledger.tell();
        let verdict = self.ledger.verdict_on(call).unwrap_or(Verdict { from_call: call, error });
        if first {
            self.mesh.announce(&self.ledger, &verdict);
        }
        verdict.error
    }

    /// The error that forbids `call`, if any.
    #[inline]
    pub fn admit(&self, call: u64) -> Result<()> {
        if self.ledger.allows(call) {
            return Ok(());
        }
        self.ledger.verdict_on(call).map_or(Ok(()), |verdict| Err(self.fail(call, verdict.error)))
    }
}

pub(super) struct State {
    pub facts: Facts,
    /// A bit for each kind of call that may take the short cut.
    direct_kinds: u16,
    lane: Biased<Lane>,
    /// Signals that the executor is back in the lane.
    returned: Condvar,
}

/// The most recently used is first.
type Schedules = Vec<(Shape, Arc<Schedule>)>;

pub(super) struct Lane {
    digest: u64,
    /// Started calls, but for the one that the executor's holder has taken.
    queue: VecDeque<(Task, Arc<Ticket>)>,
    executor: Option<Box<Executor>>,
    /// Threads that wait for the executor.
    waiters: usize,
    schedules: Schedules,
    pub progress: Progress,
}

impl Lane {
    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        self.queue.is_empty() && self.executor.is_some()
    }

    /// Whether there are calls that nobody is advancing.
    pub fn is_neglected(&self) -> bool {
        !self.queue.is_empty() && self.executor.is_some()
    }
}

/// A call that is checked and compiled.
#[derive(Clone)]
pub(super) struct Compiled {
    pub shape: Shape,
    signature: Signature,
    schedule: Arc<Schedule>,
}

impl State {
    pub fn new(facts: Facts, board: Option<Board>) -> Self {
        let whole = board.as_ref().is_some_and(|board| board.members == facts.topology.size());
        let free = Kind::ALL.into_iter().filter(|kind| whole && facts.forced.get(*kind).is_none());
        let lane = Lane {
            digest: facts.ledger.id,
            queue: VecDeque::new(),
            executor: Some(Box::new(Executor::new(board))),
            waiters: 0,
            schedules: Vec::new(),
            progress: Progress::default(),
        };
        let direct_kinds = free.fold(0, |kinds, kind| kinds | 1 << kind as u16);
        Self { facts, direct_kinds, lane: Biased::new(lane), returned: Condvar::new() }
    }

    pub fn lane(&self) -> Guard<'_, Lane> {
        self.lane.lock()
    }

    /// Makes a blocking call.
    #[inline(always)]
    pub fn run(&self, recipe: &Recipe, buffers: Buffers) -> Result<()> {
        let ledger = &*self.facts.ledger;
        if self.direct_kinds >> recipe.kind as u16 & 1 == 1
            && self.facts.creator.is_here()
            && let Some(short) = Short::of(recipe, &buffers, ledger.rank, ledger.members.len())
        {
            let mut turn = self.lane.quickly();
            let (lane, call) = (turn.get(), ledger.issued());
            if lane.queue.is_empty()
                && ledger.allows(call)
                && let Some(board) =
                    lane.executor.as_mut().and_then(|executor| executor.board.as_mut())
            {
                let digest = short.signature.after(lane.digest);
                lane.digest = digest;
                ledger.record(call, short.signature, digest);
                Round { facts: &self.facts, board, call, digest }.run(short, buffers)?;
                ledger.finish(call);
                return Ok(());
            }
        }
        self.run_scheduled(recipe.clone(), buffers.input, buffers.output, buffers.in_place)
    }

    /// It takes its arguments apart and by value, so that the short cut can keep them in registers.
    #[inline(never)]
    fn run_scheduled(
        &self,
        recipe: Recipe,
        input: Span<'_>,
        output: SpanMut<'_>,
        in_place: bool,
    ) -> Result<()> {
        let buffers = Buffers { input, output, in_place };
        self.facts.creator.check()?;
        let shape = recipe.shape(&buffers, self.facts.ledger.rank, self.facts.topology.size())?;
        let mut lane = self.advance(self.lane(), Patience::Forever, Lane::is_idle);
        let compiled = self.compile(&mut lane.schedules, &recipe, shape);
        // SAFETY: the call ends before this function returns: the executor is given all the time
        // that it needs, and it ends the call's transfers if it fails or unwinds.
        let task = self.issue(&mut lane, &recipe, compiled, unsafe { buffers.extend() })?;
        let executor = lane.executor.as_mut().expect("an idle lane has its executor");
        executor.advance(&self.facts, &task, Patience::Forever).map(drop)
    }

    /// Compiles a call that is not made yet. It never waits for another thread's blocking call.
    pub fn prepare(&self, recipe: &Recipe, shape: Shape) -> Compiled {
        match self.lane.try_lock() {
            Some(mut lane) => self.compile(&mut lane.schedules, recipe, shape),
            None => self.compile(&mut Vec::new(), recipe, shape),
        }
    }

    fn compile(&self, cache: &mut Schedules, recipe: &Recipe, shape: Shape) -> Compiled {
        let facts = &self.facts;
        match cache.iter().position(|(cached, _)| *cached == shape) {
            Some(index) => cache[..=index].rotate_right(1),
            None => {
                let mut steps = 0;
                cache.truncate(CACHED_SCHEDULES - 1);
                cache.retain(|(_, schedule)| {
                    steps += schedule.steps.len();
                    steps <= CACHED_STEPS
                });
                let schedule = compile(&shape, facts.ledger.rank, &facts.topology, &facts.forced);
                cache.insert(0, (shape.clone(), Arc::new(schedule)));
            }
        }
        Compiled { signature: recipe.signature(&shape), schedule: cache[0].1.clone(), shape }
    }

    /// Gives a call its place in the team's order.
    fn issue(
        &self,
        lane: &mut Lane,
        recipe: &Recipe,
        compiled: Compiled,
        buffers: Buffers<'static>,
    ) -> Result<Task> {
        let call = self.facts.ledger.issued();
        self.facts.admit(call)?;
        lane.digest = compiled.signature.after(lane.digest);
        if let Some(counts) = recipe.counts.as_ref().filter(|counts| counts.received.is_none()) {
            self.facts.ledger.remember(counts);
        }
        self.facts.ledger.record(call, compiled.signature, lane.digest);
        let (element, reducer) = (recipe.element, recipe.reducer.clone());
        Ok(Task {
            call,
            digest: lane.digest,
            schedule: compiled.schedule,
            buffers,
            element,
            unit: recipe.unit,
            reducer,
        })
    }

    /// Starts a call. Its buffers are in use until the ticket is done.
    pub fn start(
        self: &Arc<Self>,
        recipe: &Recipe,
        compiled: Compiled,
        buffers: Buffers<'static>,
        ticket: &Arc<Ticket>,
    ) -> Result<()> {
        let mut lane = self.lane();
        lane.progress.prepare(self)?;
        let task = self.issue(&mut lane, recipe, compiled, buffers)?;
        ticket.begin();
        lane.queue.push_back((task, ticket.clone()));
        drop(self.advance(lane, Patience::None, Lane::is_idle));
        Ok(())
    }

    /// Advances calls until `ticket` is done, which it says.
    pub fn wait(&self, ticket: &Ticket, patience: Patience) -> bool {
        // In a forked child nothing runs, and the lock may have been held at the fork.
        if ticket.is_done() || !self.facts.creator.is_here() {
            return true;
        }
        drop(self.advance(self.lane(), patience, |_| ticket.is_done()));
        ticket.is_done()
    }

    /// Has the progress thread take over at once.
    pub fn hurry(&self) {
        self.lane().progress.hurry();
    }

    /// Advances calls until `goal` holds or patience runs out.
    pub fn advance<'a>(
        &'a self,
        mut lane: Guard<'a, Lane>,
        patience: Patience,
        goal: impl Fn(&Lane) -> bool,
    ) -> Guard<'a, Lane> {
        while !goal(&lane) && !lane.is_idle() {
            let Some(mut executor) = lane.executor.take() else {
                let Some(stretch) = patience.next(NAP) else { break };
                lane.waiters += 1;
                lane = lane.wait(&self.returned, stretch);
                lane.waiters -= 1;
                continue;
            };
            let (task, ticket) =
                lane.queue.pop_front().expect("a lane that is not idle has a call");
            drop(lane);
            let outcome = executor.advance(&self.facts, &task, patience);
            lane = self.lane();
            lane.executor = Some(executor);
            if lane.waiters > 0 {
                self.returned.notify_all();
            }
            if let Ok(false) = outcome {
                lane.queue.push_front((task, ticket));
                break;
            }
            let leftovers = ticket.end(outcome.map(drop));
            // A user's waker or destructor may call the team.
            drop(lane);
            // If it panics, later calls must still be advanced.
            contain_panic(|| leftovers.dispose());
            contain_panic(|| drop(task));
            lane = self.lane();
        }
        if lane.is_neglected() {
            lane.progress.take_over();
        }
        lane
    }
}
