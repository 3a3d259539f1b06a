//! What all of libfabric's objects and entry points have in common.

use std::ffi::{CStr, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::abi::{Function, fi_ops, fid};
use super::constants::{FI_EINVAL, FI_ENOSYS, FI_EOTHER};
use crate::error::Result;

/// The structure that the program sees, which starts with a `fid`, and the provider's behind it.
#[repr(C)]
pub struct Object<Head, Body> {
    head: Head,
    body: Body,
}

impl<Head, Body> Object<Head, Body> {
    /// Hands a new one to the program.
    ///
    /// # Safety
    /// `place` must be writable.
    pub unsafe fn publish(place: *mut *mut Self, head: Head, body: Body) {
        // SAFETY: the caller's promise.
        unsafe { place.write(Box::into_raw(Box::new(Self { head, body }))) };
    }

    /// # Safety
    /// `object` must have been published, and stay open while the reference lives.
    pub unsafe fn body<'a>(object: *mut Self) -> &'a Body {
        // SAFETY: the caller's promise. The program may write the head, which this does not cover.
        unsafe { &(*object).body }
    }

    /// # Safety
    /// `object` must have been published, and never be used again.
    pub unsafe fn free(object: *mut Self) {
        // SAFETY: the caller's promise.
        drop(unsafe { Box::from_raw(object) });
    }
}

pub fn head(fclass: usize, context: usize, ops: &'static fi_ops) -> fid {
    fid { fclass, context, ops }
}

/// The operations of an object that can only be closed.
pub const fn closing(close: Function) -> fi_ops {
    let size = size_of::<fi_ops>();
    fi_ops { size, close, bind: UNSUPPORTED, control: UNSUPPORTED, ops_open: UNSUPPORTED }
}

/// It ignores its arguments, and its result reads the same as an `int`.
pub const UNSUPPORTED: Function = {
    extern "C" fn unsupported() -> isize {
        -FI_ENOSYS as isize
    }
    Function(unsupported as *const ())
};

/// What a call gives when it succeeds.
pub trait Success {
    fn number(self) -> isize;
}

impl Success for () {
    fn number(self) -> isize {
        0
    }
}

impl Success for usize {
    fn number(self) -> isize {
        self as isize
    }
}

#[inline(always)]
pub fn guarded<T: Success>(work: impl FnOnce() -> Result<T>) -> isize {
    let caught = catch_unwind(AssertUnwindSafe(work)).map_err(std::mem::forget);
    caught.unwrap_or(Err(FI_EOTHER)).map_or_else(|code| -code as isize, T::number)
}

/// An entry point whose body gives a [`Result`]. It returns a number or a negated code, for a panic
/// too.
///
/// The body may rely on what libfabric's manual asks of the caller, and on nothing else.
macro_rules! entry {
    (|$($argument:tt: $type:ty),*| $body:expr) => {{
        #[allow(unused_unsafe, clippy::macro_metavars_in_unsafe, reason = "see above")]
        unsafe extern "C" fn entry($($argument: $type),*) -> isize {
            // SAFETY: the caller keeps to the manual.
            $crate::sys::object::guarded(|| unsafe { $body })
        }
        $crate::sys::abi::Function(entry as *const ())
    }};
}
pub(super) use entry;

/// # Safety
/// `text` must be null or a string that outlives the result.
pub unsafe fn text<'a>(text: *const c_char) -> Result<Option<&'a str>> {
    // SAFETY: the caller's promise.
    let text = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) });
    text.map(CStr::to_str).transpose().or(Err(FI_EINVAL))
}

/// Copies as much of `bytes` as fits, and says whether that was all.
///
/// # Safety
/// `place` must be null or have `room` bytes.
pub unsafe fn copy_out(bytes: &[u8], place: *mut u8, room: usize) -> bool {
    if !place.is_null() {
        // SAFETY: the caller's promise.
        unsafe { place.copy_from(bytes.as_ptr(), bytes.len().min(room)) };
    }
    !place.is_null() && bytes.len() <= room
}

/// Copies as much of `text` as fits with its final zero.
///
/// # Safety
/// As for [`copy_out`].
pub unsafe fn copy_text(text: &[u8], place: *mut c_char, room: usize) {
    let fitting = &text[..text.len().min(room.saturating_sub(1))];
    // SAFETY: the caller's promise.
    unsafe { copy_out(&[fitting, &[0]].concat(), place.cast(), room) };
}
