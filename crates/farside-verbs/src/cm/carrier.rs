//! What a connection is made for.

use std::sync::Weak;

use super::id::Agreement;
use super::{HandshakeNumber, Route};
use crate::queue_pair::Inner;
use crate::{Error, QueuePair, Result};

/// What a connection is made for: a `&QueuePair` or a [`HandshakeNumber`].
///
/// The connection takes a queue pair to the ready state, and to the error state when it ends. It
/// does not keep the queue pair alive.
#[derive(Debug)]
pub struct Carrier {
    pub(super) number: u32,
    pub(super) shared_receives: bool,
    device: String,
    pair: Option<Weak<Inner>>,
    _held: Option<HandshakeNumber>,
}

impl From<&QueuePair> for Carrier {
    fn from(pair: &QueuePair) -> Self {
        Self {
            number: pair.number(),
            shared_receives: pair.0.shared.is_some(),
            device: pair.domain().context().name().to_owned(),
            pair: Some(pair.downgrade()),
            _held: None,
        }
    }
}

impl From<HandshakeNumber> for Carrier {
    fn from(number: HandshakeNumber) -> Self {
        Self {
            number: number.get(),
            shared_receives: false,
            device: number.context().name().to_owned(),
            pair: None,
            _held: Some(number),
        }
    }
}

impl Carrier {
    pub(super) fn check_device(&self, route: &Route) -> Result<()> {
        if self.device == route.device {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "cannot connect with {}: the route goes through {}, but the queue pair is on {}",
            route.peer, route.device, self.device
        )))
    }

    pub(super) fn connect(&self, agreed: &Agreement) -> Result<()> {
        let Some(pair) = &self.pair else {
            return Ok(());
        };
        let pair = pair.upgrade().map(QueuePair).ok_or_else(|| {
            Error::invalid("cannot finish connecting: the queue pair has been dropped")
        })?;
        pair.connect(&agreed.path, agreed.local_psn, agreed.remote_number, agreed.remote_psn)
    }

    pub(super) fn stop(&self) {
        if let Some(pair) = self.pair.as_ref().and_then(Weak::upgrade) {
            // This fails only if the device is gone, and then the queue pair has stopped too.
            let _ = pair.fail();
        }
    }
}
