//! libfabric's error numbers.

use std::ffi::c_int;

use farside::ErrorKind;

use crate::sys::constants::*;

/// A positive error number. Calls return it negated.
pub type Code = c_int;
pub type Result<T = ()> = std::result::Result<T, Code>;

pub fn code(error: &farside::Error) -> Code {
    match error.kind() {
        ErrorKind::InvalidInput | ErrorKind::InvalidSetting | ErrorKind::OutOfRange => FI_EINVAL,
        ErrorKind::Authentication | ErrorKind::AccessDenied => FI_EACCES,
        ErrorKind::Unreachable => FI_EHOSTUNREACH,
        ErrorKind::Rejected => FI_ECONNREFUSED,
        ErrorKind::Closed => FI_ENOTCONN,
        ErrorKind::PeerLost => FI_ECONNRESET,
        ErrorKind::TimedOut => FI_ETIMEDOUT,
        ErrorKind::Cancelled => FI_ECANCELED,
        ErrorKind::LimitExceeded => FI_ENOMEM,
        _ => FI_EIO,
    }
}

/// A number says too little, so the cause and the remedy go to the log.
pub fn logged(error: impl Into<farside::Error>) -> Code {
    let error = error.into();
    tracing::error!("{error}");
    code(&error)
}

/// `attempt` completes the words "cannot ...".
pub fn system(attempt: &str, cause: impl Into<std::io::Error>) -> Code {
    let cause = cause.into();
    tracing::error!("cannot {attempt}: {cause}");
    cause.raw_os_error().unwrap_or(FI_EIO)
}
