//! Doing what peers ask of our regions.
//!
//! An initiator checks bounds, alignment and rights before it asks, so a request that fails them
//! here is a violation. Only staleness can surprise an honest peer.

use std::sync::Arc;

use zerocopy::IntoBytes;

use super::inbound::Target;
use super::outbound::{Job, Payload};
use super::peer::{Peer, PeerId};
use super::{Engine, Peers};
use crate::memory::access::{check_bounds, check_word};
use crate::memory::atomic::{Operator, Update};
use crate::memory::grant::{Grant, Hold};
use crate::memory::shared::Span;
use crate::protocol::frame::{Header, Kind, Refusal, Terms, WHOLE, flag};
use crate::protocol::violation;
use crate::transport::Link;
use crate::{Access, Error, ErrorKind, Key, Result, Signal};

/// Keys that one peer may hold unpacked at once.
const MOST_HOLDS: usize = 1 << 20;

impl Peer {
    /// The grant and offset that a request names, if it may touch `len` bytes there.
    #[inline]
    fn granted(&self, header: &Header, right: Access, len: usize) -> Result<(&Arc<Grant>, usize)> {
        let hold =
            self.holds.get(header.a as usize).ok_or_else(|| violation("an unknown handle"))?;
        let (grant, offset) = (&hold.grant, header.b as usize);
        grant
            .access
            .require(right)
            .and_then(|()| check_bounds("region", grant.len, offset, len))
            .map_err(violation)?;
        Ok((grant, offset))
    }

    fn granted_word(
        &self,
        header: &Header,
        right: Access,
        width: usize,
    ) -> Result<(&Arc<Grant>, usize)> {
        let (grant, offset) = self.granted(header, right, width)?;
        check_word(grant.address(), grant.len, offset, width).map_err(violation)?;
        Ok((grant, offset))
    }
}

impl Engine {
    #[inline]
    pub(super) fn serve_put(&mut self, id: PeerId, header: Header, bytes: Span<'_>) -> Result<()> {
        let (grant, offset) =
            self.peers[id.index()].granted(&header, Access::WRITE, header.len())?;
        if bytes.len() < header.len() {
            return self.begin_payload(id, header.len(), Target::Put(grant.clone(), offset), bytes);
        }
        if grant.with(|span| span.skip(offset).copy_from(bytes)).is_none() {
            self.refuse(id, Refusal::Stale, 0, "");
        }
        Ok(())
    }

    pub(super) fn serve_get(&mut self, id: PeerId, header: Header) -> Result<()> {
        let len = header.c as usize;
        let (grant, offset) = self.peers[id.index()].granted(&header, Access::READ, len)?;
        let job = Job::Frame(
            Header::with(Kind::Reply, 0).carrying(len),
            Payload::Served(grant.clone(), offset),
            None,
        );
        self.reply(id, job);
        Ok(())
    }

    pub(super) fn serve_atomic(
        &mut self,
        id: PeerId,
        header: Header,
        bytes: Span<'_>,
    ) -> Result<()> {
        let (Some(operator), Some(expected)) =
            (Operator::from_code(header.flags() & flag::OPERATOR), bytes.read())
        else {
            return Err(violation("a malformed atomic"));
        };
        let wide = header.flags() & flag::WIDE != 0;
        let update = Update { operator, wide, operand: header.c, expected: u64::from_le(expected) };
        let (grant, offset) =
            self.peers[id.index()].granted_word(&header, Access::ATOMIC, update.width())?;
        let outcome = grant
            .update(offset, update)
            .map_or(Err((Refusal::Stale, String::new())), |old| old.map_err(explain));
        match (outcome, header.expects_reply()) {
            (Ok(old), true) => self.reply(id, Job::bare(Header::with(Kind::Reply, old))),
            (Ok(_), false) => {}
            (Err((refusal, text)), true) => {
                self.reply(id, refusing(Kind::Reply, refusal, 0, &text))
            }
            (Err((refusal, text)), false) => self.refuse(id, refusal, 0, &text),
        }
        Ok(())
    }

    pub(super) fn serve_signal(&mut self, id: PeerId, header: Header) -> Result<()> {
        let peer = &self.peers[id.index()];
        if header.is(Kind::Notify) {
            peer.granted(&header, Access::WRITE, 0)?.0.memory.wake_waiters(&*self.mailbox);
            return Ok(());
        }
        let (grant, offset) = peer.granted_word(&header, Access::WRITE, 8)?;
        let adds = header.flags() & flag::OPERATOR == Operator::Add as u8;
        let signal =
            if adds { Signal::add(offset, header.c) } else { Signal::set(offset, header.c) };
        match grant.with(|span| signal.give(span)) {
            Some(_) => grant.memory.wake_waiters(&*self.mailbox),
            None => self.refuse(id, Refusal::Stale, 0, ""),
        }
        Ok(())
    }

    pub(super) fn serve_flush(&mut self, id: PeerId) {
        self.peers[id.index()].has_refused = false;
        self.reply(id, Job::bare(Header::with(Kind::Reply, 0)));
    }

    pub(super) fn serve_unpack(&mut self, id: PeerId, bytes: Span<'_>) {
        let job = match self.grant_terms(id, &bytes.to_vec()) {
            Ok(terms) => Job::bytes(Header::with(Kind::Reply, 0), terms.as_bytes().to_vec()),
            Err((refusal, text)) => refusing(Kind::Reply, refusal, 0, &text),
        };
        self.reply(id, job);
    }

    fn grant_terms(&mut self, id: PeerId, key: &[u8]) -> Result<Terms, (Refusal, String)> {
        let peer = &mut self.peers[id.index()];
        let grant = self.resources.grants.find(&Key::from_bytes(key).map_err(explain)?);
        let grant = grant.map_err(|refusal| (refusal, String::new()))?;
        if peer.holds.len() >= MOST_HOLDS {
            return Err((
                Refusal::Limit,
                format!(
                    "an endpoint may hold {MOST_HOLDS} unpacked keys (drop some remote regions)"
                ),
            ));
        }
        let handle = peer.holds.vacant_key() as u64;
        let route = match &peer.link {
            Link::Verbs(link) => Some((link.adapter().clone(), link.peer_has_atomics())),
            _ => None,
        };
        let mailbox = self.mailbox.clone();
        let (hold, mut terms) = self.while_pinning(grant.len, || {
            let hold = Hold::new(grant.clone(), mailbox.clone(), (id.0, handle))
                .ok_or((Refusal::Stale, String::new()))?;
            let mut terms = grant.terms(handle);
            if let Some((adapter, has_atomics)) = &route {
                grant.offer_registration(&mut terms, adapter, *has_atomics).map_err(explain)?;
            }
            Ok((hold, terms))
        })?;
        let peer = &mut self.peers[id.index()];
        if let Link::Shm(link) = &peer.link {
            grant.offer_mapping(&mut terms, |fd| link.send_descriptor(fd));
        }
        peer.holds.insert(hold);
        Ok(terms)
    }

    pub(super) fn announce_retirement(&mut self, id: PeerId, handle: u64) {
        // The handle may have been released and given out again since.
        let hold = self.peers.live(id).and_then(|peer| peer.holds.get(handle as usize));
        if hold.is_some_and(|hold| !hold.grant.is_live()) {
            self.reply(id, Job::bare(Header::with(Kind::Retired, handle)));
        }
    }

    /// Reports a failure that has no reply to travel in. The peer's next flush tells of the first alone.
    pub(super) fn refuse(&mut self, id: PeerId, refusal: Refusal, detail: u64, text: &str) {
        if !std::mem::replace(&mut self.peers[id.index()].has_refused, true) {
            self.reply(id, refusing(Kind::Refused, refusal, detail, text));
        }
    }
}

fn refusing(kind: Kind, refusal: Refusal, detail: u64, text: &str) -> Job {
    let text = &text.as_bytes()[..text.len().min(WHOLE)];
    Job::bytes(Header::with(kind, detail).flagged(refusal as u8), text.to_vec())
}

fn explain(error: Error) -> (Refusal, String) {
    let refusal = match error.kind() {
        ErrorKind::LimitExceeded => Refusal::Limit,
        ErrorKind::StaleKey => Refusal::Stale,
        _ => Refusal::Failed,
    };
    (refusal, error.to_string())
}
