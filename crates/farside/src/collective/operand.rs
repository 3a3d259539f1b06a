//! The buffers that a collective can own.

use crate::memory::buf::Buf;
use crate::memory::local::sealed::Write;
use crate::memory::local::{Foreign, Plain};
use crate::memory::shared::SpanMut;

/// A buffer of `T` that a started collective can own: a `Vec<T>`, a [`Buf`] or [`Foreign`] memory
/// that holds such elements, or `()` for none. An input is only read.
pub trait Operand<T>: sealed::Sealed + Send + Unpin + 'static {}

impl<T: Plain> Operand<T> for Vec<T> where Self: Unpin {}
impl<T: Plain> Operand<T> for Buf {}
impl<T: Plain> Operand<T> for Foreign {}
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

    impl Sealed for Buf {
        fn bytes_mut(&mut self) -> SpanMut<'_> {
            self.span_mut()
        }
    }

    impl Sealed for Foreign {
        fn bytes_mut(&mut self) -> SpanMut<'_> {
            self.span_mut()
        }
    }

    impl Sealed for () {
        fn bytes_mut(&mut self) -> SpanMut<'_> {
            SpanMut::EMPTY
        }
    }
}
