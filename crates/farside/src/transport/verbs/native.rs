//! Puts, gets and atomics that the adapters carry out without the target's CPU.
//!
//! Local memory that the library keeps registered is used in place. Other memory is registered for
//! the call if it is long, and otherwise copied through staging buffers.

use farside_verbs::raw::{Piece, Registration};
use farside_verbs::{self as verbs, RemoteAddress};

use super::queue::{Fetched, Queue, Record};
use super::station::{CHUNK, Station};
use super::{Fabric, VerbsLink};
use crate::engine::operations::OperationId;
use crate::memory::registry::register;
use crate::memory::shared::{Span, SpanMut};

/// From this length on, registering costs less than copying.
const WORTH_REGISTERING: usize = 256 << 10;
/// Memory is registered in parts of this size, a few at a time, so that registering overlaps the
/// transfer and stays under a small locked-memory limit.
const REGISTERED_PART: usize = 1 << 20;
const MOST_REGISTERED_PARTS: usize = 4;

/// A place in a peer's registered memory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Remote {
    pub(crate) address: u64,
    pub(crate) rkey: u32,
}

impl From<Remote> for RemoteAddress {
    #[inline(always)]
    fn from(remote: Remote) -> Self {
        Self { address: remote.address, key: remote.rkey }
    }
}

pub(crate) enum Native {
    Transfer(Transfer),
    /// An add, or with the expected value a compare-and-swap.
    Atomic(Remote, u64, Option<u64>),
    /// A read that only shows that earlier writes have landed.
    Probe,
}

/// What is left of a put or a get.
pub(crate) struct Transfer {
    local: Span<'static>,
    /// The same bytes, if this is a get.
    sink: Option<SpanMut<'static>>,
    remote: Remote,
    may_register: bool,
}

impl Native {
    pub(crate) fn write(local: Span<'static>, remote: Remote) -> Self {
        Self::Transfer(Transfer { local, sink: None, remote, may_register: true })
    }

    /// The buffer of a put or a get.
    pub(crate) fn local(&self) -> Span<'static> {
        if let Self::Transfer(transfer) = self { transfer.local } else { Span::EMPTY }
    }

    pub(crate) fn read(sink: SpanMut<'static>, remote: Remote) -> Self {
        Self::Transfer(Transfer {
            local: sink.readable(),
            sink: Some(sink),
            remote,
            may_register: true,
        })
    }
}

impl VerbsLink {
    /// Adds a short put to the chain, if there is room. Without `copy`, the chain must be posted
    /// before `data` goes.
    #[inline(always)]
    pub(crate) fn write_inline(
        &mut self,
        fabric: &mut Fabric,
        data: Span<'_>,
        remote: Remote,
        copy: bool,
    ) -> bool {
        let Some((queue, station)) = self.ready(fabric) else { return false };
        if data.len() > queue.inline || !queue.reserve(station) {
            return false;
        }
        let piece = if copy {
            queue.copy(&[], data)
        } else {
            Piece { address: data.address(), len: data.len() as u32, key: 0 }
        };
        let (chain, id, flags) = queue.next(station, None);
        chain.write(id, piece, remote.into(), flags);
        self.has_unflushed_writes = true;
        true
    }

    /// Adds as much of an operation as there is room for. Returns whether that was all, and how many
    /// requests will report `operation`. Its buffer must stay valid until they have, or the link is stopped.
    pub(crate) fn issue(
        &mut self,
        fabric: &mut Fabric,
        native: &mut Native,
        operation: OperationId,
    ) -> (bool, u32) {
        let (longest, probe) = (self.route.max_message.clamp(8, 1 << 30), self.probe);
        if let Native::Transfer(Transfer { local, sink: None, remote, .. }) = native {
            self.has_unflushed_writes = true;
            if self.write_inline(fabric, *local, *remote, true) {
                return (true, 0);
            }
        }
        let (Some((queue, station)), Some(probe)) = (self.ready(fabric), probe) else {
            return (false, 0);
        };
        if let Native::Transfer(transfer) = native {
            let mut in_flight = 0;
            while !transfer.local.is_empty() {
                let Some(reports) = transfer.step(queue, station, longest, operation) else {
                    return (false, in_flight);
                };
                in_flight += u32::from(reports);
            }
            return (true, in_flight);
        }
        let Some(chunk) = queue.reserve_chunk(station) else { return (false, 0) };
        let (result, record) =
            (station.piece(chunk, 8), Record::new(operation, Some(chunk), Fetched::Word));
        let (chain, id, flags) = queue.next(station, Some(record));
        match *native {
            Native::Atomic(word, new, Some(expected)) => {
                chain.compare_swap(id, result, word.into(), expected, new, flags)
            }
            Native::Atomic(word, add, None) => chain.fetch_add(id, result, word.into(), add, flags),
            _ => chain.read(id, result, probe.into(), flags),
        }
        self.has_unflushed_writes &= !matches!(native, Native::Probe);
        (true, 1)
    }

    /// The address and key under which the peer may read a message for itself.
    pub(crate) fn expose(&self, data: Span<'_>) -> Option<(u64, u32)> {
        let registration = data
            .registry()
            .filter(|registry| registry.is_readable && !data.is_empty())?
            .on(self.adapter())?;
        Some((data.address(), registration.remote_key()))
    }
}

impl Transfer {
    /// Adds one request, unless there is no room. Returns whether it will report `operation`.
    fn step(
        &mut self,
        queue: &mut Queue,
        station: &mut Station,
        longest: usize,
        operation: OperationId,
    ) -> Option<bool> {
        queue.reserve(station).then_some(())?;
        let result = if self.sink.is_some() { Fetched::InPlace } else { Fetched::Nothing };
        let mut record = Record::new(operation, None, result);
        let in_place =
            |part: Span<'_>, key| Piece { address: part.address(), len: part.len() as u32, key };
        let kept = self.local.registry().and_then(|registry| registry.on(&station.adapter));
        let piece = if let Some(registration) = kept {
            in_place(self.local.first(longest), registration.local_key())
        } else if let Some(registration) = self.register(queue, station, longest)? {
            in_place(
                self.local.first(longest.min(REGISTERED_PART)),
                record.registration.insert(registration).local_key(),
            )
        } else {
            let (chunk, len) =
                (queue.reserve_chunk(station)?, self.local.len().min(longest).min(CHUNK));
            record = match self.sink {
                Some(sink) => Record::new(operation, Some(chunk), Fetched::Bytes(sink.first(len))),
                None => {
                    station.span(chunk).copy_from(self.local.first(len));
                    Record::new(OperationId::NONE, Some(chunk), Fetched::Nothing)
                }
            };
            station.piece(chunk, len)
        };
        let (reports, remote, len) =
            (record.operation != OperationId::NONE, self.remote.into(), piece.len as usize);
        let (chain, id, flags) = queue.next(station, Some(record));
        match self.sink {
            Some(_) => chain.read(id, piece, remote, flags),
            None => chain.write(id, piece, remote, flags),
        }
        (self.local, self.sink) = (self.local.skip(len), self.sink.map(|sink| sink.skip(len)));
        self.remote.address = self.remote.address.wrapping_add(len as u64);
        Some(reports)
    }

    /// Registers the next part, if that pays and works. The outer `None` means waiting for earlier parts.
    fn register(
        &mut self,
        queue: &Queue,
        station: &Station,
        longest: usize,
    ) -> Option<Option<Registration>> {
        let part = self.local.first(longest.min(REGISTERED_PART));
        if !self.may_register || part.len() < WORTH_REGISTERING {
            return Some(None);
        }
        (queue.registrations < MOST_REGISTERED_PARTS).then_some(())?;
        let access =
            if self.sink.is_some() { verbs::Access::LOCAL_WRITE } else { verbs::Access::empty() };
        // SAFETY: only this part's request uses the registration, and its operation keeps the buffer until that is done.
        let registration = unsafe { register(&station.adapter, part, part.address(), access) }.ok();
        (registration.is_some() || queue.registrations == 0).then_some(())?;
        self.may_register = registration.is_some();
        Some(registration)
    }
}
