//! A number with the place that it comes from, for a minimum or maximum with location.

use std::fmt;
use std::marker::PhantomData;

use super::element::Element;

/// A number and a location, such as a rank or an index.
///
/// [`Op::Min`](crate::Op::Min) and [`Op::Max`](crate::Op::Max) give the winning number with its
/// location, and the lowest location where several have that number. No other `Op` takes it.
///
/// It has 16 bytes: the number at offset 0, and the location as a `u64` at offset 8.
///
/// ```
/// use farside::{Located, Op, Team};
///
/// let team = Team::from_env()?;
/// let mut worst = [Located::new(0.25f64, team.rank() as u64)];
/// team.allreduce(&mut worst, Op::Max)?;
/// assert_eq!((worst[0].value(), worst[0].location()), (0.25, 0));
/// # Ok::<(), farside::Error>(())
/// ```
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Located<T> {
    value: [u8; 8],
    location: u64,
    number: PhantomData<T>,
}

const _: () = assert!(size_of::<Located<u8>>() == 16, "it is `Plain`, so it has no padding");

impl<T: Element> Located<T> {
    /// Pairs `value` with `location`.
    #[inline]
    pub fn new(value: T, location: u64) -> Self {
        Self { value: value.to_word(), location, number: PhantomData }
    }

    /// The number.
    #[inline]
    pub fn value(self) -> T {
        T::from_word(self.value)
    }

    /// Where the number comes from.
    #[inline]
    pub fn location(self) -> u64 {
        self.location
    }
}

impl<T: Element + PartialEq> PartialEq for Located<T> {
    fn eq(&self, other: &Self) -> bool {
        (self.value(), self.location) == (other.value(), other.location)
    }
}

impl<T: Element + fmt::Debug> fmt::Debug for Located<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} at {}", self.value(), self.location)
    }
}
