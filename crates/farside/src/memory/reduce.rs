//! Arithmetic on memory that a peer can write.
//!
//! Operands are loaded, and results stored, by instructions that the optimiser cannot see into. The
//! arithmetic itself sees only private values, of which every bit pattern is valid. So a peer that
//! writes at the wrong time causes a wrong number and nothing worse.

use std::slice::from_mut;

use zerocopy::IntoBytes;

use super::bulk::{combine_blocks, stream_tiles};
use super::local::sealed::{Read, Write};
use super::local::{Plain, cast, cast_mut, zeroed};
use super::shared::{Span, SpanMut};

/// How two numbers combine into one.
pub(crate) trait Rule {
    /// Of 1, 2, 4 or 8 bytes.
    type Number: Plain;

    fn apply(left: Self::Number, right: Self::Number) -> Self::Number;
}

/// A compiled [`Rule`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct Kernel(&'static Functions);

#[derive(Debug)]
struct Functions {
    /// For eight bytes, which stay in registers.
    word: fn(u64, u64) -> u64,
    any: fn(SpanMut<'_>, Span<'_>, Span<'_>),
}

impl Kernel {
    pub(crate) const fn new<R: Rule>() -> Self {
        Self(&Functions { word: combine_word::<R>, any: combine_any::<R> })
    }

    /// Combines as many numbers as all three have, at any alignment. `to` may be one of the operands.
    #[inline(always)]
    pub(crate) fn combine(self, to: SpanMut<'_>, left: Span<'_>, right: Span<'_>) {
        if to.len() == 8 && left.len() >= 8 && right.len() >= 8 {
            return to.store(0, (self.0.word)(left.load(0), right.load(0)));
        }
        // Copies made here keep the spans of the case above out of memory.
        (self.0.any)(to.registered(None), left.registered(None), right.registered(None));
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
        let lead = if lead.is_multiple_of(8) { lead } else { 0 };
        self.combine(to.first(lead), left, right);
        stream_tiles(to.skip(lead), tile.readable(), |at| {
            self.combine(tile, left.skip(lead + at), right.skip(lead + at));
        });
    }
}

fn combine_word<R: Rule>(mut own: u64, other: u64) -> u64 {
    apply_to_all::<R>(from_mut(&mut own), &[other]);
    own
}

fn combine_any<R: Rule>(to: SpanMut<'_>, left: Span<'_>, right: Span<'_>) {
    let len = to.len().min(left.len()).min(right.len());
    let (to, left, right) = (to.first(len), left.first(len), right.first(len));
    let mut at = combine_blocks(
        to,
        left,
        right,
        #[inline(always)]
        |own, other| apply_to_all::<R>(own, other),
    );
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
    apply_to_all::<R>(&mut own, &other);
    to.copy_from(Span::of(own.as_bytes()));
}

/// Combines the numbers that private words are made of.
#[inline(always)]
fn apply_to_all<R: Rule>(own: &mut [u64], other: &[u64]) {
    let (own, other) = (cast_mut::<_, R::Number>(own), cast::<_, R::Number>(other));
    let mut at = 0;
    while at < own.len() {
        own[at] = R::apply(own[at], other[at]);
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
    const TILE: usize = 1024;

    /// Bytes that are aligned for `T`.
    #[repr(C)]
    struct Tile<T>([T; 0], [u8; TILE]);

    let Some(count) = to.len().min(left.len()).min(right.len()).checked_div(size_of::<T>()) else {
        return;
    };
    let in_tiles = |own: &mut [T], other: &mut [T]| {
        for first in (0..count).step_by(own.len()) {
            let (at, count) = (first * size_of::<T>(), own.len().min(count - first));
            let (own, other) = (&mut own[..count], &mut other[..count]);
            own.span_mut().copy_from(left.skip(at));
            other.span_mut().copy_from(right.skip(at));
            own.iter_mut().zip(other).for_each(|(own, other)| *own = function(*own, *other));
            to.skip(at).copy_from(own.span());
        }
    };
    if size_of::<T>() > TILE {
        return in_tiles(&mut [zeroed()], &mut [zeroed()]);
    }
    let (mut own, mut other) = (Tile::<T>([], [0; TILE]), Tile::<T>([], [0; TILE]));
    in_tiles(cast_mut(&mut own.1), cast_mut(&mut other.1));
}
