//! Getting the messages that receives wait for from peers that hold theirs back.
//!
//! Such a peer offers the oldest message that fits a pattern. A receive takes it only if it would also
//! have done so had all messages come in order. Otherwise the message stays with the peer.

use foldhash::{HashMap, HashSet};

use super::{Inbox, describe};
use crate::engine::operations::{Completion, Operations};
use crate::engine::peer::PeerId;
use crate::engine::peer::control::Frame;
use crate::engine::peers::Peers;
use crate::protocol::frame::{Header, Kind, MOST_SOUGHT, flag};
use crate::protocol::heading::{Heading, Offer};
use crate::protocol::matching::{ANY_PEER, Pattern};

/// A peer may know of this many patterns that no receive has any more, beyond one for each receive.
const MOST_STALE: usize = 1024;

#[derive(Default)]
pub(super) struct Holder {
    /// The patterns that it has yet to answer.
    sought: HashSet<Pattern>,
    /// For probes, the answers that no receive took. They hold while the count of its messages is `seen_at`.
    seen: HashMap<Pattern, (Heading, usize)>,
    seen_at: u64,
}

impl Holder {
    fn seek(&mut self, id: PeerId, pattern: Pattern, peers: &mut Peers) {
        if self.sought.len() < MOST_SOUGHT && self.sought.insert(pattern.from(id.0)) {
            let fields = [pattern.label.tag, pattern.label.space.into(), pattern.mask];
            peers.tell(id, |peer| peer.reply(Frame::bare(Header::new(Kind::Seek, fields))));
        }
    }

    pub(super) fn forget_seen(&mut self) {
        self.seen.clear();
    }
}

impl Inbox {
    #[inline(always)]
    pub(in crate::engine) fn has_holders(&self) -> bool {
        !self.holders.is_empty()
    }

    pub(in crate::engine) fn is_holding(&self, id: PeerId) -> bool {
        self.holders.contains_key(&id)
    }

    pub(in crate::engine) fn on_holding(
        &mut self,
        id: PeerId,
        is_holding: bool,
        peers: &mut Peers,
    ) {
        if is_holding {
            self.seek_all(id, peers);
            self.warn_if_full(peers);
        } else {
            self.holders.remove(&id);
        }
    }

    fn seek_all(&mut self, id: PeerId, peers: &mut Peers) {
        let holder = self.holders.entry(id).insert_entry(Holder::default()).into_mut();
        let patterns = self.receives.patterns().filter(|pattern| pattern.admits(id.0));
        patterns.for_each(|pattern| holder.seek(id, pattern, peers));
    }

    /// Names a pattern to the peers that may hold a message for it.
    #[cold]
    pub(in crate::engine) fn seek(&mut self, pattern: Pattern, peers: &mut Peers) {
        let (most, mut overgrown) = (2 * self.receives.len() + MOST_STALE, Vec::new());
        self.for_holders(pattern, |id, holder| {
            holder.seek(id, pattern, peers);
            if holder.sought.len() + holder.seen.len() > most {
                overgrown.push(id);
            }
        });
        for id in overgrown {
            let forget = Header::with(Kind::Seek, 0).flagged(flag::FORGET);
            peers.tell(id, |peer| peer.reply(Frame::bare(forget)));
            self.seek_all(id, peers);
        }
    }

    /// Describes a held message that fits, if one is known, and otherwise asks for the next probe.
    #[cold]
    pub(in crate::engine) fn probe_holders(
        &mut self,
        pattern: Pattern,
        peers: &mut Peers,
    ) -> Option<Completion> {
        let mut found = None;
        self.for_holders(pattern, |id, holder| {
            let is_fresh = holder.seen_at == peers[id].counters.messages_received;
            if let Some((heading, len)) = holder.seen.get(&pattern.from(id.0)).filter(|_| is_fresh)
            {
                found = Some(describe(heading, id, *len));
            }
        });
        if found.is_none() {
            self.seek(pattern, peers);
        }
        found
    }

    fn for_holders(&mut self, pattern: Pattern, mut work: impl FnMut(PeerId, &mut Holder)) {
        match PeerId(pattern.label.source) {
            PeerId(ANY_PEER) => self.holders.iter_mut().for_each(|(id, holder)| work(*id, holder)),
            id => self.holders.get_mut(&id).into_iter().for_each(|holder| work(id, holder)),
        }
    }

    /// Answers the offer of a message that was sought with `mask`. True if a receive is to take it.
    pub(super) fn on_sought(
        &mut self,
        id: PeerId,
        offer: &Offer<'_>,
        mask: u64,
        peers: &mut Peers,
        operations: &mut Operations,
    ) -> bool {
        let label = offer.heading.label(id.0);
        let oldest = self.receives.find(&label).map(|receive| self.receives.pattern(receive));
        // A receive that takes more tags than were sought may have an older message.
        let is_taken = oldest.is_some_and(|oldest| oldest.mask & mask == mask);
        let matched = Header::new(Kind::Matched, [offer.id.into(), is_taken.into(), 0]);
        peers.tell(id, |peer| peer.reply(Frame::bare(matched)));
        let Some(holder) = self.holders.get_mut(&id) else { return is_taken };
        let (pattern, count) = (Pattern::new(label, mask), peers[id].counters.messages_received);
        if holder.sought.remove(&pattern) && !is_taken {
            if std::mem::replace(&mut holder.seen_at, count) != count {
                holder.forget_seen();
            }
            holder.seen.insert(pattern, (offer.heading, offer.len));
            operations.news += 1;
        }
        if !is_taken {
            oldest.into_iter().for_each(|oldest| holder.seek(id, oldest, peers));
            self.seek_next(id, offer, mask, peers);
        }
        is_taken
    }

    /// Names the pattern that an offer has answered again, if a receive still has it.
    pub(super) fn seek_next(
        &mut self,
        id: PeerId,
        offer: &Offer<'_>,
        mask: u64,
        peers: &mut Peers,
    ) {
        let pattern = Pattern::new(offer.heading.label(id.0), mask);
        if let Some(holder) = self.holders.get_mut(&id)
            && (self.receives.has(&pattern) || self.receives.has(&pattern.from(ANY_PEER)))
        {
            holder.seek(id, pattern, peers);
        }
    }
}
