//! Addresses as people type them: `host:port`, `[v6]:port`, or a bare host or IP.

use std::fmt;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};

use crate::error::{Error, ErrorKind, Result};

/// The TCP port of an address that names none.
pub const DEFAULT_PORT: u16 = 13277;

/// An address that is well formed, and has not been looked up.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Address {
    /// A name or an IP address, without brackets.
    pub(crate) host: String,
    pub(crate) port: u16,
}

/// Looks an address up. The list is never empty, and keeps the resolver's order.
pub(crate) fn resolve(text: &str) -> Result<Vec<SocketAddr>> {
    let Address { host, port } = parse(text)?;
    let unknown = |cause: &dyn fmt::Display| {
        let remedy = "check the name, or give an IP address";
        let text = format!("cannot resolve {host:?}: {cause} ({remedy})");
        Error::new(ErrorKind::Unreachable, text)
    };
    let found = (host.as_str(), port).to_socket_addrs();
    let mut addresses = Vec::new();
    for address in found.map_err(|cause| unknown(&cause))? {
        if !addresses.contains(&address) {
            addresses.push(address);
        }
    }
    if addresses.is_empty() {
        return Err(unknown(&"it has no address"));
    }
    Ok(addresses)
}

/// Reads an address, without any I/O.
pub(crate) fn parse(text: &str) -> Result<Address> {
    split(text.trim()).map_err(|why| {
        let forms = "use host:port, [IPv6]:port, or a bare host or IP";
        let text = format!("{text:?} is not an address: {why} ({forms})");
        Error::new(ErrorKind::InvalidInput, text)
    })
}

fn split(text: &str) -> Result<Address, &'static str> {
    let (host, port) = if text.contains("://") {
        return Err("it is a URL");
    } else if is_ipv6(text) {
        (text, None)
    } else if let Some(rest) = text.strip_prefix('[') {
        let (host, rest) = rest.split_once(']').ok_or("the bracket is not closed")?;
        if !is_ipv6(host) {
            return Err("brackets must hold an IPv6 address");
        }
        match rest.strip_prefix(':') {
            None if !rest.is_empty() => return Err("a colon must come before the port"),
            port => (host, port),
        }
    } else {
        let (host, port) = match text.rsplit_once(':') {
            Some((host, port)) => (host, Some(port)),
            None => (text, None),
        };
        check_host(host)?;
        (host, port)
    };
    let port = match port {
        None => Some(DEFAULT_PORT),
        Some(port) if port.starts_with('+') => None,
        Some(port) => port.parse().ok(),
    };
    Ok(Address {
        host: host.to_owned(),
        port: port.ok_or("the port must be a number from 0 to 65535")?,
    })
}

fn check_host(host: &str) -> Result<(), &'static str> {
    let numeric = host.bytes().all(|b| b.is_ascii_digit() || b == b'.');
    if host.is_empty() {
        Err("the host is missing; 0.0.0.0 and [::] listen on every interface")
    } else if host.contains(':') {
        Err("it has several colons, but is not an IPv6 address")
    } else if numeric && !host.contains('.') {
        // The resolver would read a lone port number as a 32-bit IP address.
        Err("a port needs a host before it, as in 0.0.0.0:7000")
    } else if numeric && host.parse::<Ipv4Addr>().is_err() {
        Err("an IPv4 address is four numbers from 0 to 255")
    } else if !is_name(host) {
        Err("a host name has only letters, digits, dots, hyphens and underscores")
    } else {
        Ok(())
    }
}

fn is_name(text: &str) -> bool {
    let allowed = |b: u8| b.is_ascii_alphanumeric() || b"-._".contains(&b);
    !text.is_empty() && text.bytes().all(allowed)
}

/// Also true with a zone, as in `fe80::1%eth0`.
fn is_ipv6(text: &str) -> bool {
    match text.split_once('%') {
        Some((ip, zone)) => ip.parse::<Ipv6Addr>().is_ok() && is_name(zone),
        None => text.parse::<Ipv6Addr>().is_ok(),
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.host.contains(':') {
            write!(f, "[{}]:{}", self.host, self.port)
        } else {
            write!(f, "{}:{}", self.host, self.port)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_documented_form_is_read() {
        for (text, host, port) in [
            ("node-1.example:80", "node-1.example", 80),
            (" node_1 ", "node_1", DEFAULT_PORT),
            ("192.0.2.1", "192.0.2.1", DEFAULT_PORT),
            ("0.0.0.0:0", "0.0.0.0", 0),
            ("[::1]:65535", "::1", 65535),
            ("[::1]", "::1", DEFAULT_PORT),
            ("2001:db8::1:80", "2001:db8::1:80", DEFAULT_PORT),
            ("[fe80::1%eth0]:9", "fe80::1%eth0", 9),
        ] {
            let address = parse(text).unwrap();
            assert_eq!((address.host.as_str(), address.port), (host, port));
            assert_eq!(parse(&address.to_string()).unwrap(), address);
        }
    }

    #[test]
    fn a_malformed_address_says_what_is_wrong_with_it() {
        for (text, why) in [
            ("", "host is missing"),
            (":80", "host is missing"),
            ("7000", "needs a host"),
            ("node:", "port must be"),
            ("node:65536", "port must be"),
            ("node:+80", "port must be"),
            ("192.0.2:80", "four numbers"),
            ("[::1", "not closed"),
            ("[::1]80", "colon must come"),
            ("[node]:80", "IPv6"),
            ("a:b:80", "several colons"),
            ("tcp://node:80", "URL"),
            ("no\0de", "only letters"),
        ] {
            let error = parse(text).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidInput);
            assert!(error.to_string().contains(why), "{error}");
        }
    }

    #[test]
    fn an_ip_address_resolves_to_itself() {
        for text in ["127.0.0.1:5", "[::1]:5"] {
            assert_eq!(resolve(text).unwrap(), [text.parse().unwrap()]);
        }
    }
}
