//! An unpacked key, from the holder's side.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use super::outbound::Job;
use super::peer::PeerId;
use super::slots::{Parcel, Purpose, SlotId};
use super::{Engine, Peers};
use crate::error::contain_panic;
use crate::memory::mapped::Mapped;
use crate::protocol::frame::{Header, Kind, Refusal, Terms};
use crate::sys::Birth;
use crate::transport::Link;
use crate::transport::verbs::Remote;
use crate::{Access, Key, Result};

/// The right to use a range of a peer's region, until either side ends it.
#[derive(Debug)]
pub struct Lease {
    /// The number of this process's [`Birth`] while the lease holds. Changed only inside the engine.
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

impl Lease {
    /// The mapping, if the range can be used through it now.
    #[inline(always)]
    pub(crate) fn direct(&self) -> Option<&Mapped> {
        self.mapped.as_ref().filter(|mapped| self.holds() && mapped.is_live())
    }

    #[inline(always)]
    pub(super) fn holds(&self) -> bool {
        self.state.load(Relaxed) == Birth::current()
    }

    pub(super) fn end(&self) {
        self.state.store(Birth::NEVER, Relaxed);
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
    pub(crate) fn unpack(&mut self, id: PeerId, key: &Key) -> Result<SlotId> {
        self.peers[id.index()].check()?;
        let slot = self.slots.begin(id, Purpose::Plain);
        self.request(id, slot, Job::bytes(Header::with(Kind::Unpack, 0), key.to_bytes()));
        Ok(self.launch(id, slot))
    }

    pub(super) fn on_terms(&mut self, id: PeerId, slot: SlotId, terms: Terms) {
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
        let lease = Arc::new(Lease {
            state: AtomicU32::new(Birth::current()),
            mapped,
            peer: id,
            handle: terms.handle.get(),
            len: terms.len.get() as usize,
            address: terms.address.get(),
            access: Access::from_bits(terms.access),
            rkey: terms.rkey.get(),
            flags: terms.flags & (Terms::ADAPTER_ATOMICS | native),
        });
        if let Some(displaced) = peer.leases.insert(lease.handle, lease.clone()) {
            displaced.end();
        }
        if let Some(unwanted) = self.slots.deliver(slot, Parcel::Lease(lease)) {
            self.dispose(unwanted);
        }
    }

    /// Why a lease cannot be used, if it cannot.
    #[inline(always)]
    pub(crate) fn check_lease(&self, lease: &Lease) -> Result<()> {
        let peer = &self.peers[lease.peer.index()];
        peer.check()?;
        if lease.holds() && lease.mapped.as_ref().is_none_or(Mapped::is_live) {
            return Ok(());
        }
        Err(Refusal::Stale
            .to_error(0, &[])
            .context(format_args!("cannot use the region of {}", peer.info)))
    }

    pub(crate) fn release_lease(&mut self, lease: &Lease) {
        if lease.holds() {
            self.end_lease(lease.peer, lease.handle);
            self.pump_all();
        }
    }

    /// Tells the owner, once the operations that have started are done with its memory.
    pub(super) fn end_lease(&mut self, id: PeerId, handle: u64) {
        let Some(peer) = self.peers.live(id) else { return };
        let Some(lease) = peer.leases.remove(&handle) else { return };
        lease.end();
        if peer.closing.is_none() {
            self.request(id, SlotId::NONE, Job::Drain);
            self.request(id, SlotId::NONE, Job::bare(Header::with(Kind::Release, handle)));
            self.mark_dirty(id);
        }
    }
}
