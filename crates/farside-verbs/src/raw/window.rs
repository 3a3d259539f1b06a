//! Memory windows, which lend part of a registration without a system call.

use crate::sys::{self, Handle};
use crate::{Error, ErrorKind, ProtectionDomain, Result};

/// A type 2 memory window. While it is [bound](super::SendChain::bind), the peer of one queue pair
/// can reach a range of a registration under the window's key. Dropping it deallocates it, which
/// ends that access.
///
/// - [Invalidate](super::SendChain::invalidate) or drop it before deregistering the memory or
///   destroying the queue pair. Until then a device may refuse either, as Soft-RoCE does.
/// - If a bind or an invalidation was not posted or did not succeed, drop the window: its key is
///   then unknown.
/// - A key comes round again after 256 binds.
/// - Soft-RoCE checks a request against the range of the registration, and not of the window.
#[derive(Debug)]
pub struct Window {
    /// `None` once deallocation has been tried.
    raw: Option<Handle<sys::ibv_mw>>,
    deallocate: sys::DeallocMw,
    /// The key of the latest bind.
    key: u32,
    domain: ProtectionDomain,
}

impl ProtectionDomain {
    /// Makes a window that is not bound yet. See `ibv_alloc_mw(3)`.
    pub fn window(&self) -> Result<Window> {
        let context = self.context();
        context.creator().check()?;
        if !context.attributes().has_windows() {
            let text = format!("cannot make a memory window on {}: it has none", context.name());
            return Err(Error::new(ErrorKind::Unsupported, text));
        }
        let allocate = context.operation(|table| table.alloc_mw)?;
        let deallocate = context.operation(|table| table.dealloc_mw)?;
        // SAFETY: the domain is alive, and the call is its provider's.
        let raw = sys::created(unsafe { allocate(self.raw(), sys::IBV_MW_TYPE_2) })
            .map_err(|errno| context.error("make a memory window", errno))?;
        // SAFETY: the window was just made.
        let key = unsafe { (*raw.as_ptr()).rkey };
        Ok(Window { raw: Some(raw), deallocate, key, domain: self.clone() })
    }
}

impl Window {
    /// Does what dropping does, and says whether it worked. If not, the peer may still reach the
    /// range that it was bound to.
    pub fn deallocate(mut self) -> Result<()> {
        self.release()
    }

    /// The C object and the key for its next bind, as `ibv_inc_rkey(3)` gives it.
    #[inline]
    pub(super) fn next_bind(&mut self) -> (*mut sys::ibv_mw, u32) {
        let raw = self.raw.as_ref().expect("a window lives until it is consumed").as_ptr();
        // SAFETY: the window is alive, and `&mut self` holds it exclusively. Providers name the
        // window to the device by this field, and leave it to their caller to keep it current.
        unsafe { (*raw).rkey = self.key };
        self.key = self.key & !0xff | self.key.wrapping_add(1) & 0xff;
        (raw, self.key)
    }

    fn release(&mut self) -> Result<()> {
        let Some(raw) = self.raw.take() else {
            return Ok(());
        };
        let context = self.domain.context();
        context.creator().check()?;
        // SAFETY: the window is alive, and its handle has just been taken for good.
        sys::check(unsafe { (self.deallocate)(raw.as_ptr()) })
            .map_err(|errno| context.error("deallocate a memory window", errno))
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        let _ = self.release();
    }
}
