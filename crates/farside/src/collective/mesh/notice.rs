//! What ranks tell each other about the health of their teams.

use crate::Error;
use crate::collective::ledger::{History, Ledger, Verdict};
use crate::collective::signature::Signature;
use crate::collective::tuning::{HISTORY, LISTED};
use crate::collective::wire::{Reader, Writer};

/// No notice is longer than this.
pub(super) const LONGEST: usize = HISTORY * 24 + LISTED * 8 + 64;

#[derive(Debug)]
pub(super) enum Notice {
    /// Flooded: a rank of the job died or fell silent.
    Lost { rank: usize, error: Error },
    /// Flooded: a team has failed.
    Failed { team: u64, verdict: Verdict },
    /// To one rank: the sender's latest calls.
    Calls { team: u64, reason: Reason, history: History },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Reason {
    /// The sender has waited long, and wants the receiver's calls in return.
    Stalled,
    Answer,
    /// The sender will finish no more calls.
    Leaving,
    /// The sender wants the receiver's calls too, but needs nothing else of it.
    Unconfirmed,
}

impl Notice {
    pub fn calls(ledger: &Ledger, reason: Reason) -> Self {
        Self::Calls { team: ledger.id, reason, history: ledger.history() }
    }

    pub fn encode(&self) -> Vec<u8> {
        let writer = Writer::default();
        let writer = match self {
            Self::Lost { rank, error } => writer.number(0).number(*rank as u64).error(error),
            Self::Failed { team, verdict } => {
                writer.number(1).number(*team).number(verdict.from_call).error(&verdict.error)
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
                verdict: Verdict { from_call: r.number()?, error: r.error()? },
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
            _ => return None,
        })
    }
}
