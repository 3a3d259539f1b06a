//! Moves data between processes over RDMA verbs, shared memory or TCP.

mod error;
mod transport;

pub use error::{Error, ErrorKind, Failed, Result};
pub use transport::Transport;
