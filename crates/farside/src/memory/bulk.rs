//! Long copies and cache hints, in instructions that the optimiser cannot see into.

use super::cpu;
use super::shared::{Span, SpanMut};

/// Beyond this length, the C library may copy with `rep movsb`.
pub(super) const SHORT: usize = 2 << 10;
/// From this length on, a copy has both its halves under way, so that the CPU fetches further ahead.
#[cfg(target_arch = "x86_64")]
const HALVED: usize = 32 << 10;
/// What one turn of a vector loop copies: two cache lines.
#[cfg(target_arch = "x86_64")]
const TURN: usize = 128;
/// How far ahead woven copies ask for their lines.
#[cfg(target_arch = "x86_64")]
const WOVEN_PREFETCH: usize = 1 << 10;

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

/// Makes a copy that is not [`SHORT`] if the C library would make it badly, and says whether it did.
#[inline(never)]
pub(super) fn copy(to: SpanMut<'_>, from: Span<'_>) -> bool {
    cpu::shuns_rep_movsb() && copy_in_vectors::<false>(to, from)
}

/// Copies into lines that another core has read, and will read again. A loop beats `rep movsb` at that.
#[inline(always)]
pub(crate) fn hand_over(to: SpanMut<'_>, from: Span<'_>) {
    if from.len() <= SHORT || !copy_in_vectors::<false>(to, from) {
        to.copy_from(from);
    }
}

/// One of several copies that are made at once.
#[derive(Clone, Copy)]
pub(crate) struct Strand<'a> {
    pub to: SpanMut<'a>,
    pub from: Span<'a>,
    /// Whether it goes around the caches.
    pub stream: bool,
}

/// Makes copies a line of each at a time, so that their waits for memory overlap. They must lie apart,
/// but the last may overwrite another's source, if both start at the same cache line.
/// False if it did nothing, on a CPU without the vectors for it.
pub(crate) fn weave<const N: usize>(strands: [Strand<'_>; N]) -> bool {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        // SAFETY: the CPU has AVX2.
        unsafe { weave_in_vectors(strands) };
        return true;
    }
    _ = strands;
    false
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn weave_in_vectors<const N: usize>(strands: [Strand<'_>; N]) {
    use std::arch::asm;
    use std::arch::x86_64::{__m256i, _MM_HINT_T0, _mm_prefetch, _mm256_setzero_si256};

    macro_rules! store_line {
        ($store:literal, $to:expr, $at:expr, $line:expr) => {
            asm!(
                concat!($store, " [{to} + {at}], {}"),
                concat!($store, " [{to} + {at} + 32], {}"),
                in(ymm_reg) $line[0],
                in(ymm_reg) $line[1],
                to = in(reg) $to,
                at = in(reg) $at,
                options(nostack, preserves_flags),
            )
        };
    }
    let aligned = strands.map(|Strand { to, from, stream }| {
        let head = to.start().addr().get().wrapping_neg() % 64;
        to.first(head).copy_from(from);
        Strand { to: to.skip(head), from: from.skip(head), stream }
    });
    let lens = aligned.map(|strand| strand.to.len().min(strand.from.len()));
    let common = lens.into_iter().min().unwrap_or(0) / 64 * 64;
    let starts = aligned.map(|it| (it.to.start().as_ptr(), it.from.start().as_ptr(), it.stream));
    // Where targets must be claimed, asking for the sources too only competes with that.
    let claims = !cpu::reads_take_lines();
    for at in (0..common).step_by(64) {
        // Loads go first. One that follows a store to the same place in another page waits for it.
        let mut lines: [[__m256i; 2]; N] = [[_mm256_setzero_si256(); 2]; N];
        for ([low, high], (_, from, _)) in lines.iter_mut().zip(starts) {
            if !claims {
                _mm_prefetch::<_MM_HINT_T0>(from.wrapping_add(at + WOVEN_PREFETCH).cast());
            }
            // SAFETY: the span holds the line at `at`.
            unsafe {
                asm!(
                    "vmovdqu {}, [{from} + {at}]",
                    "vmovdqu {}, [{from} + {at} + 32]",
                    out(ymm_reg) *low,
                    out(ymm_reg) *high,
                    from = in(reg) from,
                    at = in(reg) at,
                    options(nostack, preserves_flags, readonly),
                );
            }
        }
        for (line, (to, _, stream)) in lines.into_iter().zip(starts) {
            if claims && !stream && at + WOVEN_PREFETCH < common {
                prefetch_for_write(to.wrapping_add(at + WOVEN_PREFETCH));
            }
            // SAFETY: the span holds the line at `at`, and is aligned there.
            unsafe {
                if stream {
                    store_line!("vmovntdq", to, at, line);
                } else {
                    store_line!("vmovdqa", to, at, line);
                }
            }
        }
    }
    fence_streams();
    aligned.iter().for_each(|strand| strand.to.skip(common).copy_from(strand.from.skip(common)));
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

    #[cfg(target_arch = "x86_64")]
    #[test]
    fn woven_copies_of_unequal_lengths_and_alignments_write_their_bytes_and_no_others() {
        assert!(is_x86_feature_detected!("avx2"), "this test needs AVX2");
        let mut random = fastrand::Rng::with_seed(2);
        let (mut sources, mut targets) = ([0; 3 << 10], [0; 3 << 10]);
        for _ in 0..3000 {
            random.fill(&mut sources);
            let mut expected = targets;
            let (all_to, all_from) = (Span::of_mut(&mut targets), Span::of(&sources));
            let strands = [0, 1 << 10, 2 << 10].map(|start| {
                let [to, from] = [(); 2].map(|()| start + random.usize(..130));
                let len = random.usize(..800);
                expected[to..][..len].copy_from_slice(&sources[from..][..len]);
                let (to, from) = (all_to.skip(to).first(len), all_from.skip(from).first(len));
                Strand { to, from, stream: random.bool() }
            });
            // SAFETY: the CPU has AVX2.
            unsafe { weave_in_vectors(strands) };
            assert_eq!(targets, expected);
        }
    }

    #[cfg(target_arch = "x86_64")]
    #[test]
    fn the_last_woven_copy_may_overwrite_what_another_reads() {
        #[repr(align(64))]
        struct Slot([u8; 600]);

        assert!(is_x86_feature_detected!("avx2"), "this test needs AVX2");
        let mut random = fastrand::Rng::with_seed(3);
        let (mut slot, mut result, mut next) = (Slot([0; 600]), [0; 664], [0; 600]);
        for _ in 0..3000 {
            random.fill(&mut next);
            let (before, at) = (slot.0, random.usize(..64));
            let [read, written] = [(); 2].map(|()| random.usize(..600));
            let (shared, to) = (Span::of_mut(&mut slot.0), Span::of_mut(&mut result).skip(at));
            let strands = [
                Strand { to, from: shared.first(read).readable(), stream: random.bool() },
                Strand { to: shared, from: Span::of(&next[..written]), stream: false },
            ];
            // SAFETY: the CPU has AVX2.
            unsafe { weave_in_vectors(strands) };
            assert_eq!(result[at..][..read], before[..read]);
            assert_eq!(slot.0[..], [&next[..written], &before[written..]].concat());
        }
    }
}
