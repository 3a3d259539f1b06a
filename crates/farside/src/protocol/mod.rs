//! Wire formats and the rules of the conversation. Nothing here does I/O or is `unsafe`.
#![forbid(unsafe_code)]

mod chains;
pub(crate) mod credit;
pub(crate) mod epochs;
pub(crate) mod frame;
pub(crate) mod handshake;
pub(crate) mod heading;
pub(crate) mod matching;
pub(crate) mod rails;
pub(crate) mod receive_credit;
pub(crate) mod replay;
pub(crate) mod striping;
pub(crate) mod transport;

use crate::error::{Error, ErrorKind};

/// The error for a peer that broke the protocol.
#[cold]
pub(crate) fn violation(what: impl std::fmt::Display) -> Error {
    let text = format!("it broke the protocol: {what} (its memory may be corrupt; restart it)");
    Error::new(ErrorKind::Protocol, text)
}
