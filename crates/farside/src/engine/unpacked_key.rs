//! An unpacked key, from the holder's side.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use super::operations::{OperationId, Output, Purpose};
use super::outbound::Job;
use super::peer::PeerId;
use super::{Engine, Peers};
use crate::error::contain_panic;
use crate::memory::mapped::Mapped;
use crate::protocol::frame::{Header, Kind, Refusal, Terms};
use crate::sys::Creator;
use crate::transport::Link;
use crate::transport::verbs::Remote;
use crate::{Access, Key, Result};

/// The right to use a range of a peer's region, until either side ends it.
#[derive(Debug)]
pub struct UnpackedKey {
    /// The number of this process's [`Creator`] while the key holds. Changed only inside the engine.
    state: AtomicU32,
    pub(crate) mapped: Option<Mapped>,
    pub(crate) peer: PeerId,
    pub(super) handle: u64,
    pub(crate) len: usize,
    pub(crate) address: u64,
    pub(crate) access: Access,
    rkey: u32,
    flags: u8,
}

impl UnpackedKey {
    /// The mapping, if the range can be used through it now.
    #[inline(always)]
    pub(crate) fn direct(&self) -> Option<&Mapped> {
        self.mapped.as_ref().filter(|mapped| self.holds() && mapped.is_live())
    }

    #[inline(always)]
    pub(super) fn holds(&self) -> bool {
        self.state.load(Relaxed) == Creator::current()
    }

    pub(super) fn end(&self) {
        self.state.store(Creator::NEVER, Relaxed);
    }

    #[inline(always)]
    pub(crate) fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    #[inline(always)]
    pub(super) fn remote(&self, offset: usize) -> Remote {
        Remote { address: self.address.wrapping_add(offset as u64), rkey: self.rkey }
    }
}

impl Engine {
    pub(crate) fn unpack(&mut self, id: PeerId, key: &Key) -> Result<OperationId> {
        self.peers[id.index()].check()?;
        let operation = self.operations.begin(id, Purpose::Plain);
        self.request(id, operation, Job::bytes(Header::with(Kind::Unpack, 0), key.to_bytes()));
        Ok(self.launch(id, operation))
    }

    pub(super) fn on_terms(&mut self, id: PeerId, operation: OperationId, terms: Terms) {
        let peer = &mut self.peers[id.index()];
        // Whatever keeps the region from being mapped, its owner still serves it.
        let mapped = match &mut peer.link {
            Link::Shm(link) if terms.flags & Terms::MAPPED != 0 => Mapped::new(link.take_descriptor(), &terms)
                .inspect_err(|error| contain_panic(|| tracing::warn!(peer = %peer.info, "a region will be slow, as it is not mapped: {error}")))
                .ok(),
            _ => None,
        };
        let native = if matches!(peer.link, Link::Verbs(_)) {
            Terms::NATIVE | Terms::NATIVE_ATOMICS
        } else {
            0
        };
        let key = Arc::new(UnpackedKey {
            state: AtomicU32::new(Creator::current()),
            mapped,
            peer: id,
            handle: terms.handle.get(),
            len: terms.len.get() as usize,
            address: terms.address.get(),
            access: Access::from_bits(terms.access),
            rkey: terms.rkey.get(),
            flags: terms.flags & (Terms::ADAPTER_ATOMICS | native),
        });
        if let Some(displaced) = peer.unpacked.insert(key.handle, key.clone()) {
            displaced.end();
        }
        if let Some(unwanted) = self.operations.deliver(operation, Output::UnpackedKey(key)) {
            self.dispose(unwanted);
        }
    }

    /// Why a key cannot be used, if it cannot.
    #[inline(always)]
    pub(crate) fn check_key(&self, key: &UnpackedKey) -> Result<()> {
        let peer = &self.peers[key.peer.index()];
        peer.check()?;
        if key.holds() && key.mapped.as_ref().is_none_or(Mapped::is_live) {
            return Ok(());
        }
        Err(Refusal::Stale
            .to_error(0, &[])
            .context(format_args!("cannot use the region of {}", peer.info)))
    }

    pub(crate) fn release_key(&mut self, key: &UnpackedKey) {
        if key.holds() {
            self.end_key(key.peer, key.handle);
            self.pump_all();
        }
    }

    /// Tells the owner, once the operations that have started are done with its memory.
    pub(super) fn end_key(&mut self, id: PeerId, handle: u64) {
        let Some(peer) = self.peers.live(id) else { return };
        let Some(key) = peer.unpacked.remove(&handle) else { return };
        key.end();
        if peer.closing.is_none() {
            self.request(id, OperationId::NONE, Job::Drain);
            self.request(id, OperationId::NONE, Job::bare(Header::with(Kind::Release, handle)));
            self.mark_dirty(id);
        }
    }
}
