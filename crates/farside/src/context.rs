//! The root of all other handles.

use std::fmt;
use std::sync::Arc;

use crate::config::Config;
use crate::error::Result;
use crate::memory::access::Access;
use crate::memory::buf::Buf;
use crate::region::{Region, RegionBuilder};
use crate::resources::Resources;
use crate::service::Service;
use crate::sys::tasks::Task;
use crate::worker::{Shared, Worker};

/// Settings, devices, registered memory and the service thread. Clones share them.
///
/// A process needs only one. Workers made from it keep it alive.
#[derive(Clone)]
pub struct Context(pub(crate) Arc<Parts>);

pub(crate) struct Parts {
    pub(crate) resources: Arc<Resources>,
    service: Option<Service>,
}

impl Context {
    /// Makes a context with the settings of the environment. See [`Config::from_env`].
    pub fn new() -> Result<Self> {
        Self::with_config(Config::from_env()?)
    }

    /// Makes a context with the given settings.
    pub fn with_config(config: Config) -> Result<Self> {
        let resources = Arc::new(Resources::new(config)?);
        let service = Some(Service::start(resources.tasks.clone())?);
        Ok(Self(Arc::new(Parts { resources, service })))
    }

    /// A context whose workers advance only when they are told to.
    #[cfg(any(test, fuzzing))]
    pub(crate) fn without_service(config: Config) -> Result<Self> {
        let resources = Arc::new(Resources::new(config)?);
        resources.registrar.is_inline.store(true, std::sync::atomic::Ordering::Relaxed);
        let service = Some(Service::idle(resources.tasks.clone())?);
        Ok(Self(Arc::new(Parts { resources, service })))
    }

    /// Its settings.
    pub fn config(&self) -> &Config {
        &self.0.resources.config
    }

    /// Makes a worker for the calling thread. Its operations take no lock.
    pub fn worker(&self) -> Result<Worker> {
        Worker::new(self)
    }

    /// Makes a worker that any thread or task may use. Its operations take a mutex, except on
    /// one thread that uses it many times in a row.
    pub fn shared_worker(&self) -> Result<Worker<Shared>> {
        Worker::new(self)
    }

    /// Makes a region of `len` zeroed bytes, to which peers may be given the rights in `access`.
    pub fn region(&self, len: usize, access: Access) -> Result<Region> {
        self.region_builder(access).build(len)
    }

    /// Starts to make a region with further choices.
    pub fn region_builder(&self, access: Access) -> RegionBuilder {
        RegionBuilder::new(self.0.resources.clone(), access)
    }

    /// Takes a buffer of `len` bytes from the pool. It holds zeros, or what an earlier buffer left.
    pub fn buf(&self, len: usize) -> Result<Buf> {
        self.0.resources.pool.take(len)
    }

    /// Turns a vector into a buffer, with no copy. Each adapter registers it once, when it first needs it.
    pub fn register(&self, bytes: Vec<u8>) -> Buf {
        Buf::adopt(bytes)
    }

    pub(crate) fn task(&self) -> Arc<Task> {
        self.0.service.as_ref().expect("only dropping takes the service").task()
    }

    pub(crate) fn engine(&self) -> Result<Arc<crate::engine::Core>> {
        self.0.resources.creator.check()?;
        self.0
            .service
            .as_ref()
            .expect("only dropping takes the service")
            .engine(self.0.resources.clone())
    }
}

impl Drop for Parts {
    fn drop(&mut self) {
        if !self.resources.creator.is_here() {
            std::mem::forget((self.service.take(), self.resources.clone()));
        }
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context").finish_non_exhaustive()
    }
}
