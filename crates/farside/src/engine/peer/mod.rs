//! All that an engine knows about one endpoint, in parts that each own their state.

pub(super) mod awaited;
pub(super) mod bulk;
pub(super) mod control;
mod exports;
mod held_back;
mod info;
pub(crate) mod keys;
pub(super) mod liveness;
pub(super) mod offers;
pub(super) mod one_sided;
pub(super) mod outbox;
pub(super) mod payload;
mod slices;
pub(super) mod turn;

use std::sync::Arc;
use std::time::Duration;

pub(crate) use info::PeerId;
pub use info::{Counters, EndpointId, Info};

use crate::error::{Error, Result};
use crate::transport::link::Link;

/// How far a close has come. The link ends when both sides have sent `Close`.
#[derive(Debug, Default)]
pub(super) struct Closing {
    pub(super) sent: bool,
    pub(super) received: bool,
    /// Messages that the peer closed on without taking.
    pub(super) undelivered: usize,
}

pub(super) struct Peer {
    pub(super) id: PeerId,
    pub(super) info: Arc<Info>,
    pub(super) link: Link,
    /// The record stays until the last handle has gone and the link is down.
    pub(super) handles: usize,
    /// Why no new operation may start.
    pub(super) error: Option<Error>,
    /// There is no error and no frame is queued, so a short operation may go straight to the link.
    pub(super) is_clear: bool,
    /// Whether it is in the engine's lists of those names.
    pub(super) is_dirty: bool,
    pub(super) is_hot: bool,

    pub(super) control: control::ControlLane,
    pub(super) bulk: bulk::BulkLane,
    /// A frame that is partly sent. Nothing else can go until it has.
    pub(super) current: Option<turn::Current>,
    pub(super) payload: payload::Payload,

    pub(super) outbox: outbox::Outbox,
    pub(super) offers: offers::Offers,
    pub(super) awaited: awaited::Awaited,
    pub(super) order: one_sided::Order,
    pub(super) keys: keys::Keys,
    pub(super) exports: exports::Exports,

    pub(super) closing: Option<Closing>,
    pub(super) liveness: liveness::Liveness,
    pub(super) counters: Counters,
}

impl Peer {
    pub(super) fn new(info: Arc<Info>, link: Link, ping_every: Duration) -> Self {
        Self {
            id: info.id,
            info,
            link,
            handles: 1,
            error: None,
            is_clear: true,
            is_dirty: false,
            is_hot: false,
            control: Default::default(),
            bulk: Default::default(),
            current: None,
            payload: Default::default(),
            outbox: Default::default(),
            offers: Default::default(),
            awaited: Default::default(),
            order: Default::default(),
            keys: Default::default(),
            exports: Default::default(),
            closing: None,
            liveness: liveness::Liveness::new(ping_every),
            counters: Counters::default(),
        }
    }

    #[inline]
    pub(super) fn check(&self) -> Result<()> {
        self.error.clone().map_or(Ok(()), Err)
    }

    #[inline(always)]
    pub(super) fn is_down(&self) -> bool {
        self.link.is_down()
    }

    /// Whether a frame or a completion may be what some of its work was waiting for.
    #[inline(always)]
    pub(super) fn is_waiting(&self) -> bool {
        !self.is_clear || !self.bulk.is_idle() || !self.order.is_idle()
    }

    /// Whether anything has yet to enter the link, or is still being moved by it.
    pub(super) fn has_backlog(&self) -> bool {
        self.current.is_some()
            || self.control.has_work()
            || !self.bulk.is_idle()
            || self.order.has_signals()
    }

    /// Whether nothing that has begun still needs the peer.
    pub(super) fn is_settled(&self) -> bool {
        self.outbox.undelivered() == 0
            && self.awaited.is_empty()
            && self.order.is_idle()
            && !self.offers.has_accepted()
            && self.payload.left == 0
    }

    /// False once the last frame has been queued.
    pub(super) fn may_send(&self) -> bool {
        self.closing.as_ref().is_none_or(|closing| !closing.sent)
    }

    pub(super) fn has_closed(&self) -> bool {
        self.closing.as_ref().is_some_and(|closing| closing.received)
    }

    /// Refuses new operations, on mapped regions too.
    pub(super) fn stop(&mut self, error: Error) {
        self.error.get_or_insert(error);
        self.is_clear = false;
        self.keys.end_all();
    }

    /// Drops all work, once the link is down.
    pub(super) fn clear(&mut self) {
        (self.control, self.bulk, self.current, self.outbox) = Default::default();
        (self.awaited, self.order, self.keys, self.exports) = Default::default();
    }
}
