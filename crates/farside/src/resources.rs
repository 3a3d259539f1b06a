//! What the workers and regions of one context share.

use std::sync::Arc;

use crate::config::Config;
use crate::error::Result;
use crate::memory::buf::Pool;
use crate::memory::grant::Grants;
use crate::memory::registrar::Registrar;
use crate::route::Adapters;
use crate::sys::pool::ThreadPool;
use crate::sys::tasks::Tasks;
use crate::sys::{Creator, Mapping, Pages};

pub(crate) struct Resources {
    pub(crate) config: Config,
    pub(crate) grants: Grants,
    pub(crate) pool: Arc<Pool>,
    pub(crate) adapters: Adapters,
    /// What the service thread runs beside engines.
    pub(crate) tasks: Arc<Tasks>,
    pub(crate) pools: ThreadPools,
    pub(crate) registrar: Arc<Registrar>,
    pub(crate) creator: Creator,
}

/// Threads for what blocks. Each kind of work has its own, so that it waits for no other kind.
pub(crate) struct ThreadPools {
    pub(crate) names: ThreadPool,
    pub(crate) secret: ThreadPool,
    /// Two pools, because a client's negotiation of RDMA routes waits for a server's.
    pub(crate) client_routes: ThreadPool,
    pub(crate) server_routes: ThreadPool,
}

impl Resources {
    pub(crate) fn new(config: Config) -> Result<Self> {
        Adapters::check(&config)?;
        if let node @ Some(_) = config.numa_node {
            let trial = Mapping::private(1, Pages { huge: false, node });
            trial.map_err(|why| config.refuse("numa_node", why))?;
        }
        let pool = Pool::new(config.pool_limit, config.numa_node);
        Ok(Self {
            config,
            grants: Grants::new()?,
            pool,
            adapters: Adapters::new(),
            tasks: Arc::new(Tasks::new()?),
            pools: ThreadPools {
                names: ThreadPool::new("farside-resolve", 8),
                secret: ThreadPool::new("farside-secret", 1),
                client_routes: ThreadPool::new("farside-route", 16),
                server_routes: ThreadPool::new("farside-route", 16),
            },
            registrar: Arc::new(Registrar::new()),
            creator: Creator::now(),
        })
    }
}
