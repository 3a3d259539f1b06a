//! Teams of ranks and their collectives.
//!
//! A [`Collective`] and its buffers give a shape (`call`), which an algorithm compiles into a
//! `schedule`. The `executor` runs schedules over the host's `board` of shared slots and over the
//! endpoints of the job's `mesh`. Small blocking calls on one host take the short cut in `direct`.

mod algorithm;
mod arithmetic;
mod bias;
mod blocking;
mod board;
mod bootstrap;
mod call;
mod description;
mod direct;
mod element;
mod executor;
mod ledger;
mod mesh;
mod operand;
mod operator;
mod pair;
mod patience;
mod plan;
mod progress;
mod schedule;
mod shape;
mod signature;
#[cfg(test)]
mod simulator;
mod state;
mod team;
mod ticket;
mod tuning;
mod wire;

pub(crate) use algorithm::Forced;
pub use description::Collective;
pub use element::{Element, ElementType};
pub use operand::Operand;
pub use operator::{Op, Operator};
pub use plan::{Pending, Plan};
pub use team::Team;
#[cfg(any(test, fuzzing))]
pub use {bootstrap::fuzz::bootstrap, mesh::fuzz::notice};

#[cfg(doctest)]
#[doc = include_str!("../../../../docs/collectives.md")]
struct Manual;
