//! Heartbeats: noticing silent peers, and giving back what idle ones tie up.

use std::mem::{replace, take};
use std::time::{Duration, Instant};

use super::outbound::Job;
use super::peer::PeerId;
use super::{Engine, Peers};
use crate::protocol::frame::{Header, Kind};
use crate::transport::Link;
use crate::{Error, ErrorKind};

pub(super) struct Heart {
    pub(super) period: Duration,
    /// `None` while there are no peers.
    last: Option<Instant>,
}

impl Heart {
    pub(super) fn new(timeout: Duration) -> Self {
        Self { period: ping_period(timeout).min(Duration::from_secs(1)), last: None }
    }
}

/// How often to ping a peer that has this timeout.
pub(super) fn ping_period(timeout: Duration) -> Duration {
    (timeout / 5).max(Duration::from_millis(5))
}

impl Engine {
    /// Makes the heart beat at least this often.
    pub(super) fn quicken(&mut self, period: Duration) {
        self.heart.period = self.heart.period.min(period);
        let last = *self.heart.last.get_or_insert_with(Instant::now);
        self.wake_at(last + self.heart.period);
    }

    /// Returns when the next beat is due.
    pub(super) fn beat_if_due(&mut self, now: Instant) -> Option<Instant> {
        let (last, period) = (self.heart.last?, self.heart.period);
        if now >= last + period {
            self.heart.last = self.peers.iter().any(|(_, peer)| !peer.is_down()).then_some(now);
            // Time during which this process was stopped is not the peers' silence.
            let elapsed = (now - last).min(2 * period);
            for index in 0..self.peers.capacity() {
                if let Some(id) = self.peers.get(index).map(|peer| peer.id) {
                    self.beat(id, elapsed);
                }
            }
        }
        self.heart.last.map(|last| last + period)
    }

    fn beat(&mut self, id: PeerId, elapsed: Duration) {
        let timeout = self.resources.config.peer_timeout;
        let Some(peer) = self.peers.live(id) else { return };
        let liveness = &mut peer.liveness;
        let moved = replace(&mut liveness.activity_before, liveness.activity) != liveness.activity;
        liveness.silent =
            if take(&mut liveness.heard.0) { Duration::ZERO } else { liveness.silent + elapsed };
        liveness.stalled = if moved || peer.closing.is_none() {
            Duration::ZERO
        } else {
            liveness.stalled + elapsed
        };
        liveness.since_ping += elapsed;
        if liveness.silent >= timeout {
            let why = format!(
                "nothing came from it for {timeout:?}: it is stopped, or the network is cut (connect again, or raise FARSIDE_PEER_TIMEOUT)"
            );
            return drop(self.lose(id, Error::new(ErrorKind::PeerLost, why)));
        }
        if liveness.stalled >= timeout {
            let waiting = peer.offers.len() + peer.held.len();
            let why = format!(
                "closing stood still for {timeout:?}, with {waiting} messages not received (have the peer receive them first)"
            );
            return drop(self.take_down(id, Error::new(ErrorKind::TimedOut, why)));
        }
        let pings = liveness.since_ping + self.heart.period > liveness.ping_every;
        if pings {
            liveness.since_ping = Duration::ZERO;
        }
        let (spare, is_idle) = (peer.credit.spare(), !peer.has_backlog());
        // Requests may be held up by replies that take long to arrive, and send nothing meanwhile.
        let is_sending = peer.current.is_some() || !peer.replies.is_empty();
        match &mut peer.link {
            Link::Shm(link) => {
                link.tidy();
                pings.then(|| link.ping());
                // Any peer can spoil the doorbell, so it is not relied on for longer than this.
                if link.has_piece() || !is_idle {
                    self.heat(id);
                }
            }
            Link::Tcp(link) => {
                link.tidy();
                if pings && !is_sending {
                    self.reply(id, Job::bare(Header::with(Kind::Ping, 0)));
                }
            }
            Link::Verbs(link) => _ = pings.then(|| link.ping()),
            Link::Down => {}
        }
        if let Some(spare) = spare {
            self.reply(id, Job::bare(Header::with(Kind::Return, spare as u64)));
        }
    }
}
