//! Waiting for whichever of many requests ends next.

use std::fmt;
use std::time::{Duration, Instant};

use slab::Slab;

use super::calls::run_calls;
use super::{Handle, Keep, Keepable, Local, Mode};
use crate::engine::completions::{Entry, Next, QueueId};
use crate::engine::operations::OperationId;
use crate::error::{Error, ErrorKind, Result};
use crate::request::{Outcome, Request};
use crate::sys::biased_lock::{BiasedLock, Guard};

/// A set of one worker's requests, of any kinds, that gives an event of the user's type `E` for each
/// as it ends. An event costs the same however many requests are pending.
///
/// Handlers may add to it during a wait, and so may other threads if the worker is shared. Dropping
/// it drops the requests that it owns.
///
/// ```
/// use farside::Context;
///
/// let context = Context::new()?;
/// let (server, client) = (context.worker()?, context.worker()?);
/// let listener = server.listen("127.0.0.1:0")?;
/// let connecting = client.start_connect(listener.local_addr(), &[]);
/// let (to_client, to_server) = (listener.accept()?, connecting.wait()?);
///
/// let queue = server.completion_queue()?;
/// for tag in 0..100 {
///     queue.push(to_client.start_recv(tag, vec![0u8; 5]), move |outcome| (tag, outcome))?;
/// }
/// to_server.send(42, "hello")?;
/// let (tag, outcome) = queue.wait()?.unwrap();
/// assert_eq!((tag, outcome?.buffer, queue.len()), (42, b"hello".to_vec(), 99));
/// # Ok::<(), farside::Error>(())
/// ```
pub struct CompletionQueue<E, M: Mode = Local> {
    worker: Handle<M>,
    id: QueueId,
    sources: BiasedLock<Slab<Source<E, M>>>,
}

/// Where an entry's event comes from.
enum Source<E, M: Mode> {
    Event(E),
    Request(M::Conclusion<E>),
}

pub trait Conclude<E> {
    /// The request must have ended.
    fn conclude(&mut self) -> Option<E>;
}

impl<T: Outcome<M>, E, M: Mode, F> Conclude<E> for Option<(Request<T, M>, F)>
where
    F: FnOnce(Result<T, T::Error>) -> E,
{
    fn conclude(&mut self) -> Option<E> {
        self.take().map(|(request, event)| event(request.wait()))
    }
}

impl<E, M: Mode> CompletionQueue<E, M> {
    pub(super) fn new(worker: &Handle<M>) -> Result<Self> {
        let id = worker.enter()?.open_queue();
        Ok(Self { worker: worker.clone(), id, sources: BiasedLock::new(Slab::new(), true) })
    }

    /// Takes over a request. `event` is called with its outcome, by whoever takes it from the queue.
    ///
    /// A request that is another worker's, or is being [watched](Self::watch), is an error and is dropped.
    pub fn push<T: Outcome<M>>(
        &self,
        request: Request<T, M>,
        event: impl FnOnce(Result<T, T::Error>) -> E + Keepable<M>,
    ) -> Result<()> {
        let operation = self.operation_of(&request)?;
        self.add(operation, Source::Request(Keep::<M>::keep_conclusion(event, request)))
    }

    /// Gives `event` when a request ends that the caller keeps, so as to be able to cancel it. Its
    /// [`wait`](Request::wait) then returns at once.
    ///
    /// The event comes once, even if the request is waited for or dropped meanwhile. It is an error
    /// if the request is another worker's, or is being watched already.
    pub fn watch<T: Outcome<M>>(&self, request: &Request<T, M>, event: E) -> Result<()> {
        self.add(self.operation_of(request)?, Source::Event(event))
    }

    fn operation_of<T: Outcome<M>>(&self, request: &Request<T, M>) -> Result<Option<OperationId>> {
        if request.is_of_another(&self.worker) {
            let text = "the request is another worker's (make a completion queue for each worker)";
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        Ok(request.pending().map(|(_, operation)| operation))
    }

    fn add(&self, operation: Option<OperationId>, source: Source<E, M>) -> Result<()> {
        // If it is refused, its destructor runs after both of these.
        let mut engine = self.worker.enter()?;
        let mut sources = self.sources()?;
        // Inside the engine, so that nobody takes the entry before it has its source.
        engine.enqueue(Entry { queue: self.id, index: sources.vacant_key() }, operation)?;
        sources.insert(source);
        Ok(())
    }

    #[inline(always)]
    fn sources(&self) -> Result<Guard<'_, Slab<Source<E, M>>>> {
        self.sources.lock_often(|| Ok(()))
    }

    /// The next event, if a request has ended. It advances the worker, runs the handlers that are due, and never sleeps.
    pub fn try_next(&self) -> Result<Option<E>> {
        let mut engine = self.worker.enter()?;
        let mut next = engine.dequeue(self.id);
        if !matches!(next, Next::Ended(_)) {
            engine.poll();
            next = engine.dequeue(self.id);
        }
        let has_calls = engine.has_calls();
        drop(engine);
        // It is made first, so that a handler's panic leaves no entry behind.
        let event = if let Next::Ended(index) = next { self.event(index) } else { None };
        if has_calls {
            run_calls::<M>(&self.worker);
        }
        Ok(event)
    }

    /// Waits for the next event. `None` if the queue is empty.
    pub fn wait(&self) -> Result<Option<E>> {
        loop {
            match self.dequeue()? {
                Next::Ended(index) => return Ok(self.event(index)),
                Next::Pending => self.next_end(false).wait()?,
                Next::Empty => return Ok(None),
            }
        }
    }

    /// Waits for the next event, also if the queue is empty so far. `None` after `timeout`.
    pub fn wait_timeout(&self, timeout: Duration) -> Result<Option<E>> {
        let mut start = None;
        loop {
            if let Next::Ended(index) = self.dequeue()? {
                return Ok(self.event(index));
            }
            let left = timeout.saturating_sub(start.get_or_insert_with(Instant::now).elapsed());
            if !self.next_end(true).done_within(left) {
                return Ok(None);
            }
        }
    }

    /// Awaits the next event, on any executor. `None` if the queue is empty. Dropping the future loses no event.
    pub async fn next(&self) -> Result<Option<E>> {
        loop {
            match self.dequeue()? {
                Next::Ended(index) => return Ok(self.event(index)),
                Next::Pending => self.next_end(false).await?,
                Next::Empty => return Ok(None),
            }
        }
    }

    /// How many events are still to be taken, whether their requests have ended or not.
    pub fn len(&self) -> usize {
        self.sources().map_or(0, |sources| sources.len())
    }

    /// Whether there is no event still to be taken.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    fn dequeue(&self) -> Result<Next> {
        Ok(self.worker.enter()?.dequeue(self.id))
    }

    fn next_end(&self, even_if_empty: bool) -> Request<(), M> {
        Request::start(
            &self.worker,
            (),
            |engine, ()| Ok(engine.await_entry(self.id, even_if_empty)),
        )
    }

    fn event(&self, index: usize) -> Option<E> {
        let source = self.sources().ok()?.remove(index);
        match source {
            Source::Event(event) => Some(event),
            Source::Request(mut request) => request.conclude(),
        }
    }
}

impl<E, M: Mode> Drop for CompletionQueue<E, M> {
    fn drop(&mut self) {
        _ = self.worker.enter().map(|mut engine| engine.close_queue(self.id));
    }
}

impl<E, M: Mode> fmt::Debug for CompletionQueue<E, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CompletionQueue").field("len", &self.len()).finish_non_exhaustive()
    }
}
