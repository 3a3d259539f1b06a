//! Registered memory that safe code can use.

mod buffer;
mod exposed;
mod pages;

pub use buffer::Buffer;
pub use exposed::ExposedMemory;

use crate::sys;

bitflags::bitflags! {
    /// What a device and its peers may do to registered memory. The device may always read it.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct Access: u32 {
        /// The device may store receives and the results of reads and atomics in it. The two
        /// rights that let peers change it imply this one.
        const LOCAL_WRITE = sys::IBV_ACCESS_LOCAL_WRITE;
        /// Peers may write it.
        const REMOTE_WRITE = sys::IBV_ACCESS_REMOTE_WRITE;
        /// Peers may read it.
        const REMOTE_READ = sys::IBV_ACCESS_REMOTE_READ;
        /// Peers may use atomics on it.
        const REMOTE_ATOMIC = sys::IBV_ACCESS_REMOTE_ATOMIC;
        /// [Windows](crate::raw::Window) may be bound to it. A device without windows ignores this.
        const WINDOW_BIND = sys::IBV_ACCESS_MW_BIND;
        /// Writes may land out of order, which is faster on some hosts. A completion still means
        /// that the data is there. Devices may ignore this.
        const RELAXED_ORDERING = sys::IBV_ACCESS_RELAXED_ORDERING;
    }
}

/// A place in a peer's registered memory. The peer's device checks it, and a wrong one ends the connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RemoteAddress {
    /// The address that the peer registered the byte under.
    pub address: u64,
    /// The registration's remote key.
    pub key: u32,
}

impl RemoteAddress {
    /// The place `bytes` further on.
    #[inline]
    #[must_use]
    pub fn offset(self, bytes: u64) -> Self {
        Self { address: self.address.wrapping_add(bytes), ..self }
    }
}
