//! Doing what a peer asks of our regions.
//!
//! An initiator checks bounds, alignment and rights before it asks, so a request that fails them
//! here is a violation. Only staleness can surprise an honest peer.

use std::sync::Arc;

use slab::Slab;
use zerocopy::IntoBytes;

use super::Peer;
use super::bulk::{Purpose, Transfer};
use super::control::Frame;
use super::payload::Target;
use crate::engine::mailbox::{Mail, Mailbox};
use crate::engine::operations::OperationId;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::access::{Access, check_bounds, check_word};
use crate::memory::atomic::{Operator, Signal, Update};
use crate::memory::grant::WordId;
use crate::memory::grant::{Grant, Hold};
use crate::memory::key::Key;
use crate::memory::shared::Span;
use crate::protocol::frame::{Header, Kind, MOST_UNPACKS, Refusal, Terms, flag};
use crate::protocol::violation;
use crate::resources::Resources;

/// Keys that one peer may hold unpacked at once.
const MOST_HOLDS: usize = 1 << 20;

#[derive(Default)]
pub(in crate::engine) struct Exports {
    /// Our grants that the peer has unpacked, by handle. Each is with the count of flushes when a use of
    /// it was last refused, since the peer needs to hear of that only once in a flush.
    holds: Slab<(Hold, Option<u64>)>,
    flushes: u64,
    /// The same for active messages without a handler.
    refused_message: Option<u64>,
    /// Unpack requests whose grants are being registered.
    registering: usize,
}

impl Exports {
    pub(in crate::engine) fn len(&self) -> usize {
        self.holds.len()
    }

    /// The grant and offset that a request names, if it may touch `len` bytes there.
    #[inline]
    fn granted(&self, header: &Header, right: Access, len: usize) -> Result<(&Arc<Grant>, usize)> {
        let (hold, _) = self.holds.get(header.handle() as usize).ok_or_else(unknown_handle)?;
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

    pub(in crate::engine) fn on_release(&mut self, header: Header) -> Result<()> {
        self.holds.try_remove(header.handle() as usize).map(drop).ok_or_else(unknown_handle)
    }
}

impl Peer {
    /// Returns where the payload goes, unless all of it is here.
    #[inline]
    pub(in crate::engine) fn serve_put(
        &mut self,
        header: Header,
        bytes: Span<'_>,
    ) -> Result<Option<Target>> {
        let (grant, offset) = self.exports.granted(&header, Access::WRITE, header.len())?;
        self.counters.puts_served += u64::from(header.flags() & flag::CONTINUED == 0);
        self.counters.bytes_written = self.counters.bytes_written.wrapping_add(header.len() as u64);
        if bytes.len() < header.len() {
            return Ok(Some(Target::Put(grant.clone(), header.handle(), offset)));
        }
        if grant.with(|span| span.skip(offset).copy_from(bytes)).is_none() {
            self.refuse_use(header.handle(), Refusal::Stale, "");
        }
        Ok(None)
    }

    pub(in crate::engine) fn serve_get(&mut self, header: Header) -> Result<()> {
        let len = header.c as usize;
        let (grant, start) = self.exports.granted(&header, Access::READ, len)?;
        self.counters.gets_served += 1;
        self.counters.bytes_read = self.counters.bytes_read.wrapping_add(len as u64);
        let purpose = Purpose::Answer { grant: grant.clone(), request: header.request(), start };
        if self.may_send() {
            let answer = Transfer::new(OperationId::NONE, purpose, Span::EMPTY, 0);
            self.bulk.push(Transfer { len, total: len, in_frames: true, ..answer });
        }
        Ok(())
    }

    pub(in crate::engine) fn serve_atomic(
        &mut self,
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
        let (grant, offset) = self.exports.granted_word(&header, Access::ATOMIC, update.width())?;
        self.counters.atomics_served += 1;
        let outcome = grant
            .update(offset, update)
            .map_or(Err((Refusal::Stale, String::new())), |old| old.map_err(explain));
        match (outcome, header.flags() & flag::FETCH != 0) {
            (Ok(old), true) => self.reply(Frame::bare(
                Header::new(Kind::Reply, [0, old, 0]).for_request(header.request()),
            )),
            (Ok(_), false) => {}
            (Err((refusal, text)), true) => self.refuse_request(header.request(), refusal, &text),
            (Err((refusal, text)), false) => self.refuse_use(header.handle(), refusal, &text),
        }
        Ok(())
    }

    /// Returns the word that has changed.
    pub(in crate::engine) fn serve_signal(
        &mut self,
        header: Header,
        worker: &Mailbox,
    ) -> Result<Option<WordId>> {
        if header.is(Kind::Notify) {
            let (grant, offset) = self.exports.granted(&header, Access::WRITE, 0)?;
            return Ok(Some(grant.memory.wake_waiters(grant.offset + offset, worker)));
        }
        let (grant, offset) = self.exports.granted_word(&header, Access::WRITE, 8)?;
        let adds = header.flags() & flag::OPERATOR == Operator::Add as u8;
        let signal =
            if adds { Signal::add(offset, header.c) } else { Signal::set(offset, header.c) };
        if grant.with(|span| signal.give(span)).is_some() {
            return Ok(Some(grant.memory.wake_waiters(grant.offset + offset, worker)));
        }
        self.refuse_use(header.handle(), Refusal::Stale, "");
        Ok(None)
    }

    pub(in crate::engine) fn serve_flush(&mut self, header: Header) {
        self.exports.flushes += 1;
        self.reply(Frame::bare(Header::with(Kind::Reply, 0).for_request(header.request())));
    }

    /// Answers at once, unless adapters have to register the grant first.
    pub(in crate::engine) fn serve_unpack(
        &mut self,
        header: Header,
        key: Span<'_>,
        resources: &Resources,
        worker: &Arc<Mailbox>,
    ) -> Result<()> {
        let (request, key) = (header.request(), Key::from_bytes(&key.to_vec()).map_err(explain));
        let grant = match key
            .and_then(|key| resources.grants.find(&key).map_err(|refusal| (refusal, String::new())))
        {
            Ok(grant) => grant,
            Err((refusal, text)) => {
                self.refuse_request(request, refusal, &text);
                return Ok(());
            }
        };
        let (id, rails, mut terms) = (self.id, self.link.adapters(), grant.terms());
        self.exports.registering += 1;
        if self.exports.registering > MOST_UNPACKS {
            return Err(violation("it unpacks too many keys at once"));
        } else if rails.is_empty() {
            self.answer_unpack(request, grant, Ok(terms), worker);
            return Ok(());
        }
        let worker = worker.clone();
        resources.registrar.start_long(move || {
            let terms = grant.offer_registrations(&mut terms, &rails).map(|()| terms);
            worker.post(Mail::Registered(id, request, grant, Box::new(terms)));
        });
        Ok(())
    }

    pub(in crate::engine) fn answer_unpack(
        &mut self,
        request: u32,
        grant: Arc<Grant>,
        terms: Result<Terms>,
        worker: &Arc<Mailbox>,
    ) {
        self.exports.registering -= 1;
        let handle = self.exports.holds.vacant_key() as u32;
        let held = terms.map_err(explain).and_then(|terms| {
            if self.exports.holds.len() >= MOST_HOLDS {
                return Err((
                    Refusal::Limit,
                    format!(
                        "an endpoint may hold {MOST_HOLDS} unpacked keys (drop some remote regions)"
                    ),
                ));
            }
            let hold = Hold::new(grant, worker.clone(), (self.id.0, handle))
                .ok_or((Refusal::Stale, String::new()))?;
            Ok((hold, Terms { handle: handle.into(), ..terms }))
        });
        match held {
            Ok((hold, mut terms)) => {
                if self.link.passes_descriptors() {
                    hold.grant.offer_mapping(&mut terms, |fd| self.link.send_descriptor(fd));
                }
                self.exports.holds.insert((hold, None));
                self.reply(Frame::bytes(
                    Header::with(Kind::Reply, 0).for_request(request),
                    terms.as_bytes().to_vec(),
                ));
            }
            Err((refusal, text)) => self.refuse_request(request, refusal, &text),
        }
    }

    pub(in crate::engine) fn announce_retirement(&mut self, handle: u32) {
        // The handle may have been released and given out again since.
        if self.exports.holds.get(handle as usize).is_some_and(|(hold, _)| !hold.grant.is_live()) {
            self.reply(Frame::bare(Header::with(Kind::Retired, handle.into())));
        }
    }

    pub(super) fn refuse_request(&mut self, request: u32, refusal: Refusal, text: &str) {
        self.reply(Frame::refusal(
            Header::with(Kind::Reply, 0).for_request(request),
            refusal,
            text,
        ));
    }

    /// Reports the failure of a use of a grant that has no reply to travel in.
    pub(super) fn refuse_use(&mut self, handle: u32, refusal: Refusal, text: &str) {
        let flushes = Some(self.exports.flushes);
        if let Some((_, refused)) = self.exports.holds.get_mut(handle as usize)
            && std::mem::replace(refused, flushes) != flushes
        {
            self.reply(Frame::refusal(Header::with(Kind::Refused, handle.into()), refusal, text));
        }
    }

    /// Tells the peer that a call to this handler will get no reply.
    pub(in crate::engine) fn refuse_call(&mut self, call: u64, handler: u64, refusal: Refusal) {
        self.reply(Frame::refusal(Header::new(Kind::Unanswered, [call, handler, 0]), refusal, ""));
    }

    /// Reports an active message that has no handler. False if another was reported since the last flush.
    pub(in crate::engine) fn refuse_message(&mut self, handler: u64) -> bool {
        let is_first = self.exports.refused_message.replace(self.exports.flushes)
            != Some(self.exports.flushes);
        if is_first {
            self.reply(Frame::refusal(
                Header::with(Kind::Refused, handler),
                Refusal::UnknownHandler,
                "",
            ));
        }
        is_first
    }
}

fn unknown_handle() -> Error {
    violation("an unknown handle")
}

fn explain(error: Error) -> (Refusal, String) {
    let refusal = match error.kind() {
        ErrorKind::LimitExceeded => Refusal::Limit,
        ErrorKind::StaleKey => Refusal::Stale,
        _ => Refusal::Failed,
    };
    (refusal, error.to_string())
}
