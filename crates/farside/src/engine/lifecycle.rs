//! An endpoint's beginning and its three ends: closed, aborted or lost.

use std::mem::{replace, take};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use super::liveness::ping_period;
use super::operations::{OperationId, Purpose};
use super::outbound::Job;
use super::peer::{Closing, Counters, Info, Peer, PeerId};
use super::{Engine, Peers, token};
use crate::connect::Connection;
use crate::error::contain_panic;
use crate::protocol::frame::{Header, Kind};
use crate::sys::Interest;
use crate::transport::shm::Doorbell;
use crate::transport::{Link, Tally};
use crate::{Error, ErrorKind, Result};

impl Engine {
    /// Takes on a connection. Its endpoint starts with one handle.
    pub(crate) fn attach(&mut self, connection: Connection) -> Result<Arc<Info>> {
        static SERIAL: AtomicU64 = AtomicU64::new(1);
        let Connection {
            link,
            transport,
            protocol,
            address,
            local_address,
            paths,
            passed_over,
            peer_timeout,
        } = connection;
        let index = self.peers.vacant_key();
        if index >> PeerId::INDEX_BITS != 0 {
            let text =
                format!("a worker can have {index} endpoints (drop some, or use more workers)");
            return Err(Error::new(ErrorKind::LimitExceeded, text));
        }
        let id = PeerId(SERIAL.fetch_add(1, Relaxed) << PeerId::INDEX_BITS | index as u64);
        if let Link::Shm(link) = &link {
            let doorbell = self.doorbell.take().map_or_else(Doorbell::new, Ok)?;
            link.show_doorbell(self.doorbell.insert(doorbell), index);
        }
        if let Some(socket) = link.socket() {
            self.mailbox.descriptors.add(socket, token::PEER + id.0, Interest::IN)?;
        }
        self.streams += usize::from(matches!(link, Link::Tcp(_)));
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
        self.peers.insert(Peer::new(info.clone(), link, ping_period(peer_timeout)));
        self.quicken(ping_period(peer_timeout));
        // A new doorbell is not armed yet, and an engine that never was has no ticks.
        self.disarm();
        self.operations.aftermath = true;
        contain_panic(|| tracing::debug!(peer = %info, ?protocol, "connected"));
        Ok(info)
    }

    /// Another handle to an endpoint, if it still has any.
    pub(crate) fn add_handle(&mut self, id: PeerId) -> Option<Arc<Info>> {
        let peer = self.peers.get_mut(id.index()).filter(|peer| peer.id == id)?;
        peer.handles += 1;
        Some(peer.info.clone())
    }

    pub(crate) fn drop_handle(&mut self, id: PeerId) {
        let peer = &mut self.peers[id.index()];
        peer.handles -= 1;
        match (peer.handles, peer.is_down()) {
            (0, true) => self.forget(id),
            (0, false) => self.begin_close(id),
            _ => {}
        }
    }

    fn forget(&mut self, id: PeerId) {
        self.peers.remove(id.index());
        self.drop_lost_messages(id);
    }

    pub(crate) fn check(&self, id: PeerId) -> Result<()> {
        self.peers[id.index()].check()
    }

    pub(crate) fn counters(&self, id: PeerId) -> Counters {
        let peer = &self.peers[id.index()];
        let (counters, tally) = (&peer.counters, peer.tally());
        let (posts, work_requests, inlined, signalled) =
            (tally.posts, tally.work_requests, tally.inlined, tally.signalled);
        Counters { posts, work_requests, inlined, signalled, ..*counters }
    }

    /// Waits for the endpoint's end. With `close`, brings it about in good order.
    pub(crate) fn await_end(&mut self, id: PeerId, close: bool) -> OperationId {
        let operation =
            self.operations.begin(id, if close { Purpose::Closing } else { Purpose::Ending });
        if self.peers[id.index()].is_down() {
            self.end_with_peer(id, operation);
        } else if close {
            self.begin_close(id);
        }
        operation
    }

    fn begin_close(&mut self, id: PeerId) {
        let Some(peer) = self.peers.live(id).filter(|peer| peer.closing.is_none()) else { return };
        let text = format!("the endpoint to {} is closed (connect again to go on)", peer.info);
        peer.stop(Error::new(ErrorKind::Closed, text));
        peer.closing = Some(Closing::default());
        self.mark_dirty(id);
    }

    /// Starts to close every endpoint and stops listening. True once none is left open.
    pub(crate) fn close_all(&mut self) -> bool {
        self.handshakes.stop(&mut self.operations);
        let open: Vec<_> = self
            .peers
            .iter()
            .filter(|(_, peer)| !peer.is_down())
            .map(|(_, peer)| peer.id)
            .collect();
        open.iter().for_each(|&id| self.begin_close(id));
        open.is_empty()
    }

    pub(crate) fn stop(&mut self) {
        let ids: Vec<_> = self.peers.iter().map(|(_, peer)| peer.id).collect();
        for id in ids {
            self.take_down(id, Error::new(ErrorKind::Closed, "the worker was dropped"));
        }
        self.settle();
        self.mailbox.stop();
    }

    pub(super) fn on_close(&mut self, id: PeerId) {
        let peer = &mut self.peers[id.index()];
        let text = format!("{} has closed the endpoint (connect again to go on)", peer.info);
        let error = Error::new(ErrorKind::Closed, text);
        peer.stop(error.clone());
        let held = take(&mut peer.held).into_iter().map(|message| message.operation);
        let undelivered: Vec<_> =
            held.chain(peer.offers.drain().map(|offer| offer.operation)).collect();
        let closing = peer.closing.get_or_insert_default();
        closing.received = true;
        for operation in undelivered {
            closing.undelivered += usize::from(self.operations.pending(operation).is_some());
            self.operations.fail(operation, error.clone());
        }
        self.void_offers(id, &error);
    }

    /// The peer closed a link that had never carried a frame.
    pub(super) fn on_goodbye(&mut self, id: PeerId) {
        self.on_close(id);
        self.finish_close(id);
    }

    /// Takes a close as far as it can go. True if that queued a frame.
    pub(super) fn advance_close(&mut self, id: PeerId) -> bool {
        let Some(peer) =
            self.peers.live(id).filter(|peer| peer.closing.is_some() && !peer.has_backlog())
        else {
            return false;
        };
        let is_settled = peer.held.is_empty()
            && peer.offers.is_empty()
            && peer.awaited.is_empty()
            && peer.accepted.is_empty()
            && peer.inbound.left == 0;
        let (is_reading, is_sending) = match &mut peer.link {
            Link::Verbs(link) => {
                if link.say_goodbye_if_unused() {
                    return self.finish_close(id);
                }
                (link.is_reading(), link.is_sending())
            }
            _ => (false, false),
        };
        match peer.closing {
            Some(Closing { sent: false, received, .. })
                if !is_reading && (received || is_settled) =>
            {
                self.settle();
                self.reply(id, Job::bare(Header::with(Kind::Close, 0)));
                self.peers[id.index()].closing.get_or_insert_default().sent = true;
                true
            }
            Some(Closing { sent: true, received: true, .. }) if !is_sending => {
                self.finish_close(id)
            }
            _ => false,
        }
    }

    fn finish_close(&mut self, id: PeerId) -> bool {
        self.peers[id.index()].closing.get_or_insert_default().received = true;
        self.take_down(id, Error::new(ErrorKind::Closed, ""));
        false
    }

    /// Ends an endpoint whose link has failed, after taking what the peer had already sent.
    #[cold]
    pub(super) fn lose(&mut self, id: PeerId, cause: Error) -> Error {
        for _ in 0..1 << 16 {
            let Some(peer) = self.peers.live(id) else { break };
            let activity = peer.liveness.activity;
            let more = match peer.link {
                _ if cause.kind() == ErrorKind::Protocol => break,
                Link::Tcp(_) => {
                    self.read_stream(id).inspect(|&more| self.peers[id.index()].hot |= more)
                }
                Link::Shm(_) => self.take_pieces(id, self.operations.news),
                _ => {
                    self.poll_adapters();
                    Ok(false)
                }
            };
            if more.is_err()
                || self.peers.live(id).is_none_or(|peer| peer.liveness.activity == activity)
            {
                break;
            }
        }
        self.take_down(id, cause)
    }

    pub(crate) fn abort(&mut self, id: PeerId) {
        self.take_down(id, Error::new(ErrorKind::Cancelled, "it was aborted on this side"));
    }

    /// Stops the link, and then fails all that used it. Returns what operations now report.
    #[cold]
    pub(super) fn take_down(&mut self, id: PeerId, cause: Error) -> Error {
        self.check_watches();
        let Some(peer) = self.peers.live(id) else { return cause };
        peer.tally = peer.tally();
        let link = replace(&mut peer.link, Link::Down);
        if let Some(socket) = link.socket() {
            self.mailbox.descriptors.remove(socket);
        }
        self.streams -= usize::from(matches!(link, Link::Tcp(_)));
        link.stop(&mut self.fabric);

        let has_closed = peer.closing.as_ref().is_some_and(|closing| closing.received);
        let error = match peer.error.take().filter(|_| has_closed) {
            Some(error) => error,
            None => cause.context(format_args!("lost the endpoint to {}", peer.info)),
        };
        contain_panic(|| match error.kind() {
            ErrorKind::Protocol => tracing::warn!("{error}"),
            ErrorKind::Closed => tracing::debug!("{error}"),
            _ => tracing::info!("{error}"),
        });
        peer.stop(error.clone());
        peer.window.close(&mut self.budget);
        (peer.current, peer.replies, peer.requests, peer.awaited) = Default::default();
        (peer.held, peer.offers, peer.accepted, peer.holds, peer.unpacked) = Default::default();
        if let Some(partial) = peer.inbound.abandon() {
            self.discard(partial);
        }
        self.void_offers(id, &error);
        self.operations
            .pending_on(id)
            .into_iter()
            .for_each(|operation| self.end_with_peer(id, operation));
        self.operations.news += 1;
        self.busy = true;
        self.disarm();
        if self.peers[id.index()].handles == 0 {
            self.forget(id);
        }
        error
    }

    /// Ends an operation of a peer whose link is down.
    fn end_with_peer(&mut self, id: PeerId, operation: OperationId) {
        let peer = &self.peers[id.index()];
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
                self.operations.fail(operation, Error::new(ErrorKind::Closed, text));
            }
            (Purpose::Closing | Purpose::Ending, Some(_)) => self.operations.finish_part(operation),
            (Purpose::Posted, _) => self.cancel(operation, error),
            _ => self.operations.fail(operation, error),
        }
    }
}

impl Peer {
    /// A verbs link keeps its own.
    fn tally(&self) -> Tally {
        if let Link::Verbs(link) = &self.link { link.tally() } else { self.tally }
    }

    /// Refuses new operations, on mapped regions too.
    fn stop(&mut self, error: Error) {
        self.error.get_or_insert(error);
        self.clear = false;
        self.unpacked.values().for_each(|key| key.end());
    }
}
