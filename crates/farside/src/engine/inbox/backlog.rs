//! The messages that nobody has asked for, as a whole: who sent them, and getting rid of them.

use std::cmp::Reverse;
use std::time::Duration;

use foldhash::HashMap;
use rustix::time::{ClockId, clock_gettime};

use super::{Inbox, Waiting};
use crate::engine::operations::Operations;
use crate::engine::peer::PeerId;
use crate::engine::peers::Peers;
use crate::error::contain_panic;
use crate::protocol::heading::Class;
use crate::protocol::matching::Pattern;

/// An empty inbox keeps the memory that indexed this many messages.
const KEPT: usize = 4096;

/// The tagged messages that fit a pattern, and have waited for at least so long.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Selection {
    pub(crate) pattern: Pattern,
    pub(crate) age: Duration,
}

/// Some of the waiting messages.
#[derive(Clone, Copy, Default)]
pub(in crate::engine) struct Share {
    pub(in crate::engine) messages: usize,
    /// What they count for against the limit.
    pub(in crate::engine) bytes: usize,
    /// That of one of them.
    tag: u64,
}

/// A time that is right within a few milliseconds, and cheap enough for every message.
pub(super) fn coarse_now() -> Duration {
    clock_gettime(ClockId::MonotonicCoarse).try_into().unwrap_or_default()
}

impl Inbox {
    /// Returns how many they were.
    pub(in crate::engine) fn discard_all(
        &mut self,
        Selection { pattern, age }: Selection,
        peers: &mut Peers,
        operations: &mut Operations,
    ) -> usize {
        let now = coarse_now();
        let is_chosen = |(_, message): &(usize, &Waiting)| {
            (message.is_queued, message.heading.class) == (true, Class::Tagged)
                && pattern.fits(&message.label())
                && now.saturating_sub(message.since) >= age
        };
        let chosen: Vec<_> =
            self.waiting.iter().filter(is_chosen).map(|(number, _)| number).collect();
        chosen.iter().for_each(|&number| self.discard(number as u32, peers, operations));
        chosen.len()
    }

    pub(in crate::engine) fn shares(&self) -> HashMap<PeerId, Share> {
        let mut shares = HashMap::<_, Share>::default();
        for (_, message) in &self.waiting {
            let share = shares.entry(message.source).or_default();
            (share.messages, share.bytes) = (share.messages + 1, share.bytes + message.charge);
            share.tag = message.heading.tag;
        }
        shares
    }

    /// A sender has been refused credit. If waiting messages are to blame, that is said once.
    #[cold]
    pub(in crate::engine) fn warn_if_full(&mut self, peers: &mut Peers) {
        if self.has_warned || self.charged <= self.budget.cap() / 4 {
            return;
        }
        self.has_warned = true;
        let (mut live, mut ended) = (Vec::new(), (0, Share::default()));
        for (id, share) in self.shares() {
            match peers.live(id) {
                Some(peer) => live.push((peer.info.to_string(), share)),
                None => {
                    let (messages, bytes) =
                        (ended.1.messages + share.messages, ended.1.bytes + share.bytes);
                    ended = (ended.0 + 1, Share { messages, bytes, ..share });
                }
            }
        }
        live.extend(
            (ended.0 > 0).then(|| (format!("{} endpoints that have ended", ended.0), ended.1)),
        );
        live.sort_by_key(|(_, share)| Reverse(share.bytes));
        let describe = |(who, Share { messages, bytes, tag }): &(String, Share)| {
            format!(
                "{messages} messages of {} KiB in all from {who}, one with tag {tag}",
                bytes >> 10
            )
        };
        let most = live.iter().take(3).map(describe).collect::<Vec<_>>().join("; ");
        let (charged, cap) = (self.charged >> 10, self.budget.cap() >> 10);
        contain_panic(|| {
            tracing::warn!(
                "messages that nobody has received hold {charged} of {cap} KiB, so senders are slowed: {most} \
                 (receive them, drop them with Worker::discard, or raise FARSIDE_UNEXPECTED_LIMIT)"
            )
        });
    }

    /// At each heartbeat: forgets what may have gone stale, and frees the memory that a flood has left.
    pub(in crate::engine) fn tidy(&mut self) {
        self.holders.values_mut().for_each(|holder| holder.forget_seen());
        self.spare.free_if_idle();
        if self.waiting.is_empty() && self.waiting.capacity() > KEPT {
            (self.waiting, self.tagged, self.active) = Default::default();
        }
    }
}
