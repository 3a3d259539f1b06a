//! Collectives, timed on the slowest rank.

use farside::{Op, Team};

use super::buffer::Heap;
use super::options::{Options, Test};
use super::pattern::{byte, check, expect, fill};
use super::timing::{Timing, timed};
use crate::failure::Result;

pub fn measure(team: &Team, test: Test, len: usize, options: &Options) -> Result<Timing> {
    let (rank, size, verify) = (team.rank(), team.size(), options.verify);
    let bytes = |blocks: usize| Heap::filled(0x3c_u8, len.saturating_mul(blocks), options.misalign);
    // Names the block that one rank has for another in a round.
    let name = |round: u64, from: usize, to: usize| {
        (round * size as u64 + from as u64) * size as u64 + to as u64
    };
    let check_blocks = |output: &[u8], round, to| {
        (0..size).try_for_each(|from| check(&output[from * len..][..len], name(round, from, to)))
    };
    match test {
        Test::Allreduce => {
            let floats = || Heap::filled(0.01, len / size_of::<f32>(), options.misalign);
            let (mut input, mut output) = (floats()?, floats()?);
            // Small whole numbers add up exactly in any order.
            let term = |round, rank, index| f32::from(byte(name(round, rank, 0), index));
            time(team, options.seconds, |round| {
                if verify {
                    input
                        .iter_mut()
                        .enumerate()
                        .for_each(|(index, value)| *value = term(round, rank, index));
                }
                team.allreduce_into(&input, &mut output, Op::Sum)?;
                if verify {
                    expect(&output, |index| (0..size).map(|rank| term(round, rank, index)).sum())
                } else {
                    Ok(())
                }
            })
        }
        Test::Broadcast => {
            let (mut data, mut root) = (bytes(1)?, 0);
            time(team, options.seconds, |round| {
                root = if root + 1 == size { 0 } else { root + 1 };
                (verify && rank == root).then(|| fill(&mut data, round));
                team.broadcast(&mut data, root)?;
                if verify { check(&data, round) } else { Ok(()) }
            })
        }
        Test::Allgather => {
            let (mut input, mut output) = (bytes(1)?, bytes(size)?);
            time(team, options.seconds, |round| {
                verify.then(|| fill(&mut input, name(round, rank, 0)));
                team.allgather(&input, &mut output)?;
                if verify { check_blocks(&output, round, 0) } else { Ok(()) }
            })
        }
        Test::Alltoall => {
            let (mut input, mut output) = (bytes(size)?, bytes(size)?);
            time(team, options.seconds, |round| {
                if verify {
                    (0..size)
                        .for_each(|to| fill(&mut input[to * len..][..len], name(round, rank, to)));
                }
                team.alltoall(&input, &mut output)?;
                if verify { check_blocks(&output, round, rank) } else { Ok(()) }
            })
        }
        _ => time(team, options.seconds, |_| Ok(team.barrier()?)),
    }
}

/// The mean time of `call` on the slowest rank.
pub fn time(team: &Team, seconds: f64, mut call: impl FnMut(u64) -> Result) -> Result<Timing> {
    let mut next = 0;
    Timing::of(seconds, |count| {
        next += count;
        team.barrier()?;
        let mut elapsed = [timed(|| (next - count..next).try_for_each(&mut call))?];
        team.allreduce(&mut elapsed, Op::Max)?;
        Ok(elapsed[0])
    })
}
