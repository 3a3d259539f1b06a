//! The one error type.

use std::sync::Arc;
use std::{fmt, io};

/// The result of a call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure. Its text says what was attempted, why it failed and what to do.
#[derive(Clone)]
pub struct Error(Arc<Details>);

struct Details {
    kind: ErrorKind,
    errno: Option<i32>,
    text: String,
}

/// What a program can tell apart among errors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A library, kernel module, provider or device is missing.
    Unavailable,
    /// No device, port, GID or partition key has that name or number.
    NotFound,
    /// The process may not use the device.
    PermissionDenied,
    /// An argument makes no sense, or the object is in the wrong state for the call.
    InvalidInput,
    /// The device or library cannot do that.
    Unsupported,
    /// A limit of the device or of the process was reached.
    LimitExceeded,
    /// A queue has no room until completions are polled.
    QueueFull,
    /// A work request completed with a [`Status`](crate::Status) other than success.
    WorkFailed,
    /// No RDMA route leads to the address.
    Unreachable,
    /// Nothing listens at the address.
    Refused,
    /// The listener turned the connection down.
    Rejected,
    /// The peer closed the connection before it was established.
    Disconnected,
    /// A deadline passed.
    TimedOut,
    /// The device was removed. Drop everything that was made from it.
    DeviceRemoved,
    /// The object was inherited through `fork`.
    Forked,
    /// The operating system or the device reported some other failure.
    System,
}

impl Error {
    #[cold]
    pub(crate) fn new(kind: ErrorKind, text: impl Into<String>) -> Self {
        let (errno, text) = (None, text.into());
        Self(Arc::new(Details { kind, errno, text }))
    }

    #[cold]
    pub(crate) fn invalid(text: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, text)
    }

    /// A failed call whose cause is known better than its error number tells.
    #[cold]
    pub(crate) fn explained(kind: ErrorKind, errno: i32, text: String) -> Self {
        let errno = Some(errno);
        Self(Arc::new(Details { kind, errno, text }))
    }

    /// A failed call. `attempt` completes the words "cannot ...".
    #[cold]
    pub(crate) fn os(attempt: impl fmt::Display, errno: i32) -> Self {
        let (kind, remedy) = match errno {
            libc::EMFILE | libc::ENFILE => {
                (ErrorKind::LimitExceeded, " (raise the descriptor limit with \"ulimit -n\")")
            }
            libc::ENOMEM => (
                ErrorKind::LimitExceeded,
                " (ask for less, or raise the locked-memory limit with \"ulimit -l\")",
            ),
            libc::EOPNOTSUPP | libc::ENOSYS | libc::EPROTONOSUPPORT => (ErrorKind::Unsupported, ""),
            libc::EACCES | libc::EPERM => (ErrorKind::PermissionDenied, ""),
            libc::EINVAL => (ErrorKind::InvalidInput, ""),
            libc::ETIMEDOUT => (ErrorKind::TimedOut, ""),
            libc::ENETUNREACH | libc::EHOSTUNREACH => (ErrorKind::Unreachable, ""),
            libc::EADDRINUSE => {
                (ErrorKind::System, " (choose another port, or port 0 for any free one)")
            }
            libc::EIO => (ErrorKind::System, " (the device may have been removed)"),
            _ => (ErrorKind::System, ""),
        };
        let cause = io::Error::from_raw_os_error(errno);
        Self::explained(kind, errno, format!("cannot {attempt}: {cause}{remedy}"))
    }

    /// The same error, with `remedy` after its text.
    #[cold]
    pub(crate) fn advise(self, remedy: impl fmt::Display) -> Self {
        let text = format!("{self} ({remedy})");
        Self(Arc::new(Details { text, ..*self.0 }))
    }

    /// Which kind of failure this is.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The error number that the library or kernel gave, if any. It is always positive.
    pub fn errno(&self) -> Option<i32> {
        self.0.errno
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.text)
    }
}

// `main` and `unwrap` print this form, so it has to read as a sentence too.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl std::error::Error for Error {}
