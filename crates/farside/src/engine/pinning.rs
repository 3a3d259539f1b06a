//! Registering much memory, which can take longer than peers wait for a sign of life.
//!
//! Another thread does it while this one pings. The engine does nothing else meanwhile.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::thread;

use super::peer::PeerId;
use super::{Engine, Peers};
use crate::memory::shared::Span;
use crate::protocol::frame::{Header, Kind};
use crate::transport::Link;

/// Less than this is pinned in milliseconds.
const MUCH: usize = 64 << 20;

impl Engine {
    /// Registers the whole buffer that `data` lies in, if a transfer with this peer is about to.
    #[inline]
    pub(super) fn pin_ahead(&mut self, id: PeerId, data: Span<'_>) {
        if let Some(registry) = data.registry().filter(|registry| registry.len() >= MUCH)
            && let Some(Link::Verbs(link)) = self.peers.live(id).map(|peer| &peer.link)
            && registry.would_register(link.adapter())
        {
            let adapter = link.adapter().clone();
            self.while_pinning(registry.len(), || _ = registry.on(&adapter));
        }
    }

    /// Runs `work`, which may register `len` bytes or wait for another worker that does.
    pub(super) fn while_pinning<T: Send>(&mut self, len: usize, work: impl Fn() -> T + Sync) -> T {
        if len < MUCH {
            return work();
        }
        let ((sender, outcome), work) = (channel(), &work);
        thread::scope(|scope| {
            let builder = thread::Builder::new().name("farside-pin".into());
            _ = builder.spawn_scoped(scope, move || _ = sender.send(work()));
            loop {
                match outcome.recv_timeout(self.heart.period) {
                    Ok(outcome) => return outcome,
                    Err(RecvTimeoutError::Timeout) => self.ping_all(),
                    // There was no thread to be had.
                    Err(RecvTimeoutError::Disconnected) => return work(),
                }
            }
        })
    }

    /// It may run in the middle of a frame, so it ends no endpoint: a link that is broken says so again.
    fn ping_all(&mut self) {
        for index in 0..self.peers.capacity() {
            let Some(peer) = self.peers.get_mut(index) else { continue };
            let has_closed = peer.closing.as_ref().is_some_and(|closing| closing.sent);
            match &mut peer.link {
                Link::Shm(link) => link.ping(),
                Link::Verbs(link) => link.ping(),
                Link::Tcp(link) if peer.current.is_none() && !has_closed => {
                    link.send_whole(Header::with(Kind::Ping, 0), Span::EMPTY);
                    _ = link.flush(&mut peer.tally);
                    let id = peer.id;
                    self.mark_dirty(id);
                }
                Link::Tcp(_) | Link::Down => {}
            }
        }
    }
}
