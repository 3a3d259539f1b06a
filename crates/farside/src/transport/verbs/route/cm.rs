//! Has RDMA-CM resolve the path between two candidates, so that it gets what the fabric prescribes:
//! traffic class, service level, partition and rate.
//!
//! The connection ends with the handshake. The TCP socket carries liveness, and an endpoint that
//! kept a descriptor and a QP number here would only limit how many there can be.

use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

use farside_verbs::cm::{Connection, Event, HandshakeNumber, Listener, Options};
use farside_verbs::{self as verbs, Path};

use super::conversation::{Reader, Setback, Step, Talk, agree, confirm, malformed, random};
use super::negotiate::Attempt;

/// Known only to the two ends of the authenticated socket, and good for one request.
type Token = [u8; 16];

pub(super) fn find_path(talk: &mut dyn Talk, attempt: &Attempt, is_client: bool) -> Step<Path> {
    let established = if is_client { connect(talk, attempt)? } else { accept(talk, attempt)? };
    // Each side holds its connection until the other has seen it established too.
    let checked = established.and_then(|c| Ok((checked_path(&c, attempt)?, c)));
    Ok(confirm(talk, checked)?.0)
}

/// The outer result is one that both sides know of, and the inner one is only this side's.
fn connect(talk: &mut dyn Talk, attempt: &Attempt) -> Step<Step<Connection>> {
    let prepared = prepare(attempt).map(|prepared| (prepared, Vec::new()));
    let ((number, [local, remote]), invitation) = agree(talk, prepared)?;
    let mut from = Reader(&invitation);
    let (port, token): (_, Token) = from.take().zip(from.take()).ok_or_else(malformed)?;

    let mut options = Options::default();
    options.source = Some(local);
    options.resolve_timeout = attempt.config.rdma_cm_timeout.min(attempt.time_left() / 6);
    options.connect_timeout = attempt.patience / 2;
    options.traffic_class = attempt.marks.traffic_class;
    let resolved = Connection::resolve((remote, u16::from_le_bytes(port)).into(), &options);
    let started = resolved.and_then(|mut c| c.start_connect(number, &token).map(|()| c));
    let connection = confirm(talk, started.map_err(Setback::from))?;
    Ok(establish(connection, Instant::now() + attempt.patience / 2))
}

fn accept(talk: &mut dyn Talk, attempt: &Attempt) -> Step<Step<Connection>> {
    let invite = |(number, [local, _]): (HandshakeNumber, [IpAddr; 2])| {
        let (listener, token): (_, Token) = (Listener::bind(SocketAddr::new(local, 0))?, random()?);
        let invitation = [&listener.local_address().port().to_le_bytes()[..], &token].concat();
        Ok(((number, listener, token), invitation))
    };
    let ((number, mut listener, token), _) = agree(talk, prepare(attempt).and_then(invite))?;
    confirm(talk, Ok(()))?;

    let deadline = Instant::now() + attempt.patience / 2;
    let answer = || loop {
        // Anyone on the fabric can send a request. Dropping it rejects it.
        let request = listener.wait(deadline.saturating_duration_since(Instant::now()))?;
        if request.private_data().starts_with(&token) {
            return establish(request.start_accept(number, &[])?, deadline);
        } else if Instant::now() > deadline {
            return Err(unanswered());
        }
    };
    Ok(answer())
}

fn prepare(attempt: &Attempt) -> Step<(HandshakeNumber, [IpAddr; 2])> {
    let (config, ends) = (attempt.config, attempt.ends);
    if !config.rdma_cm {
        return Err(Setback::Failed("FARSIDE_RDMA_CM is off".into()));
    }
    let number = attempt.adapter.handshake_number(config).map_err(|error| {
        let demanded = config.rdma_cm_reserved_qpn == crate::config::ReservedQpn::Yes;
        match error.kind() {
            verbs::ErrorKind::Unsupported if demanded => {
                Setback::Fatal(config.refuse("rdma_cm_reserved_qpn", error))
            }
            _ => error.into(),
        }
    })?;
    match ends.map(|end| end.ip.filter(|_| !end.is_link_local())) {
        [Some((local, _)), Some((remote, _))] => Ok((number, [local, remote])),
        _ => Err(Setback::Failed("a port has no routable IP address".into())),
    }
}

fn establish(mut connection: Connection, deadline: Instant) -> Step<Connection> {
    loop {
        match connection.wait(deadline.saturating_duration_since(Instant::now()))? {
            Some(Event::Established) => return Ok(connection),
            None | Some(Event::Disconnected) => return Err(unanswered()),
            Some(_) => {}
        }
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
