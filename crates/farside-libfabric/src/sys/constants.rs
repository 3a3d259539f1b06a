//! libfabric's constants, under their C names.

use std::ffi::c_int;

/// Declares constants and lists them, so that none can escape the check against the headers.
macro_rules! constants {
    ($($type:ty { $($name:ident = $value:expr,)* })*) => {
        $($(pub const $name: $type = $value;)*)*

        /// C expressions, each with the value that these declarations assume.
        #[cfg(test)]
        pub fn assumptions() -> Vec<(String, i64)> {
            vec![$($((stringify!($name).to_owned(), $name as i64),)*)*]
        }
    };
}

/// `FI_MR_BASIC`, which newer headers deprecate.
pub const MR_BASIC: c_int = 1;
/// Set in `fi_getinfo`'s flags when a utility provider asks. It is in no installed header.
pub const CORE_PROVIDERS_ONLY: u64 = 1 << 59;

constants! {
    u64 {
        FI_MSG = 1 << 1,
        FI_RMA = 1 << 2,
        FI_TAGGED = 1 << 3,
        FI_ATOMIC = 1 << 4,
        FI_READ = 1 << 8,
        FI_WRITE = 1 << 9,
        FI_RECV = 1 << 10,
        FI_SEND = 1 << 11,
        FI_REMOTE_READ = 1 << 12,
        FI_REMOTE_WRITE = 1 << 13,
        FI_MULTI_RECV = 1 << 16,
        FI_REMOTE_CQ_DATA = 1 << 17,
        FI_MORE = 1 << 18,
        FI_PEEK = 1 << 19,
        FI_COMPLETION = 1 << 24,
        FI_INJECT = 1 << 25,
        FI_INJECT_COMPLETE = 1 << 26,
        FI_TRANSMIT_COMPLETE = 1 << 27,
        FI_DELIVERY_COMPLETE = 1 << 28,
        FI_LOCAL_COMM = 1 << 51,
        FI_REMOTE_COMM = 1 << 52,
        FI_SOURCE = 1 << 57,
        FI_RMA_EVENT = 1 << 56,
        FI_DIRECTED_RECV = 1 << 59,
        FI_CLAIM = 1 << 59,
        FI_DISCARD = 1 << 58,
        FI_SELECTIVE_COMPLETION = 1 << 59,
        FI_SYNC_ERR = 1 << 58,
        FI_SYMMETRIC = 1 << 59,
        FI_FETCH_ATOMIC = 1 << 58,
        FI_COMPARE_ATOMIC = 1 << 59,
        FI_ORDER_SAS = 1 << 8,
        FI_ORDER_ATOMIC_RAR = 1 << 36,
        FI_ORDER_ATOMIC_RAW = 1 << 37,
        FI_ORDER_ATOMIC_WAR = 1 << 38,
        FI_ORDER_ATOMIC_WAW = 1 << 39,
        FI_ADDR_UNSPEC = u64::MAX,
        FI_ADDR_NOTAVAIL = u64::MAX,
    }
    usize {
        FI_CLASS_FABRIC = 1,
        FI_CLASS_DOMAIN = 2,
        FI_CLASS_EP = 3,
        FI_CLASS_AV = 11,
        FI_CLASS_MR = 12,
        FI_CLASS_EQ = 13,
        FI_CLASS_CQ = 14,
        FI_CLASS_CNTR = 15,
    }
    c_int {
        FI_EP_RDM = 3,
        FI_AV_TABLE = 2,
        FI_PROGRESS_AUTO = 1,
        FI_PROGRESS_MANUAL = 2,
        FI_THREAD_SAFE = 1,
        FI_RM_ENABLED = 2,
        FI_ENABLE = 6,
        FI_OPT_ENDPOINT = 0,
        FI_OPT_MIN_MULTI_RECV = 0,
        FI_WAIT_NONE = 0,
        FI_WAIT_UNSPEC = 1,
        FI_WAIT_YIELD = 5,
        FI_CQ_FORMAT_UNSPEC = 0,
        FI_CQ_FORMAT_CONTEXT = 1,
        FI_CQ_FORMAT_MSG = 2,
        FI_CQ_FORMAT_DATA = 3,
        FI_CQ_FORMAT_TAGGED = 4,
        FI_CNTR_EVENTS_COMP = 0,
        FI_HMEM_SYSTEM = 0,
    }
    c_int {
        FI_INT8 = 0,
        FI_UINT8 = 1,
        FI_INT16 = 2,
        FI_UINT16 = 3,
        FI_INT32 = 4,
        FI_UINT32 = 5,
        FI_INT64 = 6,
        FI_UINT64 = 7,
        FI_FLOAT = 8,
        FI_DOUBLE = 9,
        FI_INT128 = 14,
        FI_UINT128 = 15,
    }
    c_int {
        FI_MIN = 0,
        FI_MAX = 1,
        FI_SUM = 2,
        FI_PROD = 3,
        FI_LOR = 4,
        FI_LAND = 5,
        FI_BOR = 6,
        FI_BAND = 7,
        FI_LXOR = 8,
        FI_BXOR = 9,
        FI_ATOMIC_READ = 10,
        FI_ATOMIC_WRITE = 11,
        FI_CSWAP = 12,
        FI_CSWAP_NE = 13,
        FI_CSWAP_LE = 14,
        FI_CSWAP_LT = 15,
        FI_CSWAP_GE = 16,
        FI_CSWAP_GT = 17,
        FI_MSWAP = 18,
    }
    c_int {
        FI_ENOENT = libc::ENOENT,
        FI_EIO = libc::EIO,
        FI_EAGAIN = libc::EAGAIN,
        FI_ENOMEM = libc::ENOMEM,
        FI_EACCES = libc::EACCES,
        FI_EBUSY = libc::EBUSY,
        FI_EINVAL = libc::EINVAL,
        FI_ENOSYS = libc::ENOSYS,
        FI_ENOMSG = libc::ENOMSG,
        FI_ENODATA = libc::ENODATA,
        FI_EMSGSIZE = libc::EMSGSIZE,
        FI_ENOPROTOOPT = libc::ENOPROTOOPT,
        FI_EOPNOTSUPP = libc::EOPNOTSUPP,
        FI_ECONNRESET = libc::ECONNRESET,
        FI_ENOTCONN = libc::ENOTCONN,
        FI_ETIMEDOUT = libc::ETIMEDOUT,
        FI_ECONNREFUSED = libc::ECONNREFUSED,
        FI_EHOSTUNREACH = libc::EHOSTUNREACH,
        FI_EREMOTEIO = libc::EREMOTEIO,
        FI_ECANCELED = libc::ECANCELED,
        FI_EKEYREJECTED = libc::EKEYREJECTED,
        FI_EOTHER = 256,
        FI_ETOOSMALL = 257,
        FI_EOPBADSTATE = 258,
        FI_EAVAIL = 259,
        FI_EBADFLAGS = 260,
        FI_ENOCQ = 263,
        FI_ETRUNC = 265,
        FI_ENOKEY = 266,
        FI_ENOAV = 267,
    }
}
