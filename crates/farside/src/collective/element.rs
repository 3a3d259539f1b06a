//! The types of the numbers that the built-in operators work on, as values.

use std::any::TypeId;
use std::fmt;

use half::{bf16, f16};

macro_rules! elements {
    ($($variant:ident $number:ident),*) => {
        /// An [`Element`](crate::Element) type as a value, for programs that learn it at run time.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum ElementType {
            $(#[doc = concat!("`", stringify!($number), "`")] $variant),*
        }

        impl ElementType {
            pub(super) const ALL: &[Self] = &[$(Self::$variant),*];

            /// The size of one element, in bytes.
            #[inline]
            pub fn size(self) -> usize {
                match self {
                    $(Self::$variant => size_of::<$number>()),*
                }
            }

            /// `None` for a user's own type. It compiles to a constant.
            #[inline(always)]
            pub(super) fn of<T: 'static>() -> Option<Self> {
                $(if TypeId::of::<T>() == TypeId::of::<$number>() {
                    return Some(Self::$variant);
                })*
                let is_wide = size_of::<T>() == 8;
                if TypeId::of::<T>() == TypeId::of::<usize>() {
                    Some(if is_wide { Self::U64 } else { Self::U32 })
                } else if TypeId::of::<T>() == TypeId::of::<isize>() {
                    Some(if is_wide { Self::I64 } else { Self::I32 })
                } else {
                    None
                }
            }
        }

        impl fmt::Display for ElementType {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self {
                    $(Self::$variant => stringify!($number)),*
                })
            }
        }
    };
}

elements!(U8 u8, I8 i8, U16 u16, I16 i16, U32 u32, I32 i32, U64 u64, I64 i64, F16 f16, Bf16 bf16, F32 f32, F64 f64);

impl ElementType {
    #[inline]
    pub(super) fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::Bf16 | Self::F32 | Self::F64)
    }
}
