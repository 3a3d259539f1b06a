//! Heartbeats: noticing silent peers, and giving back what idle ones tie up.

use std::time::{Duration, Instant};

use super::Engine;
use super::peer::PeerId;
use super::peer::control::Frame;
use crate::error::{Error, ErrorKind};
use crate::protocol::frame::{Header, Kind};

pub(super) struct Heartbeat {
    period: Duration,
    /// `None` while there are no peers.
    last: Option<Instant>,
}

impl Heartbeat {
    pub(super) fn new(timeout: Duration) -> Self {
        Self { period: ping_period(timeout).min(Duration::from_secs(1)), last: None }
    }

    /// Makes it beat at least this often. Returns when it next does.
    pub(super) fn quicken(&mut self, period: Duration) -> Instant {
        self.period = self.period.min(period);
        *self.last.get_or_insert_with(Instant::now) + self.period
    }
}

/// How often to ping a peer that has this timeout.
pub(super) fn ping_period(timeout: Duration) -> Duration {
    (timeout / 5).max(Duration::from_millis(5))
}

impl Engine {
    /// Returns when the next beat is due.
    pub(super) fn beat_if_due(&mut self, now: Instant) -> Option<Instant> {
        let (last, period) = (self.heartbeat.last?, self.heartbeat.period);
        if now >= last + period {
            let ids = self.peers.live_ids();
            (self.heartbeat.last, self.peers.io.last_beat) =
                ((!ids.is_empty()).then_some(now), now);
            self.inbox.tidy();
            // Time during which this process was stopped is not the peers' silence.
            ids.into_iter().for_each(|id| self.beat(id, (now - last).min(2 * period)));
        }
        self.heartbeat.last.map(|last| last + period)
    }

    fn beat(&mut self, id: PeerId, elapsed: Duration) {
        let timeout = self.resources.config.peer_timeout;
        let Some((peer, io)) = self.peers.with_io(id) else { return };
        let pings = peer.liveness.is_ping_due(elapsed, self.heartbeat.period);
        let has_heard = match peer.link.heartbeat(io, pings) {
            Ok(has_heard) => has_heard,
            Err(error) => return drop(self.lose(id, error)),
        };
        // A socket's buffer can take minutes to drain over a slow link.
        self.is_busy |= peer.closing.is_some() && peer.liveness.count_unsent(peer.link.unsent());
        peer.liveness.count_time(elapsed, has_heard, peer.closing.is_some());
        if peer.liveness.silent >= timeout {
            let paths = peer
                .link
                .describe_paths()
                .map(|paths| format!(" on any path ({paths})"))
                .unwrap_or_default();
            let why = format!(
                "nothing came from it for {timeout:?}{paths}: it is stopped, or the network is cut (connect again, or raise FARSIDE_PEER_TIMEOUT)"
            );
            return drop(self.lose(id, Error::new(ErrorKind::PeerLost, why)));
        }
        if peer.liveness.stalled >= timeout {
            let waiting = peer.outbox.undelivered();
            let why = format!(
                "closing stood still for {timeout:?}, with {waiting} messages not received (have the peer receive them first)"
            );
            return drop(self.take_down(id, Error::new(ErrorKind::TimedOut, why)));
        }
        if let Some(spare) = peer.outbox.credit.spare() {
            peer.reply(Frame::bare(Header::with(Kind::Return, spare as u64)));
        }
        peer.end_holding_if_done();
        // Any shm peer can spoil the doorbell, so it is not relied on for longer than this.
        let wants_look = peer.link.has_piece() || peer.has_backlog();
        if pings || peer.is_waiting() {
            self.peers.mark_dirty(id);
        }
        if wants_look {
            self.peers.heat(id);
        }
    }
}
