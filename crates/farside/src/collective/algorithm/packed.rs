//! Displacements, for the algorithms that move several blocks as one run of bytes.

use crate::collective::schedule::{Builder, Extent};
use crate::collective::shape::Shape;

/// Runs `algorithm` on blocks that lie side by side. Those that do not pass through scratch.
pub(super) fn packed(
    b: &mut Builder,
    shape: &Shape,
    input: Extent,
    output: Extent,
    algorithm: impl FnOnce(&mut Builder, &Shape, Extent, Extent),
) {
    let Some(displacements) = shape.displacements.as_deref() else {
        return algorithm(b, shape, input, output);
    };
    let (plain, size) = (Shape { displacements: None, ..shape.clone() }, b.size());
    let (mut from, mut to) = (input, output);
    if displacements.input.get().is_some() {
        let (close, apart) = (plain.blocks(size), shape.blocks(size));
        from = b.scratch(close.total());
        (0..size).for_each(|rank| b.copy(close.of(from, rank), apart.of(input, rank)));
    }
    let (close, apart) = (plain.output_blocks(size), shape.output_blocks(size));
    if displacements.output.get().is_some() {
        to = b.scratch(close.total());
    }
    algorithm(b, &plain, from, to);
    if displacements.output.get().is_some() {
        (0..size).for_each(|rank| b.copy(apart.of(output, rank), close.of(to, rank)));
    }
}
