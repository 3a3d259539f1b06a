//! What a key stands for at its owner: a range, rights, and the peers that hold it.

use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, PoisonError, RwLock};

use farside_verbs::{self as verbs};
use foldhash::HashMap;
use slab::Slab;
use zerocopy::FromZeros;

use super::atomic::Update;
use super::backing::Memory;
use super::owned::Pinned;
use super::registry::{Granted, SHIFT_UNIT};
use super::shared::{Span, SpanMut};
use crate::error::Result;
use crate::memory::access::Access;
use crate::memory::key::Key;
use crate::protocol::frame::{Refusal, Terms};
use crate::route::Adapter;
use crate::sys::{lock, random};

/// A worker, as memory tells it of events from any thread.
pub(crate) trait Observer: Send + Sync {
    /// The grant has ended that was held under this name.
    fn retired(&self, name: (u64, u32));
    fn signalled(&self, word: WordId);
}

/// Names a word of a region, for as long as that lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct WordId {
    /// The address of the region's [`Memory`].
    pub(crate) memory: usize,
    pub(crate) offset: usize,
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
    state: Mutex<State>,
    /// Held while it is being registered, which no engine may wait for.
    registering: Mutex<()>,
    pub(crate) memory: Arc<Memory>,
    pub(crate) access: Access,
    pub(crate) len: usize,
    pub(crate) key: Key,
    pub(crate) offset: usize,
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
    holders: Slab<(Arc<dyn Observer>, (u64, u32))>,
    /// By the adapter's index.
    registrations: Vec<(usize, Pinned)>,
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
    pub(crate) fn add(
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
            u64::from_le_bytes(std::array::from_fn(|i| hash[16 + i])) >> 4 & !(SHIFT_UNIT - 1);
        let (state, busy, live) = (Mutex::default(), RwLock::default(), AtomicBool::new(true));
        let grant = Arc::new(Grant {
            state,
            registering: Mutex::default(),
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
    /// keep it until the holders have heard, so that an operation under way does not fail its queue pair.
    pub(crate) fn end(&self, grant: &Grant, at_once: bool) -> Result<()> {
        lock(&self.table).remove(&grant.key.id);
        let mut state = lock(&grant.state);
        grant.live.store(false, Release);
        if let Some(mark) = state.mark.take() {
            grant.memory.unmark(mark);
        }
        state.holders.iter().for_each(|(_, (holder, name))| holder.retired(*name));
        grant.memory.registry().forget_grant(grant.shift);
        let registrations =
            if at_once { std::mem::take(&mut state.registrations) } else { Vec::new() };
        drop(state);
        drop(grant.busy.write());
        registrations.into_iter().map(|(_, mut pinned)| pinned.release()).fold(Ok(()), Result::and)
    }
}

impl Grant {
    #[inline(always)]
    fn span(&self) -> Span<'_> {
        self.memory.span().skip(self.offset).first(self.len)
    }

    pub(crate) fn address(&self) -> u64 {
        self.span().address()
    }

    #[inline(always)]
    pub(crate) fn is_live(&self) -> bool {
        self.live.load(Acquire)
    }

    /// Whether nothing may use the range once the grant has ended, not even what is under way.
    pub(crate) fn is_revocable(&self) -> bool {
        self.memory.is_revocable
    }

    /// The range, for finishing what had started before the grant ended. `None` if it is revocable.
    pub(crate) fn lasting_span(&self) -> Option<Span<'_>> {
        (!self.is_revocable()).then(|| self.span())
    }

    /// Lets `work` read the range, unless the grant has ended. A revocation waits for it.
    #[inline(always)]
    pub(crate) fn read<R>(&self, work: impl FnOnce(Span<'_>) -> R) -> Option<R> {
        self.while_live(|| work(self.span()))
    }

    /// As [`Self::read`], for changing it. Read-only memory has no bytes here.
    #[inline(always)]
    pub(crate) fn with<R>(&self, work: impl FnOnce(SpanMut<'_>) -> R) -> Option<R> {
        self.while_live(|| work(self.memory.span_mut().skip(self.offset).first(self.len)))
    }

    #[inline(always)]
    fn while_live<R>(&self, work: impl FnOnce() -> R) -> Option<R> {
        let _busy = self
            .memory
            .is_revocable
            .then(|| self.busy.read().unwrap_or_else(PoisonError::into_inner));
        self.is_live().then(work)
    }

    /// The word must be aligned and in bounds.
    pub(crate) fn update(&self, offset: usize, update: Update) -> Option<Result<u64>> {
        self.while_live(|| self.memory.update(self.offset + offset, update))
    }

    /// The terms on which the owner's CPU serves a holder, but for the handle.
    pub(crate) fn terms(&self) -> Terms {
        Terms {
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
            && self.memory.pass_descriptor(send)
        {
            terms.flags |= Terms::MAPPED;
            (terms.address, terms.status, terms.serial) =
                ((self.offset as u64).into(), (mark as u64).into(), self.serial.into());
        }
    }

    /// Lets the holder's adapters reach the range, as far as the region allows that. Each of `rails` is
    /// this side's adapter, and whether the holder's has atomics. It is an error only if every one fails.
    ///
    /// Pinning gigabytes takes seconds, so this runs outside any engine.
    pub(crate) fn offer_registrations(
        &self,
        terms: &mut Terms,
        rails: &[(Arc<Adapter>, bool)],
    ) -> Result<()> {
        let mut failure = None;
        for (rail, (adapter, peer_has_atomics)) in rails.iter().enumerate() {
            match self.remote_key(adapter) {
                Ok(Some(rkey)) => {
                    (terms.address, terms.rkeys[rail]) =
                        ((self.address() + self.shift).into(), rkey.into());
                    terms.rails |= 1 << rail;
                    terms.atomic_rails |=
                        u8::from(self.runs_atomics(adapter) && *peer_has_atomics) << rail;
                }
                Ok(None) => {}
                // A device that has failed is no reason to refuse: the peer is served instead.
                Err(error) => failure = failure.or(adapter.check_health().ok().and(Some(error))),
            }
        }
        failure.filter(|_| terms.rails == 0).map_or(Ok(()), Err)
    }

    fn runs_atomics(&self, adapter: &Arc<Adapter>) -> bool {
        self.access.contains(Access::ATOMIC)
            && self.memory.executor().is_some_and(|own| Arc::ptr_eq(own, adapter))
    }

    fn remote_key(&self, adapter: &Arc<Adapter>) -> Result<Option<u32>> {
        let devices = &self.memory.devices;
        let is_allowed = devices.is_empty()
            || devices.iter().any(|name| name.eq_ignore_ascii_case(&adapter.name));
        let mut access = verbs::Access::empty();
        access.set(verbs::Access::REMOTE_READ, self.access.contains(Access::READ));
        access.set(verbs::Access::REMOTE_WRITE, self.access.contains(Access::WRITE));
        access.set(verbs::Access::REMOTE_ATOMIC, self.runs_atomics(adapter));
        if !is_allowed || access.is_empty() || self.len == 0 || !self.is_live() {
            return Ok(None);
        }
        let _registering = lock(&self.registering);
        let is_its = |(index, _): &&(usize, Pinned)| *index == adapter.index;
        if let Some((_, known)) = lock(&self.state).registrations.iter().find(is_its) {
            return Ok(Some(known.remote_address().key));
        }
        self.memory.prepare_registration(self.offset, self.len);
        let (range, relaxed) = ((self.offset, self.len), access | verbs::Access::RELAXED_ORDERING);
        let mut made = self.memory.pin(adapter, range, self.shift, relaxed)?;
        let (mut state, rkey) = (lock(&self.state), made.remote_address().key);
        if !self.is_live() {
            drop(state);
            return made.release().map(|()| None);
        } else if self.len == self.memory.len {
            let (local_key, is_writable) = (made.local_key(), access != verbs::Access::REMOTE_READ);
            self.memory
                .registry()
                .share_grant(adapter, Granted { local_key, shift: self.shift, is_writable });
        }
        state.registrations.push((adapter.index, made));
        Ok(Some(rkey))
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
        name: (u64, u32),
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
