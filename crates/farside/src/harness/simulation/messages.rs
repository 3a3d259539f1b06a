//! The messages of one direction.
//!
//! With one sender, timing cannot change who gets what: each receive in turn takes the oldest
//! message that fits it. That is the model.

use fastrand::Rng;

use super::{Ending, contents, outcome, size};
use crate::error::ErrorKind;
use crate::harness::Node;
use crate::message::{Received, Tag};
use crate::protocol::credit::UNPAID_OFFERS;
use crate::request::Request;

const LONGEST_BITS: u32 = 19;
/// Only a receive of any tag takes it.
const RARE_TAG: u64 = 4;

struct Sent {
    tag: u64,
    len: usize,
    request: Request<Vec<u8>>,
}

struct Posted {
    tag: u64,
    mask: u64,
    room: usize,
    request: Request<Received<Vec<u8>>>,
}

pub(super) struct Messages {
    sender: usize,
    sent: Vec<Sent>,
    posted: Vec<Posted>,
    /// Whether a send that is cancelled is sure to learn the outcome.
    may_withdraw: bool,
    /// A dropped receive passes its message on, so then only the set of messages is known.
    may_drop: bool,
    floods: bool,
    longest_bits: u32,
}

impl Messages {
    pub(super) fn new(sender: usize, ending: Ending, random: &mut Rng) -> Self {
        Self {
            sender,
            sent: Vec::new(),
            posted: Vec::new(),
            may_withdraw: ending == Ending::Drained,
            may_drop: random.u8(..3) == 0,
            floods: random.u8(..4) == 0,
            longest_bits: [8, 15, LONGEST_BITS][random.usize(..3)],
        }
    }

    /// A receive that fails with its endpoint may or may not have had a message.
    fn is_exact(&self) -> bool {
        self.may_withdraw && !self.may_drop
    }

    pub(super) fn act(&mut self, nodes: &[Node; 2], random: &mut Rng) {
        let (tag, len) = (random.u64(..4), size(random, self.longest_bits));
        let recent = |random: &mut Rng, count: usize| count.checked_sub(random.usize(1..4));
        match (random.u8(..12), recent(random, self.sent.len()), recent(random, self.posted.len()))
        {
            (0, Some(chosen), _) if self.may_withdraw => self.sent[chosen].request.cancel(),
            (1, _, Some(chosen)) => self.posted[chosen].request.cancel(),
            (2 | 3, _, Some(chosen)) if self.may_drop => drop(self.posted.remove(chosen)),
            (..7, ..) => {
                let mask = [u64::MAX, u64::MAX, 5, 6, 4, 0][random.usize(..6)];
                let is_short = self.is_exact() && random.u8(..8) == 0;
                self.post(nodes, tag, mask, is_short.then_some(len), random.bool());
            }
            // More than may be announced without credit, so that later messages are held back.
            (7, ..) if self.floods && self.sent.len() < UNPAID_OFFERS => {
                (0..2 * UNPAID_OFFERS).for_each(|_| self.send(nodes, RARE_TAG, 4))
            }
            _ => self.send(nodes, tag, len),
        }
    }

    fn send(&mut self, nodes: &[Node; 2], tag: u64, len: usize) {
        let request = nodes[self.sender].endpoint.start_send(tag, contents(self.sent.len(), len));
        self.sent.push(Sent { tag, len, request });
    }

    fn post(&mut self, nodes: &[Node; 2], tag: u64, mask: u64, room: Option<usize>, any: bool) {
        let (node, room) = (&nodes[1 - self.sender], room.unwrap_or(1 << self.longest_bits));
        let (pattern, buffer) = (Tag::masked(tag, mask), vec![0; room]);
        let request = node.worker.gather(|| match any {
            true => node.worker.start_recv(pattern, buffer),
            false => node.endpoint.start_recv(pattern, buffer),
        });
        self.posted.push(Posted { tag, mask, room, request });
    }

    /// Posts a receive if a message waits for one.
    pub(super) fn receive_another(&mut self, nodes: &[Node; 2]) -> bool {
        let waits = nodes[1 - self.sender].worker.probe(Tag::ANY).unwrap().is_some();
        waits.then(|| self.post(nodes, 0, 0, None, true)).is_some()
    }

    /// With `has_delivered`, every message whose send succeeded must have arrived.
    pub(super) fn check(self, has_delivered: bool) {
        let (is_exact, mut waiting) = (self.is_exact(), Vec::new());
        for (number, Sent { tag, len, request }) in self.sent.into_iter().enumerate() {
            match outcome(request).map(drop).map_err(|error| error.kind()) {
                Err(ErrorKind::Cancelled) if self.may_withdraw => {}
                Err(kind) if self.may_withdraw => panic!("send {number} failed with {kind:?}"),
                result => waiting.push((tag, contents(number, len), result.is_ok())),
            }
        }
        for Posted { tag, mask, room, request } in self.posted {
            // A receive from anybody outlives the endpoint.
            request.cancel();
            let result = outcome(request).map(|Received { mut buffer, envelope }| {
                buffer.truncate(envelope.len);
                (envelope.tag, buffer)
            });
            let oldest = waiting.iter().position(|(other, ..)| (tag ^ other) & mask == 0);
            match result.map_err(|error| error.kind()) {
                Ok((tag, bytes)) => {
                    let is_it = |at: &usize| waiting[*at].0 == tag && waiting[*at].1 == bytes;
                    let found = match is_exact {
                        true => oldest.filter(is_it),
                        false => (0..waiting.len()).filter(is_it).min_by_key(|&at| !waiting[at].2),
                    };
                    waiting.remove(found.expect("a receive got the wrong message"));
                }
                Err(ErrorKind::Truncated) => {
                    assert!(waiting.remove(oldest.unwrap()).1.len() > room);
                }
                Err(_) => {}
            }
        }
        let lost = waiting.iter().filter(|(.., was_sent)| *was_sent).count();
        assert!(!has_delivered || lost == 0, "{lost} messages were sent and never received");
    }
}
