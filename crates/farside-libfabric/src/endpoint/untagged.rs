//! Receiving untagged messages. They are matched here, since a multi-receive buffer must know a
//! message's length to place the next.

use std::collections::VecDeque;

use farside::{EndpointId, Envelope, Foreign, Message, Shared};
use foldhash::HashSet;
use slab::Slab;

use super::tagged::Place;
use super::{Receive, Report, State};
use crate::completion::{Completion, Failure};
use crate::error::Result;
use crate::sys::Memory;
use crate::sys::constants::*;

#[derive(Default)]
pub struct Untagged {
    buffers: Slab<Buffer>,
    /// Those that take messages, oldest first.
    posted: VecDeque<usize>,
    unexpected: VecDeque<Message<Shared>>,
    /// The connections whose end will be heard of.
    watched: HashSet<EndpointId>,
    /// A multi-receive buffer with less room than this is given back.
    least_room: usize,
}

struct Buffer {
    /// `None` once it takes no more.
    rest: Option<Memory>,
    source: Option<EndpointId>,
    report: Report,
    is_multiple: bool,
    is_used: bool,
    /// How many messages are on their way into it.
    arriving: usize,
}

struct Receiving {
    buffer: usize,
    place: Place,
    data: Option<u64>,
}

impl State {
    pub fn least_room(&mut self) -> &mut usize {
        &mut self.untagged.least_room
    }

    pub fn receive_untagged(
        &mut self,
        Receive { memory, address, flags, context }: Receive,
    ) -> Result {
        if flags & (FI_PEEK | FI_CLAIM | FI_DISCARD) != 0 {
            return Err(FI_EBADFLAGS);
        }
        let report = Report::new(FI_MSG | FI_RECV, Some(context), flags);
        let source = match self.source(address)? {
            Ok(link) => link.cloned(),
            Err(error) => {
                self.end(report, Err(error));
                return Ok(());
            }
        };
        let source = source.map(|link| {
            let id = link.id();
            if self.untagged.watched.insert(id) {
                self.track(link.closed(), move |state, end| state.on_lost(id, end));
            }
            id
        });
        let is_multiple = flags & FI_MULTI_RECV != 0;
        let buffer =
            Buffer { rest: Some(memory), source, report, is_multiple, is_used: false, arriving: 0 };
        let index = self.untagged.buffers.insert(buffer);
        self.untagged.posted.push_back(index);
        let fits =
            |message: &Message<Shared>| source.is_none_or(|source| source == message.source());
        while self.untagged.posted.back() == Some(&index)
            && let Some(position) = self.untagged.unexpected.iter().position(fits)
            && let Some(message) = self.untagged.unexpected.remove(position)
        {
            if let Some(message) = self.offer(self.untagged.posted.len() - 1, message) {
                self.untagged.unexpected.insert(position, message);
            }
        }
        Ok(())
    }

    pub(super) fn on_untagged(&mut self, mut message: Message<Shared>) {
        loop {
            let Untagged { buffers, posted, unexpected, .. } = &mut self.untagged;
            let fits =
                |index: &usize| buffers[*index].source.is_none_or(|it| it == message.source());
            let Some(position) = posted.iter().position(fits) else {
                return unexpected.push_back(message);
            };
            let Some(back) = self.offer(position, message) else { return };
            message = back;
        }
    }

    /// Starts to receive a message into a posted buffer. If earlier ones have left too little room,
    /// the buffer is retired and the message comes back.
    fn offer(&mut self, position: usize, message: Message<Shared>) -> Option<Message<Shared>> {
        let index = self.untagged.posted[position];
        let buffer = &mut self.untagged.buffers[index];
        let Some(mut memory) =
            buffer.rest.take().filter(|rest| !buffer.is_used || rest.len() >= message.len())
        else {
            self.untagged.posted.remove(position);
            if buffer.arriving == 0 {
                let report =
                    Report { kind: FI_MULTI_RECV, is_asked_for: Some(true), ..buffer.report };
                self.bindings.queue(report, Completion::default());
                self.untagged.buffers.remove(index);
            }
            return Some(message);
        };
        if buffer.is_multiple {
            let rest = memory.split_off(message.len());
            buffer.rest = Some(rest).filter(|rest| rest.len() >= self.untagged.least_room.max(1));
        }
        (buffer.is_used, buffer.arriving) = (true, buffer.arriving + 1);
        if buffer.rest.is_none() {
            self.untagged.posted.remove(position);
        }
        let data = message.header().try_into().ok().map(u64::from_le_bytes);
        let receiving = Receiving { buffer: index, place: Place::of(&memory), data };
        let request = message.truncating().start_recv(Foreign::from(memory));
        if request.is_done() {
            self.on_received(receiving, request.wait().map(|it| it.envelope).map_err(Into::into));
        } else {
            self.track(request, |state, ended| {
                state.on_received(receiving, ended.map(|it| it.envelope))
            });
        }
        None
    }

    fn on_received(&mut self, receiving: Receiving, result: farside::Result<Envelope>) {
        let mut completion = match result {
            Ok(envelope) => {
                Completion { tag: 0, ..receiving.place.completion(&envelope, receiving.data) }
            }
            Err(error) => Completion::failed(self.peers.explain(&error)),
        };
        let buffer = &mut self.untagged.buffers[receiving.buffer];
        buffer.arriving -= 1;
        let mut report = buffer.report;
        if buffer.arriving == 0 && buffer.rest.is_none() {
            if buffer.is_multiple {
                completion.flags |= FI_MULTI_RECV;
                report.is_asked_for = Some(true);
            }
            self.untagged.buffers.remove(receiving.buffer);
        }
        self.bindings.complete(report, completion);
    }

    fn on_lost(&mut self, source: EndpointId, end: farside::Result<()>) {
        self.untagged.watched.remove(&source);
        let Err(error) = end else { return };
        self.take_arrivals();
        while self
            .withdraw(|buffer| buffer.source == Some(source), |state| state.peers.explain(&error))
        {
        }
    }

    pub(super) fn cancel_untagged(&mut self, context: usize) -> bool {
        self.withdraw(|buffer| buffer.report.context == context, |_| Failure::new(FI_ECANCELED, ""))
    }

    /// Fails the oldest posted buffer that `is_meant`, if there is one.
    fn withdraw(
        &mut self,
        is_meant: impl Fn(&Buffer) -> bool,
        failure: impl FnOnce(&Self) -> Box<Failure>,
    ) -> bool {
        let Untagged { buffers, posted, .. } = &mut self.untagged;
        let position = posted.iter().position(|index| is_meant(&buffers[*index]));
        let Some(index) = position.and_then(|position| posted.remove(position)) else {
            return false;
        };
        buffers[index].rest = None;
        // Otherwise the last message to arrive gives the buffer back.
        if buffers[index].arriving == 0 {
            let Buffer { mut report, is_multiple, .. } = buffers.remove(index);
            report.kind |= if is_multiple { FI_MULTI_RECV } else { 0 };
            self.fail(report, failure(self));
        }
        true
    }
}
