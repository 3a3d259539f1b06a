//! Collectives that own their buffers and run in the background.

use std::fmt;
use std::future::Future;
use std::pin::Pin;
use std::task::{self, Poll};
use std::time::{Duration, Instant};

use super::Team;
use crate::collective::description::Collective;
use crate::collective::lend::OwnedCall;
use crate::collective::operand::Operand;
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
    call: OwnedCall<B>,
    /// Keeps the rank in the team.
    _team: Team,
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
        Pending::start(self.apart(collective, input, output))
    }

    /// As [`Self::start`], with one buffer for input and output.
    pub fn start_in_place<T: Plain, B: Operand<T>>(
        &self,
        collective: &Collective<T>,
        data: B,
    ) -> Pending<B> {
        Pending::start(self.in_place(collective, data))
    }

    /// Compiles a collective for these buffers. It involves no other rank.
    pub fn plan<T: Plain, I: Operand<T>, O: Operand<T>>(
        &self,
        collective: &Collective<T>,
        input: I,
        output: O,
    ) -> Planned<(I, O)> {
        self.apart(collective, input, output).checked()
    }

    /// As [`Self::plan`], with one buffer for input and output.
    pub fn plan_in_place<T: Plain, B: Operand<T>>(
        &self,
        collective: &Collective<T>,
        data: B,
    ) -> Planned<B> {
        self.in_place(collective, data).checked()
    }

    fn apart<T, I: Operand<T>, O: Operand<T>>(
        &self,
        collective: &Collective<T>,
        input: I,
        output: O,
    ) -> Plan<(I, O)> {
        let call = OwnedCall::apart(self.queue().clone(), collective.recipe.clone(), input, output);
        Plan { call, _team: self.clone() }
    }

    fn in_place<T, B: Operand<T>>(&self, collective: &Collective<T>, data: B) -> Plan<B> {
        let call = OwnedCall::in_place(self.queue().clone(), collective.recipe.clone(), data);
        Plan { call, _team: self.clone() }
    }
}

impl<B: Send + 'static> Plan<B> {
    fn checked(mut self) -> Planned<B> {
        match self.call.prepare(false) {
            Ok(()) => Ok(self),
            Err(error) => Err(Failed { error, buffer: self.into_buffers() }),
        }
    }

    /// Starts the collective on what the buffers hold now.
    pub fn start(&mut self) -> Result<()> {
        self.call.prepare(true)
    }

    /// Whether the last start has ended, well or badly.
    pub fn is_done(&self) -> bool {
        self.wait_timeout(Duration::ZERO)
    }

    /// Waits for at most `timeout`, and says whether the last start has ended. It cancels nothing.
    pub fn wait_timeout(&self, timeout: Duration) -> bool {
        self.call.wait_until(Instant::now().checked_add(timeout))
    }

    /// Waits for the last start to end, and gives its outcome.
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
    fn start(mut plan: Plan<B>) -> Self {
        if let Err(error) = plan.start() {
            plan.call.refuse(error);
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
        let buffer =
            self.0.call.buffers().take().expect("a collective was polled after it had ended");
        match outcome {
            Ok(()) => Ok(buffer),
            Err(error) => Err(Failed { error, buffer }),
        }
    }
}

impl<B: Send + Unpin + 'static> Future for Pending<B> {
    type Output = Result<B, Failed<B>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Self::Output> {
        self.0.poll_wait(context).map(|_| self.finish())
    }
}

impl<B: Send + 'static> fmt::Debug for Plan<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Plan")
            .field("kind", &self.call.recipe.kind)
            .field("done", &self.call.has_ended())
            .finish()
    }
}

impl<B: Send + 'static> fmt::Debug for Pending<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pending").field(&self.0).finish()
    }
}
