//! Fuzz targets in which a peer that knows the secret says anything at all, while the user works.
//!
//! The input is a script. Nothing may panic, no byte outside a writable grant may change, and every
//! request must end once the peer has hung up.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use zerocopy::IntoBytes;

use super::{Node, assert_fit_for_a_terminal, stream};
use crate::error::Error;
use crate::memory::access::Access;
use crate::memory::atomic::{Atomic, Signal};
use crate::memory::key::Key;
use crate::memory::local::List;
use crate::memory::shared::Span;
use crate::message::{Message, Tag};
use crate::protocol::credit::UNPAID_OFFERS;
use crate::protocol::frame::{Header, Kind};
use crate::region::Region;
use crate::remote::RemoteRegion;
use crate::request::{Outcome, Request};
use crate::transport::Link;
use crate::transport::link::Driver;
use crate::transport::shm::ShmLink;
use crate::worker::Local;

const REGION: usize = 12 << 10;
/// The part of the region that the peer may change.
const GRANTED: std::ops::Range<usize> = 4 << 10..8 << 10;
const LONGEST: usize = 80 << 10;

/// The peer writes to a TCP link.
pub fn frames(input: &[u8]) {
    let (link, socket) = stream(16 << 10);
    run(link, Rogue::Stream(socket), input);
}

/// The peer writes to a pair of rings, in order or all over them.
pub fn ring(input: &[u8]) {
    let (link, other) = ShmLink::pair();
    run(Link::Shm(link), Rogue::Ring(other.into()), input);
}

fn run(link: Link, mut rogue: Rogue, input: &[u8]) {
    let (mut script, mut user) = (Script(input), User::new(Node::new(link, 256 << 10)));
    while !script.0.is_empty() {
        match script.byte() % 8 {
            0 => rogue.scribble(&mut script),
            1..=3 => {
                let (header, payload) = script.frame();
                rogue.send(header, &payload, &user.node);
            }
            4 => {
                let key = user.keys[usize::from(script.byte() & 1)].to_bytes();
                rogue.send(Header::with(Kind::Unpack, 0).carrying(key.len()), &key, &user.node);
            }
            5 => rogue.drain(),
            _ => user.act(&mut script),
        }
        user.node.take_turn();
    }
    drop(rogue);
    user.check();
}

struct Script<'a>(&'a [u8]);

impl Script<'_> {
    fn bytes(&mut self, most: usize) -> &[u8] {
        self.0.split_off(..most.min(self.0.len())).unwrap_or_default()
    }

    fn byte(&mut self) -> u8 {
        self.bytes(1).first().copied().unwrap_or(0)
    }

    /// Most often a small one, as handles, tags and ids are.
    fn number(&mut self) -> u64 {
        let width = match self.byte() {
            small @ ..128 => return (small % 4).into(),
            128..176 => 1,
            176..224 => 2,
            224..240 => 3,
            240..248 => 8,
            large => return u64::MAX - u64::from(large % 8),
        };
        self.bytes(width).iter().fold(0, |number, &byte| number << 8 | u64::from(byte))
    }

    fn len(&mut self) -> usize {
        self.number() as usize % LONGEST
    }

    /// Its payload is as long as its header says, unless that is very long.
    fn frame(&mut self) -> (Header, Vec<u8>) {
        let first = u64::from(self.byte() % 32) | self.number() << 8 & 0xff00 | self.number() << 16;
        let words = [first, self.number(), self.number(), self.number()];
        let header = Header::from_words(words.map(u64::to_le));
        let mut payload = self.bytes(header.len().min(48)).to_vec();
        payload.resize(header.len().min(LONGEST), 0x1b);
        (header, payload)
    }
}

enum Rogue {
    Stream(UnixStream),
    Ring(Box<ShmLink>),
}

impl Rogue {
    fn send(&mut self, header: Header, payload: &[u8], node: &Node) {
        match self {
            Self::Stream(socket) => {
                let bytes = [header.to_words().as_bytes(), payload].concat();
                let mut rest = &bytes[..];
                while let Ok(count @ 1..) = socket.write(rest) {
                    rest = &rest[count..];
                    node.take_turn();
                }
            }
            Self::Ring(link) => {
                _ = link.send(header, Span::of(payload), &mut None);
            }
        }
    }

    fn scribble(&mut self, script: &mut Script<'_>) {
        let (place, offset, len) = (script.byte(), script.number() as usize, script.byte() % 64);
        let bytes = script.bytes(len.into());
        match self {
            Self::Stream(socket) => _ = socket.write(bytes),
            Self::Ring(link) => {
                link.scribble(place, offset.wrapping_mul(8), bytes);
                link.confirm();
            }
        }
    }

    fn drain(&mut self) {
        match self {
            Self::Stream(socket) => _ = socket.read_to_end(&mut Vec::new()),
            Self::Ring(link) => {
                _ = link.read_socket();
                while let Ok(Some(len)) = link.peek(0).map(|piece| piece.map(|it| it.bytes.len())) {
                    link.consume(len, true);
                }
            }
        }
    }
}

/// A request of any kind.
trait Pending {
    fn cancel(&self);
    fn failure(self: Box<Self>) -> Option<Error>;
}

impl<T: Outcome<Local>> Pending for Request<T> {
    fn cancel(&self) {
        Request::cancel(self);
    }

    fn failure(self: Box<Self>) -> Option<Error> {
        assert!(self.is_done(), "a request outlived its endpoint");
        self.wait().err().map(Into::into)
    }
}

struct User {
    node: Node,
    region: Region,
    keys: [Key; 2],
    requests: Vec<Box<dyn Pending>>,
    unpacks: Vec<Request<RemoteRegion>>,
    remote: Option<RemoteRegion>,
}

impl User {
    fn new(node: Node) -> Self {
        let region = node.worker.context().region(REGION, Access::ALL).unwrap();
        let keys = [region.grant(GRANTED, Access::ALL), region.grant(.., Access::READ)];
        node.worker.on_message(0, drop::<Message>).unwrap();
        node.worker
            .on_message(1, |message: Message| drop(message.start_recv(vec![0u8; 300])))
            .unwrap();
        let (requests, unpacks, remote) = Default::default();
        Self { node, region, keys: keys.map(Result::unwrap), requests, unpacks, remote }
    }

    fn act(&mut self, script: &mut Script<'_>) {
        let (endpoint, action) = (&self.node.endpoint, script.byte() % 24);
        let (number, len) = (script.number(), script.len());
        let (offset, buffer) = (number as usize, || vec![0u8; len]);
        let request: Box<dyn Pending> = match (action, &self.remote) {
            (0, _) => Box::new(endpoint.start_send(number, buffer())),
            (1, _) => Box::new(endpoint.start_send_active(0, &[1; 9], buffer())),
            (2, _) => Box::new(endpoint.start_recv(number, buffer())),
            (3, _) => Box::new(endpoint.start_recv(Tag::ANY, buffer())),
            (4, _) => Box::new(endpoint.start_flush()),
            (5, _) => Box::new(endpoint.start_close()),
            (6, Some(remote)) => Box::new(remote.start_get(offset, buffer())),
            (7, Some(remote)) => Box::new(remote.start_put(offset, buffer())),
            (8, Some(remote)) => Box::new(remote.start_fetch(offset, Atomic::Add(1u64))),
            (9, Some(remote)) => {
                Box::new(remote.start_put_signal(0, buffer(), Signal::add(offset, 1)))
            }
            (20, _) => Box::new(endpoint.start_call(0, &[], buffer(), Duration::MAX)),
            (21, _) => Box::new(endpoint.start_claim(Tag::masked(number, 1))),
            (22, _) => {
                let list = List(vec![vec![0u8; 5], buffer()]);
                Box::new(endpoint.start_recv_vectored(Tag::ANY.truncating(), list))
            }
            (23, _) => {
                return (0..=UNPAID_OFFERS as u64)
                    .for_each(|it| drop(endpoint.start_send(it % 4, vec![0u8])));
            }
            _ => return self.manage(action, offset),
        };
        self.requests.push(request);
    }

    fn manage(&mut self, action: u8, number: usize) {
        let chosen = number.checked_rem(self.requests.len());
        match (action, chosen) {
            (10, Some(chosen)) => self.requests[chosen].cancel(),
            (11, Some(chosen)) => drop(self.requests.remove(chosen)),
            (12, _) => self.unpacks.push(self.node.endpoint.start_unpack(&self.keys[0])),
            (13, _) => {
                let done = self.unpacks.pop_if(|unpack| unpack.is_done());
                self.remote = done.and_then(|unpack| unpack.wait().ok());
            }
            (14, _) => _ = self.region.revoke(&self.keys[number & 1]),
            (15, _) => self.node.beat(),
            (16, _) => drop(self.node.worker.start_recv(Tag::ANY, vec![0u8; 64])),
            (17, _) => _ = self.node.endpoint.probe(Tag::ANY),
            _ => _ = self.node.worker.progress(),
        }
    }

    fn check(self) {
        assert!((0..10_000).any(|_| !self.node.take_turn()), "it never came to rest");
        assert_fit_for_a_terminal(&self.node.endpoint.check().unwrap_err());
        self.node.worker.progress().unwrap();
        let unpacks = self.unpacks.into_iter().map(|unpack| Box::new(unpack) as Box<dyn Pending>);
        for error in self.requests.into_iter().chain(unpacks).filter_map(Pending::failure) {
            assert_fit_for_a_terminal(&error);
        }
        let mut bytes = vec![0u8; REGION];
        self.region.read(0, &mut bytes).unwrap();
        bytes[GRANTED].fill(0);
        assert!(bytes == [0; REGION], "the peer wrote outside its grant");
    }
}
