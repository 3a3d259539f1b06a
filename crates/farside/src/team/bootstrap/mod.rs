//! How a launcher's processes find each other.
//!
//! All ranks meet once at rank 0, which tells each only how to reach its parent in a binary tree.
//! The all-gathers that form the team then run up and down that tree, over endpoints of the worker.
//! The sockets of the meeting stay open meanwhile, so that any rank's failure reaches all.

#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
pub(super) mod launcher;
mod meeting;
mod root;
#[cfg(test)]
mod simulation;
mod tree;

use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use launcher::Launch;
use meeting::{Meeting, Welcome};
use tree::{Links, Tree};

use super::Team;
use super::connections::dial::{self, Dial};
use super::contact::Contact;
use super::form::{self, Exchange, Port};
use super::tuning::FORMING_CHECK;
use super::wire::malformed;
use crate::context::Context;
use crate::endpoint::Endpoint;
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::matching::FORMING_SPACE;
use crate::request::{Outcome, Request};
use crate::sys::deadline::Deadline;
use crate::worker::Shared;

/// Enough for the addresses of a hundred thousand ranks.
const LONGEST_MESSAGE: usize = 256 << 20;

pub(super) fn join(context: &Context, launch: &Launch) -> Result<Team> {
    let (meeting, port, own, welcome) = Meeting::attend(context, launch)?;
    let (tree, timeout) = (Tree::new(launch.rank, launch.size), context.config().connect_timeout);
    let mut bootstrap = Bootstrap { tree, endpoints: Vec::new(), meeting, timeout };
    let connected = bootstrap.connect(&port, &own, &welcome);
    connected.map_err(|error| bootstrap.meeting.give_up(error))?;
    let contacts = bootstrap.all_gather(&own.encode())?;
    form::whole_job(port, own.directory(&contacts, bootstrap.meeting.zone())?, &mut bootstrap)
}

struct Bootstrap {
    tree: Tree,
    /// To the rank's parent and children.
    endpoints: Vec<(usize, Endpoint<Shared>)>,
    meeting: Meeting,
    timeout: Duration,
}

impl Bootstrap {
    /// Dials the parent, and accepts the children. No other rank calls before all have done so.
    fn connect(&mut self, port: &Port, own: &Contact, welcome: &Welcome) -> Result<()> {
        let (me, zone) = (self.tree.rank, self.meeting.zone());
        let dial = |parent| {
            let contact = own.read(parent, &welcome.parent)?;
            Ok::<_, Error>((
                parent,
                Dial::new(own.routes_to(&contact, zone), dial::greeting(welcome.token, parent, me)),
            ))
        };
        let mut dialling = self.tree.parent.map(dial).transpose()?;
        let (mut children, mut caller) = (self.tree.children(), port.listener.start_incoming());
        let deadline = Deadline::after(self.timeout + meeting::MARGIN);
        loop {
            if let Some((parent, dial)) = &mut dialling
                && let Some(outcome) = dial.advance(&port.worker, Waker::noop())
            {
                let unreached = |error: Error| {
                    error.context(format_args!("cannot reach rank {parent}")).with_rank(*parent)
                };
                self.add(*parent, outcome.map_err(unreached)?);
                dialling = None;
            }
            while let Some(incoming) = caller.outcome_or_wake(Waker::noop()).transpose()? {
                caller = port.listener.start_incoming();
                let rank = dial::caller(incoming.data(), welcome.token, me);
                match children.iter().position(|child| Some(*child) == rank) {
                    Some(at) => self.add(children.remove(at), port.worker.accept(incoming)?),
                    None => {
                        incoming.reject("this is a rank of a job, and not the one that was called")
                    }
                }
            }
            let Some(&awaited) = children.first().or(dialling.as_ref().map(|(parent, _)| parent))
            else {
                return Ok(());
            };
            if !port.worker.wait(
                deadline.pause(Duration::ZERO).ok_or_else(|| silent(awaited))?.min(FORMING_CHECK),
            )? {
                self.meeting.check()?;
            }
        }
    }

    fn add(&mut self, rank: usize, endpoint: Endpoint<Shared>) {
        endpoint.set_name(format!("rank {rank}"));
        self.endpoints.push((rank, endpoint));
    }

    fn endpoint(&self, rank: usize) -> &Endpoint<Shared> {
        &self.endpoints.iter().find(|(other, _)| *other == rank).expect("the tree is connected").1
    }

    fn wait<T: Outcome<Shared>>(&mut self, rank: usize, request: Request<T, Shared>) -> Result<T> {
        let deadline = Deadline::after(self.timeout + meeting::MARGIN);
        while !request.done_within(
            deadline.pause(Duration::ZERO).ok_or_else(|| silent(rank))?.min(FORMING_CHECK),
        ) {
            self.meeting.check()?;
        }
        request.wait().map_err(Into::into)
    }
}

/// Each message goes after its length.
impl Links for Bootstrap {
    fn send(&mut self, ranks: &[usize], bytes: Arc<[u8]>) -> Result<()> {
        let start = |rank: &usize| {
            drop(self.endpoint(*rank).start_send_in(
                FORMING_SPACE,
                0,
                vec![(bytes.len() as u64).to_le()],
            ));
            (*rank, self.endpoint(*rank).start_send_in(FORMING_SPACE, 0, bytes.clone()))
        };
        let sends: Vec<_> = ranks.iter().map(start).collect();
        sends.into_iter().try_for_each(|(rank, send)| self.wait(rank, send).map(drop))
    }

    fn receive(&mut self, rank: usize) -> Result<Arc<[u8]>> {
        let len =
            self.wait(rank, self.endpoint(rank).start_recv_in(FORMING_SPACE, 0, vec![0u64]))?;
        let len =
            usize::try_from(u64::from_le(len.buffer[0])).ok().filter(|len| *len <= LONGEST_MESSAGE);
        let buffer = vec![0u8; len.ok_or_else(|| malformed(rank))?];
        Ok(self
            .wait(rank, self.endpoint(rank).start_recv_in(FORMING_SPACE, 0, buffer))?
            .buffer
            .into())
    }
}

impl Exchange for Bootstrap {
    fn all_gather(&mut self, own: &[u8]) -> Result<Vec<Vec<u8>>> {
        let tree = self.tree;
        let all = tree.all_gather(self, own).and_then(|all| tree.entries(&all));
        all.map_err(|error| self.meeting.give_up(error))
    }

    fn check(&mut self) -> Result<()> {
        self.meeting.check().map_err(|error| self.meeting.give_up(error))
    }
}

fn silent(rank: usize) -> Error {
    let text = format!("rank {rank} fell silent while the team was forming (see its output)");
    Error::new(ErrorKind::TimedOut, text).with_rank(rank)
}
