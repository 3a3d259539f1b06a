//! The two kinds of local memory that can be measured.

use std::ops::{Deref, DerefMut, Range};

use farside::{Buf, Context, Owned, Sink};

use crate::failure::{Failure, Result};

const PAGE: usize = 4096;
/// Not zero, so that every page is really there.
const FILL: u8 = 0x3c;

/// Bytes to lend to blocking calls.
pub trait Buffer: DerefMut<Target = [u8]> + Sized {
    type Lent: Sink + ?Sized;
    /// The same kind of memory, for calls that own their buffer.
    type Owned: Owned + Sink + DerefMut<Target = [u8]>;

    fn new(context: &Context, len: usize, misalign: u8) -> Result<Self>;
    fn owned(context: &Context, len: usize) -> Result<Self::Owned>;
    fn lend(&mut self) -> &mut Self::Lent;
}

/// A part of a vector that starts at a page boundary, as the buffers of other libraries' benchmarks do.
pub struct Heap<T>(Vec<T>, Range<usize>);

impl<T: Clone> Heap<T> {
    pub fn filled(value: T, count: usize, misalign: u8) -> Result<Self> {
        let all = vector(value, count.saturating_add(PAGE + usize::from(misalign)))?;
        let start = all.as_ptr().align_offset(PAGE).min(PAGE) + usize::from(misalign);
        Ok(Self(all, start..start + count))
    }
}

pub fn vector<T: Clone>(value: T, count: usize) -> Result<Vec<T>> {
    let mut all = Vec::new();
    let no_room = |cause| {
        Failure::cannot(
            format_args!("allocate {} bytes", count.saturating_mul(size_of::<T>())),
            cause,
        )
    };
    all.try_reserve_exact(count).map_err(no_room)?;
    all.resize(count, value);
    Ok(all)
}

impl<T> Deref for Heap<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        &self.0[self.1.clone()]
    }
}

impl<T> DerefMut for Heap<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.0[self.1.clone()]
    }
}

impl Buffer for Heap<u8> {
    type Lent = [u8];
    type Owned = Vec<u8>;

    fn new(_: &Context, len: usize, misalign: u8) -> Result<Self> {
        Self::filled(FILL, len, misalign)
    }

    fn owned(_: &Context, len: usize) -> Result<Vec<u8>> {
        vector(FILL, len)
    }

    #[inline(always)]
    fn lend(&mut self) -> &mut [u8] {
        self
    }
}

impl Buffer for Buf {
    type Lent = Self;
    type Owned = Self;

    fn new(context: &Context, len: usize, _: u8) -> Result<Self> {
        Self::owned(context, len)
    }

    fn owned(context: &Context, len: usize) -> Result<Self> {
        let mut buffer = context.buf(len)?;
        buffer.fill(FILL);
        Ok(buffer)
    }

    #[inline(always)]
    fn lend(&mut self) -> &mut Self {
        self
    }
}
