//! Memory that peers may access.

pub(crate) mod read_only;

use std::fmt;
use std::ops::RangeBounds;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use foldhash::HashMap;

use crate::error::{Error, ErrorKind, Result};
use crate::memory::access::{Access, check_word, out_of_range, resolve};
use crate::memory::atomic::{Atomic, Word};
use crate::memory::backing::{Exposed, Memory, Storage, UserMemory};
use crate::memory::grant::Grant;
use crate::memory::key::Key;
use crate::memory::local::{Foreign, InRegion, InWritableRegion, Sink, Source};
use crate::memory::shared::Span;
use crate::protocol::transport::Transport;
use crate::resources::Resources;
use crate::sys::{HUGE_PAGE, Pages, lock};

/// Memory that peers may put to, get from and change atomically. It starts as zeros.
///
/// A peer can write it at any time, so it offers copies and word operations, and never a slice.
/// Clones share it, and its keys go stale when the last is dropped.
///
/// ```
/// use farside::{Access, Context};
///
/// let region = Context::new()?.region(4096, Access::READ_WRITE)?;
/// region.write(8, &[7u64])?;
/// assert_eq!(region.load(8)?, 7);
/// # Ok::<(), farside::Error>(())
/// ```
#[derive(Clone)]
pub struct Region {
    pub(crate) memory: Arc<Memory>,
    keys: Arc<Keys>,
}

struct Keys {
    resources: Arc<Resources>,
    whole: Arc<Grant>,
    others: Mutex<HashMap<Key, Arc<Grant>>>,
    /// Dropped after the grants, so that memory which nothing else uses is released on the spot.
    _exposed: Option<Arc<UserMemory>>,
}

/// The choices that a [`Region`] is made with. It comes from [`Context::region_builder`](crate::Context::region_builder).
#[must_use]
pub struct RegionBuilder {
    resources: Arc<Resources>,
    access: Access,
    devices: Vec<String>,
    huge_pages: Option<bool>,
    numa_node: Option<u32>,
    revocable: bool,
    adapter_atomics: bool,
}

/// A part of a [`Region`], as the local side of operations. Any number of them may use it at once.
#[derive(Clone)]
pub struct RegionRange {
    memory: Arc<Memory>,
    offset: usize,
    len: usize,
}

impl RegionBuilder {
    pub(crate) fn new(resources: Arc<Resources>, access: Access) -> Self {
        Self {
            numa_node: resources.config.numa_node,
            resources,
            access,
            devices: Vec::new(),
            huge_pages: None,
            revocable: false,
            adapter_atomics: false,
        }
    }

    /// Registers the region with these RDMA devices alone. A peer that comes through another is served by the CPU.
    pub fn devices<S: Into<String>>(self, names: impl IntoIterator<Item = S>) -> Self {
        Self { devices: names.into_iter().map(Into::into).collect(), ..self }
    }

    /// Whether to use huge pages where the system gives them. By default, regions of 16 MiB and more do.
    pub fn huge_pages(self, wanted: bool) -> Self {
        Self { huge_pages: Some(wanted), ..self }
    }

    /// Puts the region's pages on this NUMA node, while the node has room. The default is the
    /// `numa_node` setting. Memory that is [exposed](Self::expose) stays where it is.
    pub fn numa_node(self, node: u32) -> Self {
        Self { numa_node: Some(node), ..self }
    }

    /// Makes [`Region::revoke`] and [`Endpoint::abort`](crate::Endpoint::abort) final: once they
    /// return, the peer changes no more bytes. Peers on the same host are then served, and do not map the region.
    pub fn revocable(self, revocable: bool) -> Self {
        Self { revocable, ..self }
    }

    /// Has an RDMA adapter run the region's atomics instead of the CPU: the first of the allowed
    /// devices that can. Verbs peers then add and compare-and-swap without the owner's CPU, and all
    /// other atomics take a trip through that adapter.
    pub fn adapter_atomics(self, adapter_atomics: bool) -> Self {
        Self { adapter_atomics, ..self }
    }

    /// Makes a region of `len` zeroed bytes.
    pub fn build(self, len: usize) -> Result<Region> {
        self.resources.creator.check()?;
        let is_shared = !self.revocable
            && self.access != Access::NONE
            && self.resources.config.transports.contains(&Transport::Shm);
        let huge = self.huge_pages.unwrap_or(len >= 8 * HUGE_PAGE);
        let storage = Storage::allocate(len, is_shared, Pages { huge, node: self.numa_node });
        self.finish(
            storage.map_err(|error| {
                error.context(format_args!("cannot make a region of {len} bytes"))
            })?,
            len,
        )
    }

    /// Makes a region of memory that exists already. It counts as in use, and as written, until its
    /// owner is dropped. Peers on the same host are served, and do not map it.
    pub fn expose(self, memory: Foreign) -> Result<Region> {
        self.resources.creator.check()?;
        self.expose_any(UserMemory::Writable(memory))
    }

    fn expose_any(self, memory: UserMemory) -> Result<Region> {
        let len = memory.span().len();
        self.revocable(true).finish(Storage::Exposed(Exposed(Some(Arc::new(memory)))), len)
    }

    fn finish(self, storage: Storage, len: usize) -> Result<Region> {
        let Self { resources, access, devices, .. } = self;
        let mut adapters = match self.adapter_atomics || !devices.is_empty() {
            true => resources.adapters.usable(&resources.config)?,
            false => Vec::new(),
        };
        if let Some(name) = devices
            .iter()
            .find(|name| !adapters.iter().any(|adapter| adapter.name.eq_ignore_ascii_case(name)))
        {
            let names: Vec<_> = adapters.iter().map(|adapter| &adapter.name).collect();
            let text = format!(
                "cannot make a region: no usable RDMA device is named {name:?} (there are {names:?})"
            );
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        adapters.retain(|adapter| {
            devices.is_empty() || devices.iter().any(|name| adapter.name.eq_ignore_ascii_case(name))
        });
        let _exposed =
            if let Storage::Exposed(Exposed(exposed)) = &storage { exposed.clone() } else { None };
        let mut memory = Memory::new(storage, len, self.revocable, devices);
        if self.adapter_atomics {
            let adapter = adapters.iter().find(|adapter| adapter.has_atomics).ok_or_else(|| {
                let text = "cannot make a region with adapter atomics: no usable RDMA device has them (leave atomics to the CPU)";
                Error::new(ErrorKind::Unsupported, text)
            })?;
            memory.leave_atomics_to(adapter, &resources.config)?;
        }
        let memory = Arc::new(memory);
        let whole = resources.grants.add(&memory, (0, len), access);
        Ok(Region {
            memory,
            keys: Arc::new(Keys { resources, whole, others: Mutex::default(), _exposed }),
        })
    }
}

impl Region {
    /// Its size in bytes.
    pub fn len(&self) -> usize {
        self.memory.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The most that a key to it can allow.
    pub fn access(&self) -> Access {
        self.keys.whole.access
    }

    /// The key to the whole region, with all its rights. It is the same at every call.
    pub fn key(&self) -> Key {
        self.keys.whole.key.clone()
    }

    /// A new key to a range, with some of the region's rights. Its holder's offsets count from the range's start.
    pub fn grant(&self, range: impl RangeBounds<usize>, access: Access) -> Result<Key> {
        self.memory.creator.check()?;
        self.access().require(access)?;
        let grant =
            self.keys.resources.grants.add(&self.memory, resolve(range, self.len())?, access);
        let key = grant.key.clone();
        lock(&self.keys.others).insert(key.clone(), grant);
        Ok(key)
    }

    /// Makes a key stale. No operation that starts from now on changes or reads a byte through it.
    ///
    /// One that is under way may still finish, unless the region is [revocable](RegionBuilder::revocable).
    /// On verbs, one that starts before its peer has heard makes that peer set up its queue pair again.
    pub fn revoke(&self, key: &Key) -> Result<()> {
        self.memory.creator.check()?;
        let whole = Some(&self.keys.whole).filter(|whole| whole.key == *key && whole.is_live());
        // The lock is held throughout, so that of two callers neither returns before the grant has ended.
        let mut others = lock(&self.keys.others);
        let grant = others.remove(key).or(whole.cloned()).ok_or_else(|| {
            Error::new(
                ErrorKind::StaleKey,
                "cannot revoke the key: it is not of this region, or was revoked before",
            )
        })?;
        let ended = self.keys.resources.grants.end(&grant, true);
        ended.map_err(|error| error.context("the key is stale, but an adapter may still honour it"))
    }

    /// Copies out as many bytes from `offset` as `buffer` holds.
    #[inline]
    pub fn read(&self, offset: usize, buffer: &mut (impl Sink + ?Sized)) -> Result<()> {
        let sink = buffer.span_mut();
        self.within(self.memory.span(), offset, sink.len()).map(|part| sink.copy_from(part))
    }

    /// Copies `data` in at `offset`.
    #[inline]
    pub fn write(&self, offset: usize, data: &(impl Source + ?Sized)) -> Result<()> {
        let data = data.span();
        self.within(self.memory.span_mut(), offset, data.len()).map(|part| part.copy_from(data))
    }

    /// Reads the aligned 64-bit word at `offset`. What was put before a signal to it is then visible.
    #[inline]
    pub fn load(&self, offset: usize) -> Result<u64> {
        self.check_word(offset, 8).map(|()| self.memory.load(offset).unwrap_or_default())
    }

    /// Changes the aligned word at `offset`, atomically against peers too, and returns its old value.
    #[inline]
    pub fn fetch<W: Word>(&self, offset: usize, atomic: Atomic<W>) -> Result<W> {
        self.check_word(offset, size_of::<W>())?;
        self.memory.update(offset, atomic.into()).map(W::narrow)
    }

    /// A part of the region, to put from, get into, send or receive.
    pub fn range(&self, range: impl RangeBounds<usize>) -> Result<RegionRange> {
        let (offset, len) = resolve(range, self.len())?;
        Ok(RegionRange { memory: self.memory.clone(), offset, len })
    }

    /// The region's first byte, valid while a clone of the region lives; `None` if the CPU cannot
    /// reach it. Whoever makes a reference from it must know that no peer writes those bytes meanwhile.
    pub fn as_ptr(&self) -> Option<NonNull<u8>> {
        Some(self.memory.span_mut().start())
    }

    #[inline(always)]
    pub(crate) fn check_word(&self, offset: usize, width: usize) -> Result<()> {
        self.memory.creator.check()?;
        check_word(self.memory.span().address(), self.len(), offset, width)
    }

    #[inline(always)]
    fn within<'a, const WRITE: bool>(
        &self,
        all: Span<'a, WRITE>,
        offset: usize,
        len: usize,
    ) -> Result<Span<'a, WRITE>> {
        self.memory.creator.check()?;
        all.get(offset, len).ok_or_else(|| out_of_range("region", self.len(), offset, len))
    }
}

impl Drop for Keys {
    fn drop(&mut self) {
        let memory = &self.whole.memory;
        if !memory.creator.is_here() {
            return std::mem::forget(self.resources.clone());
        }
        for grant in lock(&self.others).values().chain([&self.whole]) {
            _ = self.resources.grants.end(grant, memory.is_revocable);
        }
    }
}

impl RegionRange {
    /// Its size in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
}

impl InRegion for Region {
    #[inline(always)]
    fn memory(&self) -> &Arc<Memory> {
        &self.memory
    }
}

impl InRegion for RegionRange {
    #[inline(always)]
    fn memory(&self) -> &Arc<Memory> {
        &self.memory
    }

    #[inline(always)]
    fn part<'a, const WRITE: bool>(&self, all: Span<'a, WRITE>) -> Span<'a, WRITE> {
        all.skip(self.offset).first(self.len)
    }
}

impl InWritableRegion for Region {}
impl InWritableRegion for RegionRange {}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Region").field("len", &self.len()).finish_non_exhaustive()
    }
}

impl fmt::Debug for RegionRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RegionRange").field("len", &self.len()).finish_non_exhaustive()
    }
}

impl fmt::Debug for RegionBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RegionBuilder").field("access", &self.access).finish_non_exhaustive()
    }
}
