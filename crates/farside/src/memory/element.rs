//! The numbers that the built-in operators work on.

use half::{bf16, f16};

use super::local::Plain;

/// A number that [`Op`](crate::Op) can reduce: an integer of 8 to 64 bits, `usize`, `isize`, `f16`, `bf16`, `f32` or `f64`.
pub trait Element: Plain + sealed::Sealed {}

mod sealed {
    pub trait Sealed {
        /// Its bytes, and then zeros.
        fn to_word(self) -> [u8; 8];
        fn from_word(word: [u8; 8]) -> Self;
    }
}

macro_rules! numbers {
    ($($number:ty),*) => {$(
        impl sealed::Sealed for $number {
            #[inline]
            fn to_word(self) -> [u8; 8] {
                let mut word = [0; 8];
                word[..size_of::<Self>()].copy_from_slice(&self.to_ne_bytes());
                word
            }

            #[inline]
            fn from_word(word: [u8; 8]) -> Self {
                Self::from_ne_bytes(std::array::from_fn(|at| word[at]))
            }
        }

        impl Element for $number {}
    )*};
}

numbers!(u8, i8, u16, i16, u32, i32, u64, i64, usize, isize, f16, bf16, f32, f64);
