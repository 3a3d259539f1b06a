//! What the workers and regions of one context share.

use std::sync::Arc;

use crate::memory::buf::Pool;
use crate::memory::grant::Grants;
use crate::sys::Creator;
use crate::transport::verbs::route::Adapters;
use crate::{Config, Result};

pub(crate) struct Resources {
    pub(crate) config: Config,
    pub(crate) grants: Grants,
    pub(crate) pool: Arc<Pool>,
    pub(crate) adapters: Adapters,
    pub(crate) creator: Creator,
}

impl Resources {
    pub(crate) fn new(config: Config) -> Result<Self> {
        Adapters::check(&config)?;
        let pool = Pool::new(config.pool_limit);
        Ok(Self {
            config,
            grants: Grants::new()?,
            pool,
            adapters: Adapters::new(),
            creator: Creator::now(),
        })
    }
}
