//! The three ways to reach a peer.

mod kind;

pub use kind::Transport;
