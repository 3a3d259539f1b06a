//! Forms a team out of ranks that can exchange bytes: the whole job, or a part of a team.

use std::net::IpAddr;
use std::sync::Arc;

use super::card::{Card, Directory};
use crate::collective::board::Board;
use crate::collective::ledger::Ledger;
use crate::collective::mesh::Mesh;
use crate::collective::pair::Layout;
use crate::collective::shape::Topology;
use crate::collective::signature::{Purpose, mix};
use crate::collective::state::{Facts, State};
use crate::collective::tuning::MOST_MEMBERS;
use crate::collective::wire::{Reader, Writer, malformed};
use crate::sys::Creator;
use crate::{
    Access, Collective, Context, Error, ErrorKind, Key, Listener, Region, Result, Shared, Team,
};

/// Gives every rank's bytes to every rank, in rank order.
type Exchange<'a> = &'a mut dyn FnMut(&[u8]) -> Result<Vec<Vec<u8>>>;

/// Exchanges what each rank has made, or why it could not. So one rank's failure ends the wait of all.
fn exchange_outcomes(exchange: Exchange, own: Result<Vec<u8>>) -> Result<Vec<Vec<u8>>> {
    let message = match &own {
        Ok(bytes) => Writer::default().number(0).bytes(bytes),
        Err(error) => Writer::default().number(1).error(error),
    };
    let all = exchange(&message.0);
    own?;
    let read = |(rank, bytes): (usize, &Vec<u8>)| {
        let mut reader = Reader(bytes);
        match reader.number() {
            Some(0) => reader.bytes().map(<[u8]>::to_vec).ok_or_else(|| malformed(rank)),
            _ => Err(reader.error().map_or_else(
                || malformed(rank),
                |error| error.context(format_args!("rank {rank} could not join")),
            )),
        }
    };
    all?.iter().enumerate().map(read).collect()
}

/// Exchanges one value that this rank keeps, as `bytes` shows it to the others.
fn publish<T>(
    exchange: Exchange,
    own: Result<T>,
    bytes: impl FnOnce(&T) -> Vec<u8>,
) -> Result<(T, Vec<Vec<u8>>)> {
    let all = exchange_outcomes(exchange, own.as_ref().map(bytes).map_err(Error::clone))?;
    Ok((own?, all))
}

pub(in crate::collective) fn whole_job(
    context: &Context,
    rank: usize,
    size: usize,
    proven: Option<IpAddr>,
    exchange: Exchange,
) -> Result<Team> {
    let exchange = &mut |own: &[u8]| {
        let all = exchange(own)?;
        if all.len() != size {
            let text =
                format!("the exchange gave {} entries for a team of {size} ranks", all.len());
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        Ok(all)
    };
    let (own, cards) = publish(exchange, Card::new(rank, context.config(), proven), Card::encode)?;
    let cards: Vec<_> = (0..)
        .zip(&cards)
        .map(|(rank, bytes)| own.decode_peer(rank, bytes))
        .collect::<Result<_>>()?;
    if cards[rank].nonce != own.nonce {
        let text = format!(
            "rank {rank} is taken: another process joined under that number (start each rank once)"
        );
        return Err(Error::new(ErrorKind::InvalidInput, text));
    }

    let outside = cards.iter().any(|card| card.network != own.network);
    let addresses = if outside { ["[::]:0", "0.0.0.0:0"] } else { ["127.0.0.1:0", "[::1]:0"] };
    let listen = || {
        let worker = context.shared_worker()?;
        let listener = worker
            .listen(addresses[0])
            .or_else(|error| worker.listen(addresses[1]).or(Err(error)))?;
        Ok((worker, listener))
    };
    let place =
        |(_, listener): &(_, Listener<Shared>)| listener.local_addr().to_string().into_bytes();
    let ((worker, listener), places) = publish(exchange, listen(), place)?;
    let read = |bytes: &[u8]| str::from_utf8(bytes).ok()?.parse().ok();
    let places = (0..).zip(places).map(|(rank, bytes)| read(&bytes).ok_or_else(|| malformed(rank)));
    let places = places.collect::<Result<_>>()?;

    let mut seen = std::collections::HashMap::new();
    let hosts = Topology::new(cards.iter().enumerate().map(|(rank, card)| {
        let label = (card.network, (!card.allows_shm).then_some(rank));
        let earlier: &mut usize = seen.entry(label).or_default();
        *earlier += 1;
        (label, (*earlier - 1) / MOST_MEMBERS)
    }));
    let (job, crowded) = (cards[0].nonce, own.is_crowded(&cards));
    let mesh = Mesh::new(worker, listener, job, rank, Directory::new(rank, cards, places))?;
    form(mesh, Ledger::new(job, rank, (0..size).collect()), &hosts, crowded, exchange)
}

pub(in crate::collective) fn split(team: &Team, color: u32, key: i64) -> Result<Team> {
    let facts = &team.state().facts;
    let mut choices = vec![[0; 3]; team.size()];
    let choice = [color.into(), key, facts.ledger.issued() as i64];
    team.run(&Collective::allgather().part_of(Purpose::Split), &[choice], &mut choices)?;
    let mut ranks: Vec<_> =
        (0..team.size()).filter(|rank| choices[*rank][0] == i64::from(color)).collect();
    ranks.sort_by_key(|rank| choices[*rank][1]);
    let rank =
        ranks.iter().position(|rank| *rank == team.rank()).ok_or_else(|| malformed(team.rank()))?;

    let id = mix(mix(facts.ledger.id, choices[0][2] as u64), color.into());
    let ledger =
        Ledger::new(id, rank, ranks.iter().map(|rank| facts.ledger.members[*rank]).collect());
    let hosts = Topology::new(ranks.iter().map(|rank| facts.topology.places[*rank].0));
    let exchange = &mut |own: &[u8]| {
        let mut all = team.allgather_bytes(own, Purpose::Split)?;
        Ok(ranks.iter().map(|rank| std::mem::take(&mut all[*rank])).collect())
    };
    form(facts.mesh.clone(), ledger, &hosts, facts.crowded, exchange)
}

/// Gives each of `hosts` a board. A rank that cannot map its leader's becomes a host of its own.
fn form(
    mesh: Mesh,
    mut ledger: Ledger,
    hosts: &Topology,
    crowded: bool,
    exchange: Exchange,
) -> Result<Team> {
    let (rank, neighbours) = (ledger.rank, hosts.neighbours(ledger.rank));
    let (leader, len) = (neighbours[0], Board::len(neighbours.len()));
    // News of failures travels along this tree: from member to leader, and binomially among leaders.
    ledger.parent = match hosts.places[rank] {
        (0, 0) => None,
        (host, 0) => Some(hosts.hosts[host & (host - 1)][0]),
        _ => Some(leader),
    };
    let ledger = Arc::new(ledger);
    mesh.enrol(&ledger);

    let offered = (rank == leader && neighbours.len() > 1)
        .then(|| mesh.context().region(len, Access::READ_WRITE));
    let region = offered.and_then(|region| {
        region
            .inspect_err(|error| tracing::warn!("collectives fall back to messages: {error}"))
            .ok()
    });
    let keys =
        exchange(&region.as_ref().map(Region::key).map(|key| key.to_bytes()).unwrap_or_default())?;

    let attach = || {
        ledger.parent.map(|parent| mesh.endpoint(ledger.members[parent])).transpose()?;
        if let Some(region) = region {
            return Ok(region.as_ptr().map(|base| (base, Box::new(region) as Box<dyn Send>)));
        }
        let Ok(key) = Key::from_bytes(&keys[leader]) else { return Ok(None) };
        let remote = mesh.endpoint(ledger.members[leader])?.unpack(&key)?;
        // The key is only what the exchange says, and could be to any grant.
        let is_fit = remote.len() >= len && remote.access().contains(Access::READ_WRITE);
        Ok(remote
            .as_ptr()
            .filter(|base| is_fit && base.addr().get().is_multiple_of(4096))
            .map(|base| (base, Box::new(remote) as Box<dyn Send>)))
    };
    let says =
        |mapping: &Option<_>| vec![mapping.is_some().into(), Layout::for_this_cpu().encode()];
    let (mapping, mapped) = publish(exchange, attach(), says)?;
    // A rank under an emulator sees another CPU, so the leader's counts.
    let layout = Layout::decode(mapped[leader].last().copied().unwrap_or(0));
    let shares = |other: usize| {
        if other == rank { mapping.is_some() } else { mapped[other].starts_with(&[1]) }
    };
    let topology = Topology::new(
        (0..hosts.size()).map(|other| (hosts.places[other].0, (!shares(other)).then_some(other))),
    );

    let (me, members) = (topology.places[rank].1, topology.neighbours(rank).len());
    // SAFETY: the memory is writable, starts a page, stays mapped for as long as its handle lives,
    // and is long enough for this many members.
    let board = mapping
        .filter(|_| members > 1)
        .map(|(base, handle)| unsafe { Board::new(base, handle, me, members, crowded, layout) });
    let forced = mesh.context().config().algorithms.clone();
    Ok(Team::new(State::new(
        Facts { ledger, mesh, topology, forced, crowded, creator: Creator::now() },
        board,
    )))
}
