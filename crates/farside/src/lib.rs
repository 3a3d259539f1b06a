//! Moves data between processes over RDMA verbs, shared memory or TCP.

mod address;
mod config;
mod error;
mod transport;

pub use address::DEFAULT_PORT;
pub use config::{Config, Origin, Setting, UnknownSetting, parse_duration, parse_size};
pub use error::{Error, ErrorKind, Failed, Result};
pub use transport::Transport;
pub use transport::verbs::route::Path;
