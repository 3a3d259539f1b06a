//! Collectives that own their buffers and run in the background.

use std::fmt;
use std::future::Future;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll};
use std::time::Duration;

use super::call::{Buffers, Recipe};
use super::patience::Patience;
use super::state::Compiled;
use super::ticket::Ticket;
use super::{Operand, Team};
use crate::{Collective, Error, ErrorKind, Failed, Plain, Result};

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
    /// Gone only once the plan is being taken apart.
    buffers: Option<B>,
    lend: fn(&mut B) -> Buffers<'_>,
    recipe: Recipe,
    compiled: Option<Compiled>,
    ticket: Arc<Ticket>,
    team: Team,
}

/// A collective in flight. It completes whether or not anyone waits for it.
///
/// Dropping it lets the collective finish unobserved, as long as the team lives.
#[must_use = "it holds the buffers and the outcome"]
pub struct Pending<B: Send + 'static>(Plan<B>);

type Planned<B> = Result<Plan<B>, Failed<B>>;

impl Team {
    /// Starts a collective, which gives its buffers back when it ends. Bad arguments show up there too.
    pub fn start<T: Plain, I: Operand<T>, O: Operand<T>>(
        &self,
        collective: &Collective<T>,
        input: I,
        output: O,
    ) -> Pending<(I, O)> {
        Pending::start(Plan::new(self, collective, (input, output), apart))
    }

    /// As [`Self::start`], with one buffer for input and output.
    pub fn start_in_place<T: Plain, B: Operand<T>>(
        &self,
        collective: &Collective<T>,
        data: B,
    ) -> Pending<B> {
        Pending::start(Plan::new(self, collective, data, in_place))
    }

    /// Compiles a collective for these buffers. It involves no other rank.
    pub fn plan<T: Plain, I: Operand<T>, O: Operand<T>>(
        &self,
        collective: &Collective<T>,
        input: I,
        output: O,
    ) -> Planned<(I, O)> {
        Plan::new(self, collective, (input, output), apart).checked()
    }

    /// As [`Self::plan`], with one buffer for input and output.
    pub fn plan_in_place<T: Plain, B: Operand<T>>(
        &self,
        collective: &Collective<T>,
        data: B,
    ) -> Planned<B> {
        Plan::new(self, collective, data, in_place).checked()
    }
}

fn apart<T, I: Operand<T>, O: Operand<T>>((input, output): &mut (I, O)) -> Buffers<'_> {
    Buffers::apart(input.lend().readable(), output.lend())
}

fn in_place<T, B: Operand<T>>(data: &mut B) -> Buffers<'_> {
    Buffers::in_place(data.lend())
}

impl<B: Send + 'static> Plan<B> {
    fn new<T>(
        team: &Team,
        collective: &Collective<T>,
        buffers: B,
        lend: fn(&mut B) -> Buffers<'_>,
    ) -> Self {
        let recipe = collective.recipe.clone();
        Self {
            buffers: Some(buffers),
            lend,
            recipe,
            compiled: None,
            ticket: Arc::default(),
            team: team.clone(),
        }
    }

    fn checked(mut self) -> Result<Self, Failed<B>> {
        match self.compile().map(drop) {
            Ok(()) => Ok(self),
            Err(error) => Err(Failed { error, buffer: self.into_buffers() }),
        }
    }

    /// The buffers may have been replaced since the last start, so they are checked each time.
    fn compile(&mut self) -> Result<(Compiled, Buffers<'static>)> {
        let state = self.team.state();
        state.facts.creator.check()?;
        let buffers = (self.lend)(self.buffers.as_mut().expect("a plan has its buffers"));
        let shape = self.recipe.shape(&buffers, self.team.rank(), self.team.size())?;
        let known = self.compiled.take().filter(|compiled| compiled.shape == shape);
        let compiled = known.unwrap_or_else(|| state.prepare(&self.recipe, shape));
        // SAFETY: an operand's bytes stay where they are when it is moved or forgotten, and the plan
        // neither lends nor drops its buffers while the ticket is running.
        Ok((self.compiled.insert(compiled).clone(), unsafe { buffers.extend() }))
    }

    /// Starts the collective on what the buffers hold now.
    pub fn start(&mut self) -> Result<()> {
        if !self.ticket.is_done() {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                "cannot start a plan that is running (wait for it first)",
            ));
        }
        let (compiled, buffers) = self.compile()?;
        self.team.state().start(&self.recipe, compiled, buffers, &self.ticket)
    }

    /// Whether the last start has ended, well or badly.
    pub fn is_done(&self) -> bool {
        self.team.state().wait(&self.ticket, Patience::None)
    }

    /// Waits for at most `timeout`, and says whether the last start has ended. It cancels nothing.
    pub fn wait_timeout(&self, timeout: Duration) -> bool {
        self.team.state().wait(&self.ticket, Patience::lasting(timeout))
    }

    /// Waits for the last start to end, and gives its outcome.
    pub fn wait(&mut self) -> Result<()> {
        self.team.state().wait(&self.ticket, Patience::Forever);
        self.team.state().facts.creator.check()?;
        self.ticket.outcome()
    }

    /// The buffers, to read or refill. Waits first if the plan is running.
    pub fn buffers(&mut self) -> &mut B {
        _ = self.wait();
        self.buffers.as_mut().expect("a plan has its buffers")
    }

    /// Gives the buffers back. Waits first if the plan is running.
    pub fn into_buffers(mut self) -> B {
        _ = self.wait();
        self.buffers.take().expect("a plan has its buffers")
    }
}

impl<B: Send + 'static> Drop for Plan<B> {
    fn drop(&mut self) {
        if !self.ticket.is_done() && self.team.state().facts.creator.is_here() {
            self.ticket.keep_until_done(Box::new(self.buffers.take()));
        }
    }
}

impl<B: Send + 'static> Pending<B> {
    fn start(mut plan: Plan<B>) -> Self {
        if let Err(error) = plan.start() {
            plan.ticket.end(Err(error));
        }
        Self(plan)
    }

    /// Whether the collective has ended, well or badly.
    pub fn is_done(&self) -> bool {
        self.0.is_done()
    }

    /// Waits for at most `timeout`, and says whether the collective has ended. It cancels nothing:
    /// [`Team::abort`] does.
    pub fn wait_timeout(&self, timeout: Duration) -> bool {
        self.0.wait_timeout(timeout)
    }

    /// Waits for the collective to end, and gives the buffers back.
    pub fn wait(mut self) -> Result<B, Failed<B>> {
        self.finish()
    }

    fn finish(&mut self) -> Result<B, Failed<B>> {
        let outcome = self.0.wait();
        let buffer = self.0.buffers.take().expect("a collective was polled after it had ended");
        match outcome {
            Ok(()) => Ok(buffer),
            Err(error) => Err(Failed { error, buffer }),
        }
    }
}

impl<B: Send + Unpin + 'static> Future for Pending<B> {
    type Output = Result<B, Failed<B>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Self::Output> {
        if !self.is_done() && self.0.ticket.wake_when_done(context.waker()) {
            self.0.team.state().hurry();
            return Poll::Pending;
        }
        Poll::Ready(self.finish())
    }
}

impl<B: Send + 'static> fmt::Debug for Plan<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Plan")
            .field("kind", &self.recipe.kind)
            .field("done", &self.ticket.is_done())
            .finish()
    }
}

impl<B: Send + 'static> fmt::Debug for Pending<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pending").field(&self.0).finish()
    }
}
