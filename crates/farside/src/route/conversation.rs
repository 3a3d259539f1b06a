//! The lock step of a negotiation. In each step both sides speak and then listen, so both learn of
//! either's failure, and they always take the same next step.

use crate::error::{Error, ErrorKind, Result, printable};

/// Whole messages of at most 4 KiB on the authenticated socket, under the handshake's deadline.
pub(crate) trait Talk {
    fn send(&mut self, message: &[u8]) -> Result<()>;
    fn recv(&mut self) -> Result<Vec<u8>>;
}

const DONE: u8 = 0;
const FAILED: u8 = 1;
const FATAL: u8 = 2;
const LONGEST_REASON: usize = 1024;
/// So that the reasons of a whole round fit one message.
const LONGEST_REASON_OF_MANY: usize = 500;

/// Why a step did not succeed.
#[derive(Debug)]
pub(super) enum Setback {
    /// This way does not work, and another may.
    Failed(String),
    /// The negotiation is over: a setting is wrong, or the conversation broke.
    Fatal(Error),
}

pub(super) type Step<T> = Result<T, Setback>;

/// One entry for each attempt of a round. Both sides know which have failed.
pub(super) type Batch<T> = Vec<Result<T, String>>;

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

/// Does what [`agree`] does for each attempt that had not failed before, in one message.
pub(super) fn agree_each<T>(
    talk: &mut dyn Talk,
    outcomes: Batch<Step<(T, Vec<u8>)>>,
) -> Result<Batch<(T, Vec<u8>)>> {
    if outcomes.iter().all(Result::is_err) {
        return Ok(outcomes.into_iter().filter_map(Result::err).map(Err).collect());
    }
    let mut message = Ok(Vec::new());
    for outcome in outcomes.iter().flatten() {
        match (outcome, &mut message) {
            (Err(Setback::Fatal(error)), _) => message = Err(Setback::Fatal(error.clone())),
            (Ok((_, bytes)), Ok(out)) => out.extend([DONE, bytes.len() as u8].iter().chain(bytes)),
            (Err(Setback::Failed(why)), Ok(out)) => {
                out.push(FAILED);
                put_text(out, why, LONGEST_REASON_OF_MANY);
            }
            (_, Err(_)) => {}
        }
    }
    let answer = match agree(talk, message.map(|message| ((), message))) {
        Ok(((), answer)) => answer,
        Err(Setback::Fatal(error)) => return Err(error),
        Err(Setback::Failed(_)) => return Err(malformed()),
    };
    let mut from = Reader(&answer);
    let mut hear = || match from.byte()? {
        DONE => from.byte().and_then(|len| from.0.split_off(..usize::from(len))).map(Ok),
        FAILED => from.text().map(|why| Err(format!("at the peer, {why}"))),
        _ => None,
    };
    let join = |outcome| match outcome {
        Err(earlier) => Ok(Err(earlier)),
        Ok(here) => match (here, hear().ok_or_else(malformed)?) {
            (Ok((value, _)), there) => Ok(there.map(|bytes| (value, bytes.to_vec()))),
            (Err(Setback::Failed(why)), _) => Ok(Err(why)),
            (Err(Setback::Fatal(error)), _) => Err(error),
        },
    };
    outcomes.into_iter().map(join).collect()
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
