//! Makes a team of another's survivors.
//!
//! Once they have agreed, no step may make one survivor return an error and another a team, or they
//! would go on to different calls. So whatever goes wrong from then on fails the new team instead.

use std::sync::Arc;

use super::Team;
use super::form::{assemble, enrol};
use super::member::Member;
use crate::collective::group::Group;
use crate::collective::segment::{Segment, SharedMemory};
use crate::collective::signature::mix;
use crate::collective::topology::Topology;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::key::Key;
use crate::protocol::matching::FORMING_SPACE;
use crate::team::failure::notice::MOST_SHRINKING;

/// No key is longer.
const LONGEST_KEY: usize = 256;

pub(super) fn shrink(team: &Team) -> Result<(Team, Vec<usize>)> {
    let (member, me) = (team.member(), team.rank());
    let Member { status, connections } = member;
    if team.size() > MOST_SHRINKING {
        let text = format!("a team of over {MOST_SHRINKING} ranks cannot shrink (split it first)");
        return Err(Error::new(ErrorKind::LimitExceeded, text));
    } else if !status.begin_shrinking() {
        let text = "this rank has shrunk the team before (shrink the team which that gave)";
        return Err(Error::new(ErrorKind::InvalidInput, text));
    }
    let text = format!("rank {me} has begun to shrink the team (call shrink on every rank)");
    member.fail(status.log.issued(), Error::new(ErrorKind::Cancelled, text));

    let mut lost: Vec<_> =
        connections.agree(status)?.into_iter().filter_map(|rank| status.rank_of(rank)).collect();
    lost.sort_unstable();
    let survivors: Vec<_> =
        (0..team.size()).filter(|rank| lost.binary_search(rank).is_err()).collect();
    let rank = survivors.binary_search(&me).map_err(|_| {
        let text = format!(
            "the other ranks took rank {me} for lost, and have gone on without it (let it exit)"
        );
        Error::new(ErrorKind::PeerLost, text)
    })?;

    let id = lost.iter().fold(mix(status.id, u64::MAX), |id, rank| mix(id, *rank as u64));
    let topology = Topology::new(survivors.iter().map(|rank| team.topology().places[*rank].0));
    let members = survivors.iter().map(|rank| status.members[*rank]).collect();
    let member = enrol(connections.clone(), id, rank, members, &topology);
    member.status.parent.inspect(|parent| _ = connections.dial(member.status.members[*parent]));
    let memory = match topology.neighbours(rank) {
        [_] => Ok(None),
        [leader, others @ ..] if *leader == rank => offer(&member, others).map(Some),
        neighbours => attach(&member, neighbours).map(Some),
    };
    let memory = memory.unwrap_or_else(|error| {
        member.fail(0, error.context(format_args!("rank {rank} could not set the shrunk team up")));
        None
    });
    Ok((assemble(member, topology, memory), lost))
}

/// Makes the host's segment, and waits until each other member has mapped it or cannot.
fn offer(member: &Member, others: &[usize]) -> Result<SharedMemory> {
    let Member { status, connections } = member;
    let made = SharedMemory::create(connections.worker().context(), Segment::len(1 + others.len()));
    let key: Arc<[u8]> =
        made.as_ref().map(|(_, region)| region.key().to_bytes()).unwrap_or_default().into();
    others.iter().for_each(|rank| _ = connections.dial(status.members[*rank]));
    let tell = |rank: &usize| {
        let endpoint = connections.endpoint(status.members[*rank])?;
        drop(endpoint.start_send_in(FORMING_SPACE, status.id, key.clone()));
        Ok(endpoint.start_recv_in(FORMING_SPACE, status.id, Vec::<u8>::new()))
    };
    let answers: Vec<Result<_>> = others.iter().map(tell).collect();
    let answers: Vec<Result<_>> = answers.into_iter().map(|answer| Ok(answer?.wait()?)).collect();
    answers.into_iter().try_for_each(|answer| answer.map(drop))?;
    let (memory, region) = made?;
    region.memory.close_descriptor();
    Ok(memory)
}

fn attach(member: &Member, neighbours: &[usize]) -> Result<SharedMemory> {
    let Member { status, connections } = member;
    let leader = connections.endpoint(status.members[neighbours[0]])?;
    let key = leader.start_recv_in(FORMING_SPACE, status.id, vec![0u8; LONGEST_KEY]).wait()?;
    let remote =
        Key::from_bytes(&key.buffer[..key.envelope.len]).and_then(|key| leader.unpack(&key));
    drop(leader.start_send_in(FORMING_SPACE, status.id, Vec::<u8>::new()));
    SharedMemory::map(remote?, Segment::len(neighbours.len())).ok_or_else(|| {
        let text =
            "its leader's shared memory cannot be mapped (raise the limits in \"ulimit -a\")";
        Error::new(ErrorKind::LimitExceeded, text)
    })
}
