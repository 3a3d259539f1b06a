//! Memory: what lies behind regions, keys to them, pooled buffers, and the local side of operations.

pub(crate) mod access;
pub(crate) mod allocator;
pub(crate) mod atomic;
pub(crate) mod backing;
pub(crate) mod buf;
pub(crate) mod bulk;
pub(crate) mod element;
mod executor;
pub(crate) mod grant;
mod half_word;
pub(crate) mod interleave;
pub(crate) mod key;
pub(crate) mod local;
pub(crate) mod located;
pub(crate) mod mapped;
pub(crate) mod owned;
pub(crate) mod reduce;
pub(crate) mod registrar;
pub(crate) mod registry;
pub(crate) mod shared;
pub(crate) mod spans;
pub(crate) mod store_policy;
