//! The table from a program's numbers for its peers to their names.

use std::sync::Mutex;

use crate::error::Result;
use crate::lock;
use crate::name::Name;
use crate::sys::constants::FI_EINVAL;
use crate::wait::Bound;

/// No number is given twice, so an endpoint may remember where one leads.
#[derive(Default)]
pub struct AddressVector {
    names: Mutex<Vec<Option<Name>>>,
    pub endpoints: Bound,
}

impl AddressVector {
    pub fn insert(&self, name: Name) -> u64 {
        let mut names = lock(&self.names);
        names.push(Some(name));
        names.len() as u64 - 1
    }

    pub fn name(&self, address: u64) -> Result<Name> {
        lock(&self.names).get(address as usize).copied().flatten().ok_or(FI_EINVAL)
    }

    pub fn remove(&self, address: u64) -> Result {
        let name = lock(&self.names).get_mut(address as usize).and_then(Option::take);
        let name = name.ok_or(FI_EINVAL)?;
        self.endpoints.list().iter().for_each(|endpoint| endpoint.forget(address, &name));
        Ok(())
    }
}
