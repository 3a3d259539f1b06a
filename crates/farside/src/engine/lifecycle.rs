//! An endpoint's beginning and its three ends: closed, aborted or lost.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use super::heartbeat::ping_period;
use super::operations::{OperationId, Purpose};
use super::peer::{Closing, Counters, Info, Peer, PeerId};
use super::{Engine, token};
use crate::connect::Connection;
use crate::error::{Error, ErrorKind, Result, contain_panic};
use crate::protocol::frame::{Header, Kind};
use crate::sys::Interest;
use crate::transport::counts::{LinkCounts, RailCounters};
use crate::transport::io::LinkId;

impl Engine {
    /// Takes on a connection. Its endpoint starts with one handle.
    pub(crate) fn attach(&mut self, connection: Connection) -> Result<Arc<Info>> {
        static SERIAL: AtomicU64 = AtomicU64::new(1);
        let Connection {
            mut link,
            transport,
            protocol,
            address,
            local_address,
            paths,
            passed_over,
            peer_timeout,
        } = connection;
        let index = self.peers.slab.vacant_key();
        if index >> PeerId::INDEX_BITS != 0 {
            let text =
                format!("a worker can have {index} endpoints (drop some, or use more workers)");
            return Err(Error::new(ErrorKind::LimitExceeded, text));
        }
        let id = PeerId(SERIAL.fetch_add(1, Relaxed) << PeerId::INDEX_BITS | index as u64);
        link.attach(
            &mut self.peers.io,
            LinkId { index, token: token::of(id), waker: self.mailbox.waker_for(id) },
        )?;
        let (name, mapped) = (OnceLock::new(), Default::default());
        let info = Arc::new(Info {
            id,
            transport,
            address,
            local_address,
            paths,
            passed_over,
            name,
            mapped,
        });
        self.peers.slab.insert(Peer::new(info.clone(), link, ping_period(peer_timeout)));
        self.peers.io.wake_at(self.heartbeat.quicken(ping_period(peer_timeout)));
        // A new doorbell is not armed yet, and an engine that never was has no ticks.
        self.peers.io.disarm();
        self.operations.has_deferred = true;
        contain_panic(|| tracing::debug!(peer = %info, ?protocol, "connected"));
        Ok(info)
    }

    /// Another handle to an endpoint, if it still has any.
    pub(crate) fn add_handle(&mut self, id: PeerId) -> Option<Arc<Info>> {
        let peer = self.peers.slab.get_mut(id.index()).filter(|peer| peer.id == id)?;
        peer.handles += 1;
        Some(peer.info.clone())
    }

    pub(crate) fn drop_handle(&mut self, id: PeerId) {
        let peer = &mut self.peers[id];
        peer.handles -= 1;
        match (peer.handles, peer.is_down()) {
            (0, true) => self.forget(id),
            (0, false) => self.begin_close(id),
            _ => {}
        }
    }

    fn forget(&mut self, id: PeerId) {
        self.forgotten = self.forgotten.plus(&self.counters(id));
        let lost = self.peers.slab.remove(id.index()).offers.lost;
        self.inbox.drop_lost(id, &lost, &mut self.peers);
    }

    pub(crate) fn check(&self, id: PeerId) -> Result<()> {
        self.peers[id].check()
    }

    pub(crate) fn counters(&self, id: PeerId) -> Counters {
        let peer = &self.peers[id];
        let LinkCounts { posts, work_requests, inlined, signalled, .. } = peer.link.counts();
        Counters { posts, work_requests, inlined, signalled, ..peer.counters }
            .plus(&peer.info.mapped.load())
    }

    pub(crate) fn rails(&self, id: PeerId) -> Vec<RailCounters> {
        self.peers[id].link.rails()
    }

    /// Waits for the endpoint's end. With `close`, brings it about in good order.
    pub(crate) fn await_end(&mut self, id: PeerId, close: bool) -> OperationId {
        let operation =
            self.operations.begin(id, if close { Purpose::Closing } else { Purpose::Ending });
        if self.peers[id].is_down() {
            self.end_with_peer(id, operation);
        } else if close {
            self.begin_close(id);
        }
        operation
    }

    fn begin_close(&mut self, id: PeerId) {
        let Some(peer) = self.peers.live(id).filter(|peer| peer.closing.is_none()) else { return };
        let text = format!("the endpoint to {} is closed (connect again to go on)", peer.info);
        peer.stop(Error::new(ErrorKind::Closed, text).with_peer(peer.info.address));
        peer.closing = Some(Closing::default());
        self.peers.mark_dirty(id);
    }

    /// Starts to close every endpoint and stops listening. True once none is left open.
    pub(crate) fn close_all(&mut self) -> bool {
        self.handshakes.stop(&mut self.operations);
        let open = self.peers.live_ids();
        open.iter().for_each(|&id| self.begin_close(id));
        open.is_empty()
    }

    /// Whether an endpoint that is still open has been given anything to deliver.
    pub(crate) fn has_sent_anything(&self) -> bool {
        self.peers.slab.iter().any(|(_, peer)| !peer.is_down() && has_sent_anything(peer))
    }

    pub(crate) fn stop(&mut self) {
        for id in self.peers.live_ids() {
            self.take_down(id, Error::new(ErrorKind::Closed, "the worker was dropped"));
        }
        self.settle();
        self.wake_driver();
        self.mailbox.stop();
    }

    pub(super) fn on_close(&mut self, id: PeerId) {
        let Some((peer, io)) = self.peers.with_io(id) else { return };
        let text = format!("{} has closed the endpoint (connect again to go on)", peer.info);
        let error = Error::new(ErrorKind::Closed, text).with_peer(peer.info.address);
        peer.stop(error.clone());
        let undelivered = peer.fail_unaccepted(&error, &mut self.operations, io);
        let closing = peer.closing.get_or_insert_default();
        (closing.received, closing.undelivered) = (true, closing.undelivered + undelivered);
        self.inbox.void_offers(id, &error, &mut self.peers);
    }

    /// The peer closed a link that had never carried a frame.
    pub(super) fn on_goodbye(&mut self, id: PeerId) {
        self.on_close(id);
        self.finish_close(id);
    }

    /// Takes a close as far as it can go. True if that queued a frame.
    pub(super) fn advance_close(&mut self, id: PeerId) -> bool {
        let Some((peer, io)) = self.peers.with_io(id) else { return false };
        match peer.closing {
            None => false,
            _ if peer.has_backlog() => false,
            _ if peer.link.say_goodbye_if_unused(io) => self.finish_close(id),
            Some(Closing { sent: false, received, .. }) if received || peer.is_settled() => {
                peer.send_close(Header::with(Kind::Close, 0));
                true
            }
            Some(Closing { sent: true, received: true, .. }) if !peer.link.is_sending() => {
                self.finish_close(id)
            }
            _ => false,
        }
    }

    fn finish_close(&mut self, id: PeerId) -> bool {
        self.peers[id].closing.get_or_insert_default().received = true;
        self.take_down(id, Error::new(ErrorKind::Closed, ""));
        false
    }

    /// Ends an endpoint whose link has failed, after taking what the peer had already sent.
    #[cold]
    pub(super) fn lose(&mut self, id: PeerId, cause: Error) -> Error {
        for _ in 0..if cause.kind() == ErrorKind::Protocol { 0 } else { 1 << 16 } {
            let Some(activity) = self.peers.live(id).map(|peer| peer.liveness.activity) else {
                break;
            };
            // The socket most likely fails again.
            let is_broken = self
                .read_socket(id, Interest::empty())
                .is_err_and(|it| it.kind() == ErrorKind::Protocol);
            self.poll_adapters();
            let is_broken = is_broken
                || self.peers.live(id).is_none()
                || self.take_pieces(id, self.operations.news).is_err();
            if is_broken || self.peers[id].liveness.activity == activity {
                break;
            }
        }
        // The sends that it has read count as delivered.
        if let Some((peer, io)) = self.peers.with_io(id) {
            _ = peer.take_slice_events(&mut self.operations, io);
        }
        self.take_down(id, cause)
    }

    pub(crate) fn abort(&mut self, id: PeerId) {
        self.take_down(id, Error::new(ErrorKind::Cancelled, "it was aborted on this side"));
    }

    /// Stops the link, and then fails all that used it. Returns what operations now report.
    #[cold]
    pub(super) fn take_down(&mut self, id: PeerId, cause: Error) -> Error {
        self.watches.check_all(&mut self.operations);
        let Some((peer, io)) = self.peers.with_io(id) else { return cause };
        let (has_unflushed, given_up) = (peer.has_unflushed(), given_up(peer, &cause));
        let has_unread = peer.link.shut_down(io);

        let has_closed = peer.has_closed();
        let error = match peer.error.take().filter(|_| has_closed) {
            Some(error) => error,
            None => cause.context(format_args!("lost the endpoint to {}", peer.info)),
        };
        let error = error.with_peer(peer.info.address);
        contain_panic(|| match (given_up, error.kind()) {
            (Some(what), _) => tracing::warn!("{what}: {error}"),
            (_, ErrorKind::Protocol) => tracing::warn!("{error}"),
            (_, ErrorKind::Closed) => tracing::debug!("{error}"),
            _ => tracing::info!("{error}"),
        });
        if has_unflushed && !has_closed {
            self.unflushed_loss.get_or_insert_with(|| error.clone());
        }
        if error.kind() == ErrorKind::Cancelled {
            // That kind would promise that they do not arrive.
            for send in peer.sends_in_doubt(has_unread) {
                let text = format!("{error}, when the peer may just have read the message");
                self.operations.fail(send, error.with_text(text).with_kind(ErrorKind::Closed));
            }
        }
        peer.stop(error.clone());
        peer.offers.window.close(&mut self.inbox.budget);
        peer.clear();
        if let Some(partial) = peer.payload.abandon() {
            self.inbox.abandon(partial);
        }
        self.inbox.void_offers(id, &error, &mut self.peers);
        self.operations
            .take_pending_on(id)
            .into_iter()
            .for_each(|operation| self.end_with_peer(id, operation));
        self.operations.news += 1;
        self.is_busy = true;
        self.peers.io.disarm();
        if self.peers[id].handles == 0 {
            self.forget(id);
        }
        error
    }

    /// Ends an operation of a peer whose link is down.
    fn end_with_peer(&mut self, id: PeerId, operation: OperationId) {
        let peer = &self.peers[id];
        let Some((purpose, error)) = self
            .operations
            .pending(operation)
            .map(|operation| operation.purpose)
            .zip(peer.error.clone())
        else {
            return;
        };
        match (purpose, peer.closing.as_ref().filter(|closing| closing.received)) {
            (Purpose::Closing, Some(Closing { undelivered: count @ 1.., .. })) => {
                let text = format!(
                    "{} closed without receiving {count} messages (have it receive them first)",
                    peer.info
                );
                self.operations.fail(operation, error.with_text(text).with_kind(ErrorKind::Closed));
            }
            (Purpose::Closing | Purpose::Ending, Some(_)) => self.operations.finish_part(operation),
            (Purpose::Posted, _) => self.cancel(operation, error),
            _ => self.operations.fail(operation, error),
        }
    }
}

fn has_sent_anything(peer: &Peer) -> bool {
    let Counters { messages_sent, bytes_sent, atomics, .. } = peer.counters;
    messages_sent != 0
        || bytes_sent != 0
        || atomics != 0
        || peer.has_backlog()
        || !peer.is_settled()
}

/// What will never be delivered if the link stops now, for the log. Its sender may have been told that
/// it was sent, or have dropped the request.
fn given_up(peer: &Peer, cause: &Error) -> Option<String> {
    let messages = peer.outbox.undelivered() + peer.closing.as_ref().map_or(0, |it| it.undelivered);
    let is_cut_short = peer.closing.as_ref().is_some_and(|closing| {
        // A peer that hangs up with everything at hand has only left first.
        let is_unanswered = cause.kind() != ErrorKind::PeerLost || !peer.liveness.silent.is_zero();
        let is_unsent = !closing.sent || peer.link.is_sending() || peer.link.unsent() > 0;
        !closing.received && has_sent_anything(peer) && (is_unanswered || is_unsent)
    });
    match messages {
        _ if cause.kind() == ErrorKind::Cancelled => None,
        0 => {
            is_cut_short.then(|| "gave up closing, so the peer may lack what was last sent".into())
        }
        _ => Some(format!("gave up {messages} messages that were not received")),
    }
}
