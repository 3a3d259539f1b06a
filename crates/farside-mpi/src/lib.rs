//! Runs the blocking collectives of an MPI program on farside teams. Preloaded, it defines
//! `MPI_Allreduce` and its like, and passes what it does not take to `PMPI_Allreduce`.
//!
//! All ranks must decide alike whether to take a call. So the decision rests only on what the
//! standard makes equal on all of them: the communicator, and a reduction's type and operator.
//!
//! `sys` is the boundary with C. `job` and `communicator` keep the teams, and `collectives` says
//! which call of a team each call of MPI is.

#![deny(unsafe_code)]

mod collectives;
mod communicator;
mod job;
#[allow(unsafe_code, reason = "calls the MPI, and is called by its program")]
mod sys;

use std::ffi::c_int;

/// Why a call that was taken has failed.
enum Failure {
    /// The MPI's own code, for which it has called an error handler already.
    Mpi(c_int),
    Other(String),
}

type Result<T = ()> = std::result::Result<T, Failure>;

impl From<farside::Error> for Failure {
    fn from(error: farside::Error) -> Self {
        Self::Other(error.to_string())
    }
}
