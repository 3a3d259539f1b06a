//! The program's memory.

use farside::Foreign;
use libc::iovec;

use crate::error::Result;
use crate::sys::constants::FI_EINVAL;

/// Bytes that the program has handed to an operation or a registration.
#[derive(Debug)]
pub struct Memory {
    start: *mut u8,
    len: usize,
}

// SAFETY: the promise of `new` holds for every thread.
unsafe impl Send for Memory {}

impl Memory {
    /// # Safety
    /// The bytes must stay readable, and writable if they are to be written, until their operation
    /// has completed or its endpoint or registration is closed. Those of an inject need only
    /// outlast the call.
    pub(super) unsafe fn new(start: *mut u8, len: usize) -> Result<Self> {
        let is_valid = len <= isize::MAX as usize && (len == 0 || !start.is_null());
        is_valid.then_some(Self { start, len }).ok_or(FI_EINVAL)
    }

    /// # Safety
    /// As for [`Self::new`], and `list` must have `count` entries.
    pub(super) unsafe fn of_list(list: *const iovec, count: usize) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe {
            let piece = only(list, count)?;
            piece.map_or(Self::new(std::ptr::null_mut(), 0), |it| {
                Self::new(it.iov_base.cast(), it.iov_len)
            })
        }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn address(&self) -> usize {
        self.start as usize
    }

    /// Keeps up to `len` bytes, and gives the rest.
    pub fn split_off(&mut self, len: usize) -> Self {
        let kept = len.min(self.len);
        let rest = Self { start: self.start.wrapping_add(kept), len: self.len - kept };
        self.len = kept;
        rest
    }

    /// For an operation that only reads them, during the call that starts it.
    pub fn bytes(&self) -> &[u8] {
        match self.len {
            0 => &[],
            // SAFETY: the promise of `new`.
            len => unsafe { std::slice::from_raw_parts(self.start, len) },
        }
    }
}

impl From<Memory> for Foreign {
    fn from(memory: Memory) -> Self {
        // SAFETY: the promise of `new`. No Rust reference covers a C program's memory.
        unsafe { Foreign::new(memory.start, memory.len, ()) }
    }
}

/// The entry of a list that may have one at most, as the provider's `iov_limit` says.
///
/// # Safety
/// `list` must have `count` entries.
pub(super) unsafe fn only<T: Copy>(list: *const T, count: usize) -> Result<Option<T>> {
    match count {
        0 => Ok(None),
        // SAFETY: the caller's promise.
        1 => unsafe { list.as_ref() }.map(|entry| Some(*entry)).ok_or(FI_EINVAL),
        _ => Err(FI_EINVAL),
    }
}
