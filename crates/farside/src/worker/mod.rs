//! Workers: the queues that a thread's endpoints, listeners and requests live in.

pub(crate) mod calls;
mod completions;
mod crowding;
mod inner;
mod metrics;
mod mode;
#[cfg(feature = "tokio")]
mod tokio;
pub(crate) mod wait;

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::time::{Duration, Instant};

use calls::run_calls;
pub use completions::CompletionQueue;
pub(crate) use inner::{Handle, WorkerInner};
pub(crate) use mode::sealed::Keep;
pub use mode::{Keepable, Local, Mode, Shared};
use wait::{Pace, wait_for};

use crate::connect::{Incoming, ListeningSocket, dial_blocking};
use crate::context::Context;
use crate::endpoint::Endpoint;
use crate::engine::operations::OperationId;
use crate::engine::peer::{EndpointId, PeerId};
use crate::error::Result;
use crate::listener::Listener;
use crate::memory::atomic::Until;
use crate::memory::local::{Movable, Sink};
use crate::message::{self, Envelope, Message, Received, Tag};
use crate::protocol::matching::USER_SPACE;
use crate::region::Region;
use crate::request::Request;
use crate::sys::EventFd;
use crate::{lend, watch};

/// A set of queues, with the endpoints and listeners that use them. Clones share it.
///
/// Its operations advance while a thread waits on it, and otherwise on the context's service thread.
/// When its last handle of any kind is dropped it closes its endpoints, and waits until what was sent
/// is delivered. It gives up, with a warning in the log, on a peer that takes nothing for `FARSIDE_PEER_TIMEOUT`.
///
/// ```
/// use farside::Context;
///
/// let context = Context::new()?;
/// let (server, client) = (context.worker()?, context.worker()?);
/// let listener = server.listen("127.0.0.1:0")?;
/// let connecting = client.start_connect(listener.local_addr(), &[]);
/// let to_client = listener.accept()?;
/// let to_server = connecting.wait()?;
///
/// to_server.send(7, "hello")?;
/// let mut text = [0u8; 16];
/// let envelope = to_client.recv(7, &mut text)?;
/// assert_eq!(&text[..envelope.len], b"hello");
/// # Ok::<(), farside::Error>(())
/// ```
pub struct Worker<M: Mode = Local>(pub(crate) Handle<M>);

impl<M: Mode> Worker<M> {
    pub(crate) fn new(context: &Context) -> Result<Self> {
        Ok(Self(WorkerInner::new(context)?.into()))
    }

    /// The context that it was made from.
    pub fn context(&self) -> &Context {
        &self.0.context
    }

    /// Listens at `host:port`, `[v6]:port`, or a bare host with the default port. Port 0 takes any
    /// free one, and `[::]` every address of both families.
    pub fn listen(&self, address: impl fmt::Display) -> Result<Listener<M>> {
        self.0.core.creator().check()?;
        let socket = ListeningSocket::bind(&self.context().0.resources, &address.to_string())?;
        let address = socket.address;
        let number = self.0.enter()?.listen(socket);
        Ok(Listener::new(self.0.clone(), number, address))
    }

    /// Connects to a listener over the best transport that works, and waits until it accepts.
    pub fn connect(&self, address: impl fmt::Display) -> Result<Endpoint<M>> {
        self.connect_with(address, &[])
    }

    /// Connects, and shows the listener up to 4 KiB of `data` before it decides.
    pub fn connect_with(&self, address: impl fmt::Display, data: &[u8]) -> Result<Endpoint<M>> {
        let resources = &self.context().0.resources;
        // A waker, a destructor or a log subscriber may get here on the thread that runs handshakes.
        if resources.tasks.are_on_this_thread() {
            return Endpoint::attach(
                &self.0,
                dial_blocking(resources, &address.to_string(), data)?,
            );
        }
        self.start_connect(address, data).wait()
    }

    /// Starts a [`connect_with`](Self::connect_with).
    pub fn start_connect(
        &self,
        address: impl fmt::Display,
        data: &[u8],
    ) -> Request<Endpoint<M>, M> {
        let address = address.to_string();
        Request::start(&self.0, (), |engine, ()| engine.connect(&address, data).map(Some))
    }

    /// Takes on a caller, which may come from another worker's listener.
    pub fn accept(&self, incoming: Incoming) -> Result<Endpoint<M>> {
        Endpoint::accept(&self.0, incoming)
    }

    /// Another handle to an endpoint, such as the source of a message.
    pub fn endpoint(&self, id: EndpointId) -> Result<Endpoint<M>> {
        Endpoint::find(&self.0, PeerId(id.0))
    }

    /// Receives a message from any endpoint into the start of `buffer`.
    ///
    /// Endpoints whose messages are waiting take turns. The loss of an endpoint ends this wait only once its message has begun to arrive.
    pub fn recv(&self, tag: impl Into<Tag>, buffer: &mut (impl Sink + ?Sized)) -> Result<Envelope> {
        message::recv::<M>(&self.0, tag.into(), PeerId::NONE, buffer.span_mut())
    }

    /// Starts a [`recv`](Self::recv). If the request is dropped, its message goes to the next receive.
    pub fn start_recv<B: Movable + Sink>(
        &self,
        tag: impl Into<Tag>,
        buffer: B,
    ) -> Request<Received<B>, M> {
        message::start_recv(&self.0, tag.into(), USER_SPACE, PeerId::NONE, buffer)
    }

    /// Describes the message that a receive would get now, without taking it or waiting.
    pub fn probe(&self, tag: impl Into<Tag>) -> Result<Option<Envelope>> {
        message::probe::<M>(&self.0, tag.into().pattern(USER_SPACE, PeerId::NONE))
    }

    /// Has `handler` called with each active message that is sent to `id`, in place of any earlier handler.
    ///
    /// Handlers and callbacks run one at a time, inside calls that wait on this worker or poll it.
    /// They may use the worker, and are dropped with its last `Worker` handle.
    pub fn on_message(&self, id: u16, handler: impl FnMut(Message<M>) + Keepable<M>) -> Result<()> {
        self.0.set_handler(id, Keep::<M>::keep_handler(handler))
    }

    /// Waits for the aligned 64-bit word at `offset` of a local region, and returns its value.
    ///
    /// A [`Signal`](crate::Signal) wakes it at once, and any other write within 20 ms, or later if very many words are awaited. To have it end
    /// if the writer is lost, use [`Endpoint::wait_until`].
    #[inline]
    pub fn wait_until(&self, region: &Region, offset: usize, until: Until) -> Result<u64> {
        watch::wait::<M>(&self.0, PeerId::NONE, region, offset, until)
    }

    /// Starts a [`wait_until`](Self::wait_until).
    pub fn start_wait_until(
        &self,
        region: &Region,
        offset: usize,
        until: Until,
    ) -> Request<u64, M> {
        watch::start(&self.0, PeerId::NONE, region, offset, until)
    }

    /// [Flushes](Endpoint::flush) all its endpoints at once, and fails with what any of them reports.
    ///
    /// An endpoint that was lost while it needed a flush fails the next one. Apart from that, endpoints
    /// that have ended are left out.
    pub fn flush(&self) -> Result<()> {
        lend::nothing::<M>(&self.0, |engine| engine.flush_all()).map(drop)
    }

    /// Starts a [`flush`](Self::flush).
    pub fn start_flush(&self) -> Request<(), M> {
        Request::start(&self.0, (), |engine, ()| engine.flush_all())
    }

    /// Makes an empty queue, for waiting on many of this worker's requests at once.
    pub fn completion_queue<E>(&self) -> Result<CompletionQueue<E, M>> {
        CompletionQueue::new(&self.0)
    }

    /// Lets the operations that `work` starts gather, and sends them together when it returns or waits.
    /// On verbs they go as one chain, and on TCP as one write. If `work` takes over about a
    /// millisecond, they may leave sooner.
    pub fn gather<R>(&self, work: impl FnOnce() -> R) -> R {
        struct Gathering<'a, M: Mode>(&'a WorkerInner<M>);

        impl<M: Mode> Drop for Gathering<'_, M> {
            fn drop(&mut self) {
                _ = self.0.enter().map(|mut engine| engine.end_gathering());
            }
        }

        let is_gathering = self.0.enter().map(|mut engine| engine.begin_gathering()).is_ok();
        let _gathering = is_gathering.then(|| Gathering::<M>(&self.0));
        work()
    }

    /// Does what can be done without waiting, handlers and callbacks too. True if a request has
    /// finished or a message has come since the last call of this or [`wait`](Self::wait).
    pub fn progress(&self) -> Result<bool> {
        let mut engine = self.0.enter()?;
        engine.poll();
        let (has_news, has_calls) = (engine.mark_news_seen(), engine.has_calls());
        drop(engine);
        Ok(has_calls && run_calls::<M>(&self.0) || has_news)
    }

    /// Calls [`progress`](Self::progress) until it returns true, and sleeps meanwhile. False after `timeout`.
    pub fn wait(&self, timeout: Duration) -> Result<bool> {
        let mut pace = Pace::until(Instant::now().checked_add(timeout));
        let found = wait_for::<M, _>(&self.0, &mut pace, OperationId::NONE, |engine| {
            (engine.mark_news_seen() || engine.has_calls()).then_some(())
        })?;
        run_calls::<M>(&self.0);
        Ok(found.is_some())
    }

    /// A descriptor for an event loop. After [`arm`](Self::arm) has returned true, it becomes
    /// readable when [`progress`](Self::progress) has something to report. Do not read it.
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        self.0.event_fd().map(|event_fd| event_fd.as_fd())
    }

    /// Prepares to sleep on the [`descriptor`](Self::descriptor). On false, do not sleep: call
    /// [`progress`](Self::progress), look at your requests, and try again.
    pub fn arm(&self) -> Result<bool> {
        self.0.arm()
    }
}

impl<M: Mode> WorkerInner<M> {
    fn event_fd(&self) -> Result<&Arc<EventFd>> {
        self.core.creator().check()?;
        match self.event_fd.get() {
            Some(event_fd) => Ok(event_fd),
            None => EventFd::new().map(|event_fd| self.event_fd.get_or_init(|| Arc::new(event_fd))),
        }
    }

    fn arm(&self) -> Result<bool> {
        let (event_fd, mut engine) = (self.event_fd()?, self.enter()?);
        Ok(!engine.has_calls() && engine.arm_event_loop(event_fd))
    }
}

impl<M: Mode> Clone for Worker<M> {
    fn clone(&self) -> Self {
        self.0.workers.fetch_add(1, Relaxed);
        Self(self.0.clone())
    }
}

impl<M: Mode> Drop for Worker<M> {
    fn drop(&mut self) {
        if self.0.workers.fetch_sub(1, AcqRel) == 1 {
            M::end_reuse(&self.0);
            self.0.forget_user_code();
        }
    }
}

impl<M: Mode> fmt::Debug for Worker<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker").finish_non_exhaustive()
    }
}
