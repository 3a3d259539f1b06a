//! The local side of an operation: where its bytes come from or go to.

#![allow(unsafe_code, reason = "takes the user's values as bytes")]

use std::fmt;
use std::ptr::NonNull;
use std::sync::Arc;

use super::backing::Memory;
use super::buf::Buf;
use super::element::Element;
use super::located::Located;
use super::owned::Registered;
use super::registry::WORTH_REGISTERING;
use super::shared::{Span, SpanMut};

/// A type that is nothing but bytes, such as a number or an array of numbers.
///
/// # Safety
/// The type must have no padding, pointers or interior mutability, and every bit pattern must be
/// a valid value.
pub unsafe trait Plain: Copy + Send + Sync + 'static {}

macro_rules! plain {
    ($($number:ty),*) => {$(
        // SAFETY: a number has no padding, and any bits make one.
        unsafe impl Plain for $number {}
    )*};
}
plain!(u8, u16, u32, u64, u128, usize, i8, i16, i32, i64, i128, isize, f32, f64);
plain!(half::f16, half::bf16);
// SAFETY: an array adds no padding.
unsafe impl<T: Plain, const N: usize> Plain for [T; N] {}
// SAFETY: its two fields of 8 bytes leave no padding, and any bits make each of them.
unsafe impl<T: Element> Plain for Located<T> {}

/// The value whose bytes are all zero.
#[inline(always)]
pub(super) fn zeroed<T: Plain>() -> T {
    // SAFETY: any bytes make a plain value.
    unsafe { std::mem::zeroed() }
}

/// The same bytes, as values of another type.
///
/// # Panics
/// If they are not aligned for it.
#[inline(always)]
pub(super) fn cast<A: Plain, B: Plain>(values: &[A]) -> &[B] {
    let len = len_as::<A, B>(values);
    // SAFETY: the values lie within the same bytes and are aligned, and any bytes make plain ones.
    unsafe { std::slice::from_raw_parts(values.as_ptr().cast(), len) }
}

/// As [`cast`].
#[inline(always)]
pub(super) fn cast_mut<A: Plain, B: Plain>(values: &mut [A]) -> &mut [B] {
    let len = len_as::<A, B>(values);
    // SAFETY: as in `cast`, and in both directions.
    unsafe { std::slice::from_raw_parts_mut(values.as_mut_ptr().cast(), len) }
}

#[inline(always)]
fn len_as<A, B>(values: &[A]) -> usize {
    assert!(align_of::<B>() <= align_of::<A>() || values.as_ptr().cast::<B>().is_aligned());
    size_of_val(values).checked_div(size_of::<B>()).unwrap_or(0)
}

/// Bytes that an operation can read: every [`Movable`] buffer, and a slice or array of [`Plain`] values, or a `str`.
pub trait Source: sealed::Read {}
impl<S: sealed::Read + ?Sized> Source for S {}

/// Bytes that an operation can write: every [`Source`] but text and what is shared or constant.
pub trait Sink: Source + sealed::Write {}
impl<S: sealed::Write + ?Sized> Sink for S {}

/// A [`Source`] that an operation can own while it is in flight: a `Vec`, `Box`, `Arc` or static slice
/// of [`Plain`] values, a `String` or a `&'static str`, a [`Buf`], a [`Region`](crate::Region)
/// or a range of one, or [`Foreign`] memory. The feature `bytes` adds `Bytes` and `BytesMut`.
pub trait Movable: Source + sealed::Stable + Send + 'static {}
impl<S: sealed::Stable + Send + 'static> Movable for S {}

/// A [`Movable`] buffer that is also `Unpin`, as all are unless their elements are not.
pub trait Owned: Movable + Source + sealed::Stable + Send + Unpin + 'static {}
impl<S: Movable + Unpin> Owned for S {}

/// The buffers of a started `_vectored` operation. They count as one, in their order.
///
/// A call that waits takes a slice of buffers instead. Those may differ in type, as `&dyn Source`
/// or `&mut dyn Sink`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct List<B>(pub Vec<B>);

pub(crate) mod sealed {
    use super::{Span, SpanMut};

    pub trait Read {
        fn span(&self) -> Span<'_>;
    }

    pub trait Write: Read {
        fn span_mut(&mut self) -> SpanMut<'_>;
    }

    /// # Safety
    /// A span must stay valid while the value is moved, or forgotten, until it is used or dropped.
    pub unsafe trait Stable: Read {}
}

use sealed::{Read, Stable, Write};

impl<T: Plain> Read for [T] {
    #[inline(always)]
    fn span(&self) -> Span<'_> {
        Span::of(cast(self))
    }
}

impl<T: Plain> Write for [T] {
    #[inline(always)]
    fn span_mut(&mut self) -> SpanMut<'_> {
        Span::of_mut(cast_mut(self))
    }
}

/// Implements a trait for a type that derefs to, or holds, a slice.
macro_rules! through_slice {
    (Read: $([$($generics:tt)*] $type:ty),*) => {$(
        impl<$($generics)*> Read for $type {
            #[inline(always)]
            fn span(&self) -> Span<'_> {
                self[..].span()
            }
        }
    )*};
    (Write: $([$($generics:tt)*] $type:ty),*) => {$(
        impl<$($generics)*> Write for $type {
            #[inline(always)]
            fn span_mut(&mut self) -> SpanMut<'_> {
                self[..].span_mut()
            }
        }
    )*};
}
through_slice!(Read: [T: Plain, const N: usize] [T; N], [T: Plain] Vec<T>, [T: Plain] Box<[T]>);
through_slice!(Read: [T: Plain] Arc<[T]>, [T: Plain] &[T], [T: Plain] &mut [T], [] String, [] &str);
through_slice!(Write: [T: Plain, const N: usize] [T; N], [T: Plain] Vec<T>, [T: Plain] Box<[T]>, [T: Plain] &mut [T]);
#[cfg(feature = "bytes")]
through_slice!(Read: [] bytes::Bytes, [] bytes::BytesMut);
#[cfg(feature = "bytes")]
through_slice!(Write: [] bytes::BytesMut);

impl Read for &dyn Source {
    fn span(&self) -> Span<'_> {
        (**self).span()
    }
}

impl Read for &mut dyn Sink {
    fn span(&self) -> Span<'_> {
        (**self).span()
    }
}

impl Write for &mut dyn Sink {
    fn span_mut(&mut self) -> SpanMut<'_> {
        (**self).span_mut()
    }
}

impl Read for str {
    #[inline(always)]
    fn span(&self) -> Span<'_> {
        Span::of(self.as_bytes())
    }
}

// SAFETY: the elements are on the heap, and moving the vector does not touch them.
unsafe impl<T: Plain> Stable for Vec<T> {}
// SAFETY: the elements are on the heap, and no other owner can change them while this one exists.
unsafe impl<T: Plain> Stable for Arc<[T]> {}
// SAFETY: the elements never go away.
unsafe impl<T: Plain> Stable for &'static [T] {}
// SAFETY: as for a static slice.
unsafe impl Stable for &'static str {}
// SAFETY: as for a vector.
unsafe impl Stable for String {}
// SAFETY: as for a vector. A request keeps its buffer where moving that asserts nothing of the elements.
unsafe impl<T: Plain> Stable for Box<[T]> {}
// SAFETY: a handle points to bytes elsewhere, which stay put and unchanged while it lives.
#[cfg(feature = "bytes")]
unsafe impl Stable for bytes::Bytes {}
// SAFETY: as for a vector.
#[cfg(feature = "bytes")]
unsafe impl Stable for bytes::BytesMut {}
// SAFETY: the bytes and their registry are in a block on the heap, which the buffer keeps.
unsafe impl Stable for Buf {}

/// A handle to some of a region's memory. That makes it [`Movable`].
pub(crate) trait InRegion {
    fn memory(&self) -> &Arc<Memory>;

    /// Which of the bytes are its own.
    #[inline(always)]
    fn part<'a, const WRITE: bool>(&self, all: Span<'a, WRITE>) -> Span<'a, WRITE> {
        all
    }
}

/// Such a handle that is a [`Sink`] too.
pub(crate) trait InWritableRegion: InRegion {}

#[diagnostic::do_not_recommend]
impl<H: InRegion> Read for H {
    #[inline(always)]
    fn span(&self) -> Span<'_> {
        self.part(self.memory().span())
    }
}

#[diagnostic::do_not_recommend]
impl<H: InWritableRegion> Write for H {
    #[inline(always)]
    fn span_mut(&mut self) -> SpanMut<'_> {
        self.part(self.memory().span_mut())
    }
}

// SAFETY: the bytes and their registry are in the memory, which the handle keeps on the heap.
#[diagnostic::do_not_recommend]
unsafe impl<H: InRegion> Stable for H {}

/// Memory that something else allocated, such as an array of another language.
///
/// What a long transfer registers of it with an RDMA adapter stays registered until it is dropped.
pub struct Foreign(Box<Registered<dyn Send + Sync>>);

impl Foreign {
    /// Wraps `len` bytes at `start`. `owner` is dropped, on any thread, once the library is done with them.
    ///
    /// # Safety
    /// The bytes must be initialised, and stay allocated until `owner` is dropped. While an operation
    /// or region uses them, no `&mut` reference may cover them. While one may write them, they must be
    /// writable with any values, and no `&` reference may cover them either.
    pub unsafe fn new(start: *mut u8, len: usize, owner: impl Send + Sync + 'static) -> Self {
        // SAFETY: the caller's promise.
        Self(Box::new(unsafe {
            let span = NonNull::new(start).map_or(Span::EMPTY, |start| Span::new(start, len));
            Registered::new(span, owner)
        }))
    }

    pub(crate) fn bytes(&self) -> SpanMut<'_> {
        // A short one is most often made for a single operation.
        let span = self.0.span_mut();
        span.registered(span.registry().filter(|_| span.len() >= WORTH_REGISTERING))
    }
}

impl Read for Foreign {
    #[inline(always)]
    fn span(&self) -> Span<'_> {
        self.bytes().readable()
    }
}

impl Write for Foreign {
    #[inline(always)]
    fn span_mut(&mut self) -> SpanMut<'_> {
        self.bytes()
    }
}

// SAFETY: the bytes live until the owner is dropped.
unsafe impl Stable for Foreign {}

impl fmt::Debug for Foreign {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Foreign").field("len", &self.bytes().len()).finish_non_exhaustive()
    }
}
