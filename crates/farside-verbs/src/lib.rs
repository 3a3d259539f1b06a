//! Safe RDMA verbs, RDMA-CM and device discovery.
//!
//! libibverbs and librdmacm are loaded at run time, so a program builds without their headers and
//! starts on a machine that lacks them.
//!
//! ```
//! for device in farside_verbs::devices() {
//!     match device.open().and_then(|context| context.ports()) {
//!         Ok(ports) => println!("{} has {} ports", device.name(), ports.len()),
//!         Err(error) => println!("{error}"),
//!     }
//! }
//! ```
//!
//! - Objects keep what they were made from alive, so they may be dropped in any order.
//! - A [`Buffer`] is a slice of bytes until it is posted. Its queue then owns it, and a
//!   [`Completion`] hands it back.
//! - Peers reach only [`ExposedMemory`], which offers copies and never a slice.
//! - Queue pairs connect through [`cm`], or along a [`Path`] between two [`PortAddress`]es.
//! - [`raw`] posts and polls with no allocation or lock, for callers who track memory themselves.

#[macro_use]
mod sys;

mod channel;
pub mod cm;
mod codes;
mod completion_queue;
mod context;
mod device;
mod domain;
mod error;
mod event;
mod fork;
mod gid;
mod interfaces;
mod locked;
mod memory;
mod path;
mod port;
mod queue_pair;
pub mod raw;
mod shared_queue;
mod wait;
mod work;

pub use channel::CompletionChannel;
pub use codes::{
    Atomicity, EventKind, GidType, LinkLayer, Mtu, NodeType, PortState, QueuePairState, Status,
    TransportType,
};
pub use completion_queue::CompletionQueue;
pub use context::{Context, DeviceAttributes};
pub use device::{Device, Guid, availability, devices};
pub use domain::ProtectionDomain;
pub use error::{Error, ErrorKind, Result};
pub use event::AsyncEvent;
pub use fork::{ForkSafety, fork_safety};
pub use gid::{Gid, GidEntry};
pub use locked::pinned_bytes;
pub use memory::{Access, Buffer, ExposedMemory, RemoteAddress};
pub use path::{Path, PortAddress};
pub use port::Port;
pub use queue_pair::{Capacities, QueuePair, QueuePairBuilder};
pub use shared_queue::SharedReceiveQueue;
pub use work::{Completion, Operation, Refused, Work};

#[cfg(doctest)]
#[doc = include_str!("../../../docs/verbs.md")]
struct VerbsPage;
