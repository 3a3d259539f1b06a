//! Keeps `fork` from harming the parent's registrations and objects.

use std::sync::OnceLock;

use crate::sys::{self, Verbs};
use crate::{Error, ErrorKind, Result};

/// What happens to registered memory when the process forks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ForkSafety {
    /// The kernel gives the child its own copy of pinned pages.
    CopiedByKernel,
    /// Pages that hold registered memory are left out of the child.
    LeftOutOfChild,
    /// Other code registered memory before protection could be turned on. After a fork the device
    /// may use pages that the parent no longer sees; set `RDMAV_FORK_SAFE=1`.
    Unprotected,
}

impl ForkSafety {
    /// Whether memory in explicit huge pages may fail to register. libibverbs leaves pages out of
    /// the child, and takes all of them for small ones unless `RDMAV_HUGEPAGES_SAFE` is set.
    pub fn refuses_huge_pages(self) -> bool {
        self == Self::LeftOutOfChild && std::env::var_os("RDMAV_HUGEPAGES_SAFE").is_none()
    }
}

/// Turns on libibverbs's fork protection if the kernel needs it, and says what is in force.
/// Opening a device does this too.
pub fn fork_safety() -> Result<ForkSafety> {
    static SAFETY: OnceLock<ForkSafety> = OnceLock::new();
    let verbs = Verbs::get()?;
    Ok(*SAFETY.get_or_init(|| {
        // SAFETY: the call has no preconditions.
        let status = verbs.ibv_is_fork_initialized.map(|ask| unsafe { ask() });
        match status {
            Some(sys::IBV_FORK_UNNEEDED) => ForkSafety::CopiedByKernel,
            Some(sys::IBV_FORK_ENABLED) => ForkSafety::LeftOutOfChild,
            // SAFETY: this runs once, before this crate has opened a device to register with.
            _ if unsafe { (verbs.ibv_fork_init)() } == 0 => ForkSafety::LeftOutOfChild,
            _ => ForkSafety::Unprotected,
        }
    }))
}

/// The process that made an object. A child shares its parent's kernel objects through inherited
/// descriptors, so destroying one there would destroy the parent's.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Creator(u32);

impl Creator {
    pub(crate) fn current() -> Self {
        Self(std::process::id())
    }

    pub(crate) fn is_current(self) -> bool {
        self.0 == std::process::id()
    }

    pub(crate) fn check(self) -> Result<()> {
        if self.is_current() {
            return Ok(());
        }
        let text = "cannot use an RDMA object inherited through fork (open the device again)";
        Err(Error::new(ErrorKind::Forked, text))
    }
}
