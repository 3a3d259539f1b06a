//! Checks a collective against the buffers that it was given.

use std::sync::Arc;

use super::element::ElementType;
use super::operator::Op;
use super::operator::sealed::Reducer;
use super::shape::{Counts, Displacements, Shape};
use super::signature::{Purpose, Signature};
use crate::config::algorithms::Kind;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::shared::{Span, SpanMut};

/// A `Collective` without its type.
#[derive(Clone, Debug)]
pub(crate) struct Recipe {
    pub kind: Kind,
    pub root: usize,
    pub element: Option<ElementType>,
    pub unit: usize,
    pub reducer: Reducer,
    pub counts: Option<Arc<Counts>>,
    pub displacements: Option<Arc<Displacements>>,
    pub purpose: Option<Purpose>,
}

/// A call's memory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Buffers<'a> {
    /// The same as `output` in place.
    pub input: Span<'a>,
    pub output: SpanMut<'a>,
    pub in_place: bool,
}

impl<'a> Buffers<'a> {
    #[inline(always)]
    pub fn apart(input: Span<'a>, output: SpanMut<'a>) -> Self {
        Self { input, output, in_place: false }
    }

    #[inline(always)]
    pub fn in_place(data: SpanMut<'a>) -> Self {
        Self { input: data.readable(), output: data, in_place: true }
    }

    /// Whether they overlap though they are meant to lie apart, as two ranges of a region can.
    #[inline(always)]
    pub fn clash(&self) -> bool {
        let (from, to) = (self.input.start().addr().get(), self.output.start().addr().get());
        !self.in_place && from.max(to) < (from + self.input.len()).min(to + self.output.len())
    }
}

impl Recipe {
    #[inline(always)]
    pub fn op(&self) -> Option<Op> {
        match self.reducer {
            Reducer::BuiltIn(op) | Reducer::Located(op, _) => Some(op),
            _ => None,
        }
    }

    /// Without the counts of a variable-count form.
    #[inline(always)]
    pub fn signature_for(&self, len: usize) -> Signature {
        Signature::new(self.kind, self.op(), self.element, self.unit, self.root, len)
            .with_purpose(self.purpose)
    }

    pub fn signature(&self, shape: &Shape) -> Signature {
        let signature = self.signature_for(shape.len);
        self.counts.as_ref().map_or(signature, |counts| signature.with_counts(counts.common()))
    }

    /// A shape whose extents lie inside `buffers`.
    pub fn shape(&self, buffers: &Buffers, rank: usize, size: usize) -> Result<Shape> {
        self.fit(buffers, rank, size).map_err(|why| {
            let name =
                format!("{}{}", self.kind.name(), if self.counts.is_some() { "v" } else { "" });
            Error::new(
                ErrorKind::InvalidInput,
                format!("cannot {name} on rank {rank} of {size}: {why}"),
            )
        })
    }

    fn fit(&self, buffers: &Buffers, rank: usize, size: usize) -> Result<Shape, String> {
        self.check(rank, size)?;
        let (input, output, in_place) =
            (buffers.input.len(), buffers.output.len(), buffers.in_place);
        // The buffer that gives the length, and how many blocks it holds.
        let whole_in_place = in_place && (rank == self.root || !self.kind.has_root());
        let (bytes, blocks) = match self.kind {
            _ if self.counts.is_some() => (0, 1),
            Kind::Barrier => (0, 1),
            Kind::Broadcast => (output, 1),
            Kind::Reduce | Kind::Allreduce | Kind::Scan | Kind::ExclusiveScan => (input, 1),
            Kind::Alltoall => (input, size),
            _ if whole_in_place => (output, size),
            Kind::Gather | Kind::Allgather => (input, 1),
            Kind::Scatter | Kind::ReduceScatter => (output, 1),
        };
        if !bytes.is_multiple_of(self.unit) {
            return Err(format!(
                "{bytes} bytes are not a whole number of {}-byte elements",
                self.unit
            ));
        }
        if blocks > 1 && !(bytes / self.unit).is_multiple_of(blocks) {
            return Err(format!(
                "{} elements do not make {blocks} equal blocks",
                bytes / self.unit
            ));
        }
        let shape = Shape {
            kind: self.kind,
            root: self.root,
            unit: self.unit,
            len: bytes / blocks,
            counts: self.counts.clone(),
            displacements: self.displacements_of(rank, size)?,
            in_place,
            average: self.op() == Some(Op::Average),
        };
        let (reads, writes) = shape.lens(rank, size);
        let (loose_input, loose_output) = (shape.displacements.as_deref())
            .map_or((false, false), |given| {
                (given.input.get().is_some(), given.output.get().is_some())
            });
        let needs = match in_place {
            true => [
                ("buffer", output, reads.max(writes), loose_input || loose_output),
                ("", 0, None, false),
            ],
            false => {
                [("input", input, reads, loose_input), ("output", output, writes, loose_output)]
            }
        };
        for (name, has, needs, may_be_longer) in needs {
            if let Some(needs) =
                needs.filter(|needs| has < *needs || has > *needs && !may_be_longer)
            {
                let (count, wanted) = (has / self.unit, needs / self.unit);
                return Err(format!(
                    "the {name} has {count} elements ({has} bytes), but must have {wanted}"
                ));
            }
        }
        let input = buffers.input.first(reads.unwrap_or(0));
        if (Buffers { input, output: buffers.output.first(writes.unwrap_or(0)), in_place }).clash()
        {
            return Err("the input and the output overlap (use the in-place form)".into());
        }
        Ok(shape)
    }

    /// Those that `rank` has a use for, once the counts are checked.
    fn displacements_of(
        &self,
        rank: usize,
        size: usize,
    ) -> Result<Option<Arc<Displacements>>, String> {
        let Some(given) = &self.displacements else { return Ok(None) };
        let counts = self.counts.as_deref();
        let sent = counts.filter(|_| matches!(self.kind, Kind::Scatter | Kind::Alltoall));
        let received = counts.filter(|_| self.kind != Kind::Scatter);
        let sides = [
            ("input", given.input.get(), sent.map(|counts| &counts.blocks[..])),
            ("output", given.output.get(), received.map(Counts::of_output)),
        ];
        let is_used = rank == self.root || !self.kind.has_root();
        for (name, starts, counts) in sides {
            let Some(starts) = starts else { continue };
            let counts = counts.ok_or_else(|| {
                format!("its {name} has no blocks with counts, and so takes no displacements")
            })?;
            if is_used && starts.len() != size {
                let len = starts.len();
                return Err(format!("there are {len} displacements, and each rank needs one"));
            } else if is_used && name == "output" {
                check_apart(starts, counts)?;
            }
        }
        Ok(is_used.then(|| given.clone()))
    }

    fn check(&self, rank: usize, size: usize) -> Result<(), String> {
        if self.root >= size {
            return Err(format!("the root is {}, but ranks go from 0 to {}", self.root, size - 1));
        }
        if self.unit == 0 {
            return Err("the element type has no bytes".into());
        }
        if let Some((op, element)) = self.op().zip(self.element)
            && element.is_float()
            && !op.takes_floats()
        {
            return Err(format!("{op:?} takes integers, not {element}"));
        }
        match self.reducer {
            Reducer::Located(op, _) if !matches!(op, Op::Min | Op::Max) => {
                return Err(format!("numbers with a location take Min or Max, not {op:?}"));
            }
            Reducer::BuiltIn(Op::Average) if self.kind.is_scan() => {
                return Err("a scan has no Average (divide its Sum)".into());
            }
            _ => {}
        }
        let Some(Counts { blocks, received }) = self.counts.as_deref() else {
            return Ok(());
        };
        let (blocks, received) = (&blocks[..], received.get());
        if let Some(counts) =
            received.into_iter().chain([blocks]).find(|counts| counts.len() != size)
        {
            return Err(format!("there are {} counts, and each rank needs one", counts.len()));
        }
        if blocks
            .iter()
            .try_fold(0, |sum: usize, count| sum.checked_add(count.checked_mul(self.unit)?))
            .is_none_or(|bytes| bytes > isize::MAX as usize / 4)
        {
            return Err("the counts add up to more than any memory holds".into());
        }
        match received {
            Some(received) if received[rank] != blocks[rank] => Err(format!(
                "the rank sends itself {} elements, but expects {} from itself",
                blocks[rank], received[rank]
            )),
            _ => Ok(()),
        }
    }
}

fn check_apart(starts: &[usize], counts: &[usize]) -> Result<(), String> {
    let mut ranks: Vec<_> = (0..starts.len()).filter(|rank| counts[*rank] > 0).collect();
    ranks.sort_unstable_by_key(|rank| starts[*rank]);
    match ranks.windows(2).find(|pair| starts[pair[1]] - starts[pair[0]] < counts[pair[0]]) {
        Some(pair) => Err(format!("the output's blocks {} and {} overlap", pair[0], pair[1])),
        None => Ok(()),
    }
}
