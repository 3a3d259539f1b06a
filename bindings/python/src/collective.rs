//! A collective operation as a value, and how it meets the types of its arrays.

use farside::{ErrorKind, Op};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

use crate::buffer::Export;
use crate::error::{Result, exception};
use crate::format::{Item, NAMES};

/// What a team is to do: a description for `Team.run` and `Team.start`.
///
/// Arrays hold one block a rank, in rank order. Counts are in items of the arrays.
#[pyclass(frozen, module = "farside")]
pub struct Collective {
    kind: Kind,
    /// What the arrays hold, whatever they say.
    item: Option<Item>,
}

#[derive(Clone, Debug)]
enum Kind {
    Barrier,
    Broadcast(usize),
    Reduce(Op, usize),
    Allreduce(Op),
    ReduceScatter(Op),
    Scan(Op),
    ExclusiveScan(Op),
    Gather(usize),
    Scatter(usize),
    Allgather,
    Alltoall,
    Gatherv(Vec<usize>, usize),
    Scatterv(Vec<usize>, usize),
    Allgatherv(Vec<usize>),
    Alltoallv(Vec<usize>, Vec<usize>),
}

/// The values of `farside.Op`.
const OPS: [(&str, Op); 11] = [
    ("sum", Op::Sum),
    ("product", Op::Product),
    ("min", Op::Min),
    ("max", Op::Max),
    ("average", Op::Average),
    ("bit_and", Op::BitAnd),
    ("bit_or", Op::BitOr),
    ("bit_xor", Op::BitXor),
    ("and", Op::And),
    ("or", Op::Or),
    ("xor", Op::Xor),
];

fn look_up<T: Copy>(table: &[(&str, T)], what: &str, name: &str) -> Result<T> {
    table.iter().find(|(known, _)| *known == name).map(|(_, value)| *value).ok_or_else(|| {
        let names: Vec<_> = table.iter().map(|(name, _)| *name).collect();
        let text = format!("{name:?} is not {what} (use one of {})", names.join(", "));
        exception(ErrorKind::InvalidInput, text)
    })
}

fn operator(name: &str) -> Result<Op> {
    look_up(&OPS, "an operator", name)
}

#[pymethods]
impl Collective {
    /// Ends on no rank before all have begun it. It takes no arrays, and flushes no puts.
    #[staticmethod]
    pub fn barrier() -> Self {
        Kind::Barrier.into()
    }

    /// Copies the root's input to every rank's output.
    #[staticmethod]
    pub fn broadcast(root: usize) -> Self {
        Kind::Broadcast(root).into()
    }

    /// Combines all ranks' inputs, item by item, into the root's output.
    #[staticmethod]
    pub fn reduce(op: &str, root: usize) -> Result<Self> {
        Ok(Kind::Reduce(operator(op)?, root).into())
    }

    /// Combines all ranks' inputs, item by item, into every rank's output.
    #[staticmethod]
    pub fn allreduce(op: &str) -> Result<Self> {
        Ok(Kind::Allreduce(operator(op)?).into())
    }

    /// Combines all ranks' inputs, and gives each rank its block of the result.
    #[staticmethod]
    pub fn reduce_scatter(op: &str) -> Result<Self> {
        Ok(Kind::ReduceScatter(operator(op)?).into())
    }

    /// Combines the inputs of the ranks up to and including this one into its output.
    #[staticmethod]
    fn scan(op: &str) -> Result<Self> {
        Ok(Kind::Scan(operator(op)?).into())
    }

    /// Combines the inputs of the ranks before this one into its output. Rank 0's stays as it is.
    #[staticmethod]
    fn exclusive_scan(op: &str) -> Result<Self> {
        Ok(Kind::ExclusiveScan(operator(op)?).into())
    }

    /// Makes each rank's input its block of the root's output.
    #[staticmethod]
    pub fn gather(root: usize) -> Self {
        Kind::Gather(root).into()
    }

    /// Gives each rank its block of the root's input.
    #[staticmethod]
    pub fn scatter(root: usize) -> Self {
        Kind::Scatter(root).into()
    }

    /// Makes each rank's input its block of every rank's output.
    #[staticmethod]
    pub fn allgather() -> Self {
        Kind::Allgather.into()
    }

    /// Makes block `j` of rank `i`'s input block `i` of rank `j`'s output.
    #[staticmethod]
    pub fn alltoall() -> Self {
        Kind::Alltoall.into()
    }

    /// A gather in which rank `i` has `counts[i]` items. Every rank gives the same counts.
    #[staticmethod]
    fn gatherv(counts: Vec<usize>, root: usize) -> Self {
        Kind::Gatherv(counts, root).into()
    }

    /// A scatter in which rank `i` gets `counts[i]` items. Every rank gives the same counts.
    #[staticmethod]
    fn scatterv(counts: Vec<usize>, root: usize) -> Self {
        Kind::Scatterv(counts, root).into()
    }

    /// An allgather in which rank `i` has `counts[i]` items. Every rank gives the same counts.
    #[staticmethod]
    fn allgatherv(counts: Vec<usize>) -> Self {
        Kind::Allgatherv(counts).into()
    }

    /// An alltoall in which this rank sends `sent[i]` items to rank `i`, and gets `received[i]` from it.
    #[staticmethod]
    fn alltoallv(sent: Vec<usize>, received: Vec<usize>) -> Self {
        Kind::Alltoallv(sent, received).into()
    }

    /// The same collective on items of the named type, such as `"bfloat16"`, whatever the arrays say that they hold.
    fn elements(&self, dtype: &str) -> Result<Self> {
        Ok(Self { kind: self.kind.clone(), item: Some(look_up(&NAMES, "an element type", dtype)?) })
    }

    fn __repr__(&self) -> String {
        format!("<Collective {:?}>", self.kind)
    }
}

impl From<Kind> for Collective {
    fn from(kind: Kind) -> Self {
        Self { kind, item: None }
    }
}

impl Collective {
    /// The library's description, for the items of these arrays.
    pub fn resolve(&self, arrays: [Option<&Export>; 2]) -> PyResult<farside::Collective<u8>> {
        type Bytes = farside::Collective<u8>;
        let item = self.item.map_or_else(|| common_item(arrays), Ok)?;
        let (element, parts) = item.parts();
        let scale = |counts: &[usize]| -> Vec<_> {
            counts.iter().map(|count| count.saturating_mul(parts)).collect()
        };
        let collective = match &self.kind {
            Kind::Barrier => Bytes::barrier(),
            Kind::Broadcast(root) => Bytes::broadcast(*root),
            Kind::Reduce(op, root) => Bytes::reduce(for_item(*op, item)?, *root),
            Kind::Allreduce(op) => Bytes::allreduce(for_item(*op, item)?),
            Kind::ReduceScatter(op) => Bytes::reduce_scatter(for_item(*op, item)?),
            Kind::Scan(op) => Bytes::scan(for_item(*op, item)?),
            Kind::ExclusiveScan(op) => Bytes::exclusive_scan(for_item(*op, item)?),
            Kind::Gather(root) => Bytes::gather(*root),
            Kind::Scatter(root) => Bytes::scatter(*root),
            Kind::Allgather => Bytes::allgather(),
            Kind::Alltoall => Bytes::alltoall(),
            Kind::Gatherv(counts, root) => Bytes::gatherv(&scale(counts), *root),
            Kind::Scatterv(counts, root) => Bytes::scatterv(&scale(counts), *root),
            Kind::Allgatherv(counts) => Bytes::allgatherv(&scale(counts)),
            Kind::Alltoallv(sent, received) => Bytes::alltoallv(&scale(sent), &scale(received)),
        };
        Ok(collective.elements(element))
    }
}

fn common_item(arrays: [Option<&Export>; 2]) -> PyResult<Item> {
    match arrays.map(|array| array.map(|array| Item::of(array.format(), array.item_size()))) {
        [Some(input), Some(output)] if input != output => Err(PyTypeError::new_err(format!(
            "the input holds {} and the output holds {} (give both the same dtype)",
            input.name(),
            output.name()
        ))),
        [input, output] => Ok(input.or(output).unwrap_or(Item::Opaque(1))),
    }
}

/// The operator on an item's parts that does `op` to the item.
fn for_item(op: Op, item: Item) -> PyResult<Op> {
    let remedy = match (item, op) {
        (Item::Number(_), _) | (Item::Complex(_), Op::Sum | Op::Average) => return Ok(op),
        (Item::Bool, Op::And | Op::BitAnd | Op::Min | Op::Product) => return Ok(Op::BitAnd),
        (Item::Bool, Op::Or | Op::BitOr | Op::Max | Op::Sum) => return Ok(Op::BitOr),
        (Item::Bool, Op::Xor | Op::BitXor) => return Ok(Op::BitXor),
        (Item::Complex(_), _) => "complex numbers have only a sum and an average",
        _ => "convert the array to an integer or float dtype in native byte order",
    };
    Err(PyTypeError::new_err(format!("cannot reduce {} with {op:?} ({remedy})", item.name())))
}
