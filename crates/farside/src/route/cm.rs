//! Has RDMA-CM resolve the path between two candidates, so that it gets what the fabric prescribes:
//! traffic class, service level, partition and rate.
//!
//! The connection ends with the handshake. The TCP socket carries liveness, and an endpoint that
//! kept a descriptor and a QP number here would only limit how many there can be.

use std::net::{IpAddr, SocketAddr};

use farside_verbs::cm::{Connection, Event, HandshakeNumber, Listener, Options};
use farside_verbs::{self as verbs, Path};

use super::attempt::{Attempt, Progress, Round};
use super::conversation::{Reader, Setback, Step, Talk, malformed, random};
use crate::config::ReservedQpn;
use crate::error::Result;

/// Known only to the two ends of the authenticated socket, and good for one request.
type Token = [u8; 16];

/// Why RDMA-CM gave no path.
pub(super) enum Miss {
    /// It is off, or a side lacks what it needs.
    NotTried(String),
    /// Nothing answered for the peer's address. Only the client can tell this from `Failed`.
    Unresolved(String),
    Failed(String),
}

/// One side's part in one RDMA-CM handshake.
struct Handshake {
    /// Until it is given to the connection.
    number: Option<HandshakeNumber>,
    token: Token,
    /// Only the server has one.
    listener: Option<Listener>,
    connection: Option<Connection>,
}

pub(super) fn find_paths(talk: &mut dyn Talk, round: &Round) -> Result<Vec<Result<Path, Miss>>> {
    let all = round.attempts.iter().map(|_| Ok(())).collect();
    let invited = round.step(talk, all, |attempt, ()| Handshake::prepare(round, attempt))?;
    // A short connect timeout has to leave time for the proofs, and for the next transport.
    let limit = round.config.rdma_cm_timeout.min(round.time_left() / 4);
    let started = round.step(talk, invited, |attempt, (mut handshake, invitation)| {
        if round.is_client {
            handshake.start(round, attempt, &invitation)?;
        }
        Ok((handshake, Vec::new()))
    })?;
    let mut misses: Vec<fn(String) -> Miss> =
        started.iter().map(|it| if it.is_ok() { Miss::Failed } else { Miss::NotTried }).collect();

    let started = started.into_iter().map(|it| it.map(|(handshake, _)| handshake)).collect();
    let ended = round.wait(talk, started, limit, Handshake::poll)?;
    for (miss, ended) in misses.iter_mut().zip(&ended) {
        if round.is_client && ended.as_ref().is_ok_and(|it| it.0.number.is_some()) {
            *miss = Miss::Unresolved;
        }
    }
    // Each side holds its connection until the other has seen it established too.
    let found = round.step(talk, ended, |attempt, (handshake, is_established)| match &handshake
        .connection
    {
        Some(connection) if is_established => {
            Ok(((checked_path(connection, attempt)?, handshake), Vec::new()))
        }
        _ if round.is_client && handshake.number.is_some() => {
            Err(Setback::Failed("RDMA-CM could not resolve the peer's address in time".into()))
        }
        _ => Err(unanswered()),
    })?;
    let found = found.into_iter().zip(misses);
    Ok(found.map(|(it, miss)| it.map(|((path, _), _)| path).map_err(miss)).collect())
}

impl Handshake {
    /// The server's comes with its invitation.
    fn prepare(round: &Round, attempt: &Attempt) -> Step<(Self, Vec<u8>)> {
        let config = round.config;
        if !config.rdma_cm {
            return Err(Setback::Failed("FARSIDE_RDMA_CM is off".into()));
        }
        let number = attempt.adapter.handshake_number(config).map_err(|error| {
            let demanded = config.rdma_cm_reserved_qpn == ReservedQpn::Yes;
            match error.kind() {
                verbs::ErrorKind::Unsupported if demanded => {
                    Setback::Fatal(config.refuse("rdma_cm_reserved_qpn", error))
                }
                _ => error.into(),
            }
        })?;
        let [local, _] = addresses(attempt)?;
        let (token, mut listener, mut invitation) = (random()?, None, Vec::new());
        if !round.is_client {
            let listener = listener.insert(Listener::bind(SocketAddr::new(local, 0))?);
            invitation = [&listener.local_address().port().to_le_bytes()[..], &token].concat();
        }
        Ok((Self { number: Some(number), token, listener, connection: None }, invitation))
    }

    fn start(&mut self, round: &Round, attempt: &Attempt, invitation: &[u8]) -> Step<()> {
        let mut from = Reader(invitation);
        let (port, token) = from.take().zip(from.take()).ok_or_else(malformed)?;
        let [local, remote] = addresses(attempt)?;
        let mut options = Options::default();
        options.source = Some(local);
        options.resolve_timeout = round.config.rdma_cm_timeout;
        options.traffic_class = round.marks.traffic_class;
        self.connection =
            Some(Connection::start((remote, u16::from_le_bytes(port)).into(), &options)?);
        self.token = token;
        Ok(())
    }

    fn poll(&mut self) -> Step<Progress> {
        // Anyone on the fabric can send a request. Dropping it rejects it.
        if let Some(listener) = &mut self.listener
            && let Some(request) = listener.poll()?
            && request.private_data().starts_with(&self.token)
            && let Some(number) = self.number.take()
        {
            self.connection = Some(request.start_accept(number, &[])?);
        }
        let Some(connection) = &mut self.connection else { return Ok(Progress::Nothing) };
        loop {
            match connection.poll() {
                Ok(Some(Event::Resolved)) => {
                    if let Some(number) = self.number.take() {
                        connection.start_connect(number, &self.token)?;
                    }
                }
                Ok(Some(Event::Established)) => return Ok(Progress::Finished),
                Ok(Some(Event::Disconnected)) => return Err(unanswered()),
                Ok(Some(_)) => {}
                Ok(None) if self.listener.is_some() => return Ok(Progress::Some),
                Ok(None) => return Ok(Progress::Nothing),
                Err(error) if self.number.is_some() => {
                    tracing::debug!("{error}");
                    return Ok(Progress::GaveUp);
                }
                Err(error) => return Err(error.into()),
            }
        }
    }
}

fn addresses(attempt: &Attempt) -> Step<[IpAddr; 2]> {
    match attempt.ends.map(|end| end.ip.filter(|_| !end.is_link_local())) {
        [Some((local, _)), Some((remote, _))] => Ok([local, remote]),
        _ => Err(Setback::Failed("a port has no routable IP address".into())),
    }
}

/// The kernel may prefer another device or RoCE version than the ones that both sides agreed on.
fn checked_path(connection: &Connection, attempt: &Attempt) -> Step<Path> {
    let (route, mut path) = (connection.route()?, connection.path()?);
    let [local, remote] = attempt.ends.map(|end| end.address);
    let same_gids = (path.gid_index, path.remote_gid) == (local.gid_index, remote.gid);
    if route.device != attempt.adapter.name
        || path.port != local.port
        || (path.global && !same_gids)
    {
        let (device, port, index) = (&route.device, path.port, path.gid_index);
        return Err(Setback::Failed(format!("it chose {device}:{port} GID {index}")));
    }
    path.gid_index = local.gid_index;
    path.mtu = path.mtu.min(local.mtu).min(remote.mtu);
    Ok(path)
}

fn unanswered() -> Setback {
    Setback::Failed("the RDMA-CM handshake was not answered".into())
}
