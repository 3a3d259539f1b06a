//! What applications do. Each round writes its data, communicates, and reads what has arrived.
//!
//! `bench/peers/mpi_bench.c` does the same work through MPI, so change the two together.

mod collectives;
mod data;
mod messages;

use farside::Team;

use super::collective::time;
use super::options::{Options, Test};
use super::timing::Timing;
use crate::failure::Result;

/// One row of a pattern, on one rank.
struct Application<'a> {
    team: &'a Team,
    /// The elements in a message, or in a collective's block.
    count: usize,
    options: &'a Options,
}

/// The mean time of a round on the slowest rank.
pub fn measure(team: &Team, test: Test, len: usize, options: &Options) -> Result<Timing> {
    let application = Application { team, count: len / size_of::<f32>(), options };
    match test {
        Test::Halo => application.halo(),
        Test::Window => application.window(),
        Test::RequestReply if team.rank() == 0 => application.serve(),
        Test::RequestReply => application.ask(),
        _ => application.collective(test),
    }
}

impl Application<'_> {
    fn time(&self, round: impl FnMut(u64) -> Result) -> Result<Timing> {
        time(self.team, self.options.seconds, round)
    }

    /// Names the block that one rank has for another in a round.
    fn name(&self, round: u64, from: usize, to: usize) -> u64 {
        let size = self.team.size() as u64;
        (round * size + from as u64) * size + to as u64
    }
}
