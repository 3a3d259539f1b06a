//! A domain: a farside context, and the memory that its peers may access.

use std::collections::hash_map::Entry;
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

/// A write that is on its way into one holds a clone.
#[derive(Default)]
pub struct Registrations(HashMap<u64, Arc<Registration>>);

pub struct Registration {
    pub region: Region,
    access: u64,
    /// Counts the peers' writes, and their atomics that may write.
    pub counter: OnceLock<Arc<Counter>>,
}

impl Domain {
    pub fn new() -> Result<Self> {
        let context = settings().and_then(Context::with_config).map_err(logged)?;
        Ok(Self { host: Host::new(context.config())?, context, registrations: Mutex::default() })
    }

    pub fn registrations(&self) -> MutexGuard<'_, Registrations> {
        lock(&self.registrations)
    }

    /// False if peers get no right to it. It then needs no registration, and takes no key.
    pub fn register(&self, memory: Memory, access: u64, key: u64) -> Result<bool> {
        if access & (FI_REMOTE_READ | FI_REMOTE_WRITE) == 0 {
            return Ok(false);
        }
        // Peers reach it through the endpoints' handlers alone, so its own key grants nothing.
        let region = self.context.region_builder(Access::NONE).expose(memory.into());
        let region = region.map_err(logged)?;
        match self.registrations().0.entry(key) {
            Entry::Occupied(_) => return Err(FI_ENOKEY),
            Entry::Vacant(place) => {
                place.insert(Arc::new(Registration { region, access, counter: OnceLock::new() }))
            }
        };
        Ok(true)
    }

    pub fn count_writes(&self, key: u64, counter: Arc<Counter>) -> Result {
        let registrations = self.registrations();
        registrations.find(key, FI_REMOTE_WRITE, 0, 0)?.counter.set(counter).or(Err(FI_EINVAL))
    }

    pub fn deregister(&self, key: u64) -> Result {
        match self.registrations().0.entry(key) {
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

impl Registrations {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The registration of `key`, if it gives the `rights` to `len` bytes at `offset`.
    pub fn find(
        &self,
        key: u64,
        rights: u64,
        offset: u64,
        len: usize,
    ) -> Result<&Arc<Registration>> {
        let found = self.0.get(&key).ok_or(FI_EKEYREJECTED)?;
        let end = offset.checked_add(len as u64).filter(|end| *end <= found.region.len() as u64);
        (end.is_some() && found.access & rights == rights).then_some(found).ok_or(FI_EACCES)
    }
}
