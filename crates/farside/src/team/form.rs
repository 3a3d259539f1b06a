//! Forms a team out of ranks that can all-gather bytes: the whole job, or a part of a team.

use std::collections::HashMap;
use std::sync::Arc;

use super::Team;
use super::connections::Connections;
use super::contact::{Contact, Directory};
use super::member::Member;
use super::status::Status;
use super::tuning::FORMING_CHECK;
use super::wire::{Reader, Writer, malformed};
use crate::collective::description::Collective;
use crate::collective::queue::{Communicator, Queue};
use crate::collective::segment::{Segment, SharedMemory};
use crate::collective::signature::{Purpose, mix};
use crate::collective::topology::Topology;
use crate::collective::tuning::MOST_MEMBERS;
use crate::context::Context;
use crate::error::{Error, ErrorKind, Result};
use crate::listener::Listener;
use crate::memory::key::Key;
use crate::request::Request;
use crate::worker::{Shared, Worker};

/// How ranks talk until they are a team.
pub(super) trait Exchange {
    /// Gives every rank's bytes to every rank, in rank order.
    fn all_gather(&mut self, own: &[u8]) -> Result<Vec<Vec<u8>>>;

    /// Fails if another rank is known to have given up.
    fn check(&mut self) -> Result<()> {
        Ok(())
    }
}

impl<F: FnMut(&[u8]) -> Result<Vec<Vec<u8>>>> Exchange for F {
    fn all_gather(&mut self, own: &[u8]) -> Result<Vec<Vec<u8>>> {
        self(own)
    }
}

/// Exchanges a value that each rank has made, as `bytes` shows it, or why it could not. So one rank's
/// failure ends the wait of all.
fn publish<T>(
    exchange: &mut dyn Exchange,
    own: Result<T>,
    bytes: impl FnOnce(&T) -> Vec<u8>,
) -> Result<(T, Vec<Vec<u8>>)> {
    let all = exchange.all_gather(&Writer::default().outcome(own.as_ref().map(bytes)).0);
    let own = own?;
    let read = |(rank, bytes): (usize, &Vec<u8>)| match Reader(bytes).outcome() {
        Some(outcome) => outcome.map(<[u8]>::to_vec).map_err(|error| could_not_join(rank, &error)),
        None => Err(malformed(rank)),
    };
    Ok((own, all?.iter().enumerate().map(read).collect::<Result<_>>()?))
}

pub(super) fn could_not_join(rank: usize, error: &Error) -> Error {
    error.context(format_args!("rank {rank} could not join")).with_rank(rank)
}

/// A rank's worker, and where the job's other ranks call it.
pub(super) struct Port {
    pub worker: Worker<Shared>,
    pub listener: Listener<Shared>,
}

impl Port {
    pub fn open(context: &Context, is_outside: bool) -> Result<Self> {
        let addresses =
            if is_outside { ["[::]:0", "0.0.0.0:0"] } else { ["127.0.0.1:0", "[::1]:0"] };
        let worker = context.shared_worker()?;
        let listener = worker
            .listen(addresses[0])
            .or_else(|error| worker.listen(addresses[1]).or(Err(error)))?;
        Ok(Self { worker, listener })
    }
}

/// Forms the job through the user's exchange, whose first round tells whether any rank is on another host.
pub(super) fn through(context: &Context, rank: usize, exchange: &mut dyn Exchange) -> Result<Team> {
    let (own, networks) =
        publish(exchange, Contact::network().map(u64::to_le_bytes), |own| own.to_vec())?;
    let open = || {
        let port = Port::open(context, networks.iter().any(|network| *network != own))?;
        let contact = Contact::new(rank, context.config(), port.listener.local_addr(), None)?;
        Ok((port, contact))
    };
    let ((port, own), contacts) = publish(exchange, open(), |(_, contact)| contact.encode())?;
    whole_job(port, own.directory(&contacts, None)?, exchange)
}

pub(super) fn whole_job(
    port: Port,
    directory: Directory,
    exchange: &mut dyn Exchange,
) -> Result<Team> {
    let (hosts, job, rank) = (hosts(&directory), directory.contacts()[0].nonce, directory.rank());
    let connections = Connections::new(port.worker, port.listener, job, directory);
    form(enrol(connections, job, rank, (0..hosts.size()).collect(), &hosts), &hosts, exchange)
}

/// Groups the ranks that can probably share memory.
pub(super) fn hosts(directory: &Directory) -> Topology {
    let mut seen = HashMap::new();
    Topology::new(directory.contacts().iter().enumerate().map(|(rank, contact)| {
        let label = (contact.network, (!contact.allows_shm).then_some(rank));
        let earlier: &mut usize = seen.entry(label).or_default();
        *earlier += 1;
        (label, (*earlier - 1) / MOST_MEMBERS)
    }))
}

pub(super) fn split(team: &Team, color: u32, key: i64) -> Result<Team> {
    let Member { status, connections } = team.member();
    let mut choices = vec![[0; 3]; team.size()];
    let choice = [color.into(), key, status.log.issued() as i64];
    team.run(&Collective::allgather().part_of(Purpose::Split), &[choice], &mut choices)?;
    let mut ranks: Vec<_> =
        (0..team.size()).filter(|rank| choices[*rank][0] == i64::from(color)).collect();
    ranks.sort_by_key(|rank| choices[*rank][1]);
    let rank =
        ranks.iter().position(|rank| *rank == team.rank()).ok_or_else(|| malformed(team.rank()))?;

    let id = mix(mix(status.id, choices[0][2] as u64), color.into());
    let hosts = Topology::new(ranks.iter().map(|rank| team.topology().places[*rank].0));
    let members = ranks.iter().map(|rank| status.members[*rank]).collect();
    let exchange = &mut |own: &[u8]| {
        let mut all = team.allgather_bytes(own, Purpose::Split)?;
        Ok(ranks.iter().map(|rank| std::mem::take(&mut all[*rank])).collect())
    };
    form(enrol(connections.clone(), id, rank, members, &hosts), &hosts, exchange)
}

/// Has the rank take news of a team, which travels from member to leader, and binomially among leaders.
pub(super) fn enrol(
    connections: Connections,
    id: u64,
    rank: usize,
    members: Vec<usize>,
    hosts: &Topology,
) -> Member {
    let parent = match hosts.places[rank] {
        (0, 0) => None,
        (host, 0) => Some(hosts.hosts[host & (host - 1)][0]),
        (host, _) => Some(hosts.hosts[host][0]),
    };
    let status = Arc::new(Status::new(id, rank, members, parent));
    connections.enrol(&status);
    Member { status, connections }
}

/// Gives each of `hosts` a segment. A rank that cannot map its leader's becomes a host of its own.
fn form(member: Member, hosts: &Topology, exchange: &mut dyn Exchange) -> Result<Team> {
    let Member { status, connections } = &member;
    let (rank, neighbours) = (status.rank, hosts.neighbours(status.rank));
    let (leader, len) = (neighbours[0], Segment::len(neighbours.len()));
    let parent = status.parent.map(|parent| status.members[parent]);
    parent.inspect(|parent| _ = connections.dial(*parent));

    let offered = (rank == leader && neighbours.len() > 1)
        .then(|| SharedMemory::create(connections.worker().context(), len))
        .and_then(|made| {
            made.inspect_err(|error| tracing::warn!("collectives fall back to messages: {error}"))
                .ok()
        });
    let keys = exchange.all_gather(
        &offered.as_ref().map(|(_, region)| region.key().to_bytes()).unwrap_or_default(),
    )?;

    let region = offered.as_ref().map(|(_, region)| region.clone());

    let mut given_up = None;
    let wait = |dialling: Request<(), Shared>| {
        while !dialling.done_within(FORMING_CHECK) {
            exchange.check().inspect_err(|error| given_up = Some(error.clone()))?;
        }
        dialling.wait()
    };
    let to_parent = parent.map(|parent| connections.endpoint_by(parent, wait)).transpose();
    given_up.map_or(Ok(()), Err)?;
    let memory =
        to_parent.and_then(|to_parent| match (to_parent, Key::from_bytes(&keys[leader])) {
            (Some(to_leader), Ok(key)) if rank != leader => {
                Ok(SharedMemory::map(to_leader.unpack(&key)?, len))
            }
            _ => Ok(offered.map(|(memory, _)| memory)),
        });
    let (memory, mapped) = publish(exchange, memory, |memory| vec![memory.is_some().into()])?;
    region.inspect(|region| region.memory.close_descriptor());
    let shares = |other: usize| if other == rank { memory.is_some() } else { mapped[other] == [1] };
    let labels =
        (0..hosts.size()).map(|other| (hosts.places[other].0, (!shares(other)).then_some(other)));
    Ok(assemble(member, Topology::new(labels), memory))
}

pub(super) fn assemble(member: Member, topology: Topology, memory: Option<SharedMemory>) -> Team {
    let (rank, id, member) = (member.status.rank, member.status.id, Arc::new(member));
    let (me, members) = (topology.places[rank].1, topology.neighbours(rank).len());
    let segment =
        memory.filter(|_| members > 1).and_then(|memory| Segment::new(memory, me, members));
    let (log, worker) = (member.status.log.clone(), member.connections.worker().clone());
    let queue = Queue::new(
        Communicator {
            rank,
            topology,
            segment,
            log,
            group: member.clone(),
            worker,
            hook: Default::default(),
        },
        id,
    );
    Team::new(member, queue)
}

pub(super) fn taken(rank: usize) -> Error {
    let text = format!(
        "rank {rank} is taken: another process joined under that number (start each rank once)"
    );
    Error::new(ErrorKind::InvalidInput, text)
}
