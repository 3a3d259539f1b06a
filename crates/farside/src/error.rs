//! The one error type.

use std::net::SocketAddr;
use std::sync::Arc;
use std::{fmt, io};

/// The result of a farside call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure. Its text says what was attempted, why it failed and what to do.
#[derive(Clone)]
pub struct Error(Arc<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    text: String,
    peer: Option<SocketAddr>,
    rank: Option<usize>,
    os_error: Option<i32>,
}

/// What a program can tell apart among errors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument makes no sense.
    InvalidInput,
    /// A setting has a value that it cannot take, or names something that does not exist.
    InvalidSetting,
    /// An offset or length reaches outside a region or buffer.
    OutOfRange,
    /// An atomic or signal word is not aligned to its size.
    Misaligned,
    /// The key or region lacks the right that the operation needs.
    AccessDenied,
    /// The bytes are not a key: they were cut short or altered.
    InvalidKey,
    /// The key was revoked, its region dropped, or it comes from another process.
    StaleKey,
    /// A message is longer than the buffer that was to receive it.
    Truncated,
    /// The peer has no handler for an active message.
    UnknownHandler,
    /// The two sides do not share a secret.
    Authentication,
    /// The address cannot be reached, or no allowed transport works.
    Unreachable,
    /// The listener turned the connection down.
    Rejected,
    /// The endpoint or listener was closed in good order, by either side.
    Closed,
    /// The peer died, fell silent, or its link failed.
    PeerLost,
    /// The peer speaks another protocol version, or broke the protocol.
    Protocol,
    /// Ranks disagree about a collective call.
    Mismatch,
    /// A deadline passed.
    TimedOut,
    /// The operation was cancelled.
    Cancelled,
    /// A limit of farside or of the system was reached.
    LimitExceeded,
    /// This transport, device or kind of region cannot do that.
    Unsupported,
    /// The handle was inherited through `fork`.
    Forked,
    /// The operating system or a device reported some other failure.
    System,
}

impl Error {
    #[cold]
    pub(crate) fn new(kind: ErrorKind, text: impl Into<String>) -> Self {
        Self(Arc::new(Details { kind, text: text.into(), peer: None, rank: None, os_error: None }))
    }

    /// A failed system call. `attempt` completes the words "cannot ...".
    #[cold]
    pub(crate) fn system(attempt: impl fmt::Display, cause: impl Into<io::Error>) -> Self {
        let cause = cause.into();
        let (kind, remedy) = match cause.raw_os_error() {
            Some(libc::EMFILE | libc::ENFILE) => {
                (ErrorKind::LimitExceeded, " (raise the descriptor limit with \"ulimit -n\")")
            }
            Some(libc::ENOMEM | libc::ENOSPC) => {
                (ErrorKind::LimitExceeded, " (ask for less, or raise the memory limit)")
            }
            Some(libc::EADDRINUSE) => {
                (ErrorKind::System, " (choose another port, or port 0 for any free one)")
            }
            Some(libc::EADDRNOTAVAIL) => {
                (ErrorKind::System, " (use an address of this host; \"ip address\" lists them)")
            }
            _ => (ErrorKind::System, ""),
        };
        Self::new(kind, format!("cannot {attempt}: {cause}{remedy}"))
            .with_os_error(cause.raw_os_error())
    }

    /// The same error, with `prefix` and a colon before its text.
    #[cold]
    pub(crate) fn context(&self, prefix: impl fmt::Display) -> Self {
        self.with_text(format!("{prefix}: {self}"))
    }

    /// The same error in other words.
    pub(crate) fn with_text(&self, text: String) -> Self {
        Self(Arc::new(Details { text, ..*self.0 }))
    }

    pub(crate) fn with_kind(mut self, kind: ErrorKind) -> Self {
        Arc::make_mut(&mut self.0).kind = kind;
        self
    }

    pub(crate) fn with_peer(mut self, peer: impl Into<Option<SocketAddr>>) -> Self {
        Arc::make_mut(&mut self.0).peer = peer.into();
        self
    }

    pub(crate) fn with_rank(mut self, rank: impl Into<Option<usize>>) -> Self {
        Arc::make_mut(&mut self.0).rank = rank.into();
        self
    }

    pub(crate) fn with_os_error(mut self, number: impl Into<Option<i32>>) -> Self {
        Arc::make_mut(&mut self.0).os_error = number.into();
        self
    }

    /// Which kind of failure this is.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The peer that was lost, closed, late or unreachable, or that refused. It is the address that
    /// was dialled, or else the endpoint's [`peer_addr`](crate::Endpoint::peer_addr).
    pub fn peer(&self) -> Option<SocketAddr> {
        self.0.peer
    }

    /// The rank that was lost, left, aborted, or could not join or be reached, as the failed team numbers it.
    pub fn rank(&self) -> Option<usize> {
        self.0.rank
    }

    /// The `errno` of the system call that failed, which may have been on the [rank](Self::rank) that is named.
    pub fn raw_os_error(&self) -> Option<i32> {
        self.0.os_error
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

/// Gives the nearest [`io::ErrorKind`]. The error keeps its text, and [`io::Error::downcast`] gives it back.
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        use io::ErrorKind as Io;
        let kind = match error.kind() {
            ErrorKind::InvalidInput
            | ErrorKind::InvalidSetting
            | ErrorKind::OutOfRange
            | ErrorKind::Misaligned => Io::InvalidInput,
            ErrorKind::InvalidKey
            | ErrorKind::Truncated
            | ErrorKind::Protocol
            | ErrorKind::Mismatch => Io::InvalidData,
            ErrorKind::AccessDenied | ErrorKind::Authentication => Io::PermissionDenied,
            ErrorKind::StaleKey | ErrorKind::UnknownHandler => Io::NotFound,
            ErrorKind::Unreachable => Io::HostUnreachable,
            ErrorKind::Rejected => Io::ConnectionRefused,
            ErrorKind::Closed => Io::NotConnected,
            ErrorKind::PeerLost => Io::ConnectionReset,
            ErrorKind::TimedOut => Io::TimedOut,
            ErrorKind::LimitExceeded => Io::QuotaExceeded,
            ErrorKind::Unsupported => Io::Unsupported,
            // Callers of I/O repeat what was `Interrupted`, which is wrong for a cancellation.
            ErrorKind::Cancelled | ErrorKind::Forked | ErrorKind::System => Io::Other,
        };
        Self::new(kind, error)
    }
}

/// A failed operation, with the buffer that it owned. `?` turns it into an [`Error`] or an [`io::Error`].
#[non_exhaustive]
pub struct Failed<B> {
    /// Why the operation failed.
    pub error: Error,
    /// The buffer, which the library no longer touches.
    pub buffer: B,
}

impl<B> From<Failed<B>> for Error {
    fn from(failed: Failed<B>) -> Self {
        failed.error
    }
}

impl<B> From<Failed<B>> for io::Error {
    fn from(failed: Failed<B>) -> Self {
        failed.error.into()
    }
}

impl<B> fmt::Display for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<B> fmt::Debug for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<B> std::error::Error for Failed<B> {}

/// Runs a waker, a destructor or a log subscriber where its panic would leave others' operations half done.
pub(crate) fn contain_panic(work: impl FnOnce()) {
    caught(work);
}

/// `None` if `work` panics. The payload is leaked, since dropping it could panic again.
#[inline]
pub(crate) fn caught<T>(work: impl FnOnce() -> T) -> Option<T> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).map_err(std::mem::forget).ok()
}

/// Makes bytes from a peer fit for a terminal or a log: bounded, with control characters escaped.
pub(crate) fn printable(bytes: &[u8]) -> String {
    const LONGEST: usize = 2048;
    let mut text = String::new();
    for c in String::from_utf8_lossy(&bytes[..bytes.len().min(LONGEST)]).chars() {
        match c {
            '"' | '\'' | '\\' => text.push(c),
            _ => text.extend(c.escape_debug()),
        }
    }
    text
}
