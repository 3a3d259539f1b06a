//! The C interface of libibverbs, librdmacm and libmlx5.

#![allow(non_camel_case_types)]

#[macro_use]
mod declare;

mod cm;
mod constants;
#[cfg(test)]
mod headers;
mod loader;
mod verbs;

pub(crate) use cm::*;
pub(crate) use constants::*;
pub(crate) use loader::{Cm, Mlx5, Verbs};
pub(crate) use verbs::*;

/// The text in a fixed C array, which need not end in a zero.
pub(crate) fn text(array: &[u8]) -> String {
    let end = array.iter().position(|&byte| byte == 0);
    String::from_utf8_lossy(&array[..end.unwrap_or(array.len())]).into_owned()
}

/// The calling thread's `errno`.
pub(crate) fn errno() -> i32 {
    std::io::Error::last_os_error().raw_os_error().unwrap_or(0)
}

/// The error number in a return value. Providers differ: most return the number, some its
/// negation, and some -1 with the number in `errno`.
#[inline]
pub(crate) fn check(returned: i32) -> Result<(), i32> {
    match returned {
        0 => Ok(()),
        -1 => Err(errno()),
        code => Err(code.saturating_abs()),
    }
}

/// What a constructor made, or `errno`.
pub(crate) fn created<T>(pointer: *mut T) -> Result<Handle<T>, i32> {
    std::ptr::NonNull::new(pointer).map(Handle).ok_or_else(errno)
}

/// A pointer to an object of libibverbs or librdmacm.
pub(crate) struct Handle<T>(std::ptr::NonNull<T>);

// SAFETY: those libraries tie no object to a thread.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: verbs lock internally. RDMA-CM calls that change an id are made only through `&mut`.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    #[inline]
    pub(crate) fn as_ptr(&self) -> *mut T {
        self.0.as_ptr()
    }
}

impl<T> std::fmt::Debug for Handle<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}
