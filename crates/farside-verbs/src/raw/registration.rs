//! Registration of memory that the caller owns.

use std::fmt;

use crate::locked::{Size, blame_limit};
use crate::sys::{self, Handle};
use crate::{
    Access, Error, ErrorKind, ForkSafety, ProtectionDomain, RemoteAddress, Result, fork_safety,
};

/// Memory that a device can reach. Dropping it deregisters.
#[derive(Debug)]
pub struct Registration {
    /// `None` once deregistration has been tried.
    raw: Option<Handle<sys::ibv_mr>>,
    address: u64,
    local_key: u32,
    remote_key: u32,
    domain: ProtectionDomain,
}

impl ProtectionDomain {
    /// Pins `len` bytes at `start`, which requests then name by their own addresses. See `ibv_reg_mr(3)`.
    ///
    /// # Safety
    ///
    /// Until deregistration has succeeded, the memory stays mapped and is not given to anything
    /// else. If peers may change it, no reference covers it while they might; if they may only
    /// read it, no `&mut` does.
    pub unsafe fn register(
        &self,
        start: *mut u8,
        len: usize,
        access: Access,
    ) -> Result<Registration> {
        // SAFETY: the caller makes the same promises.
        unsafe { self.register_at(start, len, start.addr() as u64, access) }
    }

    /// Like [`register`](Self::register), but local and remote requests name the first byte as
    /// `address`, which must have the same offset within a page as `start`.
    ///
    /// # Safety
    ///
    /// As for [`register`](Self::register).
    pub unsafe fn register_at(
        &self,
        start: *mut u8,
        len: usize,
        address: u64,
        mut access: Access,
    ) -> Result<Registration> {
        let (context, verbs) = (self.context(), self.context().verbs());
        context.creator().check()?;
        let refuse = |kind, reason: &dyn fmt::Display| {
            let text =
                format!("cannot register {} on {}: {reason}", Size(len as u64), context.name());
            Err(Error::new(kind, text))
        };
        let limit = context.attributes().max_mr_size;
        if len == 0 {
            return refuse(ErrorKind::InvalidInput, &"a registration cannot be empty");
        } else if len as u64 > limit {
            let reason = format_args!("it allows {} in one registration", Size(limit));
            return refuse(ErrorKind::LimitExceeded, &reason);
        } else if access.contains(Access::REMOTE_ATOMIC) && !context.attributes().has_atomics() {
            return refuse(ErrorKind::Unsupported, &"it has no atomic operations");
        }
        if access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC) {
            access |= Access::LOCAL_WRITE;
        }
        if !context.attributes().has_windows() {
            access -= Access::WINDOW_BIND;
        }
        // Unnamed bits could change what addresses mean, or turn off pinning.
        let access = access & Access::all();
        let strict = access - Access::RELAXED_ORDERING;
        let made = match verbs.ibv_reg_mr_iova2 {
            Some(register) => {
                // SAFETY: the domain is alive, and the caller answers for the memory.
                let attempt = |access: Access| unsafe {
                    sys::created(register(self.raw(), start.cast(), len, address, access.bits()))
                };
                match attempt(access) {
                    // Drivers should ignore the flag if they do not know it, but not all do.
                    Err(libc::EINVAL | libc::EOPNOTSUPP) if access != strict => attempt(strict),
                    made => made,
                }
            }
            // SAFETY: as above.
            None if address == start.addr() as u64 => sys::created(unsafe {
                (verbs.ibv_reg_mr)(self.raw(), start.cast(), len, strict.bits())
            }),
            None => {
                let reason = "this libibverbs cannot choose the address (update rdma-core)";
                return refuse(ErrorKind::Unsupported, &reason);
            }
        };
        let raw = made.map_err(|errno| failure(context.name(), len as u64, errno))?;
        // SAFETY: the registration was just made.
        let (local_key, remote_key) = unsafe { ((*raw.as_ptr()).lkey, (*raw.as_ptr()).rkey) };
        Ok(Registration { raw: Some(raw), address, local_key, remote_key, domain: self.clone() })
    }
}

impl Registration {
    /// The key for local [pieces](super::Piece).
    #[inline]
    pub fn local_key(&self) -> u32 {
        self.local_key
    }

    /// The key for peers.
    #[inline]
    pub fn remote_key(&self) -> u32 {
        self.remote_key
    }

    /// What a peer needs in order to reach its first byte.
    #[inline]
    pub fn remote_address(&self) -> RemoteAddress {
        RemoteAddress { address: self.address, key: self.remote_key }
    }

    /// The protection domain that it was made in.
    pub fn domain(&self) -> &ProtectionDomain {
        &self.domain
    }

    /// Does what dropping does, and says whether it worked. If not, the device may still reach
    /// the memory, which must then never be used again.
    pub fn deregister(mut self) -> Result<()> {
        self.release()
    }

    #[inline]
    pub(super) fn raw(&self) -> *mut sys::ibv_mr {
        self.raw.as_ref().expect("a registration lives until it is consumed").as_ptr()
    }

    fn release(&mut self) -> Result<()> {
        let Some(raw) = self.raw.take() else {
            return Ok(());
        };
        let context = self.domain.context();
        context.creator().check()?;
        // SAFETY: the registration is alive, and its handle has just been taken for good.
        sys::check(unsafe { (context.verbs().ibv_dereg_mr)(raw.as_ptr()) })
            .map_err(|errno| context.error("deregister memory", errno))
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let _ = self.release();
    }
}

#[cold]
fn failure(device: &str, len: u64, errno: i32) -> Error {
    let attempt = format!("register {} on {device}", Size(len));
    if let Some(error) = blame_limit(&attempt, errno) {
        return error;
    }
    match errno {
        libc::ENOMEM => {
            let text =
                format!("cannot {attempt}: the host or the device is out of memory or of keys");
            Error::explained(ErrorKind::LimitExceeded, errno, text)
        }
        libc::EFAULT => Error::os(attempt, errno).advise(
            "it must be mapped, writable if the device may write it, and not backed by a disk file",
        ),
        libc::EINVAL if fork_safety().is_ok_and(ForkSafety::refuses_huge_pages) => {
            Error::os(attempt, errno).advise("if it is in huge pages, set RDMAV_HUGEPAGES_SAFE=1")
        }
        _ => Error::os(attempt, errno),
    }
}
