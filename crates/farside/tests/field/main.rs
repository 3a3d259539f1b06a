//! What goes wrong in the field: dead peers, containers, strangers and misuse.
//!
//! Tests that need root, gigabytes or an RDMA device are ignored. `.ci/steps/40-field` runs them.

#[path = "../support/mod.rs"]
mod support;

mod connects;
mod containers;
mod forks;
mod gauges;
mod handshakes;
mod huge;
mod limits;
mod misuse;
mod peers;
mod routine;
mod rpc_soak;
mod sandbox;
#[path = "../support/seccomp.rs"]
mod seccomp;
mod signals;
mod single_copy;
mod soak;
mod strangers;
