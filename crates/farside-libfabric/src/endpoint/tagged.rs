//! Receiving tagged messages, and peeking at them.

use farside::{Envelope, ErrorKind, Foreign, Message, Received, Request, Shared, Tag};
use foldhash::{HashMap, HashSet};
use slab::Slab;

use super::{Event, Link, Report, State};
use crate::completion::{Completion, Failure};
use crate::error::{Result, logged};
use crate::sys::Memory;
use crate::sys::constants::*;

pub struct Receive {
    pub memory: Memory,
    pub address: u64,
    pub flags: u64,
    pub context: usize,
}

#[derive(Default)]
pub struct Tagged {
    posted: Slab<Posted>,
    /// By the context of the peek that claimed them.
    claimed: HashMap<usize, Message<Shared>>,
    /// Whether the program has sent since it last polled. A peek at any source then finds nothing yet.
    ///
    /// MPICH keeps a rank's messages to itself in a queue of its own, which it reads only when it polls.
    /// If a probe found another rank's message first, the receive after it would take the wrong one,
    /// and `MPI_Dist_graph_create` would build a wrong graph.
    pub(super) has_just_sent: bool,
    /// The tags whose last such peek was put off. Their next is not, or a program that sends before each
    /// probe would never find anything.
    put_off: HashSet<u64>,
}

impl Tagged {
    /// It bounds the memory for tags that are peeked at only once.
    const MOST_PUT_OFF: usize = 4096;

    fn puts_off_peek(&mut self, tag: u64) -> bool {
        if self.put_off.len() > Self::MOST_PUT_OFF {
            self.put_off.clear();
        }
        !self.put_off.remove(&tag) && self.has_just_sent && self.put_off.insert(tag)
    }
}

struct Posted {
    /// `None` if its peer has closed. Nothing will come then, but the program may still cancel it.
    request: Option<Request<Received<Foreign>, Shared>>,
    report: Report,
    place: Place,
    is_cancelled: bool,
}

/// Where a message goes.
#[derive(Clone, Copy)]
pub(super) struct Place {
    address: usize,
    room: usize,
}

impl Place {
    pub(super) fn of(memory: &Memory) -> Self {
        Self { address: memory.address(), room: memory.len() }
    }

    pub(super) fn completion(self, envelope: &Envelope, data: Option<u64>) -> Completion {
        let truncated = || {
            let mut failure = Failure::new(FI_ETRUNC, "");
            failure.overflow = envelope.len - self.room;
            failure
        };
        Completion {
            context: 0,
            flags: data.map_or(0, |_| FI_REMOTE_CQ_DATA),
            len: envelope.len.min(self.room),
            buffer: self.address,
            data: data.unwrap_or(0),
            tag: envelope.tag,
            failure: (envelope.len > self.room).then(truncated),
        }
    }
}

impl State {
    /// The connection that a receive is limited to, if any.
    pub(super) fn source(&mut self, address: u64) -> Result<farside::Result<Option<&Link>>> {
        if address == FI_ADDR_UNSPEC || !self.is_directed {
            return Ok(Ok(None));
        }
        Ok(self.reach(address)?.map(|()| Some(&self.peers.route(address).from)))
    }

    pub fn receive_tagged(&mut self, receive: Receive, bits: u64, ignore: u64) -> Result {
        let Receive { memory, address, flags, context } = receive;
        let (tag, place) = (Tag::masked(bits, !ignore), Place::of(&memory));
        let report = Report::new(FI_TAGGED | FI_RECV, Some(context), flags);
        let request = match flags & (FI_PEEK | FI_CLAIM | FI_DISCARD | FI_MULTI_RECV) {
            0 => match self.source(address)? {
                Ok(Some(link)) => link.start_recv(tag.truncating(), memory.into()),
                Ok(None) => self.worker.start_recv(tag.truncating(), memory.into()),
                Err(error) => {
                    self.end(report, Err(error));
                    return Ok(());
                }
            },
            FI_CLAIM => {
                let message = self.tagged.claimed.remove(&context).ok_or(FI_EINVAL)?;
                message.truncating().start_recv(memory.into())
            }
            how if how == FI_CLAIM | FI_DISCARD => {
                let message = self.tagged.claimed.remove(&context).ok_or(FI_EINVAL)?;
                self.bindings.queue(report, seen(&message.envelope()));
                return Ok(());
            }
            how if [0, FI_CLAIM, FI_DISCARD].contains(&(how ^ FI_PEEK)) => {
                return self.peek(address, (tag, bits), flags, report);
            }
            _ => return Err(FI_EBADFLAGS),
        };
        let entry = self.tagged.posted.vacant_entry();
        self.events.watch(&request, Event::Matched(entry.key())).map_err(logged)?;
        entry.insert(Posted { request: Some(request), report, place, is_cancelled: false });
        Ok(())
    }

    fn peek(
        &mut self,
        address: u64,
        (tag, bits): (Tag, u64),
        flags: u64,
        report: Report,
    ) -> Result {
        let found = self.source(address)?.map(|link| link.cloned()).and_then(|link| {
            if link.is_none() && self.defers_peeks && self.tagged.puts_off_peek(bits) {
                return Ok(None);
            } else if flags & (FI_CLAIM | FI_DISCARD) == 0 {
                return link.map_or_else(|| self.worker.probe(tag), |link| link.probe(tag));
            }
            let message =
                link.map_or_else(|| self.worker.try_claim(tag), |link| link.try_claim(tag))?;
            let envelope = message.as_ref().map(Message::envelope);
            let kept = message.filter(|_| flags & FI_CLAIM != 0);
            self.tagged.claimed.extend(kept.map(|message| (report.context, message)));
            Ok(envelope)
        });
        let completion = match found {
            Ok(Some(envelope)) => seen(&envelope),
            Err(error) if error.kind() != ErrorKind::Closed => {
                Completion::failed(self.peers.explain(&error))
            }
            _ => {
                // A program that only peeks finds the queue never empty, and so never polls.
                self.poll();
                Completion::failed(Failure::new(FI_ENOMSG, ""))
            }
        };
        self.bindings.queue(report, completion);
        Ok(())
    }

    pub(super) fn on_matched(&mut self, index: usize) {
        let posted = &mut self.tagged.posted[index];
        let completion = match posted.request.take().map(Request::wait) {
            Some(Ok(Received { envelope, .. })) => {
                posted.place.completion(&envelope, envelope.immediate)
            }
            Some(Err(failed)) if failed.error.kind() != ErrorKind::Closed => {
                Completion::failed(self.peers.explain(&failed.error))
            }
            _ if posted.is_cancelled => Completion::failed(Failure::new(FI_ECANCELED, "")),
            _ => return,
        };
        self.bindings.complete(self.tagged.posted.remove(index).report, completion);
    }

    pub(super) fn cancel_tagged(&mut self, context: usize) -> bool {
        let mut all = self.tagged.posted.iter();
        let Some((index, posted)) = all.find(|(_, posted)| posted.report.context == context) else {
            return false;
        };
        match &posted.request {
            Some(request) => {
                request.cancel();
                self.tagged.posted[index].is_cancelled = true;
            }
            None => {
                let report = self.tagged.posted.remove(index).report;
                self.fail(report, Failure::new(FI_ECANCELED, ""));
            }
        }
        true
    }
}

/// What a peek reports.
fn seen(envelope: &Envelope) -> Completion {
    Place { address: 0, room: usize::MAX }.completion(envelope, envelope.immediate)
}
