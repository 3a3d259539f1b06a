//! The functions that the program calls in place of the MPI's.
//!
//! Each reads only the arguments that the standard makes significant on this rank. Where one of
//! those is not valid, the MPI gets the call and reports that in its own way.

use std::ffi::{c_char, c_int};
use std::sync::OnceLock;

use super::buffer::{Buffer, Layout};
use super::calls::{Handle, Mpi, pmpi};
use super::library::Library;
use crate::collectives::{Call, Reduction};
use crate::job;

#[unsafe(no_mangle)]
unsafe extern "C" fn MPI_Init(argc: *mut c_int, argv: *mut c_char) -> c_int {
    // SAFETY: the program's own arguments.
    job::start(|| unsafe { pmpi!("PMPI_Init"(argc => *mut c_int, argv => *mut c_char)) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn MPI_Init_thread(
    argc: *mut c_int,
    argv: *mut c_char,
    required: c_int,
    provided: *mut c_int,
) -> c_int {
    // SAFETY: the program's own arguments.
    job::start(|| unsafe {
        pmpi!("PMPI_Init_thread"(
            argc => *mut c_int, argv => *mut c_char, required => c_int, provided => *mut c_int
        ))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn MPI_Finalize() -> c_int {
    // SAFETY: the program asked for it.
    job::finish(|| unsafe { pmpi!("PMPI_Finalize"()) })
}

/// MPICH looks before it polls. After a barrier of its own, it has seen the end of an epoch that came first.
#[unsafe(no_mangle)]
unsafe extern "C" fn MPI_Win_test(window: Handle, flag: *mut c_int) -> c_int {
    job::progress();
    // SAFETY: the program's own arguments.
    unsafe { pmpi!("PMPI_Win_test"(window => Handle, flag => *mut c_int)) }
}

/// Reads the arguments of a call on an intracommunicator.
///
/// # Safety
/// Its methods need what the standard asks of the program: that the addresses are those of as many
/// elements, or of as many counts as there are ranks.
struct Reader<'a> {
    mpi: &'a Mpi,
    rank: usize,
    size: usize,
}

impl<'a> Reader<'a> {
    fn root(&self, root: c_int) -> Option<usize> {
        usize::try_from(root).ok().filter(|root| *root < self.size)
    }

    fn reduction(&self, datatype: Handle, op: Handle) -> Option<Reduction> {
        Reduction::new(&self.mpi.datatype(datatype)?, self.mpi.operator(op)?)
    }

    /// The buffer that `read` gives, unless the address is `MPI_IN_PLACE`.
    fn unless_in_place(
        &self,
        start: *mut u8,
        read: impl FnOnce() -> Option<Buffer<'a>>,
    ) -> Option<Option<Buffer<'a>>> {
        if self.mpi.is_in_place(start) { Some(None) } else { read().map(Some) }
    }

    /// The buffer that `read` gives, on the root alone.
    fn at_root(
        &self,
        root: c_int,
        read: impl FnOnce() -> Option<Buffer<'a>>,
    ) -> Option<Option<Buffer<'a>>> {
        if self.root(root)? == self.rank { read().map(Some) } else { Some(None) }
    }

    unsafe fn even(
        &self,
        start: *mut u8,
        blocks: usize,
        count: impl TryInto<usize>,
        datatype: Handle,
    ) -> Option<Buffer<'a>> {
        let layout = Layout::Even { blocks, count: count.try_into().ok()? };
        // SAFETY: the caller's promise.
        unsafe { Buffer::new(self.mpi, start, self.mpi.datatype(datatype)?, layout) }
    }

    /// Without displacements, the blocks follow each other.
    unsafe fn varied<C: Copy + TryInto<usize>, D: Copy + TryInto<isize>>(
        &self,
        start: *mut u8,
        counts: *const C,
        displacements: Option<*const D>,
        datatype: Handle,
    ) -> Option<Buffer<'a>> {
        if counts.is_null() || displacements.is_some_and(<*const D>::is_null) {
            return None;
        }
        let mut end = 0isize;
        let block = |rank| {
            // SAFETY: the caller's promise.
            let (count, at) =
                unsafe { (*counts.add(rank), displacements.map(|all| *all.add(rank))) };
            let (count, at) = (count.try_into().ok()?, at.map_or(Ok(end), TryInto::try_into).ok()?);
            end = at.checked_add_unsigned(count)?;
            Some((at, count))
        };
        let layout = Layout::Varied((0..self.size).map(block).collect::<Option<_>>()?);
        // SAFETY: the caller's promise.
        unsafe { Buffer::new(self.mpi, start, self.mpi.datatype(datatype)?, layout) }
    }
}

/// Defines a collective, and its form with large counts if that has a name. In the signature, `Count`
/// and `Displacement` are the types that differ. The block gives the call, or `None` to leave it to
/// the MPI.
macro_rules! collective {
    ($name:ident $own:literal, $large:ident $large_own:literal $($rest:tt)*) => {
        collective!(@ c_int, c_int, $name $own $($rest)*);
        #[cfg(feature = "large-counts")]
        collective!(@ i64, isize, $large $large_own $($rest)*);
    };
    (@ $count:ty, $displacement:ty, $name:ident $own:literal
        ($($argument:ident: $type:ty),*) |$read:pat_param| $call:expr
    ) => {
        const _: () = {
            #[allow(dead_code, reason = "not every signature has one")]
            type Count = $count;
            #[allow(dead_code, reason = "not every signature has one")]
            type Displacement = $displacement;

            #[unsafe(no_mangle)]
            unsafe extern "C" fn $name($($argument: $type,)* comm: Handle) -> c_int {
                let taken = job::take(stringify!($name), comm, |mpi, rank, size| {
                    let $read = &Reader { mpi, rank, size };
                    // SAFETY: the standard asks of the program what `Reader` needs.
                    #[allow(unused_unsafe, reason = "a barrier has no buffer")]
                    Some(unsafe { $call })
                });
                // SAFETY: the program's own arguments.
                taken.unwrap_or_else(|| unsafe { pmpi!($own($($argument => $type,)* comm => Handle)) })
            }
        };
    };
}

collective!(@ c_int, c_int, MPI_Barrier "PMPI_Barrier" () |_| Call::Barrier);

collective!(MPI_Bcast "PMPI_Bcast", MPI_Bcast_c "PMPI_Bcast_c"
    (data: *mut u8, count: Count, datatype: Handle, root: c_int)
    |read| Call::Broadcast { data: read.even(data, 1, count, datatype)?, root: read.root(root)? }
);

collective!(MPI_Reduce "PMPI_Reduce", MPI_Reduce_c "PMPI_Reduce_c"
    (send: *mut u8, recv: *mut u8, count: Count, datatype: Handle, op: Handle, root: c_int)
    |read| Call::Reduce {
        how: read.reduction(datatype, op)?,
        input: read.unless_in_place(send, || read.even(send, 1, count, datatype))?,
        output: read.at_root(root, || read.even(recv, 1, count, datatype))?,
        root: read.root(root)?,
    }
);

collective!(MPI_Allreduce "PMPI_Allreduce", MPI_Allreduce_c "PMPI_Allreduce_c"
    (send: *mut u8, recv: *mut u8, count: Count, datatype: Handle, op: Handle)
    |read| Call::Allreduce {
        how: read.reduction(datatype, op)?,
        input: read.unless_in_place(send, || read.even(send, 1, count, datatype))?,
        output: read.even(recv, 1, count, datatype)?,
    }
);

collective!(MPI_Reduce_scatter_block "PMPI_Reduce_scatter_block",
    MPI_Reduce_scatter_block_c "PMPI_Reduce_scatter_block_c"
    (send: *mut u8, recv: *mut u8, count: Count, datatype: Handle, op: Handle)
    |read| {
        let how = read.reduction(datatype, op)?;
        let start = if read.mpi.is_in_place(send) { recv } else { send };
        let input = read.even(start, read.size, count, datatype)?;
        Call::ReduceScatter { how, input, output: read.even(recv, 1, count, datatype)? }
    }
);

collective!(MPI_Reduce_scatter "PMPI_Reduce_scatter", MPI_Reduce_scatter_c "PMPI_Reduce_scatter_c"
    (send: *mut u8, recv: *mut u8, counts: *const Count, datatype: Handle, op: Handle)
    |read| {
        let how = read.reduction(datatype, op)?;
        let start = if read.mpi.is_in_place(send) { recv } else { send };
        let input = read.varied::<_, isize>(start, counts, None, datatype)?;
        let output = read.even(recv, 1, *counts.add(read.rank), datatype)?;
        Call::ReduceScatter { how, input, output }
    }
);

collective!(MPI_Gather "PMPI_Gather", MPI_Gather_c "PMPI_Gather_c"
    (send: *mut u8, sent: Count, send_type: Handle,
        recv: *mut u8, count: Count, recv_type: Handle, root: c_int)
    |read| Call::Gather {
        own: read.unless_in_place(send, || read.even(send, 1, sent, send_type))?,
        all: read.at_root(root, || read.even(recv, read.size, count, recv_type))?,
        root: read.root(root)?,
        is_varied: false,
    }
);

collective!(MPI_Gatherv "PMPI_Gatherv", MPI_Gatherv_c "PMPI_Gatherv_c"
    (send: *mut u8, sent: Count, send_type: Handle,
        recv: *mut u8, counts: *const Count, at: *const Displacement, recv_type: Handle, root: c_int)
    |read| Call::Gather {
        own: read.unless_in_place(send, || read.even(send, 1, sent, send_type))?,
        all: read.at_root(root, || read.varied(recv, counts, Some(at), recv_type))?,
        root: read.root(root)?,
        is_varied: true,
    }
);

collective!(MPI_Scatter "PMPI_Scatter", MPI_Scatter_c "PMPI_Scatter_c"
    (send: *mut u8, sent: Count, send_type: Handle,
        recv: *mut u8, count: Count, recv_type: Handle, root: c_int)
    |read| Call::Scatter {
        all: read.at_root(root, || read.even(send, read.size, sent, send_type))?,
        own: read.unless_in_place(recv, || read.even(recv, 1, count, recv_type))?,
        root: read.root(root)?,
        is_varied: false,
    }
);

collective!(MPI_Scatterv "PMPI_Scatterv", MPI_Scatterv_c "PMPI_Scatterv_c"
    (send: *mut u8, counts: *const Count, at: *const Displacement, send_type: Handle,
        recv: *mut u8, count: Count, recv_type: Handle, root: c_int)
    |read| Call::Scatter {
        all: read.at_root(root, || read.varied(send, counts, Some(at), send_type))?,
        own: read.unless_in_place(recv, || read.even(recv, 1, count, recv_type))?,
        root: read.root(root)?,
        is_varied: true,
    }
);

collective!(MPI_Allgather "PMPI_Allgather", MPI_Allgather_c "PMPI_Allgather_c"
    (send: *mut u8, sent: Count, send_type: Handle, recv: *mut u8, count: Count, recv_type: Handle)
    |read| Call::Allgather {
        own: read.unless_in_place(send, || read.even(send, 1, sent, send_type))?,
        all: read.even(recv, read.size, count, recv_type)?,
        is_varied: false,
    }
);

collective!(MPI_Allgatherv "PMPI_Allgatherv", MPI_Allgatherv_c "PMPI_Allgatherv_c"
    (send: *mut u8, sent: Count, send_type: Handle,
        recv: *mut u8, counts: *const Count, at: *const Displacement, recv_type: Handle)
    |read| Call::Allgather {
        own: read.unless_in_place(send, || read.even(send, 1, sent, send_type))?,
        all: read.varied(recv, counts, Some(at), recv_type)?,
        is_varied: true,
    }
);

collective!(MPI_Alltoall "PMPI_Alltoall", MPI_Alltoall_c "PMPI_Alltoall_c"
    (send: *mut u8, sent: Count, send_type: Handle, recv: *mut u8, count: Count, recv_type: Handle)
    |read| Call::Alltoall {
        input: read.unless_in_place(send, || read.even(send, read.size, sent, send_type))?,
        output: read.even(recv, read.size, count, recv_type)?,
        is_varied: false,
    }
);

collective!(MPI_Alltoallv "PMPI_Alltoallv", MPI_Alltoallv_c "PMPI_Alltoallv_c"
    (send: *mut u8, sent: *const Count, from: *const Displacement, send_type: Handle,
        recv: *mut u8, counts: *const Count, at: *const Displacement, recv_type: Handle)
    |read| Call::Alltoall {
        input: read.unless_in_place(send, || read.varied(send, sent, Some(from), send_type))?,
        output: read.varied(recv, counts, Some(at), recv_type)?,
        is_varied: true,
    }
);
