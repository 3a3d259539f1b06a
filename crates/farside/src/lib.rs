//! Moves data between processes over RDMA verbs, shared memory or TCP, behind one safe API.
//!
//! - A [`Context`] holds settings and devices, and makes [`Region`]s: memory that peers may access.
//! - A [`Worker`] listens and connects. Each [`Endpoint`] uses the best transport that works for its pair.
//! - A region's [`Key`], unpacked on an endpoint, is a [`RemoteRegion`] to put to, get from and change atomically.
//! - Endpoints also carry tagged and active messages.
//! - A [`Team`] is the ranks of a job, which run collectives together.
//! - A call that waits borrows its bytes. Its `start_` form owns them, and returns a [`Request`].

// The files that need it say so, and why. `tests/structure.rs` lists them.
#![deny(unsafe_code)]

mod address;
mod collective;
mod config;
mod connect;
mod context;
mod endpoint;
mod engine;
mod error;
#[cfg(any(test, fuzzing))]
pub mod harness;
mod lend;
mod listener;
mod memory;
mod message;
mod protocol;
mod region;
mod remote;
mod request;
mod resources;
mod route;
mod service;
mod sys;
mod team;
mod transport;
mod watch;
mod worker;

pub use address::DEFAULT_PORT;
pub use collective::description::Collective;
pub use collective::element::ElementType;
pub use collective::operand::Operand;
pub use collective::operator::{Op, Operator};
pub use config::{Config, Origin, Setting, UnknownSetting, parse_duration, parse_size};
pub use connect::{Incoming, PassedOver};
pub use context::Context;
pub use endpoint::Endpoint;
pub use engine::metrics::{EndpointMetrics, Metrics};
pub use engine::peer::{Counters, EndpointId};
pub use engine::unfinished::Unfinished;
pub use error::{Error, ErrorKind, Failed, Result};
pub use half::{bf16, f16};
pub use listener::Listener;
pub use memory::access::Access;
pub use memory::allocator::Allocator;
pub use memory::atomic::{Atomic, Signal, Until, Word};
pub use memory::buf::Buf;
pub use memory::element::Element;
pub use memory::key::Key;
pub use memory::local::{Foreign, List, Movable, Owned, Plain, Sink, Source};
pub use memory::located::Located;
pub use message::{Answered, Discard, Envelope, Message, Received, Responder, Tag};
pub use protocol::transport::Transport;
pub use region::read_only::ReadOnlyRegion;
pub use region::{Region, RegionBuilder, RegionRange};
pub use remote::{Piece, RemoteRegion};
pub use request::{Outcome, Request};
pub use route::{Path, locked_memory_budget};
pub use team::{Pending, Plan, Team};
pub use transport::counts::RailCounters;
pub use worker::{CompletionQueue, Keepable, Local, Mode, Shared, Worker};

#[cfg(doctest)]
#[path = "../tests/compile_fail/cases.rs"]
mod compile_fail;

#[cfg(doctest)]
#[doc = include_str!("../../../README.md")]
#[doc = include_str!("../../../docs/collectives.md")]
#[doc = include_str!("../../../docs/failures.md")]
#[doc = include_str!("../../../docs/how-to/healthy-service.md")]
#[doc = include_str!("../../../docs/how-to/one-sided.md")]
#[doc = include_str!("../../../docs/how-to/several-adapters.md")]
#[doc = include_str!("../../../docs/how-to/tokio.md")]
#[doc = include_str!("../../../docs/operations.md")]
#[doc = include_str!("../../../docs/settings.md")]
struct Manual;
