//! The payload of the frame that is arriving, and where it goes.

use std::mem::take;
use std::sync::Arc;

use super::Peer;
use crate::engine::inbox::Waiting;
use crate::engine::operations::{OperationId, Operations};
use crate::error::Result;
use crate::memory::bulk;
use crate::memory::grant::Grant;
use crate::memory::shared::{Span, SpanMut};
use crate::memory::spans::Spans;
use crate::memory::store_policy::StorePolicy;
use crate::protocol::epochs::Epoch;
use crate::protocol::frame::{Header, Kind, Refusal, flag};
use crate::protocol::violation;
use crate::transport::io::Io;

#[derive(Default)]
pub(in crate::engine) struct Payload {
    pub(in crate::engine) left: usize,
    is_huge: bool,
    /// Its length, if it is a part of a long message.
    body: Option<usize>,
    target: Target,
}

#[derive(Default)]
pub(in crate::engine) enum Target {
    #[default]
    Nowhere,
    /// The grant with this handle, from this offset on.
    Put(Arc<Grant>, u32, usize),
    /// An operation's buffer, from this offset on. It is one part of that, and work of the epoch.
    Operation(OperationId, Spans<true>, usize, Option<Epoch>),
    /// A message that no receive has asked for.
    Message(Waiting),
}

impl Payload {
    pub(in crate::engine) fn new(header: Header, target: Target) -> Self {
        // An eager frame's flags mean something else.
        let is_huge = !header.is(Kind::Eager) && header.flags() & flag::HUGE != 0;
        let body = header.is(Kind::Body).then_some(header.len());
        Self { left: header.len(), is_huge, body, target }
    }

    /// Lets `fill` write the start of what is left, if that has a place in memory now. `fill`
    /// returns how many bytes it wrote or dropped.
    fn fill<T>(
        &mut self,
        operations: &mut Operations,
        mut fill: impl FnMut(SpanMut<'_>) -> (usize, T),
    ) -> T {
        let filled = match &self.target {
            Target::Put(grant, _, offset) => {
                grant.with(|span| fill(span.skip(*offset).first(self.left)))
            }
            Target::Operation(id, sinks, offset, _) => {
                operations.pending(*id).map(|_| fill(sinks.at(*offset).first(self.left)))
            }
            Target::Nowhere | Target::Message(_) => None,
        };
        let (count, result) = filled.unwrap_or_else(|| fill(Span::EMPTY));
        match &mut self.target {
            Target::Put(_, _, offset) | Target::Operation(_, _, offset, _) => *offset += count,
            Target::Nowhere | Target::Message(_) => {}
        }
        self.left -= count;
        result
    }

    /// Takes the next piece.
    pub(in crate::engine) fn take(
        &mut self,
        mut bytes: Span<'_>,
        stores: &StorePolicy,
        operations: &mut Operations,
    ) -> Result<()> {
        if bytes.len() > self.left {
            return Err(violation("a piece beyond its frame's end"));
        }
        if let Target::Message(message) = &mut self.target {
            message.append(bytes);
        }
        let is_huge = self.is_huge;
        while !bytes.is_empty() {
            bytes = self.fill(operations, |place| {
                let part = if place.is_empty() { bytes } else { bytes.first(place.len()) };
                if is_huge {
                    bulk::stream(place, part)
                } else {
                    stores.copy_out(place, part)
                }
                (part.len(), bytes.skip(part.len()))
            });
        }
        Ok(())
    }

    /// Sends the rest to another buffer, if it is this operation's.
    pub(in crate::engine) fn redirect(&mut self, operation: OperationId, sink: SpanMut<'static>) {
        if let Target::Operation(id, sinks, ..) = &mut self.target
            && *id == operation
        {
            *sinks = Spans::One(sink);
        }
    }

    /// The message that was arriving, if nobody had asked for it.
    pub(in crate::engine) fn abandon(&mut self) -> Option<Waiting> {
        if let Target::Message(message) = take(self).target { Some(message) } else { None }
    }
}

impl Peer {
    /// Reads the link once, straight into the payload's place if it can. Returns how many bytes went
    /// there, or `None` if nothing came.
    pub(in crate::engine) fn read(
        &mut self,
        operations: &mut Operations,
        io: &mut Io,
    ) -> Result<Option<usize>> {
        self.payload.fill(operations, |place| match self.link.read(io, place) {
            Ok(Some(count)) => (count, Ok(Some(count))),
            other => (0, other),
        })
    }

    /// Ends a payload that is whole. Returns its message, if that has yet to find its receive.
    pub(in crate::engine) fn end_payload(
        &mut self,
        operations: &mut Operations,
    ) -> Option<Waiting> {
        match take(&mut self.payload.target) {
            Target::Put(grant, handle, _) if !grant.is_live() => {
                self.refuse_use(handle, Refusal::Stale, "")
            }
            Target::Put(..) | Target::Nowhere => {}
            Target::Operation(operation, _, _, epoch) => {
                epoch.inspect(|&epoch| self.order.epochs.leave(epoch));
                self.payload.body.inspect(|&len| self.link.end_body(len));
                operations.finish_part(operation);
            }
            Target::Message(message) => return Some(message),
        }
        None
    }
}
