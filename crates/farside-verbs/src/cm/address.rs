//! Socket addresses in their C form.

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV6};

#[repr(C)]
pub(super) union Address {
    storage: libc::sockaddr_storage,
    v4: libc::sockaddr_in,
    v6: libc::sockaddr_in6,
}

impl Address {
    pub(super) fn new(address: SocketAddr) -> Self {
        // SAFETY: every member is made of integers.
        let mut raw: Self = unsafe { std::mem::zeroed() };
        match address {
            SocketAddr::V4(address) => {
                raw.v4 = libc::sockaddr_in {
                    sin_family: libc::AF_INET as _,
                    sin_port: address.port().to_be(),
                    sin_addr: libc::in_addr { s_addr: address.ip().to_bits().to_be() },
                    sin_zero: [0; 8],
                };
            }
            SocketAddr::V6(address) => {
                raw.v6 = libc::sockaddr_in6 {
                    sin6_family: libc::AF_INET6 as _,
                    sin6_port: address.port().to_be(),
                    sin6_flowinfo: address.flowinfo(),
                    sin6_addr: libc::in6_addr { s6_addr: address.ip().octets() },
                    sin6_scope_id: address.scope_id(),
                };
            }
        }
        raw
    }

    pub(super) fn as_ptr(&self) -> *const libc::sockaddr {
        (&raw const *self).cast()
    }

    /// An address that is not IPv6 is read as IPv4, so an unset one gives `0.0.0.0:0`.
    pub(super) fn read(storage: libc::sockaddr_storage) -> SocketAddr {
        let raw = Self { storage };
        // SAFETY: the storage covers both members, which are made of integers.
        let (v4, v6) = unsafe { (raw.v4, raw.v6) };
        if i32::from(storage.ss_family) == libc::AF_INET6 {
            let (ip, port) = (v6.sin6_addr.s6_addr.into(), u16::from_be(v6.sin6_port));
            SocketAddrV6::new(ip, port, v6.sin6_flowinfo, v6.sin6_scope_id).into()
        } else {
            let ip = Ipv4Addr::from_bits(u32::from_be(v4.sin_addr.s_addr));
            (ip, u16::from_be(v4.sin_port)).into()
        }
    }
}
