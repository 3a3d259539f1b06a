//! A domain: a farside context, and the memory that its peers may access.

use std::collections::hash_map::Entry;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use farside::{Access, Config, Context, Origin, Region};
use foldhash::HashMap;

use crate::completion::Counter;
use crate::error::{Result, logged};
use crate::lock;
use crate::name::Host;
use crate::sys::Memory;
use crate::sys::constants::*;

pub struct Domain {
    pub context: Context,
    pub host: Host,
    /// By key. Atomics exclude each other by this lock.
    registrations: Mutex<Registrations>,
}

/// A write that is on its way into one holds a clone of it.
pub struct Registrations {
    by_key: HashMap<u64, Arc<Registration>>,
    /// Whether an offset beyond one registration may reach into another.
    ///
    /// Open MPI keeps a pointer into the owner's list of a dynamic window's regions. When the owner attaches
    /// more, an access in flight goes on with a neighbour's key, and an offset from that neighbour's start.
    shares_keys: bool,
}

pub struct Registration {
    /// It becomes `region` when a peer first uses it. Open MPI registers each local buffer, and
    /// hides a part of a dynamic window from other ranks while it registers more.
    unused: Mutex<Option<Memory>>,
    region: OnceLock<Result<Region>>,
    addresses: Range<u64>,
    access: u64,
    /// Counts the peers' writes, and their atomics that may write.
    pub counter: OnceLock<Arc<Counter>>,
}

impl Domain {
    pub fn new() -> Result<Self> {
        let context = settings().and_then(Context::with_config).map_err(logged)?;
        let shares_keys = std::env::var_os("FI_FARSIDE_SHARE_KEYS").is_some_and(|it| it == "1");
        let registrations = Mutex::new(Registrations { by_key: HashMap::default(), shares_keys });
        Ok(Self { host: Host::new(context.config())?, context, registrations })
    }

    pub fn registrations(&self) -> MutexGuard<'_, Registrations> {
        lock(&self.registrations)
    }

    /// False if peers get no right to it. It then needs no registration, and takes no key.
    pub fn register(&self, memory: Memory, access: u64, key: u64) -> Result<bool> {
        if access & (FI_REMOTE_READ | FI_REMOTE_WRITE) == 0 {
            return Ok(false);
        }
        let addresses =
            memory.address() as u64..(memory.address() as u64).saturating_add(memory.len() as u64);
        let unused = Mutex::new(Some(memory));
        let (region, counter) = Default::default();
        match self.registrations().by_key.entry(key) {
            Entry::Occupied(_) => return Err(FI_ENOKEY),
            Entry::Vacant(place) => {
                place.insert(Arc::new(Registration { unused, region, addresses, access, counter }))
            }
        };
        Ok(true)
    }

    pub fn count_writes(&self, key: u64, counter: Arc<Counter>) -> Result {
        let registrations = self.registrations();
        registrations.find(key, FI_REMOTE_WRITE, 0, 0)?.0.counter.set(counter).or(Err(FI_EINVAL))
    }

    pub fn deregister(&self, key: u64) -> Result {
        match self.registrations().by_key.entry(key) {
            Entry::Occupied(entry) if Arc::strong_count(entry.get()) > 1 => return Err(FI_EBUSY),
            Entry::Occupied(entry) => drop(entry.remove()),
            Entry::Vacant(_) => {}
        }
        Ok(())
    }
}

/// No program of libfabric's may count on a send that ends without a receive. So all but short
/// messages on one host wait for theirs, and may then be copied only once.
fn settings() -> farside::Result<Config> {
    let mut config = Config::from_env()?;
    if *config.get("shm_eager_limit")?.origin() == Origin::Default {
        config.set("shm_eager_limit", "16KiB")?;
    }
    Ok(config)
}

impl Registration {
    pub fn region(&self, context: &Context) -> Result<&Region> {
        let expose = || {
            let memory = lock(&self.unused).take().ok_or(FI_EOTHER)?;
            // Peers reach it through the endpoints' handlers alone, so its own key grants nothing.
            context.region_builder(Access::NONE).expose(memory.into()).map_err(logged)
        };
        self.region.get_or_init(expose).as_ref().map_err(|code| *code)
    }
}

impl Registrations {
    pub fn is_empty(&self) -> bool {
        self.by_key.is_empty()
    }

    /// The registration that gives the `rights` to `len` bytes at `offset` from `key`, and their offset in it.
    pub fn find(
        &self,
        key: u64,
        rights: u64,
        offset: u64,
        len: usize,
    ) -> Result<(&Arc<Registration>, usize)> {
        let named = self.by_key.get(&key).ok_or(FI_EKEYREJECTED)?;
        let start = named.addresses.start.wrapping_add(offset);
        let end = start.checked_add(len as u64).ok_or(FI_EACCES)?;
        let others = self.shares_keys.then(|| self.by_key.values()).into_iter().flatten();
        let found = [named].into_iter().chain(others).find(|it| {
            it.addresses.start <= start && end <= it.addresses.end && it.access & rights == rights
        });
        found.map(|it| (it, (start - it.addresses.start) as usize)).ok_or(FI_EACCES)
    }
}
