//! Loads the libraries on first use. They are never unloaded.
//!
//! Symbols are looked up by version, because libibverbs also exports older twins of most calls,
//! which take other layouts.

use std::ffi::{CStr, c_char, c_void};
use std::sync::OnceLock;

use super::*;
use crate::{Error, ErrorKind, Result};

struct Library {
    handle: *mut c_void,
    name: &'static CStr,
}

impl Library {
    fn open(name: &'static CStr, remedy: &str) -> Result<Self> {
        // SAFETY: the name is a C string, and rdma-core's initialisers have no preconditions.
        let handle = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL) };
        if !handle.is_null() {
            return Ok(Self { handle, name });
        }
        // SAFETY: `dlerror` gives null or a C string that lasts until this thread's next dl call.
        let reason = unsafe {
            let reason = libc::dlerror();
            (!reason.is_null()).then(|| CStr::from_ptr(reason).to_string_lossy().into_owned())
        };
        let reason = reason.unwrap_or_else(|| name.to_string_lossy().into_owned());
        let text = format!("cannot load {reason} ({remedy})");
        Err(Error::new(ErrorKind::Unavailable, text))
    }

    /// Both arguments end in a zero byte.
    fn find(&self, symbol: &str, version: &str) -> Option<*mut c_void> {
        // SAFETY: the handle is open, and the macro below terminates both strings.
        let address =
            unsafe { libc::dlvsym(self.handle, symbol.as_ptr().cast(), version.as_ptr().cast()) };
        (!address.is_null()).then_some(address)
    }

    fn too_old(&self, symbol: &str, version: &str) -> Error {
        let name = self.name.to_string_lossy();
        let text = format!("cannot use {name}: it lacks {symbol}@{version} (update rdma-core)");
        Error::new(ErrorKind::Unavailable, text)
    }
}

macro_rules! library {
    ($table:ident, $file:literal, $remedy:literal,
     required { $($version:literal fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)* }
     optional { $($since:literal fn $newer:ident($($parameter:ty),*) -> $answer:ty;)* }) => {
        pub(crate) struct $table {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            $(pub $newer: Option<unsafe extern "C" fn($($parameter),*) -> $answer>,)*
        }

        impl $table {
            // The fields' types say what each address becomes.
            #[allow(clippy::missing_transmute_annotations)]
            pub(crate) fn get() -> Result<&'static Self> {
                static TABLE: OnceLock<Result<$table>> = OnceLock::new();
                let load = || {
                    let library = Library::open($file, $remedy)?;
                    Ok(Self {
                        $($name: library
                            .find(concat!(stringify!($name), "\0"), concat!($version, "\0"))
                            // SAFETY: this version of the symbol has the declared signature.
                            .map(|address| unsafe { std::mem::transmute(address) })
                            .ok_or_else(|| library.too_old(stringify!($name), $version))?,)*
                        $($newer: library
                            .find(concat!(stringify!($newer), "\0"), concat!($since, "\0"))
                            // SAFETY: this version of the symbol has the declared signature.
                            .map(|address| unsafe { std::mem::transmute(address) }),)*
                    })
                };
                TABLE.get_or_init(load).as_ref().map_err(Error::clone)
            }
        }

        impl std::fmt::Debug for $table {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                $file.fmt(f)
            }
        }
    };
}

library! {
    Verbs, c"libibverbs.so.1",
    "install libibverbs1 and ibverbs-providers on Debian or Ubuntu, libibverbs elsewhere",
    required {
        "IBVERBS_1.0" fn ibv_get_sysfs_path() -> *const c_char;
        "IBVERBS_1.1" fn ibv_fork_init() -> i32;
        "IBVERBS_1.1" fn ibv_get_device_list(*mut i32) -> *mut *mut ibv_device;
        "IBVERBS_1.1" fn ibv_free_device_list(*mut *mut ibv_device);
        "IBVERBS_1.1" fn ibv_get_device_guid(*mut ibv_device) -> u64;
        "IBVERBS_1.1" fn ibv_open_device(*mut ibv_device) -> *mut ibv_context;
        "IBVERBS_1.1" fn ibv_close_device(*mut ibv_context) -> i32;
        "IBVERBS_1.1" fn ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> i32;
        "IBVERBS_1.1" fn ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> i32;
        "IBVERBS_1.1" fn ibv_query_gid(*mut ibv_context, u8, i32, *mut ibv_gid) -> i32;
        "IBVERBS_1.1" fn ibv_query_pkey(*mut ibv_context, u8, i32, *mut u16) -> i32;
        "IBVERBS_1.1" fn ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> i32;
        "IBVERBS_1.1" fn ibv_ack_async_event(*mut ibv_async_event);
        "IBVERBS_1.1" fn ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
        "IBVERBS_1.1" fn ibv_dealloc_pd(*mut ibv_pd) -> i32;
        "IBVERBS_1.1" fn ibv_reg_mr(*mut ibv_pd, *mut c_void, usize, u32) -> *mut ibv_mr;
        "IBVERBS_1.1" fn ibv_dereg_mr(*mut ibv_mr) -> i32;
        "IBVERBS_1.0" fn ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
        "IBVERBS_1.0" fn ibv_destroy_comp_channel(*mut ibv_comp_channel) -> i32;
        "IBVERBS_1.1" fn ibv_create_cq(*mut ibv_context, i32, usize, *mut ibv_comp_channel, i32) -> *mut ibv_cq;
        "IBVERBS_1.1" fn ibv_destroy_cq(*mut ibv_cq) -> i32;
        "IBVERBS_1.1" fn ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut usize) -> i32;
        "IBVERBS_1.1" fn ibv_ack_cq_events(*mut ibv_cq, u32);
        "IBVERBS_1.1" fn ibv_create_srq(*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq;
        "IBVERBS_1.1" fn ibv_destroy_srq(*mut ibv_srq) -> i32;
        "IBVERBS_1.1" fn ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
        "IBVERBS_1.1" fn ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, i32) -> i32;
        "IBVERBS_1.1" fn ibv_query_qp(*mut ibv_qp, *mut ibv_qp_attr, i32, *mut ibv_qp_init_attr) -> i32;
        "IBVERBS_1.1" fn ibv_destroy_qp(*mut ibv_qp) -> i32;
    }
    optional {
        "IBVERBS_1.8" fn ibv_reg_mr_iova2(*mut ibv_pd, *mut c_void, usize, u64, u32) -> *mut ibv_mr;
        "IBVERBS_1.11" fn _ibv_query_gid_table(*mut ibv_context, *mut ibv_gid_entry, usize, u32, usize) -> isize;
        "IBVERBS_1.13" fn ibv_is_fork_initialized() -> u32;
    }
}

library! {
    Cm, c"librdmacm.so.1", "install librdmacm1 on Debian or Ubuntu, librdmacm elsewhere",
    required {
        "RDMACM_1.0" fn rdma_create_event_channel() -> *mut rdma_event_channel;
        "RDMACM_1.0" fn rdma_destroy_event_channel(*mut rdma_event_channel);
        "RDMACM_1.0" fn rdma_create_id(*mut rdma_event_channel, *mut *mut rdma_cm_id, usize, u32) -> i32;
        "RDMACM_1.0" fn rdma_destroy_id(*mut rdma_cm_id) -> i32;
        "RDMACM_1.0" fn rdma_migrate_id(*mut rdma_cm_id, *mut rdma_event_channel) -> i32;
        "RDMACM_1.0" fn rdma_set_option(*mut rdma_cm_id, i32, i32, *mut c_void, usize) -> i32;
        "RDMACM_1.0" fn rdma_bind_addr(*mut rdma_cm_id, *const libc::sockaddr) -> i32;
        "RDMACM_1.0" fn rdma_listen(*mut rdma_cm_id, i32) -> i32;
        "RDMACM_1.0" fn rdma_resolve_addr(*mut rdma_cm_id, *const libc::sockaddr, *const libc::sockaddr, i32) -> i32;
        "RDMACM_1.0" fn rdma_resolve_route(*mut rdma_cm_id, i32) -> i32;
        "RDMACM_1.0" fn rdma_connect(*mut rdma_cm_id, *mut rdma_conn_param) -> i32;
        "RDMACM_1.0" fn rdma_accept(*mut rdma_cm_id, *mut rdma_conn_param) -> i32;
        "RDMACM_1.0" fn rdma_reject(*mut rdma_cm_id, *const u8, u8) -> i32;
        "RDMACM_1.0" fn rdma_disconnect(*mut rdma_cm_id) -> i32;
        "RDMACM_1.0" fn rdma_get_cm_event(*mut rdma_event_channel, *mut *mut rdma_cm_event) -> i32;
        "RDMACM_1.0" fn rdma_ack_cm_event(*mut rdma_cm_event) -> i32;
        "RDMACM_1.2" fn rdma_establish(*mut rdma_cm_id) -> i32;
        "RDMACM_1.2" fn rdma_init_qp_attr(*mut rdma_cm_id, *mut ibv_qp_attr, *mut i32) -> i32;
    }
    optional {}
}

library! {
    Mlx5, c"libmlx5.so.1", "only NVIDIA adapters need it",
    required {
        "MLX5_1.18" fn mlx5dv_reserved_qpn_alloc(*mut ibv_context, *mut u32) -> i32;
        "MLX5_1.18" fn mlx5dv_reserved_qpn_dealloc(*mut ibv_context, u32) -> i32;
    }
    optional {}
}
