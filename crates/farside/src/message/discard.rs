//! Getting rid of messages that nobody will receive.

use std::time::Duration;

use super::Tag;
use crate::engine::Selection;
use crate::engine::peer::{EndpointId, PeerId};
use crate::error::Result;
use crate::protocol::matching::USER_SPACE;
use crate::worker::{Mode, Worker};

/// Which messages [`Worker::discard`] drops: those that meet all its conditions.
///
/// ```
/// use std::time::Duration;
///
/// let worker = farside::Context::new()?.worker()?;
/// let stale = farside::Discard::all().tag(7).older_than(Duration::from_secs(60));
/// assert_eq!(worker.discard(stale)?, 0);
/// # Ok::<(), farside::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Discard {
    source: PeerId,
    tag: Tag,
    age: Duration,
}

impl Discard {
    /// Every tagged message that no receive has taken.
    pub const fn all() -> Self {
        Self { source: PeerId::NONE, tag: Tag::ANY, age: Duration::ZERO }
    }

    /// Only those that came through this endpoint, which may have ended since.
    pub const fn from(self, endpoint: EndpointId) -> Self {
        Self { source: PeerId(endpoint.0), ..self }
    }

    /// Only those with these tags.
    pub fn tag(self, tag: impl Into<Tag>) -> Self {
        Self { tag: tag.into(), ..self }
    }

    /// Only those that came at least this long ago, give or take 10 ms.
    pub const fn older_than(self, age: Duration) -> Self {
        Self { age, ..self }
    }
}

impl<M: Mode> Worker<M> {
    /// Drops tagged messages that have come or been announced, and returns how many they were. Their
    /// sends succeed. Messages that senders were holding back come afterwards, and can be dropped in turn.
    pub fn discard(&self, Discard { source, tag, age }: Discard) -> Result<usize> {
        let mut engine = self.0.enter()?;
        engine.poll();
        Ok(engine.discard(Selection { pattern: tag.pattern(USER_SPACE, source), age }))
    }
}
