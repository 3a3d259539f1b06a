//! Arithmetic straight out of memory that a peer can write.
//!
//! Values are read once into locals, every bit pattern is a valid value, and no address depends on
//! one. So a peer that writes at the wrong time causes a wrong number and nothing worse.

use std::hint::black_box;
use std::sync::atomic::{Ordering, compiler_fence};

use super::bulk::{fence_streams, stream_unfenced};
use super::fold;
use super::shared::{Span, SpanMut};
use crate::Plain;

/// How two numbers combine into one.
pub(crate) trait Rule {
    type Number: Plain;

    fn apply(left: Self::Number, right: Self::Number) -> Self::Number;
}

/// A [`Rule`] compiled for this CPU. The function needs `len` valid bytes at each pointer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Kernel(unsafe fn(to: *mut u8, left: *const u8, right: *const u8, len: usize));

impl Kernel {
    pub(crate) fn new<R: Rule>() -> Self {
        #[cfg(target_arch = "x86_64")]
        {
            // Short numbers take more instructions a byte, and longer ones wait for memory.
            let is_worth_512 = size_of::<R::Number>() < 4 || !super::cpu::slows_for_avx512();
            if is_worth_512
                && is_x86_feature_detected!("avx512bw")
                && is_x86_feature_detected!("avx512dq")
            {
                return Self(with_avx512::<R>);
            }
            if is_x86_feature_detected!("avx2") {
                return Self(with_avx2::<R>);
            }
        }
        Self(portable::<R>)
    }

    /// Combines as many numbers as all three have, at any alignment. `to` may be one of the operands.
    #[inline(always)]
    pub(crate) fn combine(self, to: SpanMut<'_>, left: Span<'_>, right: Span<'_>) {
        let len = to.len().min(left.len()).min(right.len());
        // SAFETY: each span has `len` bytes, and `new` saw that the CPU has the instructions.
        unsafe { self.0(to.start().as_ptr(), left.start().as_ptr(), right.start().as_ptr(), len) }
    }

    /// The same, where `right` is folded.
    #[inline(never)]
    pub(crate) fn combine_folded(self, to: SpanMut<'_>, left: Span<'_>, right: Span<'_>) {
        fold::read(right, to.len().min(left.len()), |at, strip| {
            // SAFETY: as in `combine`. No strip reaches past the length that `read` is given.
            unsafe {
                let (to, left) = (to.start().add(at), left.start().add(at));
                self.0(to.as_ptr(), left.as_ptr(), strip.start().as_ptr(), strip.len());
            }
        });
    }

    /// As [`Self::combine`], with results that pass through `tile` and then go around the caches.
    pub(crate) fn combine_streaming(
        self,
        to: SpanMut<'_>,
        left: Span<'_>,
        right: Span<'_>,
        tile: SpanMut<'_>,
    ) {
        // Tiles start at cache lines, unless that could split a number.
        let lead = to.start().addr().get().wrapping_neg() % 64;
        let mut at = if lead.is_multiple_of(8) { lead } else { 0 };
        self.combine(to.first(at), left, right);
        while at < to.len() {
            self.combine(tile, left.skip(at), right.skip(at));
            stream_unfenced(to.skip(at), tile.readable());
            at += tile.len();
        }
        fence_streams();
    }
}

macro_rules! kernel {
    ($(#[$attribute:meta])* $name:ident) => {
        $(#[$attribute])*
        #[inline(never)]
        unsafe fn $name<R: Rule>(to: *mut u8, left: *const u8, right: *const u8, len: usize) {
            // SAFETY: the caller gives `len` valid bytes at each pointer.
            unsafe { combine::<R>(to.cast(), left.cast(), right.cast(), len) }
        }
    };
}

kernel!(portable);
#[cfg(target_arch = "x86_64")]
kernel!(
    #[target_feature(enable = "avx2")]
    with_avx2
);
#[cfg(target_arch = "x86_64")]
kernel!(
    #[target_feature(enable = "avx512bw,avx512dq")]
    with_avx512
);

/// Whole blocks pass through locals, so the compiler vectorises without proving that `to` is apart.
#[inline(always)]
unsafe fn combine<R: Rule>(
    to: *mut R::Number,
    left: *const R::Number,
    right: *const R::Number,
    len: usize,
) {
    const BLOCK: usize = 32;
    let count = len / size_of::<R::Number>();
    let mut at = 0;
    // SAFETY: every index is below `count`, and the accesses need no alignment.
    unsafe {
        while at + BLOCK <= count {
            let mut block = left.add(at).cast::<[R::Number; BLOCK]>().read_unaligned();
            let other = right.add(at).cast::<[R::Number; BLOCK]>().read_unaligned();
            for lane in 0..BLOCK {
                block[lane] = R::apply(block[lane], other[lane]);
            }
            to.add(at).cast::<[R::Number; BLOCK]>().write_unaligned(block);
            at += BLOCK;
            // Or the compiler vectorises across blocks, with gathers that are several times slower.
            compiler_fence(Ordering::SeqCst);
        }
        for at in at..at + count % BLOCK {
            let value = R::apply(left.add(at).read_unaligned(), right.add(at).read_unaligned());
            to.add(at).write_unaligned(value);
        }
    }
}

/// Combines the numbers that two words are made of.
pub(crate) fn on_words<R: Rule>(left: u64, right: u64) -> u64 {
    let mut to = 0_u64;
    // SAFETY: each word has that many bytes, and any bytes are a valid `u64`.
    unsafe {
        let (left, right) = ((&raw const left).cast(), (&raw const right).cast());
        combine::<R>((&raw mut to).cast(), left, right, size_of::<u64>());
    }
    to
}

/// As [`Kernel::combine`], with a user's function. That may branch on a value, so each is made private first.
pub(crate) fn combine_with<T: Plain>(
    function: impl Fn(T, T) -> T,
    to: SpanMut<'_>,
    left: Span<'_>,
    right: Span<'_>,
) {
    let len = to.len().min(left.len()).min(right.len());
    let [to, left, right] =
        [to.start(), left.start(), right.start()].map(|start| start.cast::<T>());
    for at in 0..len.checked_div(size_of::<T>()).unwrap_or(0) {
        // SAFETY: the element lies in each span, and any bytes are a valid `T`.
        unsafe {
            let (a, b) = black_box((left.add(at).read_unaligned(), right.add(at).read_unaligned()));
            to.add(at).write_unaligned(function(a, b));
        }
    }
}

/// Replaces each of the numbers in `numbers` with what `function` makes of it.
#[inline(never)]
pub(crate) fn map<T: Plain>(numbers: SpanMut<'_>, function: impl Fn(T) -> T) {
    let start = numbers.start().cast::<T>();
    for at in 0..numbers.len() / size_of::<T>() {
        // SAFETY: the element lies in the span, and any bytes are a valid `T`.
        unsafe { start.add(at).write_unaligned(function(start.add(at).read_unaligned())) }
    }
}
