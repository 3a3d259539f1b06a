//! Arithmetic on memory that a peer can write.
//!
//! Operands are loaded, and results stored, by instructions that the optimiser cannot see into. The
//! arithmetic itself sees only private values, of which every bit pattern is valid. So a peer that
//! writes at the wrong time causes a wrong number and nothing worse.

#![allow(unsafe_code, reason = "reduces shared bytes")]

use std::mem::{ManuallyDrop, MaybeUninit};
use std::ptr::NonNull;

use zerocopy::IntoBytes;

use super::bulk::{fence_streams, stream_unfenced};
use super::local::Plain;
use super::shared::{Span, SpanMut};

/// How two numbers combine into one.
pub(crate) trait Rule {
    /// Of 1, 2, 4 or 8 bytes.
    type Number: Plain;

    fn apply(left: Self::Number, right: Self::Number) -> Self::Number;
}

/// A compiled [`Rule`]. The function needs `len` valid bytes at each pointer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Kernel(
    unsafe fn(to: NonNull<u8>, left: NonNull<u8>, right: NonNull<u8>, len: usize),
);

impl Kernel {
    pub(crate) const fn new<R: Rule>() -> Self {
        Self(combine::<R>)
    }

    /// Combines as many numbers as all three have, at any alignment. `to` may be one of the operands.
    #[inline(always)]
    pub(crate) fn combine(self, to: SpanMut<'_>, left: Span<'_>, right: Span<'_>) {
        let len = to.len().min(left.len()).min(right.len());
        // SAFETY: each span has `len` bytes.
        unsafe { self.0(to.start(), left.start(), right.start(), len) }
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

/// # Safety
/// Each pointer must start `len` valid bytes, and those of `to` must be writable.
unsafe fn combine<R: Rule>(to: NonNull<u8>, left: NonNull<u8>, right: NonNull<u8>, len: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        match len {
            8 => in_words::<R, 1>(Span::new(to, 8), Span::new(left, 8), Span::new(right, 8)),
            _ => combine_any::<R>(to, left, right, len),
        }
    }
}

/// # Safety
/// As for [`combine`].
#[inline(never)]
unsafe fn combine_any<R: Rule>(to: NonNull<u8>, left: NonNull<u8>, right: NonNull<u8>, len: usize) {
    // SAFETY: the caller's promise.
    let (to, left, right) =
        unsafe { (Span::new(to, len), Span::new(left, len), Span::new(right, len)) };
    let mut at = 0;
    #[cfg(target_arch = "x86_64")]
    if len >= VECTORS && is_x86_feature_detected!("avx2") {
        // SAFETY: the CPU has AVX2.
        at = unsafe { in_vectors::<R>(to, left, right) };
    }
    while len - at >= 256 {
        in_words::<R, 32>(to.skip(at), left.skip(at), right.skip(at));
        at += 256;
    }
    while at < len {
        in_words::<R, 1>(to.skip(at), left.skip(at), right.skip(at));
        at += 8;
    }
}

/// Combines at most `N` words.
#[inline(always)]
fn in_words<R: Rule, const N: usize>(to: SpanMut<'_>, left: Span<'_>, right: Span<'_>) {
    let (mut own, mut other) = ([0_u64; N], [0_u64; N]);
    Span::of_mut(own.as_mut_bytes()).copy_from(left);
    Span::of_mut(other.as_mut_bytes()).copy_from(right);
    // SAFETY: any bytes are a valid array of words.
    unsafe { apply_to_all::<R, _>(&mut own, &other) };
    to.copy_from(Span::of(own.as_bytes()));
}

/// The bytes that [`in_vectors`] takes at a time.
#[cfg(target_arch = "x86_64")]
const VECTORS: usize = 4 * 32;

/// Returns how many bytes it has combined.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn in_vectors<R: Rule>(to: SpanMut<'_>, left: Span<'_>, right: Span<'_>) -> usize {
    use std::arch::asm;
    use std::arch::x86_64::__m256i;

    macro_rules! load {
        ($span:expr, $at:expr) => {{
            let (a, b, c, d): (__m256i, __m256i, __m256i, __m256i);
            asm!(
                "vmovdqu {}, [{from} + {at}]",
                "vmovdqu {}, [{from} + {at} + 32]",
                "vmovdqu {}, [{from} + {at} + 64]",
                "vmovdqu {}, [{from} + {at} + 96]",
                out(ymm_reg) a, out(ymm_reg) b, out(ymm_reg) c, out(ymm_reg) d,
                from = in(reg) $span.start().as_ptr(),
                at = in(reg) $at,
                options(nostack, preserves_flags, readonly),
            );
            [a, b, c, d]
        }};
    }
    let (end, mut at) = (to.len().min(left.len()).min(right.len()) / VECTORS * VECTORS, 0);
    while at < end {
        // SAFETY: each span holds `VECTORS` bytes from `at`, and any bytes are a valid vector.
        unsafe {
            let (mut own, other) = (load!(left, at), load!(right, at));
            apply_to_all::<R, _>(&mut own, &other);
            asm!(
                "vmovdqu [{to} + {at}], {}",
                "vmovdqu [{to} + {at} + 32], {}",
                "vmovdqu [{to} + {at} + 64], {}",
                "vmovdqu [{to} + {at} + 96], {}",
                in(ymm_reg) own[0], in(ymm_reg) own[1], in(ymm_reg) own[2], in(ymm_reg) own[3],
                to = in(reg) to.start().as_ptr(),
                at = in(reg) at,
                options(nostack, preserves_flags),
            );
        }
        at += VECTORS;
    }
    end
}

/// Combines the numbers that two private blocks are made of.
///
/// # Safety
/// A block must have no padding, and any bytes must be a valid one.
#[inline(always)]
unsafe fn apply_to_all<R: Rule, Block>(own: &mut Block, other: &Block) {
    let (own, other) =
        ((&raw mut *own).cast::<R::Number>(), (&raw const *other).cast::<R::Number>());
    let mut at = 0;
    while at < size_of::<Block>() / size_of::<R::Number>() {
        // SAFETY: the number lies inside both blocks, and is plain.
        unsafe {
            let value = R::apply(own.add(at).read_unaligned(), other.add(at).read_unaligned());
            own.add(at).write_unaligned(value);
        }
        at += 1;
    }
}

/// As [`Kernel::combine`], with any function over any plain type.
pub(crate) fn combine_with<T: Plain>(
    function: impl Fn(T, T) -> T,
    to: SpanMut<'_>,
    left: Span<'_>,
    right: Span<'_>,
) {
    /// Room for at least one element.
    #[repr(C)]
    union Tile<T> {
        _element: ManuallyDrop<T>,
        _bytes: [u8; 1024],
    }

    let Some(most) = size_of::<Tile<T>>().checked_div(size_of::<T>()) else { return };
    let count = to.len().min(left.len()).min(right.len()) / size_of::<T>();
    let mut tiles = [(); 2].map(|()| MaybeUninit::<Tile<T>>::zeroed());
    let [own, other] = tiles.each_mut().map(|tile| NonNull::from(tile).cast::<T>());
    for first in (0..count).step_by(most) {
        let (at, count) = (first * size_of::<T>(), most.min(count - first));
        // SAFETY: each tile is private and aligned, and holds `count` elements, which any bytes make.
        unsafe {
            let bytes = |tile: NonNull<T>| SpanMut::new(tile.cast(), count * size_of::<T>());
            bytes(own).copy_from(left.skip(at));
            bytes(other).copy_from(right.skip(at));
            for index in 0..count {
                own.add(index).write(function(own.add(index).read(), other.add(index).read()));
            }
            to.skip(at).copy_from(bytes(own).readable());
        }
    }
}
