//! What the ranks of a team compute together. Who they are is `team`'s business, which this module
//! sees only as a [`group::Group`].
//!
//! A [`description::Collective`] and its buffers give a shape (`call`), which an `algorithm` compiles
//! into a `schedule`. The `queue` keeps a rank's calls in order, and its `executor` runs them over the
//! host's shared `segment` and over endpoints. Short calls on one host need no schedule: see `direct`.

mod algorithm;
mod arithmetic;
pub(crate) mod call;
pub(crate) mod description;
mod direct;
pub(crate) mod element;
mod executor;
pub(crate) mod group;
pub(crate) mod history;
pub(crate) mod lend;
pub(crate) mod operand;
pub(crate) mod operator;
mod position;
pub(crate) mod queue;
mod recycle;
mod schedule;
pub(crate) mod segment;
mod shape;
pub(crate) mod signature;
#[cfg(test)]
mod simulator;
pub(crate) mod topology;
pub(crate) mod tuning;
