//! Which message algorithm suits a call.

use crate::collective::tuning::*;
use crate::config::algorithms::{Algorithm, Kind};

/// `len` is that of a `Shape`, and `total` that of all its blocks.
pub(super) fn by_size(kind: Kind, ranks: usize, len: usize, total: usize) -> Algorithm {
    use Algorithm::*;
    match kind {
        Kind::Barrier => Doubling,
        Kind::Allreduce if len <= SMALL_REDUCTION => Doubling,
        Kind::Allreduce if ranks.is_power_of_two() || len / ranks < RING_SHARE => Halving,
        Kind::Broadcast | Kind::Reduce if ranks <= 2 || len <= SMALL_TREE => Tree,
        Kind::ReduceScatter if ranks > 3 && total <= SMALL_REDUCTION => Doubling,
        Kind::Scan | Kind::ExclusiveScan if ranks > 3 && len <= SMALL_TREE => Doubling,
        Kind::Gather | Kind::Scatter if ranks > 3 && total <= SMALL_GATHER => Tree,
        Kind::Allgather if ranks > 3 && total <= SMALL_GATHER => Bruck,
        Kind::Alltoall if ranks > 3 && len <= SMALL_ALLTOALL => Bruck,
        Kind::Gather | Kind::Scatter | Kind::Alltoall => Direct,
        _ => Ring,
    }
}
