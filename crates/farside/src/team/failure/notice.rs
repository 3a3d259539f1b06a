//! What ranks tell each other about the health of their teams.

use super::agreement::Message;
use crate::collective::history::History;
use crate::collective::signature::Signature;
use crate::collective::tuning::{HISTORY, LISTED};
use crate::error::Error;
use crate::team::status::{Failure, Status};
use crate::team::wire::{Reader, Writer};

/// No notice is longer than this.
pub(in crate::team) const LONGEST: usize = HISTORY * 24 + LISTED * 8 + 64;
/// The most ranks whose bits fit a notice.
pub(in crate::team) const MOST_SHRINKING: usize = 1 << 16;
const _: () = assert!(MOST_SHRINKING / 8 + 64 <= LONGEST);

#[derive(Debug)]
pub(in crate::team) enum Notice {
    /// Flooded: a rank of the job died or fell silent.
    Lost { rank: usize, error: Error },
    /// Flooded: a team has failed.
    Failed { team: u64, failure: Failure },
    /// To one rank: the sender's latest calls.
    Calls { team: u64, reason: Reason, history: History },
    /// To one rank: a step in agreeing on the lost ranks.
    Shrink { team: u64, message: Message },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::team) enum Reason {
    /// The sender has waited long, and wants the receiver's calls in return.
    Stalled,
    Answer,
    /// The sender will finish no more calls.
    Leaving,
    /// The sender wants the receiver's calls too, but needs nothing else of it.
    Unconfirmed,
}

impl Notice {
    pub fn calls(status: &Status, reason: Reason) -> Self {
        Self::Calls { team: status.id, reason, history: status.log.history() }
    }

    pub fn encode(&self) -> Vec<u8> {
        let writer = Writer::default();
        let writer = match self {
            Self::Lost { rank, error } => writer.number(0).number(*rank as u64).error(error),
            Self::Failed { team, failure } => {
                writer.number(1).number(*team).number(failure.from_call).error(&failure.error)
            }
            Self::Calls { team, reason, history } => {
                let writer = writer.number(2).number(*team).number(*reason as u64);
                let writer = writer.number(history.first).number(history.finished).list(
                    &history.calls,
                    |writer, (call, digest)| {
                        writer.number(call.form).number(call.size).number(*digest)
                    },
                );
                writer.list(&history.lists, |writer, list| {
                    writer.list(list, |writer, count| writer.number(*count as u64))
                })
            }
            Self::Shrink { team, message: Message::Undecided } => writer.number(3).number(*team),
            Self::Shrink { team, message: Message::Absent } => writer.number(4).number(*team),
            Self::Shrink { team, message: Message::Decided(bits) } => {
                writer.number(5).number(*team).bytes(bits)
            }
        };
        writer.0
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let mut r = Reader(bytes);
        let call = |r: &mut Reader| {
            Some((Signature { form: r.number()?, size: r.number()? }, r.number()?))
        };
        Some(match r.number()? {
            0 => Self::Lost { rank: r.index()?, error: r.error()? },
            1 => Self::Failed {
                team: r.number()?,
                failure: Failure { from_call: r.number()?, error: r.error()? },
            },
            2 => Self::Calls {
                team: r.number()?,
                reason: *[Reason::Stalled, Reason::Answer, Reason::Leaving, Reason::Unconfirmed]
                    .get(r.index()?)?,
                history: History {
                    first: r.number()?,
                    finished: r.number()?,
                    calls: r.list(call)?,
                    lists: r.list(|r| r.list(Reader::index))?,
                },
            },
            3 => Self::Shrink { team: r.number()?, message: Message::Undecided },
            4 => Self::Shrink { team: r.number()?, message: Message::Absent },
            5 => Self::Shrink { team: r.number()?, message: Message::Decided(r.bytes()?.to_vec()) },
            _ => return None,
        })
    }
}
