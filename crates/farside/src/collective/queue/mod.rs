//! A rank's calls of one team, which run one at a time and in order.
//!
//! The queue is shared as an engine is. Whoever holds its lock advances the calls as far as they go,
//! and waits outside it: a caller in `wait`, or else the service thread in `background`. A call that
//! does not end at once is an operation of the team's worker, which keeps its outcome, its waker and,
//! if its owner is dropped, its buffers.

mod background;
mod wait;

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};

use super::algorithm::compile;
use super::call::{Buffers, Recipe};
use super::direct::{Round, Short};
use super::executor::{Blocked, Call, Executor, Turn};
use super::group::Group;
use super::history::CallLog;
use super::lend;
use super::schedule::Schedule;
use super::segment::Segment;
use super::shape::Shape;
use super::signature::Signature;
use super::topology::Topology;
use super::tuning::{CACHED_SCHEDULES, CACHED_STEPS};
use crate::config::algorithms::Kind;
use crate::engine::operations::OperationId;
use crate::error::{Error, ErrorKind, Result, contain_panic};
use crate::lend::without_unwinding;
use crate::sys::biased_lock::{BiasedLock, Guard};
use crate::sys::tasks::Task;
use crate::worker::{Shared, Worker};

/// Where a rank's calls run. None of it changes or needs a lock.
pub(crate) struct Communicator {
    pub rank: usize,
    pub topology: Topology,
    /// There is one if the rank's host has other ranks.
    pub segment: Option<Segment>,
    pub log: Arc<CallLog>,
    pub group: Arc<dyn Group>,
    pub worker: Worker<Shared>,
}

impl Communicator {
    #[inline]
    pub(super) fn admit(&self, call: u64) -> Result<()> {
        if self.log.allows(call) { Ok(()) } else { self.group.admit(call) }
    }

    #[cold]
    pub(super) fn panicked(&self) -> Error {
        let text = format!(
            "an operator, handler, hook or waker panicked on rank {} (see its output)",
            self.rank
        );
        Error::new(ErrorKind::Cancelled, text)
    }
}

/// It lives until it is [closed](Self::close).
pub(crate) struct Queue {
    pub comm: Communicator,
    /// What a user's thread calls between sleeps.
    pub hook: OnceLock<Box<dyn Fn() + Send + Sync>>,
    /// A bit for each kind of call that may take the short cut.
    direct_kinds: u16,
    state: BiasedLock<State>,
    /// The number of the oldest call in the queue, or [`EMPTY`]. Changed under the lock.
    oldest: AtomicU64,
    /// The executor's count, for those who wait outside the lock.
    moves: AtomicU64,
    /// Users' threads that are waiting. While there are any, the service thread stays out.
    waiters: AtomicUsize,
    is_closed: AtomicBool,
    task: Arc<Task>,
}

const EMPTY: u64 = u64::MAX;

pub(super) struct State {
    digest: u64,
    calls: VecDeque<(Call, OperationId)>,
    executor: Executor,
    /// The most recently used is first.
    schedules: Vec<(Shape, Arc<Schedule>)>,
}

pub(super) type Locked<'a> = Guard<'a, State>;

/// A call that is checked and compiled.
#[derive(Clone)]
pub(super) struct Compiled {
    pub shape: Shape,
    signature: Signature,
    schedule: Arc<Schedule>,
}

/// A call that is in the queue, or has been.
#[derive(Clone, Copy)]
pub(super) struct Queued {
    pub number: u64,
    pub operation: OperationId,
}

impl Queue {
    /// `id` is the same on all ranks, and on no other team.
    pub fn new(comm: Communicator, id: u64) -> Arc<Self> {
        let context = comm.worker.context();
        let is_one_host = comm.topology.hosts.len() == 1;
        let is_free = |kind: &Kind| is_one_host && context.config().algorithms.get(*kind).is_none();
        let (calls, executor, schedules) = Default::default();
        let queue = Arc::new(Self {
            direct_kinds: Kind::ALL.into_iter().filter(is_free).map(|kind| 1 << kind as u16).sum(),
            state: BiasedLock::new(State { digest: id, calls, executor, schedules }, true),
            hook: OnceLock::new(),
            oldest: AtomicU64::new(EMPTY),
            moves: AtomicU64::new(0),
            waiters: AtomicUsize::new(0),
            is_closed: AtomicBool::new(false),
            task: context.task(),
            comm,
        });
        queue.start_task();
        queue
    }

    /// Makes a blocking call.
    #[inline(always)]
    pub fn run(&self, recipe: &Recipe, buffers: Buffers) -> Result<()> {
        let Communicator { segment, log, worker, .. } = &self.comm;
        let mut held = None;
        if self.direct_kinds >> recipe.kind as u16 & 1 == 1
            && let Some(segment) = segment
            && let Some(short) = Short::of(recipe, &buffers, segment.me, segment.members)
        {
            let mut state = self.state.lock_often(|| worker.0.refuse_reentry())?;
            let number = log.issued();
            if state.calls.is_empty() && log.allows(number) {
                let digest = short.signature.after(state.digest);
                let Executor { round, stores, .. } = &mut state.executor;
                let attempt = Round { worker: &worker.0, segment, stores, round: *round, digest };
                if attempt.run(short, buffers).is_some() {
                    *round += 1;
                    state.digest = digest;
                    log.record(number, short.signature, digest);
                    log.finish(number);
                    return Ok(());
                }
            }
            // The rank may have posted, so no other call may take this one's place.
            held = Some(state);
        }
        lend::borrowed(self, held, recipe.clone(), buffers.input, buffers.output, buffers.in_place)
    }

    /// The engine is entered under this lock, so a thread that is inside the engine must not wait for it.
    pub(super) fn lock(&self) -> Result<Locked<'_>> {
        self.comm.worker.0.refuse_reentry()?;
        self.state.lock()
    }

    pub(super) fn shape(&self, recipe: &Recipe, buffers: &Buffers) -> Result<Shape> {
        recipe.shape(buffers, self.comm.rank, self.comm.topology.size())
    }

    pub(super) fn compile(&self, state: &mut State, recipe: &Recipe, shape: Shape) -> Compiled {
        let (comm, cache) = (&self.comm, &mut state.schedules);
        match cache.iter().position(|(cached, _)| *cached == shape) {
            Some(index) => cache[..=index].rotate_right(1),
            None => {
                let mut steps = 0;
                cache.truncate(CACHED_SCHEDULES - 1);
                cache.retain(|(_, schedule)| {
                    steps += schedule.steps.len();
                    steps <= CACHED_STEPS
                });
                let forced = &comm.worker.context().config().algorithms;
                let schedule = compile(&shape, comm.rank, &comm.topology, forced);
                cache.insert(0, (shape.clone(), Arc::new(schedule)));
            }
        }
        Compiled { signature: recipe.signature(&shape), schedule: cache[0].1.clone(), shape }
    }

    /// Gives a call its place in the team's order, and advances it if it is the first. Unless it is
    /// `Queued`, it has ended. It does not unwind once it has begun to use the buffers.
    pub(super) fn submit(
        &self,
        mut state: Locked<'_>,
        recipe: &Recipe,
        compiled: Compiled,
        buffers: Buffers<'static>,
        looks: u32,
    ) -> Result<Option<Queued>> {
        let (comm, number) = (&self.comm, self.comm.log.issued());
        comm.worker.0.refuse_reentry().map_err(|error| comm.group.fail(number, error))?;
        comm.admit(number)?;
        state.digest = compiled.signature.after(state.digest);
        if let Some(counts) = recipe.counts.as_ref().filter(|counts| counts.received.is_none()) {
            comm.log.remember(counts);
        }
        comm.log.record(number, compiled.signature, state.digest);
        let call = Call {
            number,
            digest: state.digest,
            schedule: compiled.schedule,
            buffers,
            element: recipe.element,
            unit: recipe.unit,
            reducer: recipe.reducer.clone(),
        };
        without_unwinding(|| {
            if state.calls.is_empty() {
                if let Ok(outcome) = state.executor.advance(comm, &call, Turn { looks, end: None })
                {
                    return outcome.map(|()| None);
                }
                self.oldest.store(number, Release);
                self.moves.store(state.executor.moves, Relaxed);
            }
            let operation = comm.worker.0.enter().expect(ENTERS).begin_external();
            state.calls.push_back((call, operation));
            Ok(Some(Queued { number, operation }))
        })
    }

    /// Advances the oldest call. `None` if it has ended, or there is none.
    fn advance(&self, mut state: Locked<'_>, turn: Turn) -> Option<(Blocked, u64)> {
        let State { calls, executor, .. } = &mut *state;
        let advanced = executor.advance(&self.comm, &calls.front()?.0, turn);
        self.moves.store(executor.moves, Relaxed);
        let outcome = match advanced {
            Ok(outcome) => outcome,
            Err(blocked) => return Some((blocked, executor.moves)),
        };
        let (call, operation) = calls.pop_front()?;
        let mut engine = without_unwinding(|| self.comm.worker.0.enter().expect(ENTERS));
        engine.end_external(operation, outcome);
        self.oldest.store(calls.front().map_or(EMPTY, |(next, _)| next.number), Release);
        // Leaving the engine runs a user's waker or destructor, which may call the team.
        drop(state);
        drop(engine);
        contain_panic(|| drop(call));
        None
    }

    /// Whether the call of this number has ended, and its operation with it.
    #[inline]
    pub(super) fn has_ended(&self, number: u64) -> bool {
        self.oldest.load(Acquire) > number
    }

    fn is_empty(&self) -> bool {
        self.oldest.load(Acquire) == EMPTY
    }
}

const ENTERS: &str = "whoever has the queue's lock is in the same process, and outside the engine";
