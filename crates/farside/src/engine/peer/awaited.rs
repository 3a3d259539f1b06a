//! Requests that have been sent, by their ids, and their answers.

use std::sync::Arc;

use slab::Slab;

use super::Peer;
use super::keys::UnpackedKey;
use super::payload::Target;
use crate::engine::operations::{OperationId, Operations, Output};
use crate::error::Result;
use crate::memory::shared::{Span, SpanMut};
use crate::memory::spans::Spans;
use crate::protocol::epochs::Epoch;
use crate::protocol::frame::{Header, MOST_AWAITED, MOST_UNPACKS, Refusal, flag};
use crate::protocol::violation;

#[derive(Default)]
pub(in crate::engine) struct Awaited {
    requests: Slab<Request>,
    unpacks: usize,
}

/// It is one part of its operation, and work of its epoch, until it has been answered.
pub(super) struct Request {
    pub(super) operation: OperationId,
    pub(super) epoch: Option<Epoch>,
    pub(super) expected: Expected,
}

pub(super) enum Expected {
    /// A get's. With `needs_reply`, they count only once a reply says so.
    Bytes {
        sink: SpanMut<'static>,
        left: usize,
        needs_reply: bool,
    },
    /// An atomic's old value.
    Word,
    /// The end of a flush of this key, or of the endpoint.
    Flush(Option<Arc<UnpackedKey>>),
    Terms,
}

impl Awaited {
    pub(super) fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    pub(super) fn next_id(&self) -> u32 {
        self.requests.vacant_key() as u32
    }

    pub(super) fn insert(&mut self, request: Request) {
        self.unpacks += usize::from(matches!(request.expected, Expected::Terms));
        self.requests.insert(request);
    }

    fn remove(&mut self, id: u32) -> Option<Request> {
        let request = self.requests.try_remove(id as usize)?;
        self.unpacks -= usize::from(matches!(request.expected, Expected::Terms));
        Some(request)
    }
}

impl Peer {
    pub(super) fn may_await(&self, request: &Request) -> bool {
        let is_unpack = matches!(request.expected, Expected::Terms);
        // A peer that has closed answers nothing, and what is queued behind should still reach it.
        self.awaited.requests.len() < MOST_AWAITED
            && !(is_unpack && self.awaited.unpacks >= MOST_UNPACKS)
            || self.has_closed()
    }

    /// Where the bytes of a `Data` frame go.
    pub(in crate::engine) fn on_data(
        &mut self,
        header: Header,
        operations: &mut Operations,
    ) -> Result<Target> {
        let unasked = || violation("data that was not asked for");
        let request =
            self.awaited.requests.get_mut(header.request() as usize).ok_or_else(unasked)?;
        let Request { operation, epoch, expected: Expected::Bytes { sink, left, needs_reply } } =
            request
        else {
            return Err(unasked());
        };
        let (operation, epoch) = (*operation, *epoch);
        let part = sink
            .get(header.b as usize, header.len())
            .filter(|part| part.len() <= *left)
            .ok_or_else(unasked)?;
        *left -= part.len();
        *needs_reply |= header.flags() & flag::PROVISIONAL != 0;
        if *left == 0 && !*needs_reply {
            self.awaited.remove(header.request());
        } else {
            operations.add_part(operation);
            epoch.inspect(|&epoch| self.order.epochs.rejoin(epoch));
        }
        Ok(Target::Operation(operation, Spans::One(part), 0, epoch))
    }

    /// Returns a key that nobody wants any more.
    pub(in crate::engine) fn on_reply(
        &mut self,
        header: Header,
        bytes: Span<'_>,
        operations: &mut Operations,
    ) -> Result<Option<Output>> {
        let request =
            self.awaited.remove(header.request()).ok_or_else(|| violation("a reply to nothing"))?;
        let Request { operation, epoch, expected } = request;
        epoch.inspect(|&epoch| self.order.epochs.leave(epoch));
        let error = match (Refusal::from_code(header.flags()), expected) {
            (Some(refusal), expected) => {
                let attempt = if matches!(expected, Expected::Terms) {
                    "unpack a key"
                } else {
                    "use the region"
                };
                Some(
                    refusal
                        .to_error(0, &bytes.to_vec())
                        .context(format_args!("cannot {attempt} of {}", self.info))
                        .with_peer(self.info.address),
                )
            }
            (None, Expected::Bytes { left: 0, .. }) => None,
            (None, Expected::Bytes { .. }) => return Err(violation("a reply in place of data")),
            (None, Expected::Word) => {
                operations.pending(operation).into_iter().for_each(|it| it.value = header.b);
                None
            }
            (None, Expected::Flush(key)) => {
                self.keys.take_refusal(key.as_deref(), operations.pending(operation).is_some())
            }
            (None, Expected::Terms) => {
                let key =
                    self.add_key(bytes.read().ok_or_else(|| violation("a short answer to a key"))?);
                return Ok(operations.deliver(operation, Output::UnpackedKey(key)));
            }
        };
        operations.end_part(operation, error);
        Ok(None)
    }
}
