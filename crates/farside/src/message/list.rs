//! Messages that lie in several buffers, at either end.

use super::{Envelope, Message, Received, Tag};
use crate::endpoint::Endpoint;
use crate::engine::peer::PeerId;
use crate::engine::{Engine, Started};
use crate::error::Result;
use crate::lend;
use crate::memory::local::{List, Movable, Sink, Source};
use crate::memory::spans::Spans;
use crate::protocol::heading::Heading;
use crate::protocol::matching::USER_SPACE;
use crate::request::Request;
use crate::worker::{Mode, Worker};

impl<M: Mode> Endpoint<M> {
    /// [Sends](Self::send) the buffers of a list, one after the other, as one message. The receiver need
    /// not know where they meet.
    pub fn send_vectored(&self, tag: u64, list: &[impl Source]) -> Result<()> {
        lend::borrowed_sources::<M>(&self.0.worker, list, self.begin_send(tag)).map(drop)
    }

    /// Starts a [`send_vectored`](Self::send_vectored).
    pub fn start_send_vectored<B: Movable>(&self, tag: u64, list: List<B>) -> Request<List<B>, M> {
        lend::sources(&self.0.worker, list, self.begin_send(tag))
    }

    /// [Receives](Self::recv) a message into the buffers of a list, filling one after the other.
    pub fn recv_vectored(&self, tag: impl Into<Tag>, list: &mut [impl Sink]) -> Result<Envelope> {
        lend::borrowed_sinks::<M>(&self.0.worker, list, begin_recv(tag.into(), self.0.id))
            .map(Envelope::of)
    }

    /// Starts a [`recv_vectored`](Self::recv_vectored).
    pub fn start_recv_vectored<B: Movable + Sink>(
        &self,
        tag: impl Into<Tag>,
        list: List<B>,
    ) -> Request<Received<List<B>>, M> {
        lend::sinks(&self.0.worker, list, begin_recv(tag.into(), self.0.id))
    }

    fn begin_send(&self, tag: u64) -> impl FnOnce(&mut Engine, Spans) -> Started {
        move |engine, data| {
            engine.send_joined(self.0.id, Heading::tagged(USER_SPACE, tag, None), &[], data)
        }
    }
}

impl<M: Mode> Worker<M> {
    /// As [`Endpoint::recv_vectored`], from any endpoint.
    pub fn recv_vectored(&self, tag: impl Into<Tag>, list: &mut [impl Sink]) -> Result<Envelope> {
        lend::borrowed_sinks::<M>(&self.0, list, begin_recv(tag.into(), PeerId::NONE))
            .map(Envelope::of)
    }

    /// Starts a [`recv_vectored`](Self::recv_vectored).
    pub fn start_recv_vectored<B: Movable + Sink>(
        &self,
        tag: impl Into<Tag>,
        list: List<B>,
    ) -> Request<Received<List<B>>, M> {
        lend::sinks(&self.0, list, begin_recv(tag.into(), PeerId::NONE))
    }
}

impl<M: Mode> Message<M> {
    /// Receives the payload into the buffers of a list, filling one after the other.
    pub fn recv_vectored(self, list: &mut [impl Sink]) -> Result<Envelope> {
        let (worker, receive) = self.into_parts();
        lend::borrowed_sinks::<M>(&worker, list, receive).map(Envelope::of)
    }

    /// Starts a [`recv_vectored`](Self::recv_vectored).
    pub fn start_recv_vectored<B: Movable + Sink>(
        self,
        list: List<B>,
    ) -> Request<Received<List<B>>, M> {
        let (worker, receive) = self.into_parts();
        lend::sinks(&worker, list, receive)
    }
}

fn begin_recv(tag: Tag, source: PeerId) -> impl FnOnce(&mut Engine, Spans<true>) -> Started {
    move |engine, sinks| {
        engine.receive_list(tag.pattern(USER_SPACE, source), tag.takes, sinks).map(Some)
    }
}
