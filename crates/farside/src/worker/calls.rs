//! The user's handlers and callbacks. They run outside the engine, one at a time, on a thread that waits or polls.

use foldhash::HashMap;

use super::mode::sealed::Sharing;
use super::{Handle, Mode, WorkerInner};
use crate::engine::Call;
use crate::engine::operations::{Completion, OperationId, Retained};
use crate::error::Result;
use crate::message::Message;

type HandlerCell<M> = <M as Sharing>::Cell<<M as Sharing>::Handler<M>>;

/// A function with the buffer of the operation that it waits for.
pub trait Callback<M: Mode> {
    fn run(&mut self, result: Result<Completion>, worker: &Handle<M>);
    /// Gives up the buffer, which an operation may still be using.
    fn retained(&mut self) -> Option<Retained>;
}

pub struct UserCode<M: Mode> {
    handlers: HashMap<u16, M::Ptr<HandlerCell<M>>>,
    /// By the index of the operation.
    callbacks: Vec<Option<(OperationId, M::Callback<M>)>>,
}

impl<M: Mode> Default for UserCode<M> {
    fn default() -> Self {
        Self { handlers: HashMap::default(), callbacks: Vec::new() }
    }
}

impl<M: Mode> WorkerInner<M> {
    pub(super) fn set_handler(&self, id: u16, handler: M::Handler<M>) -> Result<()> {
        self.core.creator().check()?;
        let replaced = M::with(&self.user_code, |code| {
            code.handlers.insert(id, M::Ptr::from(M::Cell::from(handler)))
        });
        drop(replaced);
        self.enter().map(|mut engine| engine.add_handler(id))
    }

    pub(crate) fn set_callback(&self, operation: OperationId, callback: M::Callback<M>) {
        M::with(&self.user_code, |code| {
            let index = operation.index() as usize;
            code.callbacks.resize_with(code.callbacks.len().max(index + 1), || None);
            code.callbacks[index] = Some((operation, callback));
        });
        _ = self.enter().map(|mut engine| engine.set_callback(operation));
    }

    /// Drops all handlers and callbacks, which may hold handles and so keep the worker alive.
    pub(super) fn forget_user_code(&self) {
        let Ok(()) = self.enter().map(|mut engine| engine.clear_handlers()) else { return };
        let mut code = M::with(&self.user_code, std::mem::take);
        // All buffers go to the engine before any of the user's destructors can panic.
        let buffers = code
            .callbacks
            .iter_mut()
            .flatten()
            .map(|(operation, callback)| (*operation, callback.retained()));
        if let Ok(mut engine) = self.enter() {
            buffers.for_each(|(operation, retained)| engine.detach(operation, retained));
        } else {
            buffers.for_each(std::mem::forget);
        }
    }
}

/// Runs what is due, unless another thread or an outer call is at it. True if that was anything.
#[inline(never)]
pub(crate) fn run_calls<M: Mode>(worker: &Handle<M>) -> bool {
    /// Lets the calls go on after one has panicked.
    struct Turn<'a, M: Mode>(&'a WorkerInner<M>);

    impl<M: Mode> Drop for Turn<'_, M> {
        fn drop(&mut self) {
            _ = self.0.enter().map(|mut engine| engine.end_calls());
        }
    }

    if !worker.enter().is_ok_and(|mut engine| engine.begin_calls()) {
        return false;
    }
    let _turn = Turn::<M>(worker);
    // A call may start an operation that is done at once, and so add another for ever.
    for _ in 0..1024 {
        match worker.enter().ok().and_then(|mut engine| engine.next_call()) {
            Some(Call::Completed(operation)) => complete::<M>(worker, operation),
            Some(Call::Message(number)) => handle::<M>(worker, number),
            None => break,
        }
    }
    true
}

fn complete<M: Mode>(worker: &Handle<M>, operation: OperationId) {
    let take = |code: &mut UserCode<M>| {
        code.callbacks.get_mut(operation.index() as usize)?.take_if(|(id, _)| *id == operation)
    };
    if let Some((_, mut callback)) = M::with(&worker.user_code, take)
        && let Some(result) = worker.enter().ok().and_then(|mut engine| engine.take(operation))
    {
        callback.run(result, worker);
    }
}

fn handle<M: Mode>(worker: &Handle<M>, number: u32) {
    let Ok(message) = Message::open(worker, number) else { return };
    let id = message.envelope().tag as u16;
    if let Some(handler) = M::with(&worker.user_code, |code| code.handlers.get(&id).cloned()) {
        M::with(&*handler, |handler| handler(message));
    }
}
