//! Which call of a team each call of MPI is.
//!
//! Data that is only moved goes as bytes, since the ranks may describe the same bytes by different
//! types.

use farside::{Collective, ElementType, Op, Team};

use crate::Result;
use crate::sys::{Buffer, Class, Datatype, transfer, update, zeros};

/// A collective with valid arguments. A buffer is `None` if it is `MPI_IN_PLACE`, or the root's
/// alone.
pub enum Call<'a> {
    Barrier,
    Broadcast { data: Buffer<'a>, root: usize },
    Reduce { how: Reduction, input: Option<Buffer<'a>>, output: Option<Buffer<'a>>, root: usize },
    Allreduce { how: Reduction, input: Option<Buffer<'a>>, output: Buffer<'a> },
    ReduceScatter { how: Reduction, input: Buffer<'a>, output: Buffer<'a> },
    Gather { own: Option<Buffer<'a>>, all: Option<Buffer<'a>>, root: usize, is_varied: bool },
    Scatter { all: Option<Buffer<'a>>, own: Option<Buffer<'a>>, root: usize, is_varied: bool },
    Allgather { own: Option<Buffer<'a>>, all: Buffer<'a>, is_varied: bool },
    Alltoall { input: Option<Buffer<'a>>, output: Buffer<'a>, is_varied: bool },
}

/// An operator and a type on which farside and the standard agree.
#[derive(Clone, Copy)]
pub struct Reduction(Op, ElementType);

impl Reduction {
    pub fn new(datatype: &Datatype, op: Op) -> Option<Self> {
        use {Class::*, ElementType::*};

        let class = datatype.class?;
        let is_defined = match op {
            Op::And | Op::Or | Op::Xor => matches!(class, Signed | Unsigned),
            Op::BitAnd | Op::BitOr | Op::BitXor => class != Float,
            _ => class != Byte,
        };
        let choices: &[_] = match class {
            Signed | FortranInteger => &[I32, I64, I8, I16],
            Unsigned | Byte => &[U32, U64, U8, U16],
            Float => &[F64, F32],
            Other => &[],
        };
        let element = choices.iter().find(|element| element.size() == datatype.size)?;
        is_defined.then_some(Self(op, *element))
    }
}

impl Call<'_> {
    /// False if a rank other than the root says `MPI_IN_PLACE`.
    pub fn has_data(&self) -> bool {
        !matches!(
            self,
            Self::Reduce { input: None, output: None, .. }
                | Self::Gather { own: None, all: None, .. }
                | Self::Scatter { own: None, all: None, .. }
        )
    }

    pub fn run(&self, team: &Team) -> Result {
        let rank = team.rank();
        match self {
            Self::Barrier => Ok(team.barrier()?),
            Self::Broadcast { data, root } => {
                update(data, rank != *root, |bytes| Ok(team.broadcast(bytes, *root)?))
            }
            Self::Reduce { how, input, output, root } => {
                let reduce = Collective::reduce(how.0, *root).elements(how.1);
                combine(team, &reduce, input.as_ref(), output.as_ref())
            }
            Self::Allreduce { how, input, output } => {
                let allreduce = Collective::allreduce(how.0).elements(how.1);
                combine(team, &allreduce, input.as_ref(), Some(output))
            }
            Self::ReduceScatter { how, input, output } => reduce_scatter(team, *how, input, output),
            Self::Gather { own, all, root, is_varied } => {
                let block = all.as_ref().map(|all| all.block(rank));
                let own = own.as_ref().or(block.as_ref());
                let gather = match is_varied {
                    true => Collective::alltoallv(&only(team, *root, own), &lens(team, all)),
                    false => Collective::gather(*root),
                };
                apart(team, &gather, own, all.as_ref())
            }
            Self::Scatter { all, own, root, is_varied } => {
                let block = all.as_ref().filter(|_| own.is_none()).map(|all| all.block(rank));
                let scatter = match is_varied {
                    true => {
                        let received = only(team, *root, own.as_ref().or(block.as_ref()));
                        Collective::alltoallv(&lens(team, all), &received)
                    }
                    false => Collective::scatter(*root),
                };
                match block {
                    None => apart(team, &scatter, all.as_ref(), own.as_ref()),
                    // The root's block stays where it is, in a buffer that may be read-only.
                    Some(block) => transfer(all.as_ref(), None, |input, _| {
                        Ok(team.run(&scatter, input, &mut zeros(block.len())?)?)
                    }),
                }
            }
            Self::Allgather { own, all, is_varied } => {
                let allgather = match is_varied {
                    true => Collective::allgatherv(&all.lens()),
                    false => Collective::allgather(),
                };
                combine(team, &allgather, own.as_ref(), Some(all))
            }
            Self::Alltoall { input, output, is_varied } => {
                let input = input.as_ref().unwrap_or(output);
                let alltoall = match is_varied {
                    true => Collective::alltoallv(&input.lens(), &output.lens()),
                    false => Collective::alltoall(),
                };
                apart(team, &alltoall, Some(input), Some(output))
            }
        }
    }
}

fn apart(
    team: &Team,
    collective: &Collective<u8>,
    input: Option<&Buffer>,
    output: Option<&Buffer>,
) -> Result {
    transfer(input, output, |input, output| Ok(team.run(collective, input, output)?))
}

/// In place if there is no input.
fn combine(
    team: &Team,
    collective: &Collective<u8>,
    input: Option<&Buffer>,
    output: Option<&Buffer>,
) -> Result {
    match (input, output) {
        (None, Some(data)) => update(data, true, |bytes| Ok(team.run_in_place(collective, bytes)?)),
        _ => apart(team, collective, input, output),
    }
}

fn reduce_scatter(team: &Team, how: Reduction, input: &Buffer, output: &Buffer) -> Result {
    let lens = input.lens();
    if lens.iter().all(|len| *len == lens[0]) {
        let even = Collective::reduce_scatter(how.0).elements(how.1);
        return apart(team, &even, Some(input), Some(output));
    }
    transfer(Some(input), Some(output), |input, output| {
        let (mut all, start) = (zeros(input.len())?, lens[..team.rank()].iter().sum());
        team.run(&Collective::allreduce(how.0).elements(how.1), input, &mut all)?;
        output.copy_from_slice(&all[start..][..output.len()]);
        Ok(())
    })
}

/// The counts of a rank that exchanges `own` with the root alone. Only the root knows all counts of a
/// gatherv or scatterv, which makes it an alltoallv.
fn only(team: &Team, root: usize, own: Option<&Buffer>) -> Vec<usize> {
    let mut lens = vec![0; team.size()];
    lens[root] = own.map_or(0, Buffer::len);
    lens
}

fn lens(team: &Team, all: &Option<Buffer>) -> Vec<usize> {
    all.as_ref().map_or_else(|| vec![0; team.size()], Buffer::lens)
}
