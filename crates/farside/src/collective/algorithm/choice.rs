//! Which message algorithm suits a call.

use crate::collective::tuning::*;
use crate::config::algorithms::{Algorithm, Kind};

/// `len` is that of a `Shape`, and `total` that of all its blocks.
pub(super) fn by_size(kind: Kind, ranks: usize, len: usize, total: usize) -> Algorithm {
    use Algorithm::*;
    let (block, steps) = (total / ranks, ranks.next_power_of_two().ilog2() as usize);
    // Halving moves the data twice as often if some ranks must hand theirs in first.
    let passes = if ranks.is_power_of_two() { 1 } else { 2 };
    match kind {
        Kind::Barrier => Doubling,
        Kind::Allreduce if len <= SMALL_REDUCTION => Doubling,
        Kind::Allreduce if ranks.is_power_of_two() || len / ranks < RING_SHARE => Halving,
        Kind::Broadcast | Kind::Reduce if ranks <= 2 || len <= SMALL_TREE => Tree,
        Kind::Broadcast | Kind::Reduce => Pipeline,
        Kind::ReduceScatter if ranks > 3 && total <= SMALL_REDUCTION => Doubling,
        Kind::ReduceScatter if ranks > 2 * steps + 1 && block * passes <= SMALL_SHARE => Halving,
        // Doubling sends all the data in each step. A ring sends it once, and a piece passes every rank.
        Kind::Scan | Kind::ExclusiveScan
            if ranks > 3 && len / piece_for(len) * (steps - 1) < ranks - 2 =>
        {
            Doubling
        }
        Kind::Gather | Kind::Scatter if ranks > FEW_RANKS && block <= SMALL_GATHER => Tree,
        Kind::Allgather if ranks > 3 && block <= SMALL_ALLGATHER && total <= MOST_ROTATED => Bruck,
        Kind::Alltoall if ranks > 3 && len <= SMALL_ALLTOALL => Bruck,
        Kind::Gather | Kind::Scatter | Kind::Alltoall => Direct,
        _ => Ring,
    }
}
