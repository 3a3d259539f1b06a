//! A rank's calls of one team, which run one at a time and in order.
//!
//! The queue is shared as an engine is. Whoever holds its lock advances the calls as far as they go,
//! and waits outside it: a caller in `wait`, or else the service thread in `background`. A call that
//! is polled as a future, or whose owner is dropped, becomes an operation of the team's worker, which
//! keeps its waker or its buffers.

mod background;
mod wait;

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};

use super::algorithm::compile;
use super::call::{Buffers, Recipe};
use super::direct::{Lists, Patience, Short};
use super::executor::{Blocked, Call, Executor, Turn, Work};
use super::group::Group;
use super::history::CallLog;
use super::lend;
use super::schedule::Schedule;
use super::segment::Segment;
use super::shape::Shape;
use super::signature::Signature;
use super::topology::Topology;
use super::tuning::{CACHED_SCHEDULES, CACHED_STEPS, HOOKED_LOOKS};
use crate::config::algorithms::Kind;
use crate::engine::operations::OperationId;
use crate::error::{Error, ErrorKind, Result, contain_panic};
use crate::lend::without_unwinding;
use crate::sys::biased_lock::{BiasedLock, Guard};
use crate::sys::tasks::Task;
use crate::worker::{Shared, Worker};

/// Where a rank's calls run. None of it needs a lock.
pub(crate) struct Communicator {
    pub rank: usize,
    pub topology: Topology,
    /// There is one if the rank's host has other ranks.
    pub segment: Option<Segment>,
    pub log: Arc<CallLog>,
    pub group: Arc<dyn Group>,
    pub worker: Worker<Shared>,
    /// What a user's thread calls while it waits.
    pub hook: OnceLock<Box<dyn Fn() + Send + Sync>>,
}

impl Communicator {
    /// How often to look at a slot alone, before a wait does more.
    #[inline]
    pub(super) fn quick_looks(&self) -> u32 {
        let looks = self.worker.0.quick_looks();
        if self.hook.get().is_some() { looks.min(HOOKED_LOOKS) } else { looks }
    }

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
    /// A bit for each kind of call that may take the direct path.
    direct_kinds: u16,
    state: BiasedLock<State>,
    /// The number of the oldest call in the queue, or [`EMPTY`]. Changed under the lock.
    oldest: AtomicU64,
    /// The executor's count, for those who wait outside the lock.
    moves: AtomicU64,
    /// Users' threads that are waiting. While there are any, the service thread stays out.
    waiters: AtomicUsize,
    /// The service thread's next look takes over the calls before this one. Unless it is 0, that look is scheduled.
    overdue: AtomicU64,
    is_closed: AtomicBool,
    task: Arc<Task>,
}

const EMPTY: u64 = u64::MAX;

pub(super) struct State {
    digest: u64,
    calls: VecDeque<(Call, Option<OperationId>)>,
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

/// A call that is checked, and takes the direct path.
pub(super) type Direct = (Short, Signature);

/// What came of trying a call on the direct path.
pub(super) enum Attempt<'a> {
    Ended,
    /// The rank may have posted, so no other call may take this one's place.
    Open(Locked<'a>),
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
            oldest: AtomicU64::new(EMPTY),
            moves: AtomicU64::new(0),
            waiters: AtomicUsize::new(0),
            overdue: AtomicU64::new(0),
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
        let held = match self.direct(recipe, &buffers) {
            Some(direct) => match self.attempt(direct, recipe, buffers, Patience::Awake)? {
                Attempt::Ended => return Ok(()),
                Attempt::Open(state) => Some(state),
            },
            None => None,
        };
        lend::borrowed(self, held, recipe.clone(), buffers.input, buffers.output, buffers.in_place)
    }

    /// `None` unless the call is valid, and one that the direct path takes.
    #[inline(always)]
    pub(super) fn direct(&self, recipe: &Recipe, buffers: &Buffers) -> Option<Direct> {
        let is_free = self.direct_kinds >> recipe.kind as u16 & 1 == 1;
        let segment = self.comm.segment.as_ref().filter(|_| is_free)?;
        Short::of(recipe, buffers, segment.me, segment.members)
    }

    /// Takes a direct call as far as it goes, unless others are before it.
    #[inline(always)]
    pub(super) fn attempt(
        &self,
        (short, signature): Direct,
        recipe: &Recipe,
        buffers: Buffers,
        patience: Patience,
    ) -> Result<Attempt<'_>> {
        let (comm, lists) = (&self.comm, Lists::of(recipe));
        let mut state = self.lock_often()?;
        let number = comm.log.issued();
        if state.calls.is_empty()
            && comm.log.allows(number)
            && let Some(segment) = &comm.segment
        {
            let (digest, mut stage) = (signature.after(state.digest), 0);
            let (executor, call) = (&mut state.executor, (short, lists, digest));
            if executor
                .advance_direct((comm, segment), call, buffers, &mut stage, (patience, None))
                .is_ok()
            {
                self.record(&mut state, number, signature, lists);
                comm.log.finish(number);
                return Ok(Attempt::Ended);
            }
            executor.stage = stage;
        }
        Ok(Attempt::Open(state))
    }

    /// Queues a call that [`Self::attempt`] left open, and gives its number.
    #[inline(always)]
    pub(super) fn defer(
        &self,
        mut state: Locked<'_>,
        (short, signature): Direct,
        recipe: &Recipe,
        buffers: Buffers<'static>,
    ) -> Result<u64> {
        let number = self.comm.log.issued();
        self.comm.admit(number)?;
        let digest = self.record(&mut state, number, signature, Lists::of(recipe));
        let (counts, displacements) = (recipe.counts.clone(), recipe.displacements.clone());
        let work = Work::Direct { short, counts, displacements };
        self.push(&mut state, Call { number, digest, buffers, unit: recipe.unit, work });
        Ok(number)
    }

    /// Gives a call its place in the team's order, and returns its digest.
    #[inline(always)]
    fn record(&self, state: &mut State, number: u64, call: Signature, lists: Option<Lists>) -> u64 {
        if let Some(lists) = lists {
            self.comm.log.remember(lists.counts.common(), call);
        }
        state.digest = call.after(state.digest);
        self.comm.log.record(number, call, state.digest);
        state.digest
    }

    #[inline(always)]
    fn push(&self, state: &mut State, call: Call) {
        if state.calls.is_empty() {
            self.moves.store(state.executor.moves, Relaxed);
            self.oldest.store(call.number, Release);
        }
        without_unwinding(|| state.calls.push_back((call, None)));
    }

    /// For the direct path, which does not enter the engine.
    #[inline(always)]
    fn lock_often(&self) -> Result<Locked<'_>> {
        self.state.lock_often(|| self.comm.worker.0.refuse_reentry())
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

    /// Fails the team if the caller is inside the engine, where it cannot wait for its next call.
    pub(super) fn refuse_reentry(&self) -> Result<()> {
        let comm = &self.comm;
        comm.worker.0.refuse_reentry().map_err(|error| comm.group.fail(comm.log.issued(), error))
    }

    /// Advances a compiled call if it is the first, and gives its number unless it has ended. It does
    /// not unwind once it has begun to use the buffers.
    pub(super) fn submit(
        &self,
        mut state: Locked<'_>,
        recipe: &Recipe,
        Compiled { signature, schedule, .. }: Compiled,
        buffers: Buffers<'static>,
        looks: u32,
    ) -> Result<Option<u64>> {
        let (comm, number) = (&self.comm, self.comm.log.issued());
        comm.admit(number)?;
        let digest = self.record(&mut state, number, signature, Lists::of(recipe));
        let (element, reducer) = (recipe.element, recipe.reducer.clone());
        let work = Work::Scheduled { schedule, element, reducer };
        let call = Call { number, digest, buffers, unit: recipe.unit, work };
        without_unwinding(|| {
            if state.calls.is_empty()
                && let Ok(outcome) = state.executor.advance(comm, &call, Turn { looks, end: None })
            {
                return outcome.map(|()| None);
            }
            self.push(&mut state, call);
            Ok(Some(number))
        })
    }

    /// An operation of the worker that ends with call `number`, or `None` if that has ended. Each call
    /// can have one, which the caller takes or detaches.
    pub(super) fn operation_for(&self, number: u64) -> Result<Option<OperationId>> {
        let mut state = self.lock()?;
        let index = number.checked_sub(self.oldest.load(Relaxed));
        let Some((_, operation)) = index.and_then(|at| state.calls.get_mut(at as usize)) else {
            return Ok(None);
        };
        *operation = Some(self.comm.worker.0.enter()?.begin_external());
        Ok(*operation)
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
        let engine = operation.map(|operation| {
            let mut engine = without_unwinding(|| self.comm.worker.0.enter().expect(ENTERS));
            engine.end_external(operation, outcome);
            engine
        });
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

    /// For a call that has ended. A failure is the team's for good, so no later call has finished.
    #[inline]
    pub(super) fn outcome(&self, number: u64) -> Result<()> {
        if number < self.comm.log.finished() {
            return Ok(());
        }
        self.comm.group.admit(number).and_then(|()| Err(self.comm.panicked()))
    }

    fn is_empty(&self) -> bool {
        self.oldest.load(Acquire) == EMPTY
    }
}

const ENTERS: &str = "whoever has the queue's lock is in the same process, and outside the engine";
