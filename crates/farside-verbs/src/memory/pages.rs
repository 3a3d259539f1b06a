//! Pages that are mapped and registered together.

use std::mem::ManuallyDrop;
use std::ptr;

use crate::raw::Registration;
use crate::{Access, Error, ProtectionDomain, Result, sys};

/// Zeroed memory in pages of its own, so that fork protection, which acts on whole pages, takes
/// nothing else from a child.
#[derive(Debug)]
pub(super) struct Pages {
    registration: ManuallyDrop<Registration>,
    start: *mut u8,
    len: usize,
}

// SAFETY: the mapping belongs to this value alone, and to no thread.
unsafe impl Send for Pages {}
// SAFETY: `&Pages` gives out only a raw pointer.
unsafe impl Sync for Pages {}

impl Pages {
    pub(super) fn new(domain: &ProtectionDomain, len: usize, access: Access) -> Result<Self> {
        // Neither mapping nor registering accepts zero bytes.
        let mapped = len.max(1);
        let (rights, kind) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: a new anonymous mapping overlaps nothing.
        let start = unsafe { libc::mmap(ptr::null_mut(), mapped, rights, kind, -1, 0) };
        if start == libc::MAP_FAILED {
            let errno = sys::errno();
            return Err(Error::os(format_args!("allocate {len} bytes"), errno));
        }
        // SAFETY: the mapping is removed only after deregistration, and `Buffer` and
        // `ExposedMemory` allow no reference to bytes that the device may write.
        match unsafe { domain.register(start.cast(), mapped, access) } {
            Ok(registration) => {
                Ok(Self { registration: ManuallyDrop::new(registration), start: start.cast(), len })
            }
            Err(error) => {
                // SAFETY: nothing refers to the mapping.
                unsafe { libc::munmap(start, mapped) };
                Err(error)
            }
        }
    }

    pub(super) fn start(&self) -> *mut u8 {
        self.start
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn registration(&self) -> &Registration {
        &self.registration
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let registration = unsafe { ManuallyDrop::take(&mut self.registration) };
        // Memory that the device may still reach is leaked.
        if registration.deregister().is_ok() {
            // SAFETY: neither the device nor any borrow refers to the mapping now.
            unsafe { libc::munmap(self.start.cast(), self.len.max(1)) };
        }
    }
}
