//! Long messages that the receiver reads straight out of the sender's memory, with `process_vm_readv`.
//!
//! The slices are exposed and fetched as on verbs. The kernel knows nothing of exposures, so each has a
//! token in the sender's memory, which the receiver reads after the bytes. A token that is still there
//! shows that they came from the right process, and that it had not taken its buffer back.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Instant;

use foldhash::HashMap;
use rustix::process::geteuid;

use super::choice::{Choice, Way};
use crate::error::contain_panic;
use crate::memory::shared::{Span, SpanMut};
use crate::protocol::frame::{SliceKey, join, split};
use crate::sys::calls::socket_peer;
use crate::sys::random;
use crate::transport::slice::{SliceEvent, Taken};

/// A read holds the worker, so there is one in a poll, and it is no longer than a turn.
const SLICE: usize = 1 << 20;

#[derive(Debug)]
pub(super) struct SingleCopy {
    peer: i32,
    /// By the ids of the slices that the peer may read.
    tokens: HashMap<u32, Token>,
    next_token: u32,
    pub(super) events: VecDeque<(u32, SliceEvent)>,
    reading: Reading,
    /// The count of polls when the next read was first asked for.
    asked_at: Option<u64>,
    /// Since when the next bytes of a long message have been awaited.
    awaited_since: Instant,
}

/// When this side reads the peer's messages.
#[derive(Debug)]
enum Reading {
    Always,
    WhenFaster(Choice),
    /// A read has failed.
    Never,
}

#[derive(Debug)]
struct Token(Box<AtomicU32>);

impl Drop for Token {
    fn drop(&mut self) {
        self.0.store(0, SeqCst);
    }
}

impl SingleCopy {
    /// `None` unless the peer at `socket` runs as the same user. Another could stall a read with an
    /// address whose page never arrives, and should not learn our addresses.
    pub(super) fn new(socket: BorrowedFd<'_>, is_forced: bool) -> Option<Box<Self>> {
        let (peer, _) = socket_peer(socket).filter(|&(_, user)| user == geteuid().as_raw())?;
        Some(Box::new(Self {
            peer,
            tokens: HashMap::default(),
            next_token: u32::from_ne_bytes(random().ok()?),
            events: VecDeque::new(),
            reading: if is_forced {
                Reading::Always
            } else {
                Reading::WhenFaster(Choice::default())
            },
            asked_at: None,
            awaited_since: Instant::now(),
        }))
    }

    /// Whether the peer should leave its next long messages for us to read.
    pub(super) fn wants_to_read(&self) -> bool {
        match &self.reading {
            Reading::Always => true,
            Reading::WhenFaster(choice) => choice.next() == Way::Read,
            Reading::Never => false,
        }
    }

    pub(super) fn expose(&mut self, id: u32, bytes: Span<'_>) -> Taken {
        self.next_token = self.next_token.wrapping_add(1).max(1);
        let token = Token(Box::new(self.next_token.into()));
        let (low, high) = split(token.0.as_ptr().expose_provenance() as u64);
        let key = SliceKey {
            address: bytes.address().into(),
            rkey: low.into(),
            lane: high.into(),
            generation: self.next_token.into(),
        };
        self.tokens.insert(id, token);
        self.events.push_back((id, SliceEvent::Exposed(key)));
        Taken::Started(bytes.len().min(SLICE))
    }

    pub(super) fn end_exposure(&mut self, id: u32) {
        if self.tokens.remove(&id).is_some() {
            self.events.push_back((id, SliceEvent::Done(0)));
        }
    }

    /// A read waits for the next poll. If the call that starts a receive made it, the caller's sends
    /// would start that much later, and two peers would read one after the other.
    pub(super) fn fetch(&mut self, key: SliceKey, sink: SpanMut<'_>, polls: u64) -> Taken {
        if matches!(self.reading, Reading::Never) || sink.len() > SLICE {
            return Taken::Unable;
        } else if *self.asked_at.get_or_insert(polls) == polls {
            return Taken::Busy;
        }
        self.asked_at = None;
        let (start, mut token) = (Instant::now(), [0; 4]);
        let parts = [
            (sink, key.address.get()),
            (Span::of_mut(&mut token), join(key.rkey.get(), key.lane.get())),
        ];
        let cause = match SpanMut::read_process(self.peer, parts) {
            Ok(count) if count == sink.len() + 4 && token == key.generation.get().to_ne_bytes() => {
                self.record(Way::Read, sink.len(), start);
                return Taken::Copied(sink.len());
            }
            Ok(_) => "the bytes were not there".into(),
            Err(error) => error.to_string(),
        };
        let peer = self.peer;
        contain_panic(|| {
            tracing::debug!("process {peer}'s messages will be copied twice: {cause}")
        });
        self.reading = Reading::Never;
        Taken::Unable
    }

    pub(super) fn await_body(&mut self) {
        self.awaited_since = Instant::now();
    }

    /// The ring is timed for as long as its bytes were awaited. That includes whatever else the two sides
    /// do meanwhile, such as sending the other way, which a read would not have had to wait for.
    pub(super) fn end_body(&mut self, len: usize) {
        self.record(Way::Ring, len, self.awaited_since);
    }

    fn record(&mut self, way: Way, bytes: usize, start: Instant) {
        if let Reading::WhenFaster(choice) = &mut self.reading {
            self.awaited_since = Instant::now();
            choice.record(way, bytes, self.awaited_since - start);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;
    use std::os::unix::net::UnixStream;

    use super::*;

    /// Whether a slice is read, after `meddle` has had the sender and the key.
    fn is_read(meddle: impl FnOnce(&mut SingleCopy, &mut SliceKey)) -> bool {
        let sockets = <[UnixStream; 2]>::from(UnixStream::pair().unwrap());
        let [mut sender, mut receiver] =
            sockets.map(|it| SingleCopy::new(it.as_fd(), true).unwrap());
        let (sent, mut got) = ([7; 5000], [0; 5000]);
        sender.expose(3, Span::of(&sent));
        let Some((3, SliceEvent::Exposed(mut key))) = sender.events.pop_front() else { panic!() };
        meddle(&mut sender, &mut key);
        assert!(matches!(receiver.fetch(key, Span::of_mut(&mut got), 0), Taken::Busy));
        let is_read = matches!(receiver.fetch(key, Span::of_mut(&mut got), 1), Taken::Copied(5000));
        assert_eq!(receiver.wants_to_read(), is_read);
        assert!(!is_read || got == sent);
        is_read
    }

    #[test]
    fn messages_of_one_frame_each_lead_to_a_trial_of_reading() {
        let mut receiver = SingleCopy::new(UnixStream::pair().unwrap().0.as_fd(), false).unwrap();
        let receive = |_: &_| {
            receiver.await_body();
            std::thread::sleep(std::time::Duration::from_micros(1));
            receiver.end_body(64 << 10);
            receiver.wants_to_read()
        };
        assert_eq!((1..100).find(receive), Some(12));
    }

    #[test]
    fn a_slice_counts_only_while_it_is_exposed() {
        assert!(is_read(|_, _| {}));
        assert!(!is_read(|sender, _| sender.end_exposure(3)));
        assert!(!is_read(|sender, _| {
            sender.end_exposure(3);
            sender.expose(3, Span::of(b"the next"));
        }));
        assert!(!is_read(|_, key| key.address = u64::MAX.into()));
        assert!(!is_read(|_, key| (key.rkey, key.lane) = (8.into(), 0.into())));
    }
}
