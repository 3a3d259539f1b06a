//! Several long copies in one loop, in instructions that the optimiser cannot see into.

use super::shared::{Span, SpanMut};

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

    use super::bulk::{PREFETCH, fence_streams, prefetch_for_write};
    use super::cpu;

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
    let targets = aligned.map(|strand| strand.to.start().as_ptr());
    let sources = aligned.map(|strand| strand.from.start().as_ptr());
    let streams = aligned.map(|strand| strand.stream);
    let copy_lines = |at: usize, streams: [bool; N]| {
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
        for strand in 0..N {
            // SAFETY: as above, and the target is aligned there.
            unsafe {
                if streams[strand] {
                    store_line!("vmovntdq", targets[strand], at, lines[strand]);
                } else {
                    store_line!("vmovdqa", targets[strand], at, lines[strand]);
                }
            }
        }
    };
    let claim = |at: usize, streams: [bool; N]| {
        for strand in (0..N).filter(|strand| !streams[*strand]) {
            prefetch_for_write(targets[strand].wrapping_add(at));
        }
    };
    if cpu::reads_take_lines() {
        for at in (0..common).step_by(64) {
            for from in sources {
                _mm_prefetch::<_MM_HINT_T0>(from.wrapping_add(at + PREFETCH).cast());
            }
            copy_lines(at, streams);
        }
    } else {
        // Where targets must be claimed, asking for the sources too only competes with that.
        (0..common.min(PREFETCH)).step_by(64).for_each(|at| claim(at, streams));
        let mut at = 0;
        // A loop that tests no flags is short enough for the CPU to see several lines ahead.
        if streams == [false; N] {
            while at + PREFETCH < common {
                claim(at + PREFETCH, [false; N]);
                copy_lines(at, [false; N]);
                at += 64;
            }
        }
        for at in (at..common).step_by(64) {
            if at + PREFETCH < common {
                claim(at + PREFETCH, streams);
            }
            copy_lines(at, streams);
        }
    }
    fence_streams();
    aligned.iter().for_each(|strand| strand.to.skip(common).copy_from(strand.from.skip(common)));
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use super::*;
    use crate::memory::cpu::{Family, PRETENDED};

    #[test]
    fn woven_copies_of_unequal_lengths_and_alignments_write_their_bytes_and_no_others() {
        assert!(is_x86_feature_detected!("avx2"), "this test needs AVX2");
        let mut random = fastrand::Rng::with_seed(2);
        let (mut sources, mut targets) = ([0; 6 << 10], [0; 6 << 10]);
        for round in 0..3000 {
            PRETENDED.set(Some([Family::Amd, Family::Skylake][round % 2]));
            random.fill(&mut sources);
            let mut expected = targets;
            let (all_to, all_from) = (Span::of_mut(&mut targets), Span::of(&sources));
            let strands = [0, 2 << 10, 4 << 10].map(|start| {
                let [to, from] = [(); 2].map(|()| start + random.usize(..130));
                let len = random.usize(..1900);
                expected[to..][..len].copy_from_slice(&sources[from..][..len]);
                let (to, from) = (all_to.skip(to).first(len), all_from.skip(from).first(len));
                Strand { to, from, stream: random.bool() }
            });
            // SAFETY: the CPU has AVX2.
            unsafe { weave_in_vectors(strands) };
            assert_eq!(targets, expected);
        }
    }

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
