//! Serving peers' RMA and atomics.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use farside::{EndpointId, Message, Owned, Received, RegionRange, Request, Responder, Shared};
use foldhash::HashMap;

use super::rma::Header;
use super::{Event, Report, State, handler};
use crate::atomic::{self, Atomic};
use crate::completion::{Completion, Counter};
use crate::domain::Registration;
use crate::error::{Code, Result, code};
use crate::sys::constants::*;

/// Each peer's atomics, in the order in which they must take effect. The first waits for its
/// operands.
pub type Atomics = HashMap<EndpointId, VecDeque<Waiting>>;

pub struct Waiting {
    header: Header,
    atomic: Atomic,
    operands: Request<Received<Vec<u8>>, Shared>,
    responder: Responder<Shared>,
}

struct Writing {
    header: Header,
    responder: Responder<Shared>,
    /// Keeps the memory from being deregistered.
    registration: Arc<Registration>,
}

impl State {
    pub(super) fn serve(&mut self, id: u16, mut message: Message<Shared>) {
        let Some(responder) = message.responder() else { return };
        let Some(header) = Header::from_bytes(message.header()) else {
            return refuse(responder, FI_EINVAL);
        };
        let served = match id {
            handler::READ => {
                self.range(header, FI_REMOTE_READ).map(|(_, range)| Served::Read(range))
            }
            handler::WRITE if header.len == message.len() as u64 => {
                self.range(header, FI_REMOTE_WRITE).map(|(held, range)| Served::Write(held, range))
            }
            handler::ATOMIC => atomic_of(header, message.len()).map(Served::Atomic),
            _ => Err(FI_EINVAL),
        };
        match served {
            Err(code) => refuse(responder, code),
            Ok(Served::Read(range)) => self.answer_read(responder, range),
            Ok(Served::Write(registration, range)) => {
                let writing = Writing { header, responder, registration };
                self.track(message.start_recv(range), |state, result| {
                    state.on_written(writing, result.map(drop))
                });
            }
            Ok(Served::Atomic(atomic)) => {
                let (source, room) = (message.source(), vec![0; message.len()]);
                let operands = message.start_recv(room);
                _ = self.events.watch(&operands, Event::OperandsCame(source));
                let waiting = Waiting { header, atomic, operands, responder };
                self.atomics.entry(source).or_default().push_back(waiting);
            }
        }
    }

    fn range(&self, header: Header, rights: u64) -> Result<(Arc<Registration>, RegionRange)> {
        let (registrations, len) = (self.domain.registrations(), header.len as usize);
        let (found, offset) = registrations.find(header.key, rights, header.offset, len)?;
        let range = found.region(&self.domain.context)?.range(offset..offset + len);
        Ok((found.clone(), range.map_err(|error| code(&error))?))
    }

    /// A read counts once its bytes have left, since the program may then change them.
    fn answer_read(&self, responder: Responder<Shared>, range: RegionRange) {
        let sending = responder.start_reply(&Code::to_le_bytes(0), range);
        if let Some(counter) = self.bindings.counter(FI_REMOTE_READ).cloned() {
            self.track(sending, move |_, sent| counter.add(sent.is_err(), 1));
        }
    }

    /// Counts an access as `side` for the endpoint, and for its registration.
    fn count(&self, side: u64, of_registration: Option<&Arc<Counter>>, has_failed: bool) {
        let counters = self.bindings.counter(side).into_iter().chain(of_registration);
        counters.for_each(|counter| counter.add(has_failed, 1));
    }

    fn on_written(&mut self, writing: Writing, result: farside::Result<()>) {
        let Writing { header, responder, registration } = writing;
        // A program that has seen the count may close the registration.
        let counter = registration.counter.get().cloned();
        drop(registration);
        self.count(FI_REMOTE_WRITE, counter.as_ref(), result.is_err());
        if result.is_ok() && header.is_reported {
            let kind = FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA;
            let completion =
                Completion { len: header.len as usize, data: header.detail, ..Default::default() };
            self.bindings.queue(Report { context: 0, kind, is_asked_for: Some(true) }, completion);
        }
        reply(responder, result.err().as_ref().map_or(0, code), &[0u8; 0][..]);
    }

    pub(super) fn apply_atomics(&mut self, source: EndpointId) {
        while let Entry::Occupied(mut queue) = self.atomics.entry(source) {
            let Some(waiting) = queue.get_mut().pop_front_if(|first| first.operands.is_done())
            else {
                return;
            };
            if queue.get().is_empty() {
                queue.remove();
            }
            let Waiting { header, atomic, operands, responder } = waiting;
            let operands = operands.wait().map_err(|failed| code(&failed.error));
            match operands.and_then(|operands| self.apply(header, atomic, &operands.buffer)) {
                Ok(old) => reply(responder, 0, old),
                Err(code) => refuse(responder, code),
            }
        }
    }

    /// Gives the old values, if they are asked for.
    fn apply(&self, header: Header, atomic: Atomic, operands: &[u8]) -> Result<Vec<u8>> {
        let changes = atomic.op != FI_ATOMIC_READ;
        let rights = if changes { FI_REMOTE_WRITE } else { 0 }
            | if header.is_reported { FI_REMOTE_READ } else { 0 };
        let mut values = vec![0; header.len as usize];
        let registrations = self.domain.registrations();
        let (found, offset) =
            registrations.find(header.key, rights, header.offset, values.len())?;
        let region = found.region(&self.domain.context)?;
        region.read(offset, &mut values).map_err(|error| code(&error))?;
        let old = values.clone();
        atomic.apply(&mut values, operands);
        // A compare that fails must not undo what the owner has stored meanwhile.
        if values != old {
            region.write(offset, &values).map_err(|error| code(&error))?;
        }
        let side = if header.is_reported { FI_REMOTE_READ } else { FI_REMOTE_WRITE };
        self.count(side, found.counter.get().filter(|_| changes), false);
        Ok(if header.is_reported { old } else { Vec::new() })
    }
}

enum Served {
    Read(RegionRange),
    Write(Arc<Registration>, RegionRange),
    Atomic(Atomic),
}

fn atomic_of(header: Header, operands: usize) -> Result<Atomic> {
    let atomic = Atomic::new(header.detail as i32, (header.detail >> 32) as i32)?;
    let len = header.len as usize;
    let is_whole = len <= atomic::LONGEST
        && len.is_multiple_of(atomic.size)
        && atomic.operands(len) == operands;
    is_whole.then_some(atomic).ok_or(FI_EINVAL)
}

/// If the caller has gone, nobody needs to know.
fn reply(responder: Responder<Shared>, code: Code, payload: impl Owned) {
    drop(responder.start_reply(&code.to_le_bytes(), payload));
}

fn refuse(responder: Responder<Shared>, code: Code) {
    reply(responder, code, &[0u8; 0][..]);
}
