//! Rights, and the checks that every access to a region passes.

use std::fmt;
use std::ops::{BitOr, Bound, RangeBounds};

use crate::error::{Error, ErrorKind, Result};

/// What peers may do to a region. Combine rights with `|`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Access(u8);

impl Access {
    /// Nothing: the region serves only as the local side of operations.
    pub const NONE: Self = Self(0);
    /// Get.
    pub const READ: Self = Self(1);
    /// Put, with or without a signal.
    pub const WRITE: Self = Self(2);
    /// Atomics.
    pub const ATOMIC: Self = Self(4);
    /// Put and get.
    pub const READ_WRITE: Self = Self(3);
    /// Put, get and atomics.
    pub const ALL: Self = Self(7);

    /// Whether every right of `other` is among these.
    #[inline]
    pub const fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    pub(crate) fn bits(self) -> u8 {
        self.0
    }

    pub(crate) fn from_bits(bits: u8) -> Self {
        Self(bits & Self::ALL.0)
    }

    #[inline]
    pub(crate) fn require(self, needed: Self) -> Result<()> {
        if self.contains(needed) { Ok(()) } else { Err(self.denied(needed)) }
    }

    #[cold]
    fn denied(self, needed: Self) -> Error {
        let text = format!(
            "that needs the right {needed:?}, but only {self:?} was given (the region's owner must create and grant it with that right)"
        );
        Error::new(ErrorKind::AccessDenied, text)
    }
}

impl BitOr for Access {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl fmt::Debug for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let all = [(Self::READ, "READ"), (Self::WRITE, "WRITE"), (Self::ATOMIC, "ATOMIC")];
        let names: Vec<_> =
            all.iter().filter(|(right, _)| self.contains(*right)).map(|(_, name)| *name).collect();
        f.write_str(&if names.is_empty() { "NONE".into() } else { names.join(" | ") })
    }
}

/// Checks that `len` bytes at `offset` lie within the `size` bytes of `what`.
#[inline]
pub(crate) fn check_bounds(what: &str, size: usize, offset: usize, len: usize) -> Result<()> {
    match offset.checked_add(len) {
        Some(end) if end <= size => Ok(()),
        _ => Err(out_of_range(what, size, offset, len)),
    }
}

#[cold]
pub(crate) fn out_of_range(what: &str, size: usize, offset: usize, len: usize) -> Error {
    let text = format!(
        "{len} bytes at offset {offset} do not fit the {what}, which has {size} bytes (offsets and lengths count bytes)"
    );
    Error::new(ErrorKind::OutOfRange, text)
}

/// Checks the bounds and alignment of a word in `size` bytes that start at `address`.
#[inline]
pub(crate) fn check_word(address: u64, size: usize, offset: usize, width: usize) -> Result<()> {
    check_bounds("region", size, offset, width)?;
    match address.wrapping_add(offset as u64) as usize & (width - 1) {
        0 => Ok(()),
        excess => Err(misaligned(offset, width, excess)),
    }
}

#[cold]
fn misaligned(offset: usize, width: usize, excess: usize) -> Error {
    let next = offset + width - excess;
    let text = format!(
        "the {width}-byte word at offset {offset} is not aligned (the next aligned offset is {next})"
    );
    Error::new(ErrorKind::Misaligned, text)
}

/// The offset and length of a range within `size` bytes.
pub(crate) fn resolve(range: impl RangeBounds<usize>, size: usize) -> Result<(usize, usize)> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&start) => start.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&end) => end.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => size.max(start),
    };
    let len = end.checked_sub(start).ok_or_else(|| {
        Error::new(ErrorKind::OutOfRange, format!("the range {start}..{end} ends before it starts"))
    })?;
    check_bounds("region", size, start, len).map(|()| (start, len))
}
