//! What can be done to an aligned word, or awaited of it.

use pyo3::exceptions::PyOverflowError;
use pyo3::prelude::*;

/// An atomic operation on a word of 64 bits, or of 32 after `narrow()`.
#[pyclass(frozen, module = "farside")]
pub struct Atomic(pub Width);

#[derive(Clone, Copy)]
pub enum Width {
    Narrow(farside::Atomic<u32>),
    Wide(farside::Atomic<u64>),
}

/// Words are unsigned, but adding a negative number subtracts.
pub fn addend(value: &Bound<'_, PyAny>) -> PyResult<u64> {
    value.extract::<i64>().map(i64::cast_unsigned).or_else(|_| value.extract())
}

#[pymethods]
impl Atomic {
    /// Adds, wrapping on overflow. The value may be negative.
    #[staticmethod]
    pub fn add(#[pyo3(from_py_with = addend)] value: u64) -> Self {
        Self(Width::Wide(farside::Atomic::Add(value)))
    }

    /// Bitwise and.
    #[staticmethod]
    fn and_(value: u64) -> Self {
        Self(Width::Wide(farside::Atomic::And(value)))
    }

    /// Bitwise or.
    #[staticmethod]
    fn or_(value: u64) -> Self {
        Self(Width::Wide(farside::Atomic::Or(value)))
    }

    /// Bitwise exclusive or.
    #[staticmethod]
    fn xor(value: u64) -> Self {
        Self(Width::Wide(farside::Atomic::Xor(value)))
    }

    /// Replaces the word.
    #[staticmethod]
    fn swap(value: u64) -> Self {
        Self(Width::Wide(farside::Atomic::Swap(value)))
    }

    /// Replaces the word with `new` if it equals `expected`.
    #[staticmethod]
    pub fn compare_swap(expected: u64, new: u64) -> Self {
        Self(Width::Wide(farside::Atomic::CompareSwap { expected, new }))
    }

    /// The same operation on a 32-bit word.
    fn narrow(&self) -> PyResult<Self> {
        use farside::Atomic::*;
        let Width::Wide(wide) = self.0 else { return Ok(Self(self.0)) };
        let too_wide = |value| PyOverflowError::new_err(format!("{value} does not fit 32 bits"));
        let cut = |value: u64| u32::try_from(value).map_err(|_| too_wide(value));
        Ok(Self(Width::Narrow(match wide {
            Add(value) => Add(i32::try_from(value.cast_signed())
                .map(i32::cast_unsigned)
                .or_else(|_| cut(value))?),
            And(value) => And(cut(value)?),
            Or(value) => Or(cut(value)?),
            Xor(value) => Xor(cut(value)?),
            Swap(value) => Swap(cut(value)?),
            CompareSwap { expected, new } => {
                CompareSwap { expected: cut(expected)?, new: cut(new)? }
            }
            _ => unreachable!("this class makes no other atomic"),
        })))
    }
}

/// A change to a 64-bit word that becomes visible after the data of its put, and wakes waiters.
#[pyclass(frozen, module = "farside")]
pub struct Signal(pub farside::Signal);

#[pymethods]
impl Signal {
    /// Sets the word at `offset` of the put's region.
    #[staticmethod]
    fn set(offset: usize, value: u64) -> Self {
        Self(farside::Signal::set(offset, value))
    }

    /// Adds to the word at `offset` of the put's region, so that many senders can share one word.
    #[staticmethod]
    fn add(offset: usize, #[pyo3(from_py_with = addend)] value: u64) -> Self {
        Self(farside::Signal::add(offset, value))
    }
}

/// What a wait on a 64-bit word waits for.
#[pyclass(frozen, module = "farside")]
pub struct Until(pub farside::Until);

#[pymethods]
impl Until {
    /// The word has this value.
    #[staticmethod]
    fn equal(value: u64) -> Self {
        Self(farside::Until::Equal(value))
    }

    /// The word has any other value.
    #[staticmethod]
    fn not_equal(value: u64) -> Self {
        Self(farside::Until::NotEqual(value))
    }

    /// The word has this value or a greater one.
    #[staticmethod]
    fn at_least(value: u64) -> Self {
        Self(farside::Until::AtLeast(value))
    }
}
