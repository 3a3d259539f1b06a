//! A collective operation as a value.

use std::fmt;
use std::marker::PhantomData;

use super::call::Recipe;
use super::element::ElementType;
use super::operator::Operator;
use super::operator::sealed::Reducer;
use super::recycle;
use super::signature::Purpose;
use crate::config::algorithms::Kind;
use crate::memory::local::Plain;
use crate::memory::located::Located;

/// What a team is to do with elements of type `T`: a description for [`Team::run`](crate::Team::run),
/// [`Team::start`](crate::Team::start) and [`Team::plan`](crate::Team::plan).
///
/// Buffers hold one block a rank, in rank order and without gaps, unless displacements are given. A buffer that a rank has no use
/// for, such as a gather's output off the root, is ignored and may be empty. In place, the one buffer
/// is the larger of the two, and the smaller is the rank's own block inside it.
///
/// ```
/// use farside::{Collective, Op, Team};
///
/// let team = Team::from_env()?;
/// let pending = team.start_in_place(&Collective::allreduce(Op::Sum), vec![1u32; 1000]);
/// assert_eq!(pending.wait()?[0] as usize, team.size());
/// # Ok::<(), farside::Error>(())
/// ```
pub struct Collective<T> {
    pub(crate) recipe: Recipe,
    elements: PhantomData<fn(T)>,
}

impl<T: Plain> Collective<T> {
    #[inline(always)]
    fn new(kind: Kind, root: usize, reducer: Reducer) -> Self {
        let (element, unit) = (ElementType::of::<T>(), size_of::<T>());
        Self {
            recipe: Recipe {
                kind,
                root,
                element,
                unit,
                reducer,
                counts: None,
                displacements: None,
                purpose: None,
            },
            elements: PhantomData,
        }
    }

    #[inline(always)]
    fn varied(mut self, blocks: &[usize], received: Option<&[usize]>) -> Self {
        self.recipe.counts = Some(recycle::counts(blocks, received));
        self
    }

    pub(crate) fn part_of(mut self, purpose: Purpose) -> Self {
        self.recipe.purpose = Some(purpose);
        self
    }

    /// Copies the root's input to every rank's output.
    #[inline(always)]
    pub fn broadcast(root: usize) -> Self {
        Self::new(Kind::Broadcast, root, Reducer::None)
    }

    /// Combines all ranks' inputs, element by element, into the root's output.
    #[inline(always)]
    pub fn reduce(op: impl Operator<T>, root: usize) -> Self {
        Self::new(Kind::Reduce, root, op.reducer())
    }

    /// Combines all ranks' inputs, element by element, into every rank's output.
    #[inline(always)]
    pub fn allreduce(op: impl Operator<T>) -> Self {
        Self::new(Kind::Allreduce, 0, op.reducer())
    }

    /// Combines all ranks' inputs, and gives each rank its block of the result.
    #[inline(always)]
    pub fn reduce_scatter(op: impl Operator<T>) -> Self {
        Self::new(Kind::ReduceScatter, 0, op.reducer())
    }

    /// Combines the inputs of ranks 0 to `i`, element by element, into rank `i`'s output.
    #[inline(always)]
    pub fn scan(op: impl Operator<T>) -> Self {
        Self::new(Kind::Scan, 0, op.reducer())
    }

    /// Combines the inputs of the ranks before `i` into rank `i`'s output. Rank 0's output is ignored.
    #[inline(always)]
    pub fn exclusive_scan(op: impl Operator<T>) -> Self {
        Self::new(Kind::ExclusiveScan, 0, op.reducer())
    }

    /// Makes each rank's input its block of the root's output.
    #[inline(always)]
    pub fn gather(root: usize) -> Self {
        Self::new(Kind::Gather, root, Reducer::None)
    }

    /// Gives each rank its block of the root's input.
    #[inline(always)]
    pub fn scatter(root: usize) -> Self {
        Self::new(Kind::Scatter, root, Reducer::None)
    }

    /// Makes each rank's input its block of every rank's output.
    #[inline(always)]
    pub fn allgather() -> Self {
        Self::new(Kind::Allgather, 0, Reducer::None)
    }

    /// Makes block `j` of rank `i`'s input block `i` of rank `j`'s output.
    #[inline(always)]
    pub fn alltoall() -> Self {
        Self::new(Kind::Alltoall, 0, Reducer::None)
    }

    /// A gather in which rank `i` has `counts[i]` elements. Every rank gives the same counts.
    #[inline(always)]
    pub fn gatherv(counts: &[usize], root: usize) -> Self {
        Self::gather(root).varied(counts, None)
    }

    /// A scatter in which rank `i` gets `counts[i]` elements. Every rank gives the same counts.
    #[inline(always)]
    pub fn scatterv(counts: &[usize], root: usize) -> Self {
        Self::scatter(root).varied(counts, None)
    }

    /// An allgather in which rank `i` has `counts[i]` elements. Every rank gives the same counts.
    #[inline(always)]
    pub fn allgatherv(counts: &[usize]) -> Self {
        Self::allgather().varied(counts, None)
    }

    /// An alltoall in which this rank sends `sent[i]` elements to rank `i`, and gets `received[i]` from it.
    #[inline(always)]
    pub fn alltoallv(sent: &[usize], received: &[usize]) -> Self {
        Self::alltoall().varied(sent, Some(received))
    }

    /// Has the block for rank `i` start at element `displacements[i]` of the input of a `scatterv` or an
    /// `alltoallv`. Blocks may overlap, and the input may be longer than they need.
    ///
    /// Displacements are each rank's own, and are ignored for an empty block and off the root.
    #[must_use]
    pub fn input_displacements(mut self, displacements: &[usize]) -> Self {
        let output = self.recipe.displacements.as_ref().and_then(|given| given.output.get());
        self.recipe.displacements = Some(recycle::displacements(Some(displacements), output));
        self
    }

    /// The same for the block from rank `i`, in the output of a `gatherv`, an `allgatherv` or an
    /// `alltoallv`. These blocks must not overlap. What lies between them stays as it is.
    #[must_use]
    pub fn output_displacements(mut self, displacements: &[usize]) -> Self {
        let input = self.recipe.displacements.as_ref().and_then(|given| given.input.get());
        self.recipe.displacements = Some(recycle::displacements(input, Some(displacements)));
        self
    }
}

impl Collective<u8> {
    /// Ends on no rank before all have begun it. It takes no buffers, and flushes no puts.
    #[inline(always)]
    pub fn barrier() -> Self {
        Self::new(Kind::Barrier, 0, Reducer::None)
    }

    /// Treats the bytes as elements of a type chosen at run time. Counts are in those elements, and
    /// the buffers need no alignment. A user's function over bytes still sees bytes.
    #[must_use]
    pub fn elements(mut self, element: ElementType) -> Self {
        if self.recipe.kind != Kind::Barrier {
            (self.recipe.element, self.recipe.unit) = (Some(element), element.size());
            if let Reducer::Located(op, _) = self.recipe.reducer {
                self.recipe.reducer = Reducer::BuiltIn(op);
            }
        }
        self
    }

    /// As [`Self::elements`], for [`Located`] numbers of that type.
    #[must_use]
    pub fn located_elements(mut self, element: ElementType) -> Self {
        if self.recipe.kind != Kind::Barrier {
            (self.recipe.element, self.recipe.unit) = (None, size_of::<Located<u8>>());
            if let Some(op) = self.recipe.op() {
                self.recipe.reducer = Reducer::Located(op, element);
            }
        }
        self
    }
}

impl<T> Clone for Collective<T> {
    fn clone(&self) -> Self {
        Self { recipe: self.recipe.clone(), elements: PhantomData }
    }
}

impl<T> fmt::Debug for Collective<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Collective").field(&self.recipe).finish()
    }
}
