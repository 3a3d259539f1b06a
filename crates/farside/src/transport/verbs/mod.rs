//! RDMA verbs.
//!
//! A connection's handshake finds its rails, each a [`route`](crate::route). A rail has one queue [`pair`] or more,
//! and each of those is one of the link's [`lanes`]. Frames travel as sends on one lane, the
//! [`control`] lane, and [`slices`] of transfers as reads and writes on all. The handshake's TCP socket
//! stays as the [`side`] channel. A worker's queue pairs on one adapter share a [`device`].

mod buffers;
mod control;
mod device;
mod fabric;
mod failover;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod lanes;
mod link;
mod log;
mod pair;
mod side;
mod slices;

pub(crate) use fabric::{Completion, Fabric};
pub(crate) use link::VerbsLink;
