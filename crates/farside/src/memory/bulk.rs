//! Long copies and cache hints, in instructions that the optimiser cannot see into.

#![allow(unsafe_code, reason = "copies shared bytes in assembly")]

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
pub(super) const PREFETCH: usize = 1 << 10;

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

/// Copies the whole lines of `to` in vectors, and its ends as any short copy. False if it did
/// nothing, because the spans are short or overlap, or the CPU has no such vectors.
#[cfg(target_arch = "x86_64")]
fn copy_in_vectors<const STREAM: bool>(to: SpanMut<'_>, from: Span<'_>) -> bool {
    let (len, start) = (to.len().min(from.len()), to.start().addr().get());
    let distance = start.abs_diff(from.start().addr().get());
    if len < 2 * TURN || distance < len || !is_x86_feature_detected!("avx2") {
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

/// [`fence_streams`] must follow before anything else touches `to`.
pub(super) fn stream_unfenced(to: SpanMut<'_>, from: Span<'_>) {
    if !copy_in_vectors::<true>(to, from) {
        to.copy_from(from);
    }
}

/// Orders streamed stores before whatever follows.
pub(super) fn fence_streams() {
    // SAFETY: every x86-64 CPU has the instruction, and it touches no memory.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_sfence();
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
