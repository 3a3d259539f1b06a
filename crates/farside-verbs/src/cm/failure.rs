//! Words for the ways in which RDMA-CM fails.

use std::io;
use std::net::{IpAddr, SocketAddr};

use crate::{Error, ErrorKind};

pub(super) fn check_private_data(data: &[u8], limit: usize) -> crate::Result<()> {
    if data.len() <= limit {
        return Ok(());
    }
    let text = format!(
        "cannot send {} bytes of private data: this RDMA-CM message holds {limit}",
        data.len()
    );
    Err(Error::invalid(text))
}

pub(super) fn unresolved(peer: SocketAddr, source: Option<IpAddr>, errno: i32) -> Error {
    let errno = errno.saturating_abs();
    let (kind, reason) = match errno {
        libc::EADDRNOTAVAIL | libc::ENODEV if source.is_some() => (
            ErrorKind::Unreachable,
            "the source must be an address of an RDMA device of this host, with a route to the peer",
        ),
        libc::EADDRNOTAVAIL | libc::ENODEV => (
            ErrorKind::Unreachable,
            "the route leaves through an interface that has no RDMA device; use the peer's address on the RDMA network",
        ),
        libc::ETIMEDOUT => {
            (ErrorKind::TimedOut, "the peer or the subnet manager did not answer in time")
        }
        libc::EMFILE | libc::ENOMEM => return Error::os(format_args!("resolve {peer}"), errno),
        _ => (ErrorKind::Unreachable, "check that the address answers a ping"),
    };
    let from = source.map(|source| format!(" from {source}")).unwrap_or_default();
    let cause = io::Error::from_raw_os_error(errno);
    Error::explained(
        kind,
        errno,
        format!("cannot find an RDMA route to {peer}{from}: {cause} ({reason})"),
    )
}

/// `status` is a reason code of the InfiniBand connection manager, or a negative error number.
pub(super) fn rejected(peer: SocketAddr, status: i32) -> Error {
    let (kind, reason) = match status {
        8 => (
            ErrorKind::Refused,
            "nothing listens there (check the port, and that the server has started)".into(),
        ),
        28 => (ErrorKind::Rejected, "the peer rejected the connection".into()),
        4 => (ErrorKind::Disconnected, "the peer gave up waiting, or went away".into()),
        10 => (
            ErrorKind::Rejected,
            "the peer still remembers an earlier connection of this queue pair number (try again)"
                .into(),
        ),
        ..0 => return Error::os(format_args!("connect with {peer}"), status.saturating_abs()),
        _ => (
            ErrorKind::Rejected,
            format!("the peer's connection manager refused, with reason {status}"),
        ),
    };
    Error::new(kind, format!("cannot connect with {peer}: {reason}"))
}

pub(super) fn unanswered(peer: SocketAddr) -> Error {
    let text = format!(
        "cannot connect with {peer}: no answer came in time (check that the peer takes its requests, \
         and that RDMA packets pass; RoCE uses UDP port 4791)"
    );
    Error::new(ErrorKind::TimedOut, text)
}

pub(super) fn device_removed(address: SocketAddr) -> Error {
    Error::new(ErrorKind::DeviceRemoved, format!("the RDMA device for {address} was removed"))
}
