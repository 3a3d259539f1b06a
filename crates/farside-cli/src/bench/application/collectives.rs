//! Patterns of collectives. The root moves on by one rank in each round.

use std::mem::take;

use farside::{Collective, Op};

use super::Application;
use super::data::{buffer, check, element, fill, read, write};
use crate::bench::options::Test;
use crate::bench::pattern::expect;
use crate::bench::timing::Timing;
use crate::failure::Result;

/// Which blocks a collective moves.
#[derive(Clone, Copy, Default)]
struct Flow {
    /// The root alone has an input.
    from_root: bool,
    /// The root alone has an output.
    to_root: bool,
    /// An input has a block for each rank, and not one for all.
    is_personal: bool,
    /// An output is the sum of the blocks, and not all of them.
    is_summed: bool,
    /// Blocks have a half, the whole or one and a half of the row's size.
    is_varying: bool,
    /// The root's input is its output too, which it need not read.
    is_broadcast: bool,
}

impl Flow {
    fn of(test: Test) -> Self {
        use Test::*;
        Self {
            from_root: matches!(test, TouchedBroadcast | Scatter),
            to_root: matches!(test, Reduce | Gather),
            is_personal: matches!(
                test,
                Scatter | ReduceScatter | TouchedAlltoall | StartedAlltoall | Alltoallv
            ),
            is_summed: matches!(test, TouchedAllreduce | StartedAllreduce | Reduce | ReduceScatter),
            is_varying: matches!(test, Allgatherv | Alltoallv),
            is_broadcast: test == TouchedBroadcast,
        }
    }

    /// The block of an input that goes to `rank`.
    fn block_for(self, rank: usize) -> usize {
        if self.is_personal { rank } else { 0 }
    }

    /// The elements in the block `block` of the rank `from`.
    fn count(self, count: usize, from: usize, block: usize) -> usize {
        if self.is_varying { (count * (1 + (from + 2 * block) % 3)).div_ceil(2) } else { count }
    }
}

impl Application<'_> {
    pub(super) fn collective(&self, test: Test) -> Result<Timing> {
        let (team, flow) = (self.team, Flow::of(test));
        let (rank, size) = (team.rank(), team.size());
        let inputs = if flow.is_personal { size } else { 1 };
        let outputs = if flow.is_summed || flow.from_root { 1 } else { size };
        let sent = Vec::from_iter((0..inputs).map(|block| flow.count(self.count, rank, block)));
        let received = Vec::from_iter(
            (0..outputs).map(|from| flow.count(self.count, from, flow.block_for(rank))),
        );
        let blocks = Blocks { application: self, flow, sent: &sent, received: &received };
        let prepared = |collective: Collective<f32>| {
            blocks.time(|input, output, _| team.run(&collective, input, output))
        };
        let started = |collective: Collective<f32>| {
            blocks.time(|input, output, _| {
                (*input, *output) = team.start(&collective, take(input), take(output)).wait()?;
                Ok(())
            })
        };
        match test {
            Test::TouchedAllreduce => {
                blocks.time(|input, output, _| team.allreduce_into(input, output, Op::Sum))
            }
            Test::TouchedBroadcast => blocks.time(|input, output, root| {
                team.broadcast(if rank == root { input } else { output }, root)
            }),
            Test::TouchedAllgather => blocks.time(|input, output, _| team.allgather(input, output)),
            Test::TouchedAlltoall => blocks.time(|input, output, _| team.alltoall(input, output)),
            Test::Reduce => blocks.time(|input, output, root| {
                team.run(&Collective::reduce(Op::Sum, root), input, output)
            }),
            Test::Gather => blocks.time(|input, output, root| team.gather(input, output, root)),
            Test::Scatter => blocks.time(|input, output, root| team.scatter(input, output, root)),
            Test::ReduceScatter => {
                blocks.time(|input, output, _| team.reduce_scatter(input, output, Op::Sum))
            }
            Test::Allgatherv => prepared(Collective::allgatherv(&received)),
            Test::Alltoallv => prepared(Collective::alltoallv(&sent, &received)),
            Test::StartedAllreduce => started(Collective::allreduce(Op::Sum)),
            _ => started(Collective::alltoall()),
        }
    }
}

/// The lengths of the blocks in this rank's input and output.
struct Blocks<'a> {
    application: &'a Application<'a>,
    flow: Flow,
    sent: &'a [usize],
    received: &'a [usize],
}

impl Blocks<'_> {
    /// `call` takes the input, the output and the root.
    fn time(
        &self,
        mut call: impl FnMut(&mut Vec<f32>, &mut Vec<f32>, usize) -> farside::Result<()>,
    ) -> Result<Timing> {
        let (Application { team, options, .. }, flow) = (self.application, self.flow);
        let (rank, size, verify) = (team.rank(), team.size(), options.verify);
        let mut input = buffer(self.sent.iter().sum())?;
        let mut output = buffer(self.received.iter().sum())?;
        let mut root = 0;
        self.application.time(|round| {
            root = if root + 1 == size { 0 } else { root + 1 };
            let (gives, gets) = match rank == root {
                true => (true, !flow.is_broadcast),
                false => (!flow.from_root, !flow.to_root),
            };
            match gives {
                true if verify => self.fill(&mut input, round),
                true => write(&mut input, round),
                false => {}
            }
            call(&mut input, &mut output, root)?;
            match gets {
                true if verify => self.check(&output, round, root)?,
                true => read(&output),
                false => {}
            }
            Ok(())
        })
    }

    fn fill(&self, mut input: &mut [f32], round: u64) {
        let rank = self.application.team.rank();
        for (block, &count) in self.sent.iter().enumerate() {
            let data;
            (data, input) = input.split_at_mut(count);
            fill(data, self.application.name(round, rank, block));
        }
    }

    fn check(&self, mut output: &[f32], round: u64, root: usize) -> Result {
        let team = self.application.team;
        let name = |from| self.application.name(round, from, self.flow.block_for(team.rank()));
        if self.flow.is_summed {
            let sum = |index| (0..team.size()).map(|from| element(name(from), index)).sum();
            return expect(output, sum);
        }
        self.received.iter().enumerate().try_for_each(|(from, &count)| {
            let data;
            (data, output) = output.split_at(count);
            check(data, name(if self.flow.from_root { root } else { from }))
        })
    }
}
