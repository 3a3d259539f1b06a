//! Unpacked keys, from the holder's side, and the refusals that belong to each.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, OnceLock, Weak};

use foldhash::HashMap;

use super::awaited::{Expected, Request};
use super::control::Frame;
use super::one_sided::Barrier;
use super::{Peer, PeerId};
use crate::engine::operations::{OperationId, Operations};
use crate::error::{Error, Result, contain_panic};
use crate::memory::access::Access;
use crate::memory::key::Key;
use crate::memory::mapped::Mapped;
use crate::memory::shared::Span;
use crate::protocol::frame::{Header, Kind, Refusal, Terms};
use crate::sys::Creator;
use crate::transport::slice::Place;

/// The serial number for refusals that belong to no key, or to one that has been dropped.
const NO_KEY: u64 = 0;

/// The right to use a range of a peer's region, until either side ends it.
#[derive(Debug)]
pub struct UnpackedKey {
    /// The number of this process's [`Creator`] while the key holds. Changed only inside the engine.
    state: AtomicU32,
    pub(crate) mapped: Option<Mapped>,
    pub(crate) peer: PeerId,
    pub(crate) len: usize,
    pub(crate) access: Access,
    pub(crate) terms: Terms,
    serial: u64,
    /// Whether its owner has ended the grant.
    is_retired: AtomicBool,
    /// Why something that had been reported as done never took effect. Every later flush of it says so.
    refusal: OnceLock<Error>,
}

#[derive(Default)]
pub(in crate::engine) struct Keys {
    /// An entry lasts until its handle is given out again, since a refusal may come after a release.
    by_handle: HashMap<u32, Weak<UnpackedKey>>,
    last_serial: u64,
    /// The refusals that no flush has reported, by their keys' serial numbers.
    unreported: BTreeMap<u64, Error>,
}

impl UnpackedKey {
    /// The mapping, if the range can be used through it now.
    #[inline(always)]
    pub(crate) fn direct(&self) -> Option<&Mapped> {
        self.mapped.as_ref().filter(|mapped| self.holds() && mapped.is_live())
    }

    #[inline(always)]
    pub(in crate::engine) fn holds(&self) -> bool {
        self.state.load(Relaxed) == Creator::current()
    }

    /// Whether operations that have started may no longer use it.
    pub(super) fn is_stale(&self) -> bool {
        self.is_retired.load(Relaxed)
            || self.mapped.as_ref().is_some_and(|mapped| !mapped.is_live())
    }

    fn end(&self) {
        self.state.store(Creator::NEVER, Relaxed);
    }

    #[inline(always)]
    pub(super) fn handle(&self) -> u64 {
        self.terms.handle.get().into()
    }

    #[inline(always)]
    pub(super) fn place(&self, offset: usize) -> Place<'_> {
        Place { terms: &self.terms, offset }
    }
}

impl Keys {
    pub(super) fn end_all(&self) {
        self.by_handle.values().filter_map(Weak::upgrade).for_each(|key| key.end());
    }

    pub(super) fn note_refusal(&mut self, key: Option<&Arc<UnpackedKey>>, error: Error) {
        key.inspect(|key| _ = key.refusal.set(error.clone()));
        self.unreported.entry(key.map_or(NO_KEY, |key| key.serial)).or_insert(error);
    }

    /// What a flush of a key, or of the endpoint, reports. One that is not `heard` takes nothing away.
    #[inline]
    pub(super) fn take_refusal(
        &mut self,
        key: Option<&UnpackedKey>,
        is_heard: bool,
    ) -> Option<Error> {
        match key {
            _ if !is_heard => None,
            Some(key) => {
                key.refusal.get().inspect(|_| _ = self.unreported.remove(&key.serial)).cloned()
            }
            None if self.unreported.is_empty() => None,
            None => std::mem::take(&mut self.unreported).into_values().next(),
        }
    }
}

impl Peer {
    pub(in crate::engine) fn unpack(
        &mut self,
        operation: OperationId,
        key: &Key,
        operations: &mut Operations,
    ) {
        operations.add_part(operation);
        let request = Request { operation, epoch: None, expected: Expected::Terms };
        self.request(
            Frame::bytes(Header::with(Kind::Unpack, 0), key.to_bytes()).awaited_by(request),
        );
    }

    pub(super) fn add_key(&mut self, terms: Terms) -> Arc<UnpackedKey> {
        // Whatever keeps the region from being mapped, its owner still serves it.
        let mapping = (terms.flags & Terms::MAPPED != 0)
            .then(|| Mapped::new(self.link.take_descriptor(), &terms));
        if let Some(Err(error)) = &mapping {
            contain_panic(
                || tracing::warn!(peer = %self.info, "a region will be slow, as it is not mapped: {error}"),
            );
        }
        self.keys.last_serial += 1;
        let key = Arc::new(UnpackedKey {
            state: AtomicU32::new(if self.error.is_none() {
                Creator::current()
            } else {
                Creator::NEVER
            }),
            mapped: mapping.and_then(Result::ok),
            peer: self.id,
            len: terms.len.get() as usize,
            access: Access::from_bits(terms.access),
            terms,
            serial: self.keys.last_serial,
            is_retired: AtomicBool::new(false),
            refusal: OnceLock::new(),
        });
        let displaced = self.keys.by_handle.insert(terms.handle.get(), Arc::downgrade(&key));
        displaced.and_then(|it| it.upgrade()).inspect(|it| it.end());
        key
    }

    /// Why a key cannot be used, if it cannot.
    #[inline(always)]
    pub(in crate::engine) fn check_key(&self, key: &UnpackedKey) -> Result<()> {
        self.check()?;
        if key.holds() && key.mapped.as_ref().is_none_or(Mapped::is_live) {
            Ok(())
        } else {
            Err(self.stale_key())
        }
    }

    #[cold]
    pub(super) fn stale_key(&self) -> Error {
        Refusal::Stale
            .to_error(0, &[])
            .context(format_args!("cannot use the region of {}", self.info))
            .with_peer(self.info.address)
    }

    /// Lets go of a key whose last handle has gone.
    pub(in crate::engine) fn drop_key(&mut self, key: &UnpackedKey) {
        if let Some(error) = self.keys.unreported.remove(&key.serial) {
            self.keys.note_refusal(None, error);
        }
        self.release(key);
    }

    /// Tells the owner, once the operations that have started are done with its memory.
    fn release(&mut self, key: &UnpackedKey) {
        if key.holds() {
            key.end();
            self.order.epochs.close(Barrier::Release(key.handle()));
        }
    }

    pub(in crate::engine) fn on_retired(&mut self, header: Header) {
        if let Some(key) = self.keys.by_handle.get(&header.handle()).and_then(Weak::upgrade) {
            key.is_retired.store(true, Relaxed);
            self.release(&key);
        }
    }

    pub(in crate::engine) fn on_refused(&mut self, header: Header, text: Span<'_>) {
        let refusal = Refusal::from_code(header.flags()).unwrap_or(Refusal::Failed);
        let error = refusal
            .to_error(header.a, &text.to_vec())
            .context(format_args!("{} refused an operation", self.info))
            .with_peer(self.info.address);
        let key = self
            .keys
            .by_handle
            .get(&header.handle())
            .filter(|_| refusal != Refusal::UnknownHandler);
        self.keys.note_refusal(key.and_then(Weak::upgrade).as_ref(), error);
    }
}
