//! The local side of safe work requests.

use std::ops::{Deref, DerefMut};
use std::{fmt, slice};

use super::pages::Pages;
use crate::raw::Piece;
use crate::{Access, ProtectionDomain, Result};

/// Registered bytes that no peer can address. It is a `[u8]` until it is posted.
///
/// Registering is slow and takes whole pages, so keep buffers and use them again.
pub struct Buffer(Pages);

impl ProtectionDomain {
    /// Allocates and registers `len` zero bytes.
    pub fn buffer(&self, len: usize) -> Result<Buffer> {
        Pages::new(self, len, Access::LOCAL_WRITE).map(Buffer)
    }
}

impl Buffer {
    /// The protection domain that it is registered in.
    pub fn domain(&self) -> &ProtectionDomain {
        self.0.registration().domain()
    }

    /// The caller has checked the range.
    pub(crate) fn piece(&self, offset: usize, len: u32) -> Piece {
        let address = (self.0.start().expose_provenance() + offset) as u64;
        Piece { address, len, key: self.0.registration().local_key() }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the pages are initialised and have no remote rights. The device uses them only
        // while a queue owns the buffer, and a queue never dereferences it.
        unsafe { slice::from_raw_parts(self.0.start(), self.0.len()) }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`, and the borrow is exclusive.
        unsafe { slice::from_raw_parts_mut(self.0.start(), self.0.len()) }
    }
}

// Queues print the buffers that they own, so this must not look at the bytes.
impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes)", self.0.len())
    }
}
