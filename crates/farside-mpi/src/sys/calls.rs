//! The MPI's own functions, as this library uses them.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::OnceLock;

use farside::Op;
use foldhash::HashMap;

use super::constants::{self, Class, Constant};
use super::library::Library;
use crate::{Failure, Result};

/// A communicator, datatype, operator, group or request: a pointer in Open MPI, an `int` in MPICH.
///
/// On x86-64 and aarch64 either is passed as one word, and stored in that word's first bytes.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Handle(usize);

/// A datatype, with its sizes in bytes.
#[derive(Clone, Copy)]
pub struct Datatype {
    pub(super) handle: Handle,
    pub size: usize,
    pub(super) extent: isize,
    /// `None` unless it is predefined and has no gaps.
    pub class: Option<Class>,
}

/// An initialised MPI of a known kind.
pub struct Mpi {
    is_open_mpi: bool,
    comm_null: Handle,
    pub world: Handle,
    datatype_null: Handle,
    byte: Handle,
    datatypes: HashMap<Handle, Datatype>,
    operators: Vec<(Handle, Op)>,
    /// The attribute by which the freeing of a communicator is heard of.
    keyval: c_int,
    /// A request that never ends. Asking about it advances the MPI, whatever messages wait.
    endless: Handle,
}

/// Calls a function of the MPI, whose signature the types give.
macro_rules! pmpi {
    ($name:literal($($argument:expr => $type:ty),*)) => {{
        static ADDRESS: OnceLock<usize> = OnceLock::new();
        let address = *ADDRESS.get_or_init(|| Library::mpi().function($name));
        std::mem::transmute::<usize, unsafe extern "C" fn($($type),*) -> c_int>(address)($($argument),*)
    }};
}
pub(super) use pmpi;

fn checked(code: c_int) -> Result {
    if code == 0 { Ok(()) } else { Err(Failure::Mpi(code)) }
}

/// For the callbacks of a request, which have nothing to do.
extern "C" fn succeed() -> c_int {
    0
}

unsafe extern "C" fn do_not_copy(
    _: Handle,
    _: c_int,
    _: *mut c_void,
    _: *mut c_void,
    _: *mut c_void,
    is_copied: *mut c_int,
) -> c_int {
    // SAFETY: the MPI gives a place for the answer.
    unsafe { is_copied.write(0) };
    0
}

extern "C" fn on_free(_: Handle, _: c_int, comm: Handle, _: *mut c_void) -> c_int {
    crate::job::forget(comm);
    0
}

impl Mpi {
    /// Call it once the MPI is initialised. `None` if its handles are of another kind.
    pub fn new() -> Option<Self> {
        let library = Library::mpi();
        let is_open_mpi = library.symbol(constants::COMM_WORLD.open_mpi).is_some();
        let mut version = [0u8; 8192];
        // SAFETY: no MPI allows itself a longer text.
        unsafe {
            pmpi!("PMPI_Get_library_version"(version.as_mut_ptr() => *mut u8, &mut 0 => &mut c_int))
        };
        // Both can be built with the standard's ABI too, whose handles differ.
        if library.path.contains("libmpi_abi") || !is_open_mpi && !version.starts_with(b"MPICH") {
            return None;
        }
        let find = |constant: Constant| match is_open_mpi {
            true => library.variable(constant.open_mpi).map(Handle),
            false => Some(Handle(constant.mpich as usize)),
        };
        let operators = constants::OPERATORS.iter();
        let mut mpi = Self {
            is_open_mpi,
            comm_null: find(constants::COMM_NULL)?,
            world: find(constants::COMM_WORLD)?,
            datatype_null: find(constants::DATATYPE_NULL)?,
            byte: find(constants::BYTE)?,
            datatypes: HashMap::default(),
            operators: operators.filter_map(|&(name, op)| Some((find(name)?, op))).collect(),
            keyval: 0,
            endless: Handle::default(),
        };
        for &(name, class) in constants::DATATYPES {
            if let Some(datatype) = find(name).and_then(|handle| mpi.datatype(handle)) {
                mpi.datatypes.insert(datatype.handle, Datatype { class: Some(class), ..datatype });
            }
        }
        type Callback = *const ();
        // SAFETY: the callbacks have the standard's signatures, or ignore their arguments.
        unsafe {
            checked(pmpi!("PMPI_Comm_create_keyval"(
                do_not_copy as Callback => Callback, on_free as Callback => Callback,
                &mut mpi.keyval => &mut c_int, null_mut() => *mut c_void
            )))
            .ok()?;
            checked(pmpi!("PMPI_Grequest_start"(
                succeed as Callback => Callback, succeed as Callback => Callback,
                succeed as Callback => Callback, null_mut() => *mut c_void,
                &mut mpi.endless => &mut Handle
            )))
            .ok()?;
        }
        Some(mpi)
    }

    /// Clears what a register holds beyond an `int`.
    fn clean(&self, handle: Handle) -> Handle {
        if self.is_open_mpi { handle } else { Handle(handle.0 as u32 as usize) }
    }

    /// `None` for a null handle.
    pub fn communicator(&self, comm: Handle) -> Option<Handle> {
        Some(self.clean(comm)).filter(|comm| ![self.comm_null, Handle(0)].contains(comm))
    }

    /// `None` for a null handle.
    pub fn datatype(&self, handle: Handle) -> Option<Datatype> {
        let handle = self.clean(handle);
        if let Some(datatype) = self.datatypes.get(&handle) {
            return Some(*datatype);
        } else if [self.datatype_null, Handle(0)].contains(&handle) {
            return None;
        }
        let (mut size, mut extent) = (0, 0);
        // SAFETY: a handle comes from the program or the MPI, which checks it as in any call.
        unsafe {
            checked(pmpi!("PMPI_Type_size_x"(handle => Handle, &mut size => &mut i64))).ok()?;
            checked(pmpi!("PMPI_Type_get_extent"(
                handle => Handle, &mut 0 => &mut isize, &mut extent => &mut isize
            )))
            .ok()?;
        }
        Some(Datatype { handle, size: size.try_into().ok()?, extent, class: None })
    }

    /// `None` unless farside has the same one.
    pub fn operator(&self, handle: Handle) -> Option<Op> {
        let handle = self.clean(handle);
        self.operators.iter().find(|(known, _)| *known == handle).map(|(_, op)| *op)
    }

    pub(super) fn is_in_place(&self, address: *mut u8) -> bool {
        address.addr() == if self.is_open_mpi { 1 } else { usize::MAX }
    }

    /// This process's rank and the size, or `None` for an intercommunicator.
    pub fn place_in(&self, comm: Handle) -> Result<Option<(usize, usize)>> {
        let (mut is_inter, mut rank, mut size) = (0, 0, 0);
        // SAFETY: as in `datatype`.
        unsafe {
            checked(pmpi!("PMPI_Comm_test_inter"(comm => Handle, &mut is_inter => &mut c_int)))?;
            checked(pmpi!("PMPI_Comm_rank"(comm => Handle, &mut rank => &mut c_int)))?;
            checked(pmpi!("PMPI_Comm_size"(comm => Handle, &mut size => &mut c_int)))?;
        }
        Ok((is_inter == 0).then_some((rank as usize, size as usize)))
    }

    /// Whether all its processes were started together with this one.
    pub fn is_within_world(&self, comm: Handle) -> Result<bool> {
        let ([mut own, mut world, mut outside], mut count) = ([Handle::default(); 3], 0);
        // SAFETY: as in `datatype`.
        unsafe {
            checked(pmpi!("PMPI_Comm_group"(comm => Handle, &mut own => &mut Handle)))?;
            checked(pmpi!("PMPI_Comm_group"(self.world => Handle, &mut world => &mut Handle)))?;
            checked(pmpi!("PMPI_Group_difference"(
                own => Handle, world => Handle, &mut outside => &mut Handle
            )))?;
            checked(pmpi!("PMPI_Group_size"(outside => Handle, &mut count => &mut c_int)))?;
            // An empty group is a predefined one.
            for mut group in [own, world].into_iter().chain((count > 0).then_some(outside)) {
                checked(pmpi!("PMPI_Group_free"(&mut group => &mut Handle)))?;
            }
        }
        Ok(count == 0)
    }

    /// Has [`crate::job::forget`] called when `comm` is freed.
    pub fn watch(&self, comm: Handle) -> Result {
        // SAFETY: as in `datatype`. The attribute's value is only handed back.
        checked(unsafe {
            pmpi!("PMPI_Comm_set_attr"(comm => Handle, self.keyval => c_int, comm => Handle))
        })
    }

    /// Gives every rank's bytes to every rank, by the MPI's own collectives.
    pub fn allgather(&self, comm: Handle, own: &[u8]) -> Result<Vec<Vec<u8>>> {
        let unfit = || Failure::Other("the ranks have too much to exchange".into());
        let size = self.place_in(comm)?.map_or(0, |(_, size)| size);
        let gather = |own: &[u8]| {
            let (len, mut all) = (own.len() as c_int, vec![0u8; own.len() * size]);
            // SAFETY: `all` has room for as much from each rank as this one gives.
            checked(unsafe {
                pmpi!("PMPI_Allgather"(
                    own.as_ptr() => *const u8, len => c_int, self.byte => Handle,
                    all.as_mut_ptr() => *mut u8, len => c_int, self.byte => Handle, comm => Handle
                ))
            })
            .map(|()| all)
        };
        let lens = gather(&u16::try_from(own.len()).map_err(|_| unfit())?.to_ne_bytes())?;
        let lens = lens.as_chunks().0.iter().map(|len| usize::from(u16::from_ne_bytes(*len)));
        let mut padded = own.to_vec();
        padded.resize(lens.clone().fold(1, usize::max), 0);
        let all = gather(&padded)?;
        Ok(all.chunks(padded.len()).zip(lens).map(|(bytes, len)| bytes[..len].to_vec()).collect())
    }

    /// Lets the MPI go on with the program's messages and one-sided operations.
    pub fn progress(&self) {
        // SAFETY: the request is never freed, and no MPI's status is this large.
        unsafe {
            pmpi!("PMPI_Request_get_status"(
                self.endless => Handle, &mut 0 => &mut c_int, &mut [0; 16] => &mut [u64; 16]
            ))
        };
    }

    /// Calls the error handler of `comm`, and gives the code for the call to return.
    pub fn raise(&self, comm: Handle) -> c_int {
        let err_other = if self.is_open_mpi { 16 } else { 15 };
        // SAFETY: as in `datatype`.
        unsafe { pmpi!("PMPI_Comm_call_errhandler"(comm => Handle, err_other => c_int)) };
        err_other
    }

    /// Copies elements at `start` to `packed`, which they fill, or with `unpack` the other way.
    /// Between like machines, packed data is the elements' bytes and nothing else.
    ///
    /// # Safety
    /// The elements must be readable, or writable to unpack.
    pub(super) unsafe fn convert(
        &self,
        unpack: bool,
        start: *mut u8,
        datatype: &Datatype,
        packed: &mut [u8],
    ) -> Result {
        let (size, handle) = (datatype.size, datatype.handle);
        if packed.is_empty() {
            return Ok(());
        } else if size > c_int::MAX as usize {
            let text =
                "an element of over 2 GiB cannot be packed (use farside mpi --no-collectives)";
            return Err(Failure::Other(text.into()));
        }
        let most = c_int::MAX as usize / size;
        for (index, part) in packed.chunks_mut(most * size).enumerate() {
            let start = start.wrapping_offset((index * most) as isize * datatype.extent);
            let (count, len) = ((part.len() / size) as c_int, part.len() as c_int);
            // SAFETY: the caller's promise, and the MPI keeps within `len`.
            checked(unsafe {
                match unpack {
                    false => pmpi!("PMPI_Pack"(
                        start => *mut u8, count => c_int, handle => Handle,
                        part.as_mut_ptr() => *mut u8, len => c_int, &mut 0 => &mut c_int,
                        self.world => Handle
                    )),
                    true => pmpi!("PMPI_Unpack"(
                        part.as_ptr() => *const u8, len => c_int, &mut 0 => &mut c_int,
                        start => *mut u8, count => c_int, handle => Handle, self.world => Handle
                    )),
                }
            })?;
        }
        Ok(())
    }
}
