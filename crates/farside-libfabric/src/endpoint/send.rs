//! Sending messages, with and without tags.

use farside::{ErrorKind, Foreign, Owned};

use super::{Event, Link, Report, State, handler};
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

pub struct Sending {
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
            _ if self.copied >= MOST_COPIED => Err(FI_EAGAIN),
            _ => Ok(len + OVERHEAD),
        }
    }

    pub fn send(&mut self, Send { memory, address, tag, data, flags, context }: Send) -> Result {
        let copied = self.admit(flags, memory.len())?;
        let report = Report::new(FI_SEND | tag.map_or(FI_MSG, |_| FI_TAGGED), context, flags);
        if let Err(error) = self.reach(address)? {
            self.end(report, Err(error));
            return Ok(());
        }
        let is_confirmed = flags & (FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE) != 0;
        let link = is_confirmed.then(|| self.peers.route(address).to.clone());
        let sending = Sending { report, copied, link };
        let data = (flags & FI_REMOTE_CQ_DATA != 0).then_some(data);
        self.copied += copied;
        match copied {
            0 => self.start_send(address, tag, data, Foreign::from(memory), sending),
            _ => self.start_send(address, tag, data, memory.to_vec(), sending),
        }
        Ok(())
    }

    fn start_send(
        &mut self,
        address: u64,
        tag: Option<u64>,
        data: Option<u64>,
        bytes: impl Owned,
        sending: Sending,
    ) {
        let link = &self.peers.route(address).to;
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
            self.track(request, |result| Event::Sent(sending, result.map(drop)));
        }
    }

    pub(super) fn on_sent(
        &mut self,
        Sending { report, copied, link }: Sending,
        result: farside::Result<()>,
    ) {
        self.copied -= copied;
        let Some(link) = link.filter(|_| result.is_ok()) else {
            return self.end(report, result);
        };
        // The peer takes frames in order, so it has the message when it confirms this one.
        drop(link.start_send_active(handler::MARK, &[], &[0u8; 0][..]));
        self.track(link.start_flush(), move |result| match result {
            // A peer may well close as soon as it has its last message.
            Err(error) if error.kind() == ErrorKind::Closed => Event::Ended(report, Ok(())),
            result => Event::Ended(report, result),
        });
    }
}
