//! Where a test's ranks run, and the folder in which they find each other.

use std::env;
use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::Path;

use super::eventually;

/// Whether this is a guest of `tools/rdma-lab`.
pub fn in_lab() -> bool {
    host().is_some()
}

/// Whether even ranks run on the lab's first host, and odd ranks on its second.
pub fn on_two_hosts() -> bool {
    env::var("LAB_HOSTS").is_ok_and(|hosts| hosts == "2")
}

pub(super) fn runs_here(rank: usize) -> bool {
    !on_two_hosts() || host() == Some(1 + rank as u8 % 2)
}

/// In the lab it is the cable's address, since RDMA-CM finds no device for loopback.
pub(super) fn ipv4() -> IpAddr {
    host().map_or(Ipv4Addr::LOCALHOST, |host| Ipv4Addr::new(203, 0, 113, host)).into()
}

pub(super) fn ipv6() -> IpAddr {
    let cable = |host: u8| Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, host.into());
    host().map_or(Ipv6Addr::LOCALHOST, cable).into()
}

fn host() -> Option<u8> {
    env::var("LAB_HOST").ok()?.parse().ok()
}

/// Writes a file so that nobody sees half of it.
pub(super) fn publish(path: &Path, text: &str) {
    let draft = path.with_added_extension("draft");
    fs::write(&draft, text).and_then(|()| fs::rename(&draft, path)).unwrap();
}

pub(super) fn await_published(path: &Path) -> String {
    eventually(&format!("{} exists", path.display()), || path.exists());
    fs::read_to_string(path).unwrap()
}
