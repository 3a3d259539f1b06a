//! The buffers that a collective can own.

use crate::memory::buf::Buf;
use crate::memory::local::sealed::Write;
use crate::memory::local::{Foreign, Plain};
use crate::memory::shared::SpanMut;
use crate::region::{Region, RegionRange};

/// A buffer of `T` that a started collective can own: a `Vec<T>`, or `()` for none. A [`Buf`], a
/// [`Region`], a range of one or [`Foreign`] memory serves too, if it holds such elements.
///
/// An input is only read. What a peer puts into a region meanwhile may spoil the result.
pub trait Operand<T>: sealed::Sealed + Send + Unpin + 'static {}

impl<T: Plain> Operand<T> for Vec<T> where Self: Unpin {}
impl<T: Plain> Operand<T> for Buf {}
impl<T: Plain> Operand<T> for Foreign {}
impl<T: Plain> Operand<T> for Region {}
impl<T: Plain> Operand<T> for RegionRange {}
impl<T: Plain> Operand<T> for () {}

pub(super) mod sealed {
    use super::*;

    /// The bytes of each implementor stay where they are when it is moved or forgotten.
    pub trait Sealed {
        fn bytes_mut(&mut self) -> SpanMut<'_>;
    }

    impl<T: Plain> Sealed for Vec<T> {
        fn bytes_mut(&mut self) -> SpanMut<'_> {
            self.span_mut()
        }
    }

    macro_rules! untyped {
        ($($type:ty),*) => {$(
            impl Sealed for $type {
                fn bytes_mut(&mut self) -> SpanMut<'_> {
                    self.span_mut()
                }
            }
        )*};
    }
    untyped!(Buf, Foreign, Region, RegionRange);

    impl Sealed for () {
        fn bytes_mut(&mut self) -> SpanMut<'_> {
            SpanMut::EMPTY
        }
    }
}
