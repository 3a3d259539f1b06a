//! The memory behind a region, which lives until the last peer and the last operation are done with it.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, fence};
use std::sync::{Arc, Mutex};

use farside_verbs::Access;
use slab::Slab;

use super::atomic::Update;
use super::executor::Executor;
use super::grant::{Observer, WordId};
use super::owned::{Pinned, Registered, View, Views};
use super::registry::Registry;
use super::shared::{Span, SpanMut};
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::local::{Foreign, Source};
use crate::route::Adapter;
use crate::sys::{Creator, Fd, Mapping, Pages, lock};

/// The size and alignment of the status words that follow a shared region's data. The first counts
/// sleeping waiters. Each other holds the serial number of a grant while that is live.
pub(super) const STATUS: usize = 4096;

pub(crate) struct Memory {
    executor: Option<Executor>,
    bytes: Registered<Views>,
    storage: Arc<Storage>,
    pub(crate) len: usize,
    pub(crate) is_revocable: bool,
    /// The adapters through which peers may reach it. Empty for all.
    pub(super) devices: Vec<String>,
    pub(crate) creator: Creator,
    sleepers: Mutex<Slab<Arc<dyn Observer>>>,
    /// Stands in for the first status word where there is none.
    sleeper_count: AtomicU64,
    /// Which status words are taken.
    marks: Mutex<Slab<()>>,
}

pub(crate) enum Storage {
    /// The descriptor is there for as long as more peers may map it.
    Shared(Mapping, Mutex<Option<Fd>>),
    Private(Mapping),
    Exposed(Exposed),
}

pub(crate) enum UserMemory {
    Writable(Foreign),
    ReadOnly(Box<dyn Source + Send + Sync>),
}

impl UserMemory {
    pub(crate) fn span(&self) -> Span<'_> {
        match self {
            Self::Writable(foreign) => foreign.bytes().readable(),
            Self::ReadOnly(source) => source.span(),
        }
    }
}

/// The user's memory, which its region holds too. Whoever else lets go last may be inside an engine,
/// where an owner's destructor that takes a lock or uses the worker would never return.
pub(crate) struct Exposed(pub(crate) Option<Arc<UserMemory>>);

impl Drop for Exposed {
    fn drop(&mut self) {
        if let Some(last) = self.0.take().and_then(Arc::into_inner) {
            _ = crate::sys::thread::spawn("farside-release", || drop(last));
        }
    }
}

impl Storage {
    pub(crate) fn allocate(len: usize, is_shared: bool, pages: Pages) -> Result<Self> {
        let with_status = len.saturating_add(2 * STATUS - 1) / STATUS * STATUS;
        match is_shared.then(|| Mapping::shared("farside-region", with_status, pages)) {
            Some(Ok((mapping, fd))) => {
                return Ok(Self::Shared(mapping, Some(fd).into()));
            }
            Some(Err(error))
                if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) =>
            {
                return Err(error.context(
                    "each region that peers can map takes a descriptor, while ranges of one region and revocable regions take none",
                ));
            }
            Some(Err(error))
                if matches!(error.kind(), ErrorKind::LimitExceeded | ErrorKind::InvalidInput) =>
            {
                return Err(error);
            }
            // A sandbox that forbids shared memory leaves the other transports.
            Some(Err(error)) => tracing::warn!("no peer will map a region: {error}"),
            None => {}
        }
        Ok(Self::Private(Mapping::private(len, pages)?))
    }

    /// May be longer than the region.
    fn span(&self) -> Span<'_> {
        match self {
            Self::Shared(mapping, _) | Self::Private(mapping) => Span::of_mapping(mapping),
            Self::Exposed(Exposed(memory)) => {
                memory.as_deref().map_or(Span::EMPTY, UserMemory::span)
            }
        }
    }

    /// The same bytes, or none if they are read-only.
    fn span_mut(&self) -> SpanMut<'_> {
        match self {
            Self::Shared(mapping, _) | Self::Private(mapping) => Span::of_mapping(mapping),
            Self::Exposed(Exposed(memory)) => match memory.as_deref() {
                Some(UserMemory::Writable(foreign)) => foreign.bytes(),
                _ => Span::EMPTY,
            },
        }
    }
}

impl Memory {
    pub(crate) fn new(
        storage: Storage,
        len: usize,
        is_revocable: bool,
        devices: Vec<String>,
    ) -> Self {
        let storage = Arc::new(storage);
        Self {
            executor: None,
            bytes: Registered::of_views((
                View::new(storage.clone(), |storage| storage.span().first(len)),
                View::new(storage.clone(), |storage| storage.span_mut().first(len)),
            )),
            storage,
            len,
            is_revocable,
            devices,
            creator: Creator::now(),
            sleepers: Mutex::default(),
            sleeper_count: AtomicU64::new(0),
            marks: Mutex::default(),
        }
    }

    pub(crate) fn leave_atomics_to(
        &mut self,
        adapter: &Arc<Adapter>,
        config: &Config,
    ) -> Result<()> {
        let words = self.storage.span_mut().get(0, self.len.max(1).next_multiple_of(8));
        let words = words.filter(|words| words.address().is_multiple_of(8)).ok_or_else(|| {
            Error::new(
                ErrorKind::Misaligned,
                "an adapter's atomics need memory that starts and ends at multiples of 8 bytes",
            )
        })?;
        let target = self.pin(adapter, (0, words.len()), 0, Access::REMOTE_ATOMIC)?;
        self.executor = Some(Executor::new(adapter, config, target)?);
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn span(&self) -> Span<'_> {
        self.bytes.span()
    }

    /// Empty if the memory is read-only.
    #[inline(always)]
    pub(crate) fn span_mut(&self) -> SpanMut<'_> {
        self.bytes.span_mut()
    }

    pub(super) fn registry(&self) -> &Registry {
        self.bytes.registry()
    }

    /// Registers a range for peers, under its address plus `shift`.
    pub(super) fn pin(
        &self,
        adapter: &Adapter,
        (offset, len): (usize, usize),
        shift: u64,
        access: Access,
    ) -> Result<Pinned> {
        let storage = self.storage.clone();
        if access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC) {
            let range = View::new(storage, |storage| storage.span_mut().skip(offset).first(len));
            return Pinned::new(adapter, range, shift, access);
        }
        let range = View::new(storage, |storage| storage.span().skip(offset).first(len));
        Pinned::new(adapter, range, shift, access)
    }

    /// Gets a range huge pages before it is registered, which takes up all its memory anyway.
    pub(super) fn prepare_registration(&self, offset: usize, len: usize) {
        if let Storage::Shared(mapping, _) = &*self.storage
            && crate::route::locked_memory_limit().is_none_or(|limit| len <= limit)
        {
            mapping.collapse(offset, len);
        }
    }

    /// The adapter that runs the atomics, unless the CPU does.
    pub(super) fn executor(&self) -> Option<&Arc<Adapter>> {
        self.executor.as_ref().map(|executor| &executor.adapter)
    }

    /// The aligned word at `offset`.
    #[inline(always)]
    pub(crate) fn load(&self, offset: usize) -> Option<u64> {
        // Pairs with the releasing store in `Signal::give`.
        self.span_mut().word(offset).map(|word| word.load(Acquire))
    }

    /// The word must be aligned and in bounds.
    #[inline]
    pub(crate) fn update(&self, offset: usize, update: Update) -> Result<u64> {
        match &self.executor {
            Some(executor) => executor.run(offset, update),
            None => Ok(update.run(self.span_mut(), offset).unwrap_or_default()),
        }
    }

    /// False if there is no descriptor, or `send` fails.
    pub(super) fn pass_descriptor(&self, send: impl FnOnce(BorrowedFd<'_>) -> bool) -> bool {
        let Storage::Shared(_, fd) = &*self.storage else { return false };
        lock(fd).as_ref().is_some_and(|fd| send(fd.as_fd()))
    }

    /// Mappings stay, and peers that come later are served.
    pub(crate) fn close_descriptor(&self) {
        if let Storage::Shared(_, fd) = &*self.storage {
            lock(fd).take();
        }
    }

    fn status(&self) -> SpanMut<'_> {
        match &*self.storage {
            Storage::Shared(mapping, _) => {
                Span::of_mapping(mapping).skip(self.status_offset()).first(STATUS)
            }
            _ => Span::EMPTY,
        }
    }

    fn status_offset(&self) -> usize {
        self.len.next_multiple_of(STATUS)
    }

    /// Shows peers that map the region that a grant is live. Returns the word's offset in the memfd,
    /// if there is one to spare.
    pub(super) fn mark(&self, serial: u64) -> Option<usize> {
        let mut marks = lock(&self.marks);
        let offset = 8 * (marks.vacant_key() + 1);
        self.status().word(offset)?.store(serial, SeqCst);
        marks.insert(());
        Some(self.status_offset() + offset)
    }

    pub(super) fn unmark(&self, offset: usize) {
        let offset = offset - self.status_offset();
        self.status().word(offset).inspect(|word| word.store(0, SeqCst));
        lock(&self.marks).remove(offset / 8 - 1);
    }

    #[inline(always)]
    pub(crate) fn word_id(&self, offset: usize) -> WordId {
        WordId { memory: std::ptr::from_ref(self).addr(), offset }
    }

    /// Tells the workers that sleep on a word here of a signal, but for the one that is calling.
    #[inline]
    pub(crate) fn wake_waiters(&self, offset: usize, caller: &dyn Observer) -> WordId {
        let word = self.word_id(offset);
        fence(SeqCst);
        if self.sleeper_count.load(Relaxed) != 0 {
            let sleepers = lock(&self.sleepers);
            let others = sleepers
                .iter()
                .filter(|(_, sleeper)| !std::ptr::addr_eq(Arc::as_ptr(sleeper), caller));
            others.for_each(|(_, sleeper)| sleeper.signalled(word));
        }
        word
    }

    fn count_sleepers(&self, count: usize) {
        self.sleeper_count.store(count as u64, Relaxed);
        self.status().word(0).inspect(|word| word.store(count as u64, Relaxed));
        fence(SeqCst);
    }
}

/// While this lives, signals to a region wake a worker.
pub(crate) struct Sleeper(Arc<Memory>, usize);

impl Sleeper {
    pub(crate) fn new(memory: Arc<Memory>, worker: Arc<dyn Observer>) -> Self {
        let mut sleepers = lock(&memory.sleepers);
        let number = sleepers.insert(worker);
        memory.count_sleepers(sleepers.len());
        drop(sleepers);
        Self(memory, number)
    }
}

impl Drop for Sleeper {
    fn drop(&mut self) {
        let mut sleepers = lock(&self.0.sleepers);
        sleepers.remove(self.1);
        self.0.count_sleepers(sleepers.len());
    }
}
