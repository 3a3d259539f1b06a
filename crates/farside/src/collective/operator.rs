//! What a reduction does with two elements.

use std::fmt;
use std::sync::Arc;

use super::element::ElementType;
use crate::memory::element::Element;
use crate::memory::local::Plain;
use crate::memory::located::Located;
use crate::memory::reduce::combine_with;
use crate::memory::shared::{Span, SpanMut};

/// A built-in reduction.
///
/// Integers wrap on overflow. A float result that is not a number is always the type's one quiet
/// `NAN`. The bitwise and logical operators take integers only.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Op {
    /// The sum.
    Sum,
    /// The product.
    Product,
    /// The least. A NaN on any rank wins, and `-0.0` is less than `0.0`.
    Min,
    /// The greatest. A NaN on any rank wins, and `0.0` is greater than `-0.0`.
    Max,
    /// The sum divided by the number of ranks; for integers, rounded toward zero. The sum is made in
    /// the element's own type, so it must fit: the average of `200u8` and `200u8` is 72.
    Average,
    /// Bitwise and.
    BitAnd,
    /// Bitwise or.
    BitOr,
    /// Bitwise exclusive or.
    BitXor,
    /// Not zero if no rank's element is zero.
    And,
    /// Not zero if any rank's element is not zero.
    Or,
    /// Not zero if an odd number of ranks' elements are not zero.
    Xor,
}

impl Op {
    pub(super) const ALL: [Self; 11] = {
        use Op::*;
        [Sum, Product, Min, Max, Average, BitAnd, BitOr, BitXor, And, Or, Xor]
    };

    #[inline]
    pub(super) fn takes_floats(self) -> bool {
        matches!(self, Self::Sum | Self::Product | Self::Min | Self::Max | Self::Average)
    }
}

/// An [`Op`] over a built-in number or a [`Located`] one, or a function `Fn(T, T) -> T` over any plain type.
///
/// A function must be associative and commutative, and must not call the team. It may run on the
/// context's service thread, so it must not block. If it panics, the team fails.
pub trait Operator<T>: sealed::Sealed<T> {}

impl<T: Element> Operator<T> for Op {}
impl<T: Element> Operator<Located<T>> for Op {}
impl<T: Plain, F: Fn(T, T) -> T + Send + Sync + 'static> Operator<T> for F {}

pub(super) mod sealed {
    use super::*;

    pub trait Sealed<T> {
        fn reducer(self) -> Reducer;
    }

    impl<T: Element> Sealed<T> for Op {
        #[inline(always)]
        fn reducer(self) -> Reducer {
            Reducer::BuiltIn(self)
        }
    }

    impl<T: Element> Sealed<Located<T>> for Op {
        fn reducer(self) -> Reducer {
            Reducer::Located(self, ElementType::of::<T>().expect("an element has a type"))
        }
    }

    impl<T: Plain, F: Fn(T, T) -> T + Send + Sync + 'static> Sealed<T> for F {
        fn reducer(self) -> Reducer {
            Reducer::Custom(Arc::new(Function(self, std::marker::PhantomData)))
        }
    }

    /// An operator with its type erased.
    #[derive(Clone, Debug)]
    pub enum Reducer {
        None,
        BuiltIn(Op),
        Located(Op, ElementType),
        Custom(Arc<dyn Custom>),
    }

    pub trait Custom: fmt::Debug + Send + Sync {
        fn combine(&self, to: SpanMut<'_>, left: Span<'_>, right: Span<'_>);
    }
}

struct Function<F, T>(F, std::marker::PhantomData<fn(T)>);

impl<F, T> fmt::Debug for Function<F, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(std::any::type_name::<F>())
    }
}

impl<T: Plain, F: Fn(T, T) -> T + Send + Sync> sealed::Custom for Function<F, T> {
    fn combine(&self, to: SpanMut<'_>, left: Span<'_>, right: Span<'_>) {
        combine_with(&self.0, to, left, right);
    }
}
