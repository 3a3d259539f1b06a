//! Operations on aligned words.

use std::sync::atomic::Ordering::{Release, SeqCst};

use super::half_word;
use super::shared::SpanMut;

/// A word that atomics work on: `u32` or `u64`.
pub trait Word: Copy + Into<u64> + Send + Unpin + sealed::Narrow + 'static {}
impl Word for u32 {}
impl Word for u64 {}

pub(crate) mod sealed {
    pub trait Narrow {
        fn narrow(value: u64) -> Self;
    }

    impl Narrow for u32 {
        #[inline(always)]
        fn narrow(value: u64) -> Self {
            value as u32
        }
    }

    impl Narrow for u64 {
        #[inline(always)]
        fn narrow(value: u64) -> Self {
            value
        }
    }
}

/// An atomic operation on a word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Atomic<W> {
    /// Adds, wrapping on overflow.
    Add(W),
    /// Bitwise and.
    And(W),
    /// Bitwise or.
    Or(W),
    /// Bitwise exclusive or.
    Xor(W),
    /// Replaces the word.
    Swap(W),
    /// Replaces the word with `new` if it equals `expected`.
    CompareSwap {
        /// The value that the word must have.
        expected: W,
        /// The value that it then gets.
        new: W,
    },
}

/// A change to a 64-bit word that becomes visible after the data of its put, and wakes waiters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Signal {
    pub(crate) offset: usize,
    pub(crate) update: Update,
}

impl Signal {
    /// Sets the word at `offset` of the put's region.
    #[inline]
    pub fn set(offset: usize, value: u64) -> Self {
        Self { offset, update: Atomic::Swap(value).into() }
    }

    /// Adds to the word at `offset` of the put's region, so that many senders can share one word.
    #[inline]
    pub fn add(offset: usize, value: u64) -> Self {
        Self { offset, update: Atomic::Add(value).into() }
    }

    /// Gives the signal with the CPU. `None` if the word is not within `span`.
    #[inline(always)]
    pub(crate) fn give(self, span: SpanMut<'_>) -> Option<()> {
        let word = span.word(self.offset)?;
        // Release pairs with the waiter's acquiring load. A plain store does not wait for the line.
        match self.update.operator {
            Operator::Add => _ = word.fetch_add(self.update.operand, Release),
            _ => word.store(self.update.operand, Release),
        }
        Some(())
    }
}

/// What a wait on a 64-bit word waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Until {
    /// The word has this value.
    Equal(u64),
    /// The word has any other value.
    NotEqual(u64),
    /// The word has this value or a greater one.
    AtLeast(u64),
}

impl Until {
    #[inline(always)]
    pub(crate) fn holds(self, word: u64) -> bool {
        match self {
            Self::Equal(value) => word == value,
            Self::NotEqual(value) => word != value,
            Self::AtLeast(value) => word >= value,
        }
    }
}

/// The numbers are part of the wire format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operator {
    Add = 0,
    And = 1,
    Or = 2,
    Xor = 3,
    Swap = 4,
    CompareSwap = 5,
}

impl Operator {
    pub(crate) fn from_code(code: u8) -> Option<Self> {
        [Self::Add, Self::And, Self::Or, Self::Xor, Self::Swap, Self::CompareSwap]
            .get(usize::from(code))
            .copied()
    }
}

/// An atomic of either width.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Update {
    pub(crate) operator: Operator,
    pub(crate) wide: bool,
    pub(crate) operand: u64,
    pub(crate) expected: u64,
}

impl<W: Word> From<Atomic<W>> for Update {
    #[inline(always)]
    fn from(atomic: Atomic<W>) -> Self {
        let (operator, operand, expected) = match atomic {
            Atomic::Add(operand) => (Operator::Add, operand, 0),
            Atomic::And(operand) => (Operator::And, operand, 0),
            Atomic::Or(operand) => (Operator::Or, operand, 0),
            Atomic::Xor(operand) => (Operator::Xor, operand, 0),
            Atomic::Swap(operand) => (Operator::Swap, operand, 0),
            Atomic::CompareSwap { expected, new } => (Operator::CompareSwap, new, expected.into()),
        };
        Self { operator, wide: size_of::<W>() == 8, operand: operand.into(), expected }
    }
}

impl Update {
    #[inline(always)]
    pub(crate) fn width(self) -> usize {
        if self.wide { 8 } else { 4 }
    }

    /// Runs on the CPU and returns the old value. `None` if the word is misaligned or not within `span`.
    #[inline(always)]
    pub(crate) fn run(self, span: SpanMut<'_>, offset: usize) -> Option<u64> {
        self.apply(span, offset, true)
    }

    /// The same, but without `fetch` the value is meaningless, which can save instructions.
    #[inline(always)]
    pub(crate) fn apply(self, span: SpanMut<'_>, offset: usize, fetch: bool) -> Option<u64> {
        let Self { operator, wide, operand, expected } = self;
        if !wide {
            let (word, operand, expected) =
                (span.half_word(offset)?, operand as u32, expected as u32);
            return Some(half_word::update(word, operator, operand, expected, fetch).into());
        }
        let word = span.word(offset)?;
        Some(match operator {
            Operator::Add => word.fetch_add(operand, SeqCst),
            Operator::And => word.fetch_and(operand, SeqCst),
            Operator::Or => word.fetch_or(operand, SeqCst),
            Operator::Xor => word.fetch_xor(operand, SeqCst),
            Operator::Swap => word.swap(operand, SeqCst),
            Operator::CompareSwap => {
                word.compare_exchange(expected, operand, SeqCst, SeqCst).unwrap_or_else(|old| old)
            }
        })
    }

    /// What the word becomes if it was `old`. Bits above the word's width are meaningless.
    pub(crate) fn applied_to(self, old: u64) -> u64 {
        match self.operator {
            Operator::Add => old.wrapping_add(self.operand),
            Operator::And => old & self.operand,
            Operator::Or => old | self.operand,
            Operator::Xor => old ^ self.operand,
            Operator::CompareSwap if old != self.expected => old,
            Operator::Swap | Operator::CompareSwap => self.operand,
        }
    }
}
