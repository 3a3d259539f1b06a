//! RDMA verbs.
//!
//! A connection's handshake finds a [`route`]. Its TCP socket stays as the [`side`] channel, over which
//! the two ends make their queue pairs on first use. A worker's queue pairs on one adapter share a
//! [`station`]. Frames travel as sends; puts, gets and an adapter's atomics are [`native`].

mod fabric;
mod link;
mod native;
mod queue;
pub(crate) mod route;
mod side;
mod station;

pub(crate) use fabric::{Event, Fabric, Filled};
pub(crate) use link::VerbsLink;
pub(crate) use native::{Native, Remote};
