//! The three ways to reach a peer.

mod kind;
pub(crate) mod verbs;

pub use kind::Transport;
