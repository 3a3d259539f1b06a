//! The first words on a connection: versions, and proof that both ends know the secret.
//!
//! Both ends send a [`Hello`]. The client then sends its proof, and the server answers with its own
//! only if that was right, so a stranger learns nothing to guess the secret from.

use std::time::Duration;

use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::violation;
use crate::{Error, ErrorKind, Result, Transport};

pub(crate) const MAGIC: [u8; 8] = *b"farside\0";
/// The oldest and newest protocol versions that this build speaks.
const VERSIONS: (u16, u16) = (1, 1);
const NO_SECRET: u8 = 0;
const SHARED_SECRET: u8 = 1;

/// Which end of a connection this is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Client,
    Server,
}

/// This layout is the same in every version.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Hello {
    magic: [u8; 8],
    oldest: U16,
    newest: U16,
    /// Optional abilities. None is defined, and unknown ones are ignored.
    features: U64,
    method: u8,
    nonce: [u8; 32],
}

impl Hello {
    pub(crate) fn new(has_secret: bool, nonce: [u8; 32]) -> Self {
        Self {
            magic: MAGIC,
            oldest: VERSIONS.0.into(),
            newest: VERSIONS.1.into(),
            features: 0.into(),
            method: if has_secret { SHARED_SECRET } else { NO_SECRET },
            nonce,
        }
    }

    /// Checks that the two ends can talk. Both reach the same verdict.
    pub(crate) fn agree(&self, peer: &Self) -> Result<()> {
        let (oldest, newest) = (peer.oldest.get(), peer.newest.get());
        if oldest.max(VERSIONS.0) > newest.min(VERSIONS.1) {
            let (first, last) = VERSIONS;
            let text = format!(
                "the peer speaks protocol versions {oldest} to {newest}, and this side {first} to {last} (upgrade the older farside)"
            );
            return Err(Error::new(ErrorKind::Protocol, text));
        }
        let why = match (self.method, peer.method) {
            (ours, theirs) if ours == theirs => return Ok(()),
            (NO_SECRET, _) => "the peer demands a secret, and this side has FARSIDE_AUTH=off",
            (_, NO_SECRET) => "this side demands a secret, and the peer has FARSIDE_AUTH=off",
            _ => "the peer authenticates in a way that this farside does not know",
        };
        let text = format!("{why} (give FARSIDE_AUTH the same value on both sides)");
        Err(Error::new(ErrorKind::Authentication, text))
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
pub(crate) struct Introduction {
    pub(crate) peer_timeout: Duration,
    /// Those that it allows, best first.
    pub(crate) transports: Vec<Transport>,
    /// The client's connect data.
    pub(crate) data: Vec<u8>,
}

impl Introduction {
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
        let (millis, (codes, data)) = parts.ok_or_else(|| violation("a malformed introduction"))?;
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
