//! The names of the transports.

use std::fmt;
use std::str::FromStr;

use crate::error::{Error, ErrorKind};

/// A way to reach a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Transport {
    /// Shared memory, between processes on one host.
    Shm,
    /// RDMA verbs, on InfiniBand or RoCE.
    Verbs,
    /// TCP, over IPv4 or IPv6.
    Tcp,
}

impl Transport {
    /// In the order of the variants, whose numbers are part of the wire format.
    pub(crate) const ALL: [Self; 3] = [Self::Shm, Self::Verbs, Self::Tcp];

    /// The name used in settings and on the command line.
    pub fn name(self) -> &'static str {
        match self {
            Self::Shm => "shm",
            Self::Verbs => "verbs",
            Self::Tcp => "tcp",
        }
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Transport {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let named = |transport: &Self| transport.name().eq_ignore_ascii_case(text.trim());
        Self::ALL.into_iter().find(named).ok_or_else(|| {
            let text = format!("{text:?} is not a transport (use shm, verbs or tcp)");
            Error::new(ErrorKind::InvalidInput, text)
        })
    }
}
