//! What a key stands for at its owner: a range, rights, and the peers that hold it.

use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, PoisonError, RwLock};

use farside_verbs::raw::Registration;
use farside_verbs::{self as verbs};
use foldhash::HashMap;
use slab::Slab;
use zerocopy::FromZeros;

use super::atomic::Update;
use super::backing::Memory;
use super::registry::register;
use super::shared::SpanMut;
use crate::protocol::frame::{Refusal, Terms};
use crate::sys::{lock, random};
use crate::transport::verbs::route::Adapter;
use crate::{Access, Key, Result};

/// A worker, as memory tells it of events from any thread.
pub(crate) trait Observer: Send + Sync {
    /// The grant has ended that was held under this name.
    fn retired(&self, name: (u64, u64));
    fn signalled(&self);
}

/// A context's live grants.
pub(crate) struct Grants {
    incarnation: [u8; 8],
    /// Ids are keyed hashes of serial numbers, so making one cannot fail.
    seed: [u8; 32],
    serials: AtomicU64,
    table: Mutex<HashMap<[u8; 16], Arc<Grant>>>,
}

pub(crate) struct Grant {
    // Its registrations are dropped before the memory.
    state: Mutex<State>,
    pub(crate) memory: Arc<Memory>,
    pub(crate) access: Access,
    pub(crate) len: usize,
    pub(super) key: Key,
    offset: usize,
    serial: u64,
    /// Moves the range's address for adapters to a random place. Adapters recycle keys, and a late
    /// operation must not fit the next registration that gets the same one.
    shift: u64,
    live: AtomicBool,
    /// Held for reading while the CPU works on a revocable range.
    busy: RwLock<()>,
}

#[derive(Default)]
struct State {
    holders: Slab<(Arc<dyn Observer>, (u64, u64))>,
    /// By the adapter's index.
    registrations: Vec<(usize, Registration)>,
    /// The offset of its status word.
    mark: Option<usize>,
}

impl Grants {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self {
            incarnation: random()?,
            seed: random()?,
            serials: AtomicU64::new(1),
            table: Mutex::default(),
        })
    }

    /// The range must lie within the memory.
    pub(super) fn add(
        &self,
        memory: &Arc<Memory>,
        (offset, len): (usize, usize),
        access: Access,
    ) -> Arc<Grant> {
        let serial = self.serials.fetch_add(1, Relaxed);
        let hash = *blake3::keyed_hash(&self.seed, &serial.to_le_bytes()).as_bytes();
        let key = Key { incarnation: self.incarnation, id: std::array::from_fn(|i| hash[i]) };
        // Multiples of 1 GiB keep the address's offset in a page of any size.
        let shift =
            u64::from_le_bytes(std::array::from_fn(|i| hash[16 + i])) >> 2 & !((1 << 30) - 1);
        let (state, busy, live) = (Mutex::default(), RwLock::default(), AtomicBool::new(true));
        let grant = Arc::new(Grant {
            state,
            memory: memory.clone(),
            access,
            len,
            key,
            offset,
            serial,
            shift,
            live,
            busy,
        });
        lock(&self.table).insert(grant.key.id, grant.clone());
        grant
    }

    pub(crate) fn find(&self, key: &Key) -> Result<Arc<Grant>, Refusal> {
        if key.incarnation != self.incarnation {
            return Err(Refusal::OtherProcess);
        }
        lock(&self.table).get(&key.id).cloned().ok_or(Refusal::Stale)
    }

    /// Ends a grant and tells its holders. With `at_once` adapters lose their access now. Otherwise they
    /// keep it until the holders have heard, so that an operation under way does not fail its endpoint.
    pub(super) fn end(&self, grant: &Grant, at_once: bool) {
        lock(&self.table).remove(&grant.key.id);
        let mut state = lock(&grant.state);
        grant.live.store(false, Release);
        if let Some(mark) = state.mark.take() {
            grant.memory.unmark(mark);
        }
        state.holders.iter().for_each(|(_, (holder, name))| holder.retired(*name));
        if at_once {
            state.registrations.clear();
        }
        drop(state);
        drop(grant.busy.write());
    }
}

impl Grant {
    #[inline(always)]
    fn span(&self) -> SpanMut<'_> {
        self.memory.span().skip(self.offset).first(self.len)
    }

    pub(crate) fn address(&self) -> u64 {
        self.span().address()
    }

    #[inline(always)]
    pub(crate) fn is_live(&self) -> bool {
        self.live.load(Acquire)
    }

    /// Lets `work` use the range, unless the grant has ended. A revocation waits for it.
    #[inline(always)]
    pub(crate) fn with<R>(&self, work: impl FnOnce(SpanMut<'_>) -> R) -> Option<R> {
        let _busy = self
            .memory
            .is_revocable
            .then(|| self.busy.read().unwrap_or_else(PoisonError::into_inner));
        self.is_live().then(|| work(self.span()))
    }

    /// The word must be aligned and in bounds.
    pub(crate) fn update(&self, offset: usize, update: Update) -> Option<Result<u64>> {
        self.with(|_| self.memory.update(self.offset + offset, update))
    }

    /// The terms on which the owner's CPU serves a holder.
    pub(crate) fn terms(&self, handle: u64) -> Terms {
        Terms {
            handle: handle.into(),
            len: (self.len as u64).into(),
            address: (self.address() % 8).into(),
            access: self.access.bits(),
            flags: if self.memory.executor().is_some() { Terms::ADAPTER_ATOMICS } else { 0 },
            ..Terms::new_zeroed()
        }
    }

    /// Lets the holder map the range, if the region allows that and `send` can pass its memfd.
    pub(crate) fn offer_mapping(
        &self,
        terms: &mut Terms,
        send: impl FnOnce(BorrowedFd<'_>) -> bool,
    ) {
        let mut state = lock(&self.state);
        if state.mark.is_none() && self.is_live() {
            state.mark = self.memory.mark(self.serial);
        }
        if let Some(mark) = state.mark
            && self.memory.descriptor().is_some_and(send)
        {
            terms.flags |= Terms::MAPPED;
            (terms.address, terms.status, terms.serial) =
                ((self.offset as u64).into(), (mark as u64).into(), self.serial.into());
        }
    }

    /// Lets the holder's adapter reach the range, if the region allows that.
    pub(crate) fn offer_registration(
        &self,
        terms: &mut Terms,
        adapter: &Arc<Adapter>,
        peer_has_atomics: bool,
    ) -> Result<()> {
        let devices = &self.memory.devices;
        let is_allowed = devices.is_empty()
            || devices.iter().any(|name| name.eq_ignore_ascii_case(&adapter.name));
        let runs_atomics = self.access.contains(Access::ATOMIC)
            && self.memory.executor().is_some_and(|own| Arc::ptr_eq(own, adapter));
        let mut access = verbs::Access::empty();
        access.set(verbs::Access::REMOTE_READ, self.access.contains(Access::READ));
        access.set(verbs::Access::REMOTE_WRITE, self.access.contains(Access::WRITE));
        access.set(verbs::Access::REMOTE_ATOMIC, runs_atomics);
        let mut state = lock(&self.state);
        if !is_allowed || access.is_empty() || self.len == 0 || !self.is_live() {
            return Ok(());
        }
        let known = state.registrations.iter().find(|(index, _)| *index == adapter.index);
        let remote = match known {
            Some((_, registration)) => registration.remote_address(),
            None => {
                // SAFETY: the grant keeps the memory longer than the registration, and no reference covers a region.
                let registration = unsafe {
                    register(adapter, self.span().readable(), self.address() + self.shift, access)
                }?;
                let remote = registration.remote_address();
                state.registrations.push((adapter.index, registration));
                remote
            }
        };
        (terms.address, terms.rkey) = (remote.address.into(), remote.key.into());
        terms.flags |= Terms::NATIVE
            | if runs_atomics && peer_has_atomics { Terms::NATIVE_ATOMICS } else { 0 };
        Ok(())
    }
}

/// A peer's use of a grant. It keeps the memory, so an operation that is late reaches nothing else.
pub(crate) struct Hold {
    pub(crate) grant: Arc<Grant>,
    number: usize,
}

impl Hold {
    /// `None` if the grant has ended.
    pub(crate) fn new(
        grant: Arc<Grant>,
        holder: Arc<dyn Observer>,
        name: (u64, u64),
    ) -> Option<Self> {
        let mut state = lock(&grant.state);
        let number = grant.is_live().then(|| state.holders.insert((holder, name)))?;
        drop(state);
        Some(Self { grant, number })
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        lock(&self.grant.state).holders.remove(self.number);
    }
}
