//! Finds symbols in the libraries that this process has loaded.

use std::ffi::{CStr, CString, c_void};
use std::ptr::NonNull;
use std::sync::OnceLock;

/// A library that stays loaded.
pub struct Library {
    handle: NonNull<c_void>,
    pub path: String,
}

// SAFETY: any thread may give a handle to `dlsym`.
unsafe impl Send for Library {}
// SAFETY: as above.
unsafe impl Sync for Library {}

impl Library {
    /// The MPI's. An interpreter may have loaded it privately, where `RTLD_NEXT` would not find it.
    pub fn mpi() -> &'static Self {
        static MPI: OnceLock<Library> = OnceLock::new();
        MPI.get_or_init(|| {
            Self::loaded("libmpi", c"PMPI_Init")
                .unwrap_or_else(|| give_up("MPI was called, but no libmpi is loaded"))
        })
    }

    /// The first whose file's name starts with `prefix`, and which has `symbol`.
    fn loaded(prefix: &str, symbol: &CStr) -> Option<Self> {
        unsafe extern "C" fn list(
            object: *mut libc::dl_phdr_info,
            _: usize,
            paths: *mut c_void,
        ) -> i32 {
            // SAFETY: the loader describes an object, and passes on the vector below.
            unsafe {
                (*paths.cast::<Vec<CString>>()).push(CStr::from_ptr((*object).dlpi_name).into());
            }
            0
        }

        let mut paths = Vec::<CString>::new();
        // SAFETY: `list` takes its argument for what it is.
        unsafe { libc::dl_iterate_phdr(Some(list), (&raw mut paths).cast()) };
        paths.iter().find_map(|name| {
            let path = name.to_string_lossy().into_owned();
            path.rsplit('/').next().filter(|file| file.starts_with(prefix))?;
            // SAFETY: this loads nothing, and so runs no code.
            let handle =
                unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
            Some(Self { handle: NonNull::new(handle)?, path })
                .filter(|library| library.symbol(symbol).is_some())
        })
    }

    /// The address of `name` in this library, or in one that it needs.
    pub fn symbol(&self, name: &CStr) -> Option<usize> {
        // SAFETY: the handle is never closed.
        let address = unsafe { libc::dlsym(self.handle.as_ptr(), name.as_ptr()) };
        (!address.is_null()).then_some(address as usize)
    }

    /// The address that the program uses for a variable, of which the executable may hold a copy.
    pub fn variable(&self, name: &CStr) -> Option<usize> {
        // SAFETY: this only looks a name up.
        let address = unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) };
        (!address.is_null()).then_some(address as usize).or_else(|| self.symbol(name))
    }

    /// The address of a function without which nothing can go on.
    pub fn function(&self, name: &str) -> usize {
        let found = CString::new(name).ok().and_then(|name| self.symbol(&name));
        found.unwrap_or_else(|| give_up(&format!("{} has no {name}", self.path)))
    }
}

/// How many endpoints the MPI has opened on farside's provider. `None` if that is not loaded.
pub fn provider_endpoints() -> Option<usize> {
    let name = c"farside_fi_endpoints";
    let address = Library::loaded("libfarside", name)?.symbol(name)?;
    // SAFETY: the provider defines it so.
    Some(unsafe { std::mem::transmute::<usize, extern "C" fn() -> usize>(address) }())
}

fn give_up(why: &str) -> ! {
    eprintln!("farside: {why} (link the program dynamically with Open MPI or MPICH)");
    std::process::exit(1)
}
