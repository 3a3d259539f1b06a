//! Starting RMA and atomics. Each is a call that the target [serves](super::serve), since a
//! libfabric key is the program's own number, and its atomics go far beyond a region's.

use std::time::Duration;

use farside::{Foreign, Message, Owned, Shared};

use super::{Report, State, handler};
use crate::atomic::Atomic;
use crate::completion::Failure;
use crate::error::{Code, Result};
use crate::sys::Memory;
use crate::sys::constants::*;

pub struct Access {
    pub address: u64,
    pub key: u64,
    pub offset: u64,
    pub flags: u64,
    /// `None` for an inject.
    pub context: Option<usize>,
}

pub enum Action {
    Read(Memory),
    /// With the data for the target's completion.
    Write(Memory, u64),
    /// On `len` bytes. The values to compare with follow the operands.
    Atomic {
        atomic: Atomic,
        len: usize,
        operands: Vec<u8>,
        result: Option<Memory>,
    },
}

/// The header of a call. That of its reply is an error number, or 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Header {
    pub key: u64,
    pub offset: u64,
    pub len: u64,
    /// A write's remote data. An atomic's datatype, with its operator in the upper half.
    pub detail: u64,
    /// Whether a write has remote data, or an atomic fetches.
    pub is_reported: bool,
}

impl Header {
    fn to_bytes(self) -> [[u8; 8]; 5] {
        [self.key, self.offset, self.len, self.detail, self.is_reported.into()]
            .map(u64::to_le_bytes)
    }

    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (words, []) = bytes.as_chunks::<8>() else { return None };
        let [key, offset, len, detail, flag] =
            <[_; 5]>::try_from(words).ok()?.map(u64::from_le_bytes);
        Some(Self { key, offset, len, detail, is_reported: flag != 0 })
    }
}

struct Asking {
    report: Report,
    copied: usize,
    /// For the reply's payload.
    result: Option<Memory>,
}

impl State {
    pub fn access(&mut self, access: Access, action: Action) -> Result {
        let Access { address, key, offset, flags, context } = access;
        let has_data = flags & FI_REMOTE_CQ_DATA != 0;
        let (kind, len, copied) = match &action {
            Action::Write(memory, _) => {
                (FI_RMA | FI_WRITE, memory.len(), self.admit(flags, memory.len())?)
            }
            _ if has_data => return Err(FI_EBADFLAGS),
            Action::Read(memory) => {
                (FI_RMA | FI_READ, memory.len(), self.admit(flags & !FI_INJECT, 0)?)
            }
            Action::Atomic { len, result, .. } => (
                FI_ATOMIC | result.as_ref().map_or(FI_WRITE, |_| FI_READ),
                *len,
                self.admit(flags, *len)?,
            ),
        };
        let report = Report::new(kind, context, flags);
        if let Err(error) = self.reach(address)? {
            self.end(report, Err(error));
            return Ok(());
        }
        self.copied.update(|all| all + copied);
        let header =
            |detail, is_reported| Header { key, offset, len: len as u64, detail, is_reported };
        let asking = |result| Asking { report, copied, result };
        match action {
            Action::Read(memory) => self.ask(
                address,
                handler::READ,
                header(0, false),
                &[0u8; 0][..],
                asking(Some(memory)),
            ),
            Action::Write(memory, data) if copied > 0 => self.ask(
                address,
                handler::WRITE,
                header(data, has_data),
                memory.bytes().to_vec(),
                asking(None),
            ),
            Action::Write(memory, data) => self.ask(
                address,
                handler::WRITE,
                header(data, has_data),
                Foreign::from(memory),
                asking(None),
            ),
            Action::Atomic { atomic, operands, result, .. } => {
                let header =
                    header(atomic.datatype as u64 | (atomic.op as u64) << 32, result.is_some());
                self.ask(address, handler::ATOMIC, header, operands, asking(result))
            }
        }
        Ok(())
    }

    fn ask(&self, address: u64, handler: u16, header: Header, payload: impl Owned, asking: Asking) {
        let (link, header) = (&self.peers.route(address).to, header.to_bytes());
        let request = link.start_call(handler, header.as_flattened(), payload, Duration::MAX);
        self.track(request, |state, answered| {
            state.on_answered(asking, answered.map(|it| it.reply))
        });
    }

    fn on_answered(&mut self, asking: Asking, reply: farside::Result<Message<Shared>>) {
        let Asking { report, copied, result } = asking;
        self.copied.update(|all| all - copied);
        let reply = match reply {
            Ok(reply) => reply,
            Err(error) => return self.end(report, Err(error)),
        };
        let code = reply.header().try_into().map_or(FI_EIO, Code::from_le_bytes);
        match (code, result) {
            (0, None) => self.end(report, Ok(())),
            (0, Some(memory)) if memory.len() == reply.len() => {
                let request = reply.start_recv(Foreign::from(memory));
                self.track(request, move |state, received| state.end(report, received.map(drop)));
            }
            (code, _) => {
                let (code, text) = match code {
                    FI_EKEYREJECTED => (code, "the target has no memory registered under that key"),
                    FI_EACCES => (
                        code,
                        "the target's registration does not allow that access to those bytes",
                    ),
                    _ => (FI_EREMOTEIO, "the target could not serve the access"),
                };
                self.fail(report, Failure::new(code, text));
            }
        }
    }
}
