//! Loops over long spans, and cache hints, in instructions that the optimiser cannot see into.

#![allow(unsafe_code, reason = "copies shared bytes in assembly")]

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::{__m256i, _MM_HINT_T0, _mm_prefetch, _mm256_setzero_si256};

use super::interleave::Move;
use super::shared::{Span, SpanMut};

/// Beyond this length, the C library may copy with `rep movsb`.
pub(super) const SHORT: usize = 2 << 10;
/// From this length on, a copy has both its halves under way, so that the CPU fetches further ahead.
#[cfg(target_arch = "x86_64")]
const HALVED: usize = 32 << 10;
/// What one turn of a vector loop copies: two cache lines.
#[cfg(target_arch = "x86_64")]
const TURN: usize = 128;
/// How far ahead copies ask for their lines.
#[cfg(target_arch = "x86_64")]
const PREFETCH: usize = 1 << 10;

/// Copies `$turns` times a line and the one that lies `$gap` after it, `$step` further on each time.
#[cfg(target_arch = "x86_64")]
macro_rules! vector_loop {
    ($store:literal, $from:expr, $to:expr, $turns:expr, $step:literal, $gap:expr) => {
        std::arch::asm!(
            "2:",
            "vmovdqu ymm0, [rsi]",
            "vmovdqu ymm1, [rsi + 32]",
            "vmovdqu ymm2, [rsi + rcx]",
            "vmovdqu ymm3, [rsi + rcx + 32]",
            concat!($store, " [rdi], ymm0"),
            concat!($store, " [rdi + 32], ymm1"),
            concat!($store, " [rdi + rcx], ymm2"),
            concat!($store, " [rdi + rcx + 32], ymm3"),
            concat!("add rsi, ", $step),
            concat!("add rdi, ", $step),
            "dec rdx",
            "jnz 2b",
            "vzeroupper",
            in("rsi") $from,
            in("rdi") $to,
            in("rdx") $turns,
            in("rcx") $gap,
            clobber_abi("C"),
            options(nostack),
        )
    };
}

/// The two vectors of the line at `$from + $at + $offset`.
#[cfg(target_arch = "x86_64")]
macro_rules! load_line {
    ($from:expr, $at:expr, $offset:literal) => {{
        let (low, high): (__m256i, __m256i);
        std::arch::asm!(
            concat!("vmovdqu {}, [{from} + {at} + ", $offset, "]"),
            concat!("vmovdqu {}, [{from} + {at} + ", $offset, " + 32]"),
            out(ymm_reg) low,
            out(ymm_reg) high,
            from = in(reg) $from,
            at = in(reg) $at,
            options(nostack, preserves_flags, readonly),
        );
        [low, high]
    }};
}

#[cfg(target_arch = "x86_64")]
macro_rules! store_line {
    ($store:literal, $to:expr, $at:expr, $offset:literal, $line:expr) => {
        std::arch::asm!(
            concat!($store, " [{to} + {at} + ", $offset, "], {}"),
            concat!($store, " [{to} + {at} + ", $offset, " + 32], {}"),
            in(ymm_reg) $line[0],
            in(ymm_reg) $line[1],
            to = in(reg) $to,
            at = in(reg) $at,
            options(nostack, preserves_flags),
        )
    };
}

/// Copies the whole lines of `to` in vectors, and its ends as any short copy. False if it did
/// nothing, because the spans are short or overlap, or the CPU has no such vectors.
#[cfg(target_arch = "x86_64")]
fn copy_in_vectors<const STREAM: bool>(to: SpanMut<'_>, from: Span<'_>) -> bool {
    let (len, start) = (to.len().min(from.len()), to.start().addr().get());
    let distance = start.abs_diff(from.start().addr().get());
    if len < 2 * TURN || distance < len || !has_vectors() {
        return false;
    }
    let head = start.wrapping_neg() % 64;
    let body = (len - head) / TURN * TURN;
    if head > 0 {
        to.first(head).copy_from(from);
    }
    let (source, target) = (from.skip(head).start().as_ptr(), to.skip(head).start().as_ptr());
    // SAFETY: the CPU has AVX2. Both spans hold `body` bytes after `head`, where `to` is aligned,
    // and that is at least one turn.
    unsafe {
        if STREAM {
            vector_loop!("vmovntdq", source, target, body / TURN, 128, 64usize);
        } else if body < HALVED {
            vector_loop!("vmovdqa", source, target, body / TURN, 128, 64usize);
        } else {
            vector_loop!("vmovdqa", source, target, body / TURN, 64, body / 2);
        }
    }
    if head + body < len {
        to.skip(head + body).copy_from(from.skip(head + body));
    }
    true
}

#[cfg(not(target_arch = "x86_64"))]
fn copy_in_vectors<const STREAM: bool>(_: SpanMut<'_>, _: Span<'_>) -> bool {
    false
}

/// Makes a copy that is not [`SHORT`] in a loop, and says whether it did. `rep movsb` is slower into
/// lines that another core has read, and on some CPUs twenty times slower at the offsets that a `Vec` has.
#[inline(never)]
pub(super) fn copy(to: SpanMut<'_>, from: Span<'_>) -> bool {
    copy_in_vectors::<false>(to, from)
}

/// Copies around the caches, which saves fetching lines that are only going to be overwritten.
pub(crate) fn stream(to: SpanMut<'_>, from: Span<'_>) {
    stream_unfenced(to, from);
    fence_streams();
}

/// As [`stream`], a tile at a time. `fill` is told at which offset of `to` the tile's bytes will go.
pub(super) fn stream_tiles(to: SpanMut<'_>, tile: Span<'_>, mut fill: impl FnMut(usize)) {
    for at in (0..to.len()).step_by(tile.len()) {
        fill(at);
        stream_unfenced(to.skip(at), tile);
    }
    fence_streams();
}

/// [`fence_streams`] must follow before anything else touches `to`.
fn stream_unfenced(to: SpanMut<'_>, from: Span<'_>) {
    if !copy_in_vectors::<true>(to, from) {
        to.copy_from(from);
    }
}

/// Orders streamed stores before whatever follows.
fn fence_streams() {
    // SAFETY: every x86-64 CPU has the instruction, and it touches no memory.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_sfence();
    }
}

/// Whether the CPU has the vectors that these loops need.
#[inline(always)]
pub(super) fn has_vectors() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("avx2");
    #[cfg(not(target_arch = "x86_64"))]
    return false;
}

/// Copies the lines that all the copies have, one of each at a time. Returns how many bytes of each
/// that were, which is none unless every target starts a line.
pub(super) fn interleave_lines<const N: usize>(copies: &[Move<'_>; N]) -> usize {
    #[cfg(target_arch = "x86_64")]
    if has_vectors() {
        // SAFETY: the CPU has AVX2.
        return unsafe { interleave_in_vectors(copies) };
    }
    _ = copies;
    0
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn interleave_in_vectors<const N: usize>(copies: &[Move<'_>; N]) -> usize {
    let targets = copies.map(|copy| copy.to.start().as_ptr());
    let sources = copies.map(|copy| copy.from.start().as_ptr());
    let streams = copies.map(|copy| copy.stream);
    let lens = copies.map(|Move { to, from, .. }| match to.start().addr().get() % 64 {
        0 => to.len().min(from.len()),
        _ => 0,
    });
    let common = lens.into_iter().min().unwrap_or(0) / 64 * 64;
    for at in (0..common).step_by(64) {
        for from in sources {
            _mm_prefetch::<_MM_HINT_T0>(from.wrapping_add(at + PREFETCH).cast());
        }
        // Loads go first. One that follows a store to the same place in another page waits for it.
        let mut lines = [[_mm256_setzero_si256(); 2]; N];
        // SAFETY: every span holds the line at `at`, and every target is aligned there.
        unsafe {
            for copy in 0..N {
                lines[copy] = load_line!(sources[copy], at, 0);
            }
            for copy in 0..N {
                if streams[copy] {
                    store_line!("vmovntdq", targets[copy], at, 0, lines[copy]);
                } else {
                    store_line!("vmovdqa", targets[copy], at, 0, lines[copy]);
                }
            }
        }
    }
    fence_streams();
    common
}

/// A private copy of two cache lines.
pub(super) type Block = [u64; 16];

/// Stores to `to` what `combine` makes of each block of `left` with that of `right`. Returns how many
/// bytes it has done, which is none on a CPU without the vectors.
#[inline(always)]
pub(super) fn combine_blocks(
    to: SpanMut<'_>,
    left: Span<'_>,
    right: Span<'_>,
    combine: impl Fn(&mut Block, &Block),
) -> usize {
    let end = to.len().min(left.len()).min(right.len()) / size_of::<Block>() * size_of::<Block>();
    #[cfg(target_arch = "x86_64")]
    if end > 0 && has_vectors() {
        let [to, left, right] = [to.start(), left.start(), right.start()].map(|it| it.as_ptr());
        // SAFETY: the CPU has AVX2, and each span has `end` bytes.
        unsafe { combine_in_vectors(to, left, right, end, combine) };
        return end;
    }
    _ = (end, combine);
    0
}

/// # Safety
/// Each pointer must start a span of `end` bytes, which are whole blocks. That of `to` must be writable.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn combine_in_vectors(
    to: *mut u8,
    left: *const u8,
    right: *const u8,
    end: usize,
    combine: impl Fn(&mut Block, &Block),
) {
    use std::mem::transmute;
    type Lines = [[__m256i; 2]; 2];

    let mut at = 0;
    while at < end {
        // SAFETY: each span holds a block at `at`, and any bytes make vectors and words.
        unsafe {
            let own = [load_line!(left, at, 0), load_line!(left, at, 64)];
            let other = [load_line!(right, at, 0), load_line!(right, at, 64)];
            let mut own = transmute::<Lines, Block>(own);
            combine(&mut own, &transmute::<Lines, Block>(other));
            let [first, second] = transmute::<Block, Lines>(own);
            store_line!("vmovdqu", to, at, 0, first);
            store_line!("vmovdqu", to, at, 64, second);
        }
        at += size_of::<Block>();
    }
}

/// Asks for the cache line at `address`, ready to be written. Only a hint: it cannot fault.
#[inline(always)]
pub(crate) fn prefetch_for_write(address: *const u8) {
    // SAFETY: a prefetch changes nothing that a program can observe.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, preserves_flags, readonly));
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// As [`prefetch_for_write`], for a line that is about to be read.
#[inline(always)]
pub(crate) fn prefetch(address: *const u8) {
    // SAFETY: a prefetch changes nothing that a program can observe.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!("prefetcht0 [{}]", in(reg) address, options(nostack, preserves_flags, readonly));
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copies_equal_memmove_at_any_length_alignment_and_overlap() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut bytes = vec![0; 128 << 10];
        for round in 0..3000 {
            let len = [0, 200, SHORT - 70, 32_700][round % 4] + random.usize(..200);
            let room = (len * random.usize(1..4) + 70).min(bytes.len() - len);
            let (from, to, used) = (random.usize(..room), random.usize(..room), room + len);
            random.fill(&mut bytes[..used]);
            let mut expected = bytes[..used].to_vec();
            expected.copy_within(from..from + len, to);
            let all = Span::of_mut(&mut bytes);
            let (target, source) = (all.skip(to), all.skip(from).first(len).readable());
            match random.u8(..3) {
                0 => stream(target, source),
                1 if copy_in_vectors::<false>(target, source) => {}
                _ => target.copy_from(source),
            }
            assert!(bytes[..used] == expected, "{len} bytes from {from} to {to}");
        }
    }
}
