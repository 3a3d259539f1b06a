//! Collectives that own their buffers and run in the background.

use std::fmt;
use std::future::Future;
use std::pin::Pin;
use std::task::{self, Poll};
use std::time::Duration;

use super::Team;
use crate::collective::call::Recipe;
use crate::collective::description::Collective;
use crate::collective::lend::{Kept, OwnedCall, Spans};
use crate::collective::operand::Operand;
use crate::config::algorithms::Kind;
use crate::error::{Failed, Result};
use crate::memory::local::Plain;

/// A collective that is compiled once and started many times, with no allocation.
///
/// Each start counts as a call of the team. Dropping a running plan lets it finish unobserved, as
/// long as the team lives.
///
/// ```
/// use farside::{Collective, Op, Team};
///
/// let team = Team::from_env()?;
/// let mut plan = team.plan_in_place(&Collective::allreduce(Op::Max), vec![0u64])?;
/// for step in 0..10 {
///     plan.buffers()[0] = step;
///     plan.start()?;
///     plan.wait()?;
///     assert_eq!(plan.buffers()[0], step);
/// }
/// # Ok::<(), farside::Error>(())
/// ```
pub struct Plan<B: Send + 'static> {
    call: OwnedCall<B, Team>,
    recipe: Recipe,
    spans: Spans<B>,
    kept: Kept,
    team: Team,
}

/// A collective in flight. It completes whether or not anyone waits for it.
///
/// Dropping it lets the collective finish unobserved, as long as the team lives.
#[must_use = "it holds the buffers and the outcome"]
pub struct Pending<B: Send + 'static> {
    call: OwnedCall<B, Team>,
    kind: Kind,
}

type Planned<B> = Result<Plan<B>, Failed<B>>;

impl Team {
    /// Starts a collective, which gives its buffers back when it ends. Bad arguments show up there too.
    #[inline(always)]
    pub fn start<T: Plain, I: Operand<T>, O: Operand<T>>(
        &self,
        collective: &Collective<T>,
        input: I,
        output: O,
    ) -> Pending<(I, O)> {
        Pending::start(self, &collective.recipe, Spans::apart(), (input, output))
    }

    /// As [`Self::start`], with one buffer for input and output.
    #[inline(always)]
    pub fn start_in_place<T: Plain, B: Operand<T>>(
        &self,
        collective: &Collective<T>,
        data: B,
    ) -> Pending<B> {
        Pending::start(self, &collective.recipe, Spans::in_place(), data)
    }

    /// Compiles a collective for these buffers. It involves no other rank.
    pub fn plan<T: Plain, I: Operand<T>, O: Operand<T>>(
        &self,
        collective: &Collective<T>,
        input: I,
        output: O,
    ) -> Planned<(I, O)> {
        Plan::new(self, &collective.recipe, Spans::apart(), (input, output))
    }

    /// As [`Self::plan`], with one buffer for input and output.
    pub fn plan_in_place<T: Plain, B: Operand<T>>(
        &self,
        collective: &Collective<T>,
        data: B,
    ) -> Planned<B> {
        Plan::new(self, &collective.recipe, Spans::in_place(), data)
    }
}

impl<B: Send + 'static> Plan<B> {
    fn new(team: &Team, recipe: &Recipe, spans: Spans<B>, buffers: B) -> Planned<B> {
        let (call, kept) = (OwnedCall::new(buffers), Kept::default());
        let mut plan = Self { call, recipe: recipe.clone(), spans, kept, team: team.clone() };
        match plan.call.prepare(team, recipe, &plan.spans, &mut plan.kept) {
            Ok(()) => Ok(plan),
            Err(error) => Err(Failed { error, buffer: plan.into_buffers() }),
        }
    }

    /// Starts the collective on what the buffers hold now.
    pub fn start(&mut self) -> Result<()> {
        self.call.start(&self.team, &self.recipe, &self.spans, Some(&mut self.kept))
    }

    /// Whether the last start has ended, well or badly.
    pub fn is_done(&self) -> bool {
        self.wait_timeout(Duration::ZERO)
    }

    /// Waits for at most `timeout`, and says whether the last start has ended. It cancels nothing.
    pub fn wait_timeout(&self, timeout: Duration) -> bool {
        self.call.wait_for(timeout)
    }

    /// Waits for the last start to end, and gives its outcome.
    #[inline]
    pub fn wait(&mut self) -> Result<()> {
        self.call.wait()
    }

    /// As [`Self::wait`], for a future: if the last start has not ended, the task is woken when it does.
    pub fn poll_wait(&mut self, context: &mut task::Context<'_>) -> Poll<Result<()>> {
        if !self.is_done() && self.call.wake_when_ended(context.waker()) {
            return Poll::Pending;
        }
        Poll::Ready(self.wait())
    }

    /// The buffers, to read or refill. Waits first if the plan is running.
    pub fn buffers(&mut self) -> &mut B {
        self.call.buffers().as_mut().expect("a plan has its buffers")
    }

    /// Gives the buffers back. Waits first if the plan is running.
    pub fn into_buffers(mut self) -> B {
        self.call.buffers().take().expect("a plan has its buffers")
    }
}

impl<B: Send + 'static> Pending<B> {
    #[inline(always)]
    fn start(team: &Team, recipe: &Recipe, spans: Spans<B>, buffers: B) -> Self {
        let mut call = OwnedCall::new(buffers);
        // An error comes out of the wait.
        _ = call.start(team, recipe, &spans, None);
        Self { call, kind: recipe.kind }
    }

    /// Whether the collective has ended, well or badly.
    pub fn is_done(&self) -> bool {
        self.wait_timeout(Duration::ZERO)
    }

    /// Waits for at most `timeout`, and says whether the collective has ended. It cancels nothing:
    /// [`Team::abort`] does.
    pub fn wait_timeout(&self, timeout: Duration) -> bool {
        self.call.wait_for(timeout)
    }

    /// Waits for the collective to end, and gives the buffers back.
    #[inline(always)]
    pub fn wait(mut self) -> Result<B, Failed<B>> {
        self.finish()
    }

    #[inline(always)]
    fn finish(&mut self) -> Result<B, Failed<B>> {
        let (buffer, outcome) = self.call.finish();
        let buffer = buffer.expect("a collective was polled after it had ended");
        match outcome {
            Ok(()) => Ok(buffer),
            Err(error) => Err(Failed { error, buffer }),
        }
    }
}

impl<B: Send + Unpin + 'static> Future for Pending<B> {
    type Output = Result<B, Failed<B>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Self::Output> {
        if !self.is_done() && self.call.wake_when_ended(context.waker()) {
            return Poll::Pending;
        }
        Poll::Ready(self.finish())
    }
}

impl<B: Send + 'static> fmt::Debug for Plan<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Plan")
            .field("kind", &self.recipe.kind)
            .field("done", &self.call.has_ended())
            .finish()
    }
}

impl<B: Send + 'static> fmt::Debug for Pending<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending")
            .field("kind", &self.kind)
            .field("done", &self.call.has_ended())
            .finish()
    }
}
