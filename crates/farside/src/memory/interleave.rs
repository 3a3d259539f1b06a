//! Several long copies in one loop, in instructions that the optimiser cannot see into.

#![allow(unsafe_code, reason = "copies and reduces shared bytes")]

use super::shared::{Span, SpanMut};

/// One of several copies that are made at once.
#[derive(Clone, Copy)]
pub(crate) struct Move<'a> {
    pub to: SpanMut<'a>,
    pub from: Span<'a>,
    /// Whether it goes around the caches.
    pub stream: bool,
}

/// Makes copies a line of each at a time, so that their waits for memory overlap. They must lie apart.
/// False if it did nothing, on a CPU without the vectors for it.
pub(crate) fn interleave<const N: usize>(copies: [Move<'_>; N]) -> bool {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        // SAFETY: the CPU has AVX2.
        unsafe { interleave_in_vectors(copies) };
        return true;
    }
    _ = copies;
    false
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn interleave_in_vectors<const N: usize>(copies: [Move<'_>; N]) {
    use std::arch::asm;
    use std::arch::x86_64::{__m256i, _MM_HINT_T0, _mm_prefetch, _mm256_setzero_si256};

    use super::bulk::{PREFETCH, fence_streams};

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
    let aligned = copies.map(|Move { to, from, stream }| {
        let head = to.start().addr().get().wrapping_neg() % 64;
        to.first(head).copy_from(from);
        Move { to: to.skip(head), from: from.skip(head), stream }
    });
    let lens = aligned.map(|copy| copy.to.len().min(copy.from.len()));
    let common = lens.into_iter().min().unwrap_or(0) / 64 * 64;
    let targets = aligned.map(|copy| copy.to.start().as_ptr());
    let sources = aligned.map(|copy| copy.from.start().as_ptr());
    let streams = aligned.map(|copy| copy.stream);
    let copy_lines = |at: usize| {
        // Loads go first. One that follows a store to the same place in another page waits for it.
        let mut lines: [[__m256i; 2]; N] = [[_mm256_setzero_si256(); 2]; N];
        for ([low, high], from) in lines.iter_mut().zip(sources) {
            // SAFETY: `at` starts a line below `common`, which the span holds.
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
        for copy in 0..N {
            // SAFETY: as above, and the target is aligned there.
            unsafe {
                if streams[copy] {
                    store_line!("vmovntdq", targets[copy], at, lines[copy]);
                } else {
                    store_line!("vmovdqa", targets[copy], at, lines[copy]);
                }
            }
        }
    };
    for at in (0..common).step_by(64) {
        for from in sources {
            _mm_prefetch::<_MM_HINT_T0>(from.wrapping_add(at + PREFETCH).cast());
        }
        copy_lines(at);
    }
    fence_streams();
    aligned.iter().for_each(|copy| copy.to.skip(common).copy_from(copy.from.skip(common)));
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use super::*;

    #[test]
    fn interleaved_copies_of_unequal_lengths_and_alignments_write_their_bytes_and_no_others() {
        assert!(is_x86_feature_detected!("avx2"), "this test needs AVX2");
        let mut random = fastrand::Rng::with_seed(2);
        let (mut sources, mut targets) = ([0; 6 << 10], [0; 6 << 10]);
        for _ in 0..3000 {
            random.fill(&mut sources);
            let mut expected = targets;
            let (all_to, all_from) = (Span::of_mut(&mut targets), Span::of(&sources));
            let copies = [0, 2 << 10, 4 << 10].map(|start| {
                let [to, from] = [(); 2].map(|()| start + random.usize(..130));
                let len = random.usize(..1900);
                expected[to..][..len].copy_from_slice(&sources[from..][..len]);
                let (to, from) = (all_to.skip(to).first(len), all_from.skip(from).first(len));
                Move { to, from, stream: random.bool() }
            });
            // SAFETY: the CPU has AVX2.
            unsafe { interleave_in_vectors(copies) };
            assert_eq!(targets, expected);
        }
    }
}
