//! Several long copies in one loop.

use super::bulk::{has_vectors, interleave_lines};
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
    if !has_vectors() {
        return false;
    }
    let aligned = copies.map(|Move { to, from, stream }| {
        let head = to.start().addr().get().wrapping_neg() % 64;
        to.first(head).copy_from(from);
        Move { to: to.skip(head), from: from.skip(head), stream }
    });
    let common = interleave_lines(&aligned);
    aligned.iter().for_each(|copy| copy.to.skip(common).copy_from(copy.from.skip(common)));
    true
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use super::*;

    #[test]
    fn interleaved_copies_of_unequal_lengths_and_alignments_write_their_bytes_and_no_others() {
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
            assert!(interleave(copies), "this test needs AVX2");
            assert_eq!(targets, expected);
        }
    }
}
