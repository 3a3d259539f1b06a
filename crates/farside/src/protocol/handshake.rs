//! The first words on a connection: versions, and proof that both ends know the secret.
//!
//! Both ends send a [`Hello`]. The client then sends its proof, and the server answers with its own
//! only if that was right, so a stranger learns nothing to guess the secret from.

use std::time::Duration;

use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::violation;
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::transport::Transport;

pub(crate) const MAGIC: [u8; 8] = *b"farside\0";
/// The oldest protocol version that this build speaks.
const OLDEST: u16 = 2;
const NO_SECRET: u8 = 0;
const SHARED_SECRET: u8 = 1;

/// Which end of a connection this is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Client,
    Server,
}

/// What the two ends of a connection have agreed to speak.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Protocol {
    /// The newest that both know.
    pub(crate) version: u16,
    /// A bit for each optional ability that both have. None is defined yet.
    pub(crate) features: u64,
}

impl Protocol {
    /// All that this build can offer.
    pub(crate) const NEWEST: Self = Self { version: 2, features: 0 };
}

/// This layout is the same in every version.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Hello {
    magic: [u8; 8],
    oldest: U16,
    newest: U16,
    features: U64,
    method: u8,
    nonce: [u8; 32],
}

impl Hello {
    pub(crate) fn new(has_secret: bool, nonce: [u8; 32]) -> Self {
        Self {
            magic: MAGIC,
            oldest: OLDEST.into(),
            newest: Protocol::NEWEST.version.into(),
            features: Protocol::NEWEST.features.into(),
            method: if has_secret { SHARED_SECRET } else { NO_SECRET },
            nonce,
        }
    }

    /// What the two ends will speak, if they can talk. Both reach the same verdict.
    pub(crate) fn agree(&self, peer: &Self) -> Result<Protocol> {
        let version = self.newest.get().min(peer.newest.get());
        if version < self.oldest.get().max(peer.oldest.get()) {
            let older = if version < self.oldest.get() { "at the peer" } else { "on this side" };
            let text = format!(
                "the peer speaks protocol {}, and this side {} (upgrade farside {older})",
                peer.versions(),
                self.versions()
            );
            return Err(Error::new(ErrorKind::Protocol, text));
        }
        let features = self.features.get() & peer.features.get();
        let why = match (self.method, peer.method) {
            (ours, theirs) if ours == theirs => return Ok(Protocol { version, features }),
            (NO_SECRET, _) => "the peer demands a secret, and this side has FARSIDE_AUTH=off",
            (_, NO_SECRET) => "this side demands a secret, and the peer has FARSIDE_AUTH=off",
            _ => "the peer authenticates in a way that this farside does not know",
        };
        let text = format!("{why} (give FARSIDE_AUTH the same value on both sides)");
        Err(Error::new(ErrorKind::Authentication, text))
    }

    fn versions(&self) -> String {
        match (self.oldest.get(), self.newest.get()) {
            (oldest, newest) if oldest == newest => format!("version {newest}"),
            (oldest, newest) => format!("versions {oldest} to {newest}"),
        }
    }
}

pub(crate) fn check_magic(first_bytes: &[u8]) -> Result<()> {
    if MAGIC.starts_with(&first_bytes[..first_bytes.len().min(MAGIC.len())]) {
        return Ok(());
    }
    let text = format!(
        "the peer is not farside: it began with \"{}\" (check the address and port)",
        crate::error::printable(&first_bytes[..first_bytes.len().min(32)])
    );
    Err(Error::new(ErrorKind::Protocol, text))
}

/// Binds the role and both hellos, so that it can be neither replayed nor reflected. Proofs compare
/// in constant time.
pub(crate) fn proof(secret: &[u8; 32], role: Role, client: &Hello, server: &Hello) -> blake3::Hash {
    let mut hasher = blake3::Hasher::new_keyed(secret);
    hasher.update(&[role as u8]).update(client.as_bytes()).update(server.as_bytes());
    hasher.finalize()
}

/// What each end says of itself once it is authenticated.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Parameters {
    pub(crate) peer_timeout: Duration,
    /// Those that it allows, best first.
    pub(crate) transports: Vec<Transport>,
    /// The client's connect data.
    pub(crate) data: Vec<u8>,
}

impl Parameters {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let millis = u32::try_from(self.peer_timeout.as_millis()).unwrap_or(u32::MAX);
        let mut bytes = millis.to_le_bytes().to_vec();
        bytes.push(self.transports.len() as u8);
        bytes.extend(self.transports.iter().map(|&transport| transport as u8));
        [&bytes[..], &self.data].concat()
    }

    /// Transports that this version does not know are left out.
    pub(crate) fn decode(bytes: &[u8]) -> Result<Self> {
        let parts = bytes.split_first_chunk().and_then(|(millis, rest)| {
            let (&count, rest) = rest.split_first()?;
            Some((u32::from_le_bytes(*millis), rest.split_at_checked(count.into())?))
        });
        let (millis, (codes, data)) =
            parts.ok_or_else(|| violation("malformed handshake parameters"))?;
        let mut transports = Vec::new();
        for &transport in codes.iter().filter_map(|&code| Transport::ALL.get(usize::from(code))) {
            if !transports.contains(&transport) {
                transports.push(transport);
            }
        }
        Ok(Self {
            peer_timeout: Duration::from_millis(millis.into()),
            transports,
            data: data.to_vec(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_ends_keep_the_newest_common_version_and_the_common_features() {
        let hello = |oldest: u16, newest: u16, features: u64| Hello {
            oldest: oldest.into(),
            newest: newest.into(),
            features: features.into(),
            ..Hello::new(true, [0; 32])
        };
        let (older, newer) = (hello(2, 4, 0b011), hello(3, 7, 0b110));
        let agreed = Protocol { version: 4, features: 0b010 };
        assert_eq!([older.agree(&newer).unwrap(), newer.agree(&older).unwrap()], [agreed; 2]);
        assert_eq!(Hello::new(true, [0; 32]).agree(&hello(1, 99, !0)).unwrap(), Protocol::NEWEST);
    }
}
