//! Sending messages, with and without tags.

use farside::{ErrorKind, Foreign, Owned, Transport};

use super::{Link, Report, State, handler};
use crate::error::Result;
use crate::info::{INJECT_SIZE, TX_FLAGS};
use crate::sys::Memory;
use crate::sys::constants::*;

/// With this many bytes of injected operations still to leave, the next must wait.
const MOST_COPIED: usize = 16 << 20;
/// About what an operation in flight takes besides its bytes.
const OVERHEAD: usize = 256;

pub struct Send {
    pub memory: Memory,
    pub address: u64,
    pub tag: Option<u64>,
    pub data: u64,
    pub flags: u64,
    /// `None` for an inject.
    pub context: Option<usize>,
}

struct Sending {
    report: Report,
    /// Its share of `State::copied`.
    copied: usize,
    /// Set if the peer must confirm it.
    link: Option<Link>,
}

impl Report {
    pub(super) fn new(kind: u64, context: Option<usize>, flags: u64) -> Self {
        let is_asked_for = context.map(|_| flags & FI_COMPLETION != 0);
        Self { context: context.unwrap_or(0), kind, is_asked_for }
    }
}

impl State {
    /// Checks an operation's flags, and gives what it will add to `copied`.
    pub(super) fn admit(&self, flags: u64, len: usize) -> Result<usize> {
        match flags & FI_INJECT {
            _ if flags & !(TX_FLAGS | FI_REMOTE_CQ_DATA) != 0 => Err(FI_EBADFLAGS),
            0 => Ok(0),
            _ if len > INJECT_SIZE => Err(FI_EMSGSIZE),
            _ if self.copied.get() >= MOST_COPIED => Err(FI_EAGAIN),
            _ => Ok(len + OVERHEAD),
        }
    }

    pub fn send(&mut self, send: Send) -> Result {
        let copied = self.admit(send.flags, send.memory.len())?;
        let kind = FI_SEND | send.tag.map_or(FI_MSG, |_| FI_TAGGED);
        let report = Report::new(kind, send.context, send.flags);
        if let Err(error) = self.reach(send.address)? {
            self.end(report, Err(error));
            return Ok(());
        }
        self.tagged.has_just_sent = true;
        let link = &self.peers.route(send.address).to;
        let asks = send.flags & (FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE) != 0;
        let confirmer = (asks && self.confirms_sends).then(|| link.clone());
        let sending = Sending { report, copied, link: confirmer };
        if link.transport() == Transport::Shm || send.flags & FI_MORE != 0 {
            self.transmit(link, send, sending);
        } else {
            // It would otherwise wait for followers, while the program may have gone on to compute.
            self.worker.gather(|| self.transmit(link, send, sending));
        }
        Ok(())
    }

    #[inline]
    fn transmit(&self, link: &Link, Send { memory, tag, data, flags, .. }: Send, sending: Sending) {
        let data = (flags & FI_REMOTE_CQ_DATA != 0).then_some(data);
        self.copied.update(|all| all + sending.copied);
        match tag.map_or(Ok(false), |tag| link.try_send(tag, data, memory.bytes())) {
            Ok(false) if sending.copied > 0 => {
                self.start_send(link, tag, data, memory.bytes().to_vec(), sending)
            }
            Ok(false) => self.start_send(link, tag, data, Foreign::from(memory), sending),
            sent => self.on_sent(sending, sent.map(drop)),
        }
    }

    #[inline(never)]
    fn start_send(
        &self,
        link: &Link,
        tag: Option<u64>,
        data: Option<u64>,
        bytes: impl Owned,
        sending: Sending,
    ) {
        let request = match (tag, data) {
            (Some(tag), Some(data)) => link.start_send_with(tag, data, bytes),
            (Some(tag), None) => link.start_send(tag, bytes),
            (None, Some(data)) => {
                link.start_send_active(handler::UNTAGGED, &data.to_le_bytes(), bytes)
            }
            (None, None) => link.start_send_active(handler::UNTAGGED, &[], bytes),
        };
        if request.is_done() {
            self.on_sent(sending, request.wait().map(drop).map_err(Into::into));
        } else {
            self.track(request, |state, result| state.on_sent(sending, result.map(drop)));
        }
    }

    #[inline]
    fn on_sent(&self, sending: Sending, result: farside::Result<()>) {
        self.copied.update(|all| all - sending.copied);
        match sending.link.filter(|_| result.is_ok()) {
            Some(link) => self.confirm(&link, sending.report),
            None => self.end(sending.report, result),
        }
    }

    /// The peer takes frames in order, so it has a message when it confirms a later one.
    fn confirm(&self, link: &Link, report: Report) {
        let flush = self.worker.gather(|| {
            drop(link.start_send_active(handler::MARK, &[], &[0u8; 0][..]));
            link.start_flush()
        });
        self.track(flush, move |state, result| match result {
            // A peer may well close as soon as it has its last message.
            Err(error) if error.kind() == ErrorKind::Closed => state.end(report, Ok(())),
            result => state.end(report, result),
        });
    }
}
