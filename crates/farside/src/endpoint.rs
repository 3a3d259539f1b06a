//! A connection to one peer.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use crate::connect::{Connection, Incoming, PassedOver};
use crate::engine::operations::Output;
use crate::engine::peer::{Counters, EndpointId, Info, PeerId};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::atomic::Until;
use crate::memory::key::Key;
use crate::memory::local::{Movable, Sink, Source};
use crate::memory::shared::Span;
use crate::memory::spans::Spans;
use crate::message::{self, Envelope, Received, Tag};
use crate::protocol::heading::Heading;
use crate::protocol::matching::USER_SPACE;
use crate::protocol::transport::Transport;
use crate::region::Region;
use crate::remote::RemoteRegion;
use crate::request::{Request, outcome};
use crate::route::Path;
use crate::transport::counts::RailCounters;
use crate::worker::{Handle, Local, Mode};
use crate::{lend, watch};

/// A connection to a peer. Clones share it.
///
/// When its last clone and its last [`RemoteRegion`] are dropped, it closes in the background.
pub struct Endpoint<M: Mode = Local>(pub(crate) M::Ptr<EndpointInner<M>>);

/// One of the handles that the engine counts.
pub struct EndpointInner<M: Mode> {
    pub(crate) worker: Handle<M>,
    pub(crate) id: PeerId,
    pub(crate) info: Arc<Info>,
}

impl<M: Mode> Endpoint<M> {
    fn new(worker: &Handle<M>, info: Arc<Info>) -> Self {
        Self(EndpointInner { worker: worker.clone(), id: info.id, info }.into())
    }

    pub(crate) fn accept(worker: &Handle<M>, incoming: Incoming) -> Result<Self> {
        Self::attach(worker, incoming.accept(&worker.context.0.resources)?)
    }

    pub(crate) fn attach(worker: &Handle<M>, connection: Connection) -> Result<Self> {
        let info = worker.enter()?.attach(connection)?;
        Ok(Self::new(worker, info))
    }

    pub(crate) fn find(worker: &Handle<M>, id: PeerId) -> Result<Self> {
        let gone = || {
            Error::new(
                ErrorKind::Closed,
                "the endpoint has ended and was dropped, or is another worker's",
            )
        };
        let info = worker.enter()?.add_handle(id).ok_or_else(gone)?;
        Ok(Self::new(worker, info))
    }

    /// Its id, as messages from it show.
    pub fn id(&self) -> EndpointId {
        EndpointId(self.0.id.0)
    }

    /// The transport that it uses.
    pub fn transport(&self) -> Transport {
        self.0.info.transport
    }

    /// The peer's end of the TCP connection on which the two met.
    pub fn peer_addr(&self) -> SocketAddr {
        self.0.info.address
    }

    /// This end of that connection.
    pub fn local_addr(&self) -> SocketAddr {
        self.0.info.local_address
    }

    /// The local ends of its rails, best first. There are none unless the transport is verbs.
    pub fn paths(&self) -> &[Path] {
        &self.0.info.paths
    }

    /// The state of each of its rails, and what that has carried, in the order of [`paths`](Self::paths).
    pub fn rails(&self) -> Vec<RailCounters> {
        self.0.worker.enter().map(|engine| engine.rails(self.0.id)).unwrap_or_default()
    }

    /// Why each better transport is not used.
    pub fn passed_over(&self) -> &[PassedOver] {
        &self.0.info.passed_over
    }

    /// What it has done so far. Threads that use one mapped region at the same time may miss counts.
    pub fn counters(&self) -> Counters {
        self.0.worker.enter().map(|engine| engine.counters(self.0.id)).unwrap_or_default()
    }

    /// The error that a new operation would get, if the endpoint is closed or lost.
    pub fn check(&self) -> Result<()> {
        self.0.worker.enter()?.check(self.0.id)
    }

    /// Asks the peer for the range and rights that one of its keys grants.
    pub fn unpack(&self, key: &Key) -> Result<RemoteRegion<M>> {
        self.start_unpack(key).wait()
    }

    /// Starts an [`unpack`](Self::unpack).
    pub fn start_unpack(&self, key: &Key) -> Request<RemoteRegion<M>, M> {
        Request::start(&self.0.worker, (), |engine, ()| engine.unpack(self.0.id, key).map(Some))
    }

    /// Sends a tagged message of any size, and returns once `data` is free again.
    ///
    /// A long message waits for its receive, and so does any while the receiver holds too many that nobody asked for.
    #[inline(always)]
    pub fn send(&self, tag: u64, data: &(impl Source + ?Sized)) -> Result<()> {
        let data = data.span();
        if self.transport() == Transport::Shm
            && let Some(mut engine) = self.0.worker.step_in()
            && engine.send_short(self.0.id, USER_SPACE, tag, data)
        {
            return Ok(());
        }
        self.send_any(tag, data)
    }

    #[inline(never)]
    fn send_any(&self, tag: u64, data: Span<'_>) -> Result<()> {
        lend::borrowed::<M, false>(&self.0.worker, data, |engine, data| {
            engine.send(self.0.id, USER_SPACE, tag, data)
        })
        .map(drop)
    }

    /// Starts a [`send`](Self::send).
    #[inline(always)]
    pub fn start_send<B: Movable>(&self, tag: u64, data: B) -> Request<B, M> {
        self.start_send_in(USER_SPACE, tag, data)
    }

    /// As [`send`](Self::send), with a number beside the bytes. It arrives as [`Envelope::immediate`].
    pub fn send_with(&self, tag: u64, immediate: u64, data: &(impl Source + ?Sized)) -> Result<()> {
        let heading = Heading::tagged(USER_SPACE, tag, Some(immediate));
        lend::borrowed::<M, false>(&self.0.worker, data.span(), |engine, data| {
            engine.send_tagged(self.0.id, heading, data)
        })
        .map(drop)
    }

    /// Starts a [`send_with`](Self::send_with).
    #[inline]
    pub fn start_send_with<B: Movable>(&self, tag: u64, immediate: u64, data: B) -> Request<B, M> {
        let heading = Heading::tagged(USER_SPACE, tag, Some(immediate));
        lend::source(&self.0.worker, data, |engine, data| {
            engine.send_tagged(self.0.id, heading, data)
        })
    }

    /// Sends a short message, with an [immediate](Self::send_with) or without, if that takes no waiting.
    ///
    /// On false nothing was sent, and trying again need not help: use [`start_send`](Self::start_send).
    #[inline]
    pub fn try_send(
        &self,
        tag: u64,
        immediate: Option<u64>,
        data: &(impl Source + ?Sized),
    ) -> Result<bool> {
        let heading = Heading::tagged(USER_SPACE, tag, immediate);
        self.0.worker.enter()?.try_send(self.0.id, heading, data.span())
    }

    /// Receives a message from this peer into the start of `buffer`. Messages that came before the
    /// endpoint ended can still be received.
    #[inline(always)]
    pub fn recv(&self, tag: impl Into<Tag>, buffer: &mut (impl Sink + ?Sized)) -> Result<Envelope> {
        let (worker, tag, sink) = (&self.0.worker, tag.into(), buffer.span_mut());
        match self.transport() {
            Transport::Shm => message::recv_polling::<M>(worker, tag, self.0.id, sink),
            _ => message::recv::<M>(worker, tag, self.0.id, sink),
        }
    }

    /// Starts a [`recv`](Self::recv). If the request is dropped, its message goes to the next receive.
    #[inline(always)]
    pub fn start_recv<B: Movable + Sink>(
        &self,
        tag: impl Into<Tag>,
        buffer: B,
    ) -> Request<Received<B>, M> {
        self.start_recv_in(USER_SPACE, tag, buffer)
    }

    /// Describes the message that a receive would get now, without taking it or waiting.
    pub fn probe(&self, tag: impl Into<Tag>) -> Result<Option<Envelope>> {
        message::probe::<M>(&self.0.worker, tag.into().pattern(USER_SPACE, self.0.id))
    }

    /// Sends an active message, with a header of up to 256 bytes, to the peer's [handler](crate::Worker::on_message)
    /// of that id. If it has none, the next [`flush`](Self::flush) says so.
    pub fn send_active(
        &self,
        handler: u16,
        header: &[u8],
        payload: &(impl Source + ?Sized),
    ) -> Result<()> {
        lend::borrowed::<M, false>(&self.0.worker, payload.span(), self.active(handler, header))
            .map(drop)
    }

    /// Starts a [`send_active`](Self::send_active).
    pub fn start_send_active<B: Movable>(
        &self,
        handler: u16,
        header: &[u8],
        payload: B,
    ) -> Request<B, M> {
        lend::source(&self.0.worker, payload, self.active(handler, header))
    }

    fn active(
        &self,
        handler: u16,
        header: &[u8],
    ) -> impl FnOnce(&mut crate::engine::Engine, Span<'static>) -> crate::engine::Started {
        let heading = Heading::active(handler, None);
        move |engine, payload| engine.send_joined(self.0.id, heading, header, Spans::One(payload))
    }

    /// Waits until every put and atomic started so far has taken effect at the peer. It fails if
    /// the peer refused one of them, or an active message, and no flush has said so yet.
    #[inline]
    pub fn flush(&self) -> Result<()> {
        lend::nothing::<M>(&self.0.worker, |engine| engine.flush(self.0.id, None)).map(drop)
    }

    /// Starts a [`flush`](Self::flush).
    pub fn start_flush(&self) -> Request<(), M> {
        Request::start(&self.0.worker, (), |engine, ()| engine.flush(self.0.id, None))
    }

    /// Makes the puts, gets and atomics started so far take effect before anything that starts after
    /// this has returned. It waits only where the transport would not keep that order by itself.
    #[inline]
    pub fn fence(&self) -> Result<()> {
        lend::nothing::<M>(&self.0.worker, |engine| engine.fence(self.0.id, None)).map(drop)
    }

    /// Starts a [`fence`](Self::fence).
    pub fn start_fence(&self) -> Request<(), M> {
        Request::start(&self.0.worker, (), |engine, ()| engine.fence(self.0.id, None))
    }

    /// As [`Worker::wait_until`](crate::Worker::wait_until), but it fails if this endpoint ends first.
    #[inline]
    pub fn wait_until(&self, region: &Region, offset: usize, until: Until) -> Result<u64> {
        watch::wait::<M>(&self.0.worker, self.0.id, region, offset, until)
    }

    /// Starts a [`wait_until`](Self::wait_until).
    pub fn start_wait_until(
        &self,
        region: &Region,
        offset: usize,
        until: Until,
    ) -> Request<u64, M> {
        watch::start(&self.0.worker, self.0.id, region, offset, until)
    }

    /// Refuses new operations, delivers all that was sent, and waits until the peer has it.
    pub fn close(&self) -> Result<()> {
        self.start_close().wait()
    }

    /// Starts a [`close`](Self::close).
    pub fn start_close(&self) -> Request<(), M> {
        Request::start(&self.0.worker, (), |engine, ()| Ok(Some(engine.await_end(self.0.id, true))))
    }

    /// A request that ends with the endpoint: well if either side closed it, and otherwise with the cause.
    pub fn closed(&self) -> Request<(), M> {
        Request::start(&self.0.worker, (), |engine, ()| {
            Ok(Some(engine.await_end(self.0.id, false)))
        })
    }

    /// Ends the endpoint at once. Its operations fail and give their buffers back, and the peer
    /// changes no more bytes of a [revocable](crate::RegionBuilder::revocable) region.
    pub fn abort(&self) {
        _ = self.0.worker.enter().map(|mut engine| engine.abort(self.0.id));
    }

    #[inline(always)]
    pub(crate) fn start_send_in<B: Movable>(&self, space: u32, tag: u64, data: B) -> Request<B, M> {
        lend::source(
            &self.0.worker,
            data,
            #[inline(always)]
            |engine, data| engine.send(self.0.id, space, tag, data),
        )
    }

    #[inline(always)]
    pub(crate) fn start_recv_in<B: Movable + Sink>(
        &self,
        space: u32,
        tag: impl Into<Tag>,
        buffer: B,
    ) -> Request<Received<B>, M> {
        message::start_recv(&self.0.worker, tag.into(), space, self.0.id, buffer)
    }

    /// What errors call the peer, such as "rank 3". Only the first name counts.
    pub(crate) fn set_name(&self, name: String) {
        _ = self.0.info.name.set(name);
    }
}

outcome!(Endpoint<M>, |completion, worker| match completion.into_output() {
    Output::Endpoint(info) => Ok(Endpoint::new(worker, info)),
    Output::Caller(_, incoming) => Endpoint::accept(worker, incoming),
    _ => unreachable!("a connect or an accept brings an endpoint or a caller"),
});

impl<M: Mode> Drop for EndpointInner<M> {
    fn drop(&mut self) {
        _ = self.worker.enter().map(|mut engine| engine.drop_handle(self.id));
    }
}

impl<M: Mode> Clone for Endpoint<M> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<M: Mode> fmt::Debug for Endpoint<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Endpoint to {}", self.0.info)
    }
}
