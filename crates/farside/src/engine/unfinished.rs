//! Saying in words what an operation is, and what it waits for.

use std::fmt;

use super::Engine;
use super::operations::{Operation, OperationId, Purpose, Takes};
use super::peer::{EndpointId, PeerId};
use crate::protocol::matching::Pattern;

/// An operation that has not ended. It displays as a sentence: what it is, and what it waits for.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Unfinished {
    /// The endpoint that it depends on, if it depends on one.
    pub endpoint: Option<EndpointId>,
    text: String,
}

impl fmt::Display for Unfinished {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl Engine {
    pub(crate) fn unfinished(&self) -> Vec<Unfinished> {
        let describe = |(id, operation): (_, &Operation)| {
            let (what, awaited) = self.explain(id, operation);
            let endpoint = (operation.peer != PeerId::NONE).then_some(EndpointId(operation.peer.0));
            Unfinished { endpoint, text: format!("{what} waits for {awaited}") }
        };
        self.operations.unfinished().map(describe).collect()
    }

    /// What an operation is, with its peer, and what it waits for.
    pub(super) fn explain(&self, id: OperationId, operation: &Operation) -> (String, &'static str) {
        let source = self.first_awaited(operation).peer;
        let peer = self.peers.slab.get(source.index()).filter(|peer| peer.id == source);
        let who = peer.map_or("any endpoint".into(), |peer| peer.info.to_string());
        let (Operation { label, value: len, .. }, extra) = (operation, operation.extras());
        let sending = match extra {
            _ if extra.offer.is_some() => "the peer to receive it",
            _ if extra.held_back.is_some() => {
                "room at the peer, which holds too many messages that it has not received"
            }
            _ if operation.pins == 0 => "credit from the peer",
            _ => "its bytes to leave",
        };
        match operation.purpose {
            Purpose::Plain => ("a collective".into(), "the other ranks"),
            Purpose::Send => {
                (format!("a send of {len} bytes with tag {} to {who}", label.tag), sending)
            }
            Purpose::Call => {
                let is_sent = extra.awaits_reply && operation.parts == 1;
                (
                    format!("a call of handler {} at {who}", label.tag),
                    if is_sent { "its reply" } else { sending },
                )
            }
            Purpose::Put => (format!("a put to {who}"), "its bytes to leave"),
            Purpose::Get => (format!("a get from {who}"), "its bytes to come"),
            Purpose::Atomic => (format!("an atomic at {who}"), "the peer to run it"),
            Purpose::Flush => (format!("a flush of {who}"), "earlier operations to take effect"),
            Purpose::Unpack => (format!("an unpack at {who}"), "the peer to answer"),
            Purpose::Posted => {
                let what = if operation.takes == Takes::Claim { "claim" } else { "receive" };
                (
                    format!(
                        "a {what} of {} from {who}",
                        tags(self.inbox.receives.pattern(id.index()))
                    ),
                    "a message",
                )
            }
            Purpose::Matched | Purpose::Dropped | Purpose::Claimed => (
                format!("a receive of {len} bytes with tag {} from {who}", label.tag),
                "its bytes to come",
            ),
            Purpose::Connect => (
                format!("a connect to {}", extra.address.as_deref().unwrap_or_default()),
                "its handshake, or for the listener to accept",
            ),
            Purpose::Accept => ("an accept".into(), "a caller"),
            Purpose::Waiting => (format!("a wait_until on {who}"), "its word to change"),
            Purpose::Dequeue => ("a wait on a completion queue".into(), "one of its requests"),
            Purpose::Ending => (format!("a watch on {who}"), "the endpoint to end"),
            Purpose::Closing => (format!("a close of {who}"), "the peer to take all that was sent"),
        }
    }
}

fn tags(Pattern { label, mask }: Pattern) -> String {
    match mask {
        0 => "any tag".into(),
        u64::MAX => format!("tag {}", label.tag),
        _ => format!("tag {:#x} under mask {mask:#x}", label.tag),
    }
}
