//! Telling that a host has run out of ephemeral ports, for which the kernel has no error of its own.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::{fs, io};

use crate::error::{Error, ErrorKind};

/// The error to give, if a TCP connect to `address` failed with `cause` for want of a port.
pub(crate) fn lacking_to_connect(address: SocketAddr, cause: &io::Error) -> Option<Error> {
    // A host that has no address to send from gives the same error. Connecting a UDP socket, which
    // has ports of its own and sends nothing, tells the two apart.
    let any: IpAddr =
        if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let has_source = || UdpSocket::bind((any, 0)).and_then(|probe| probe.connect(address)).is_ok();
    (cause.kind() == io::ErrorKind::AddrNotAvailable && has_source()).then(exhausted)
}

/// The same for binding to `address`.
pub(crate) fn lacking_to_bind(address: SocketAddr, cause: &io::Error) -> Option<Error> {
    (cause.kind() == io::ErrorKind::AddrInUse && address.port() == 0).then(exhausted)
}

fn exhausted() -> Error {
    let range = fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range").unwrap_or_default();
    let range = match range.split_whitespace().collect::<Vec<_>>()[..] {
        [first, last] => format!(", {first} to {last},"),
        _ => String::new(),
    };
    let text = format!(
        "all of this host's ephemeral ports{range} are in use (widen net.ipv4.ip_local_port_range \
         with sysctl, or make fewer connections: a closed one keeps its port for a minute)"
    );
    Error::new(ErrorKind::LimitExceeded, text)
}
