//! The boundary with C. One build serves both Open MPI and MPICH, and needs the headers of neither.

mod buffer;
mod calls;
mod constants;
mod exports;
mod library;
pub mod witness;

pub use buffer::{Buffer, transfer, update, zeros};
pub use calls::{Datatype, Handle, Mpi};
pub use constants::Class;
pub use library::provider_endpoints;
