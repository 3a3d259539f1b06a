//! The shape of a call: all that its schedule depends on, apart from where the ranks are.

use std::fmt;
use std::sync::Arc;

use super::schedule::{Area, Extent};
use crate::config::algorithms::Kind;

/// The element counts of a variable-count form, one a rank.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Counts {
    pub blocks: Vec<usize>,
    /// For alltoallv, whose `blocks` are those sent.
    pub received: OptionalList,
}

impl Counts {
    /// For a call whose output has a block from each rank.
    #[inline]
    pub fn of_output(&self) -> &[usize] {
        self.received.get().unwrap_or(&self.blocks)
    }

    /// Those that all ranks must give alike.
    #[inline]
    pub fn common(&self) -> &[usize] {
        if self.received.get().is_some() { &[] } else { &self.blocks }
    }
}

/// The element at which each rank's block starts. No other rank knows them, so they change no message or slot.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Displacements {
    pub input: OptionalList,
    pub output: OptionalList,
}

/// It keeps its memory while there is no list.
#[derive(Default, PartialEq, Eq)]
pub(crate) struct OptionalList {
    is_given: bool,
    list: Vec<usize>,
}

impl OptionalList {
    #[inline]
    pub fn get(&self) -> Option<&[usize]> {
        self.is_given.then_some(&self.list)
    }

    pub fn assign(&mut self, list: Option<&[usize]>) {
        self.is_given = list.is_some();
        list.unwrap_or_default().clone_into(&mut self.list);
    }
}

impl fmt::Debug for OptionalList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.get().fmt(f)
    }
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
    pub displacements: Option<Arc<Displacements>>,
    pub in_place: bool,
    pub average: bool,
}

impl Shape {
    /// The bytes of input and of output that `rank` uses, or `None` for a side that it does not have.
    /// They saturate, and so match no real buffer if the counts are absurd.
    pub fn lens(&self, rank: usize, size: usize) -> (Option<usize>, Option<usize>) {
        let bytes = |counts: &[usize], starts: Option<&[usize]>| {
            let end = match starts {
                None => counts.iter().fold(0, |sum: usize, count| sum.saturating_add(*count)),
                Some(starts) => {
                    let blocks = counts.iter().zip(starts).filter(|(count, _)| **count > 0);
                    blocks.map(|(count, start)| start.saturating_add(*count)).max().unwrap_or(0)
                }
            };
            end.saturating_mul(self.unit)
        };
        let (own, all, received) = match &self.counts {
            None => (self.len, self.len.saturating_mul(size), None),
            Some(counts) => (
                bytes(&counts.blocks[rank..=rank], None),
                bytes(&counts.blocks, self.starts()),
                counts.received.get().map(|received| bytes(received, self.output_starts())),
            ),
        };
        let at_root = |len| (rank == self.root).then_some(len);
        match self.kind {
            Kind::Barrier => (None, None),
            Kind::Broadcast => (at_root(own), Some(own)),
            Kind::Reduce => (Some(own), at_root(own)),
            Kind::Allreduce | Kind::Scan => (Some(own), Some(own)),
            Kind::ExclusiveScan => (Some(own), (rank > 0).then_some(own)),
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
        let counts =
            Counts { blocks: lens.map(|len| len / self.unit).collect(), ..Counts::default() };
        Self { counts: Some(Arc::new(counts)), ..self.clone() }
    }

    /// Of the buffer that has one for each rank. In an alltoall that is the input.
    pub fn blocks(&self, size: usize) -> Blocks {
        self.blocks_of(self.counts.as_ref().map(|counts| &counts.blocks[..]), self.starts(), size)
    }

    pub fn output_blocks(&self, size: usize) -> Blocks {
        self.blocks_of(self.counts.as_deref().map(Counts::of_output), self.output_starts(), size)
    }

    fn blocks_of(&self, counts: Option<&[usize]>, starts: Option<&[usize]>, size: usize) -> Blocks {
        let Some(counts) = counts else { return Blocks::new((0..size).map(|_| self.len)) };
        let start =
            |(start, count): (&usize, &usize)| if *count > 0 { start * self.unit } else { 0 };
        Blocks {
            displaced: starts.map(|starts| starts.iter().zip(counts).map(start).collect()),
            ..Blocks::new(counts.iter().map(|count| count * self.unit))
        }
    }

    /// The displacements of [`Self::blocks`].
    fn starts(&self) -> Option<&[usize]> {
        match self.kind {
            Kind::Scatter | Kind::Alltoall => self.displacements.as_ref()?.input.get(),
            _ => self.output_starts(),
        }
    }

    fn output_starts(&self) -> Option<&[usize]> {
        self.displacements.as_ref()?.output.get()
    }
}

/// A buffer's division into blocks.
#[derive(Clone, Debug)]
pub(crate) struct Blocks {
    /// Each block's start, and then the end of the last.
    edges: Vec<usize>,
    /// Where they start instead, if they are not consecutive. Only [`Self::of`] heeds it.
    displaced: Option<Vec<usize>>,
}

impl Blocks {
    pub fn new(lens: impl Iterator<Item = usize>) -> Self {
        let mut edges = vec![0];
        lens.for_each(|len| edges.push(edges[edges.len() - 1] + len));
        Self { edges, displaced: None }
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
        match &self.displaced {
            Some(starts) => whole.part(starts[index]..starts[index] + self.len(index)),
            None => self.run(whole, index, index + 1),
        }
    }

    /// The blocks from `first` up to `end`.
    pub fn run(&self, whole: Extent, first: usize, end: usize) -> Extent {
        assert!(self.displaced.is_none(), "displaced blocks are packed before they move in runs");
        whole.part(self.start(first)..self.start(end))
    }
}
