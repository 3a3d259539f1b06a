//! The lock step of a negotiation. In each step both sides speak and then listen, so both learn of
//! either's failure, and they always take the same next step.

use crate::error::printable;
use crate::{Error, ErrorKind, Result};

/// Whole messages of at most 4 KiB on the authenticated socket, under the handshake's deadline.
pub(crate) trait Talk {
    fn send(&mut self, message: &[u8]) -> Result<()>;
    fn recv(&mut self) -> Result<Vec<u8>>;
}

const DONE: u8 = 0;
const FAILED: u8 = 1;
const FATAL: u8 = 2;
const LONGEST_REASON: usize = 1024;

/// Why a step did not succeed.
#[derive(Debug)]
pub(super) enum Setback {
    /// This way does not work, and another may.
    Failed(String),
    /// The negotiation is over: a setting is wrong, or the conversation broke.
    Fatal(Error),
}

pub(super) type Step<T> = Result<T, Setback>;

impl From<Error> for Setback {
    fn from(error: Error) -> Self {
        Self::Fatal(error)
    }
}

impl From<farside_verbs::Error> for Setback {
    fn from(error: farside_verbs::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

/// Ends a step: tells the peer how it went here, and hears how it went there. Only if it went well
/// on both sides does this return the local result, with what the peer had to say.
pub(super) fn agree<T>(talk: &mut dyn Talk, outcome: Step<(T, Vec<u8>)>) -> Step<(T, Vec<u8>)> {
    let mut message = Vec::new();
    match &outcome {
        Ok((_, bytes)) => message.extend([DONE].iter().chain(bytes)),
        Err(Setback::Failed(why)) => put_reason(&mut message, FAILED, why),
        Err(Setback::Fatal(error)) => put_reason(&mut message, FATAL, &error.to_string()),
    }
    // Even after a fatal error the answer is read: closing on unread data would reset the socket.
    let answer = talk.send(&message).and_then(|()| talk.recv());
    if let Err(Setback::Fatal(_)) = outcome {
        return outcome;
    }
    let answer = answer?;
    let (&verdict, rest) = answer.split_first().ok_or_else(malformed)?;
    let why = || Reader(rest).text().ok_or_else(malformed);
    match verdict {
        DONE => outcome.map(|(value, _)| (value, rest.to_vec())),
        FAILED => outcome.and(Err(Setback::Failed(format!("at the peer, {}", why()?)))),
        FATAL => {
            let text = format!("the peer gave up: {}", why()?);
            Err(Error::new(ErrorKind::Unreachable, text).into())
        }
        _ => Err(malformed().into()),
    }
}

/// Ends a step that has nothing to tell but its success.
pub(super) fn confirm<T>(talk: &mut dyn Talk, outcome: Step<T>) -> Step<T> {
    Ok(agree(talk, outcome.map(|value| (value, Vec::new())))?.0)
}

pub(super) fn malformed() -> Error {
    let text = "the peer sent a malformed message while choosing an RDMA route \
                (run the same version of farside on both sides)";
    Error::new(ErrorKind::Protocol, text)
}

pub(super) fn random<const N: usize>() -> Step<[u8; N]> {
    let mut bytes = [0; N];
    match getrandom::fill(&mut bytes) {
        Ok(()) => Ok(bytes),
        Err(cause) => Err(Setback::Failed(format!("cannot get random bytes: {cause}"))),
    }
}

fn put_reason(out: &mut Vec<u8>, verdict: u8, why: &str) {
    out.push(verdict);
    put_text(out, why, LONGEST_REASON);
}

pub(super) fn put_text(out: &mut Vec<u8>, text: &str, longest: usize) {
    let text = &text[..text.floor_char_boundary(longest)];
    out.extend((text.len() as u16).to_le_bytes());
    out.extend(text.as_bytes());
}

pub(super) fn put_option<const N: usize>(out: &mut Vec<u8>, value: Option<[u8; N]>) {
    out.push(value.is_some().into());
    out.extend(value.unwrap_or([0; N]));
}

/// Takes fields from the front of a message. Each gives `None` if the message is too short.
pub(super) struct Reader<'a>(pub(super) &'a [u8]);

impl Reader<'_> {
    pub(super) fn take<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.0.split_off(..N)?.try_into().ok()
    }

    pub(super) fn byte(&mut self) -> Option<u8> {
        self.take().map(u8::from_le_bytes)
    }

    pub(super) fn flag(&mut self) -> Option<bool> {
        Some(self.byte()? != 0)
    }

    pub(super) fn option<const N: usize>(&mut self) -> Option<Option<[u8; N]>> {
        Some(self.flag()?.then_some(self.take()?))
    }

    pub(super) fn text(&mut self) -> Option<String> {
        let len = u16::from_le_bytes(self.take()?);
        self.0.split_off(..usize::from(len)).map(printable)
    }
}
