//! The network interfaces of the calling thread's namespace.

use std::ffi::CStr;
use std::net::IpAddr;
use std::ptr;

use crate::{Gid, sys};

pub(crate) fn name(index: u32) -> Option<String> {
    let mut name = [0_u8; libc::IF_NAMESIZE];
    // SAFETY: the buffer has the size that the call requires.
    let found =
        index != 0 && !unsafe { libc::if_indextoname(index, name.as_mut_ptr().cast()) }.is_null();
    found.then(|| sys::text(&name))
}

/// Each GID that RoCE would make for an interface, with its name. `None` if the kernel does not tell.
pub(crate) fn gids() -> Option<Vec<(String, Gid)>> {
    let (mut list, mut all) = (ptr::null_mut(), Vec::new());
    // SAFETY: `list` is writable. On success it heads a list that is valid until it is freed, in
    // which each name is a C string and each address is null or as long as its family requires.
    unsafe {
        if libc::getifaddrs(&raw mut list) != 0 {
            return None;
        }
        for entry in std::iter::successors(list.as_ref(), |entry| entry.ifa_next.as_ref()) {
            // An IPv4 address may carry a label, as in eth0:1.
            let name = CStr::from_ptr(entry.ifa_name).to_string_lossy();
            let name = name.split(':').next().unwrap_or_default();
            all.extend(gid_of(entry.ifa_addr).map(|gid| (name.to_owned(), gid)));
        }
        libc::freeifaddrs(list);
    }
    Some(all)
}

/// # Safety
///
/// `address` is null, or points to the structure that its family names.
unsafe fn gid_of(address: *const libc::sockaddr) -> Option<Gid> {
    // SAFETY: the caller's promise.
    unsafe {
        match i32::from(address.as_ref()?.sa_family) {
            libc::AF_INET => {
                let ip = address.cast::<libc::sockaddr_in>().read_unaligned().sin_addr.s_addr;
                Some(IpAddr::from(ip.to_ne_bytes()).into())
            }
            libc::AF_INET6 => {
                Some(Gid(address.cast::<libc::sockaddr_in6>().read_unaligned().sin6_addr.s6_addr))
            }
            // A port has this link-local GID even where IPv6 is off.
            libc::AF_PACKET => {
                let [a, b, c, d, e, f, ..] =
                    address.cast::<libc::sockaddr_ll>().read_unaligned().sll_addr;
                Some(Gid([0xfe, 0x80, 0, 0, 0, 0, 0, 0, a ^ 2, b, c, 0xff, 0xfe, d, e, f]))
            }
            _ => None,
        }
    }
}
