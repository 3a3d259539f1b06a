//! Collectives on borrowed slices, which return when this rank's part is done.

use super::Team;
use crate::collective::call::Buffers;
use crate::collective::description::Collective;
use crate::collective::lend::Handle;
use crate::collective::operator::Operator;
use crate::error::Result;
use crate::memory::local::Plain;
use crate::memory::local::sealed::{Read, Write};

impl Team {
    /// Runs any collective.
    #[inline(always)]
    pub fn run<T: Plain>(
        &self,
        collective: &Collective<T>,
        input: &[T],
        output: &mut [T],
    ) -> Result<()> {
        self.queue().run(&collective.recipe, Buffers::apart(input.span(), output.span_mut()))
    }

    /// Runs any collective, with one buffer for input and output.
    #[inline(always)]
    pub fn run_in_place<T: Plain>(&self, collective: &Collective<T>, data: &mut [T]) -> Result<()> {
        self.queue().run(&collective.recipe, Buffers::in_place(data.span_mut()))
    }

    /// Returns once every rank has called it. It flushes no puts.
    pub fn barrier(&self) -> Result<()> {
        self.run_in_place(&Collective::barrier(), &mut [])
    }

    /// Copies the root's `data` to every rank's.
    pub fn broadcast<T: Plain>(&self, data: &mut [T], root: usize) -> Result<()> {
        self.run_in_place(&Collective::broadcast(root), data)
    }

    /// Combines all ranks' `data`, element by element, into every rank's.
    pub fn allreduce<T: Plain>(&self, data: &mut [T], op: impl Operator<T>) -> Result<()> {
        self.run_in_place(&Collective::allreduce(op), data)
    }

    /// Combines all ranks' `input`, element by element, into every rank's `output`.
    pub fn allreduce_into<T: Plain>(
        &self,
        input: &[T],
        output: &mut [T],
        op: impl Operator<T>,
    ) -> Result<()> {
        self.run(&Collective::allreduce(op), input, output)
    }

    /// Combines all ranks' `data`, element by element, into the root's. The others' stays as it is.
    pub fn reduce<T: Plain>(
        &self,
        data: &mut [T],
        op: impl Operator<T>,
        root: usize,
    ) -> Result<()> {
        self.run_in_place(&Collective::reduce(op, root), data)
    }

    /// Combines all ranks' `input`, and gives each rank its block of the result.
    pub fn reduce_scatter<T: Plain>(
        &self,
        input: &[T],
        output: &mut [T],
        op: impl Operator<T>,
    ) -> Result<()> {
        self.run(&Collective::reduce_scatter(op), input, output)
    }

    /// Combines the `data` of the ranks up to and including this one, element by element, into this one's.
    pub fn scan<T: Plain>(&self, data: &mut [T], op: impl Operator<T>) -> Result<()> {
        self.run_in_place(&Collective::scan(op), data)
    }

    /// Combines the `input` of the ranks before this one into its `output`. Rank 0's `output` stays as it is.
    pub fn exclusive_scan<T: Plain>(
        &self,
        input: &[T],
        output: &mut [T],
        op: impl Operator<T>,
    ) -> Result<()> {
        self.run(&Collective::exclusive_scan(op), input, output)
    }

    /// Makes each rank's `input` its block of the root's `output`. The others' `output` is ignored.
    pub fn gather<T: Plain>(&self, input: &[T], output: &mut [T], root: usize) -> Result<()> {
        self.run(&Collective::gather(root), input, output)
    }

    /// Gives each rank its block of the root's `input`. The others' `input` is ignored.
    pub fn scatter<T: Plain>(&self, input: &[T], output: &mut [T], root: usize) -> Result<()> {
        self.run(&Collective::scatter(root), input, output)
    }

    /// Makes each rank's `input` its block of every rank's `output`.
    pub fn allgather<T: Plain>(&self, input: &[T], output: &mut [T]) -> Result<()> {
        self.run(&Collective::allgather(), input, output)
    }

    /// Makes block `j` of rank `i`'s `input` block `i` of rank `j`'s `output`.
    pub fn alltoall<T: Plain>(&self, input: &[T], output: &mut [T]) -> Result<()> {
        self.run(&Collective::alltoall(), input, output)
    }
}
