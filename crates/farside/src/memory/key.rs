//! Keys, and their packed form.

use std::fmt;

use crate::error::{Error, ErrorKind, Result};

const VERSION: u8 = 1;
const BODY: usize = 1 + 8 + 16;
const LEN: usize = BODY + 4;

/// A grant of rights to a range of a region.
///
/// Send its bytes to a peer in any way; the peer unpacks it on an endpoint to the region's owner.
/// It holds no address, only a random id that the owner looks up.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Key {
    pub(crate) incarnation: [u8; 8],
    pub(crate) id: [u8; 16],
}

impl Key {
    /// The key as opaque bytes. Their length may differ between versions.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = [&[VERSION][..], &self.incarnation, &self.id].concat();
        bytes.extend(checksum(&bytes));
        bytes
    }

    /// Reads what [`Self::to_bytes`] wrote.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let why = match bytes.first() {
            Some(&version) if version != VERSION => {
                format!(
                    "it starts with version {version}, and this farside reads version {VERSION}"
                )
            }
            _ if bytes.len() != LEN => format!("it has {} bytes instead of {LEN}", bytes.len()),
            _ if bytes[BODY..] != checksum(&bytes[..BODY]) => "its checksum is wrong".into(),
            _ => {
                let mut key = Self { incarnation: [0; 8], id: [0; 16] };
                key.incarnation.copy_from_slice(&bytes[1..9]);
                key.id.copy_from_slice(&bytes[9..BODY]);
                return Ok(key);
            }
        };
        let text = format!(
            "this is not a key: {why} (pass on the bytes of Key::to_bytes whole and unchanged)"
        );
        Err(Error::new(ErrorKind::InvalidKey, text))
    }
}

// The id is a capability, and does not belong in logs.
impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Key").finish_non_exhaustive()
    }
}

/// Tells a damaged key from a stale one. It is no defence: the owner's look-up is.
fn checksum(body: &[u8]) -> [u8; 4] {
    let hash = blake3::hash(body);
    std::array::from_fn(|i| hash.as_bytes()[i])
}
