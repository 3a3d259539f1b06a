//! The shape of a call: all that its schedule depends on, apart from where the ranks are.

use std::sync::Arc;

use super::schedule::{Area, Extent};
use crate::config::algorithms::Kind;

/// The element counts of a variable-count form, one a rank.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Counts {
    pub blocks: Vec<usize>,
    /// For alltoallv, whose `blocks` are those sent.
    pub received: Option<Vec<usize>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Shape {
    pub kind: Kind,
    pub root: usize,
    /// The size of an element.
    pub unit: usize,
    /// The bytes of one rank's block, or of all the data where there are no blocks. Unused with `counts`.
    pub len: usize,
    pub counts: Option<Arc<Counts>>,
    pub in_place: bool,
    pub average: bool,
}

impl Shape {
    /// The bytes of input and of output that `rank` uses, or `None` for a side that it does not have.
    /// They saturate, and so match no real buffer if the counts are absurd.
    pub fn lens(&self, rank: usize, size: usize) -> (Option<usize>, Option<usize>) {
        let bytes = |counts: &[usize]| {
            counts
                .iter()
                .fold(0, |sum: usize, count| sum.saturating_add(*count))
                .saturating_mul(self.unit)
        };
        let (own, all, received) = match &self.counts {
            None => (self.len, self.len.saturating_mul(size), None),
            Some(counts) => (
                bytes(&counts.blocks[rank..=rank]),
                bytes(&counts.blocks),
                counts.received.as_deref().map(bytes),
            ),
        };
        let at_root = |len| (rank == self.root).then_some(len);
        match self.kind {
            Kind::Barrier => (None, None),
            Kind::Broadcast => (at_root(own), Some(own)),
            Kind::Reduce => (Some(own), at_root(own)),
            Kind::Allreduce => (Some(own), Some(own)),
            Kind::ReduceScatter => (Some(all), Some(own)),
            Kind::Gather => (Some(own), at_root(all)),
            Kind::Scatter => (at_root(all), Some(own)),
            Kind::Allgather => (Some(own), Some(all)),
            Kind::Alltoall => (Some(all), Some(received.unwrap_or(all))),
        }
    }

    /// The input and the output of `rank`. In place, the smaller is the rank's block of the larger.
    pub fn extents(&self, rank: usize, size: usize) -> (Extent, Extent) {
        let (input, output) = self.lens(rank, size);
        let area = if self.in_place { Area::Output } else { Area::Input };
        let mut extents =
            (Extent::new(area, input.unwrap_or(0)), Extent::new(Area::Output, output.unwrap_or(0)));
        if self.in_place && input.is_some() && output.is_some() {
            match self.kind {
                Kind::Gather | Kind::Allgather => extents.0 = self.blocks(size).of(extents.1, rank),
                Kind::Scatter | Kind::ReduceScatter => {
                    extents.1 = self.blocks(size).of(extents.0, rank)
                }
                _ => {}
            }
        }
        extents
    }

    /// The same call with blocks of so many bytes.
    pub fn with_blocks(&self, lens: impl Iterator<Item = usize>) -> Self {
        let counts = Counts { blocks: lens.map(|len| len / self.unit).collect(), received: None };
        Self { counts: Some(Arc::new(counts)), ..self.clone() }
    }

    pub fn blocks(&self, size: usize) -> Blocks {
        match &self.counts {
            None => Blocks::new((0..size).map(|_| self.len)),
            Some(counts) => Blocks::new(counts.blocks.iter().map(|count| count * self.unit)),
        }
    }
}

/// A buffer's division into consecutive blocks.
#[derive(Clone, Debug)]
pub(crate) struct Blocks {
    /// Each block's start, and then the end of the last.
    edges: Vec<usize>,
}

impl Blocks {
    pub fn new(lens: impl Iterator<Item = usize>) -> Self {
        let mut edges = vec![0];
        lens.for_each(|len| edges.push(edges[edges.len() - 1] + len));
        Self { edges }
    }

    /// `len` bytes in `count` blocks that differ by at most an element.
    pub fn even(len: usize, unit: usize, count: usize) -> Self {
        let (share, extra) = (len / unit / count, len / unit % count);
        Self::new((0..count).map(|index| (share + usize::from(index < extra)) * unit))
    }

    /// The same blocks, starting from the `first`.
    pub fn rotated(&self, first: usize) -> Self {
        let count = self.edges.len() - 1;
        Self::new((0..count).map(|index| self.len((first + index) % count)))
    }

    pub fn len(&self, index: usize) -> usize {
        self.edges[index + 1] - self.edges[index]
    }

    pub fn largest(&self) -> usize {
        self.edges.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap_or(0)
    }

    pub fn smallest(&self) -> usize {
        self.edges.windows(2).map(|pair| pair[1] - pair[0]).min().unwrap_or(0)
    }

    pub fn total(&self) -> usize {
        self.start(usize::MAX)
    }

    /// Where a block starts. Those past the last are empty.
    pub fn start(&self, index: usize) -> usize {
        self.edges[index.min(self.edges.len() - 1)]
    }

    pub fn of(&self, whole: Extent, index: usize) -> Extent {
        self.run(whole, index, index + 1)
    }

    /// The blocks from `first` up to `end`.
    pub fn run(&self, whole: Extent, first: usize, end: usize) -> Extent {
        whole.part(self.start(first)..self.start(end))
    }
}
