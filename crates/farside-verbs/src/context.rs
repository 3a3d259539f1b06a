//! An open device and its limits.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use crate::fork::Creator;
use crate::queue_pair::InlineLimits;
use crate::sys::{self, Handle, Verbs};
use crate::{Atomicity, Device, Error, ErrorKind, Guid, Result, locked, wait};

/// An open device. Clones share it, and it closes when they and all that was made from it are gone.
///
/// Its descriptor is readable when [`next_event`](Self::next_event) has something.
#[derive(Clone)]
pub struct Context(Arc<Inner>);

struct Inner {
    opened: Opened,
    device: Device,
    attributes: DeviceAttributes,
    inline_limits: InlineLimits,
}

struct Opened {
    verbs: &'static Verbs,
    raw: Handle<sys::ibv_context>,
    creator: Creator,
}

/// A device's identity and limits. It may not reach all of its limits at once.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceAttributes {
    /// The firmware's version.
    pub firmware: String,
    /// The GUID shared by the devices of one adapter.
    pub system_image_guid: Guid,
    /// The vendor's IEEE or PCI number.
    pub vendor_id: u32,
    /// The vendor's number for the model.
    pub vendor_part_id: u32,
    /// The hardware's revision.
    pub hardware_version: u32,
    /// How many ports it has. They are numbered from 1.
    pub port_count: u8,
    /// The most bytes in one registration.
    pub max_mr_size: u64,
    /// The most registrations.
    pub max_mr: u32,
    /// The most protection domains.
    pub max_pd: u32,
    /// The most queue pairs.
    pub max_qp: u32,
    /// The most requests in a send or receive queue.
    pub max_qp_wr: u32,
    /// The most pieces in a request other than a read.
    pub max_sge: u32,
    /// The most pieces in a read.
    pub max_sge_rd: u32,
    /// The most completion queues.
    pub max_cq: u32,
    /// The most entries in a completion queue.
    pub max_cqe: u32,
    /// The most shared receive queues; 0 if it has none.
    pub max_srq: u32,
    /// The most requests in a shared receive queue.
    pub max_srq_wr: u32,
    /// The most reads and atomics that a queue pair can serve at once.
    pub max_qp_rd_atom: u32,
    /// The most reads and atomics that a queue pair can have outstanding.
    pub max_qp_init_rd_atom: u32,
    /// Whether it has atomic operations, and what they exclude.
    pub atomicity: Atomicity,
    capabilities: u32,
}

impl Context {
    /// Opens the device with exactly this name.
    pub fn open(name: &str) -> Result<Self> {
        Device::named(name)?.open()
    }

    pub(crate) fn adopt(
        verbs: &'static Verbs,
        raw: Handle<sys::ibv_context>,
        device: Device,
    ) -> Result<Self> {
        let creator = Creator::current();
        let opened = Opened { verbs, raw, creator };
        let mut raw = sys::ibv_device_attr::default();
        // SAFETY: the context is open, and `raw` is writable.
        sys::check(unsafe { (verbs.ibv_query_device)(opened.raw.as_ptr(), &raw mut raw) })
            .map_err(|errno| Error::os(format_args!("query {}", device.name()), errno))?;
        let attributes = DeviceAttributes::from_raw(&raw);
        let inline_limits = InlineLimits::default();
        let context = Self(Arc::new(Inner { opened, device, attributes, inline_limits }));
        wait::make_nonblocking(context.as_fd())?;
        Ok(context)
    }

    /// The device that this is a context of.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// The device's name.
    pub fn name(&self) -> &str {
        self.0.device.name()
    }

    /// The device's identity and limits.
    pub fn attributes(&self) -> &DeviceAttributes {
        &self.0.attributes
    }

    pub(crate) fn verbs(&self) -> &'static Verbs {
        self.0.opened.verbs
    }

    pub(crate) fn raw(&self) -> *mut sys::ibv_context {
        self.0.opened.raw.as_ptr()
    }

    pub(crate) fn inline_limits(&self) -> &InlineLimits {
        &self.0.inline_limits
    }

    pub(crate) fn creator(&self) -> Creator {
        self.0.opened.creator
    }

    /// One of the provider's data-path calls, which the header reaches through a table.
    pub(crate) fn operation<F>(&self, pick: fn(&sys::ibv_context_ops) -> Option<F>) -> Result<F> {
        // SAFETY: the context is open, and its table is not changed after that.
        pick(unsafe { &(*self.raw()).ops }).ok_or_else(|| {
            let text = format!("cannot use {}: its provider lacks a basic call", self.name());
            Error::new(ErrorKind::Unsupported, text)
        })
    }

    /// A failed call on this device. `attempt` completes the words "cannot ...".
    #[cold]
    pub(crate) fn error(&self, attempt: impl fmt::Display, errno: i32) -> Error {
        Error::os(format_args!("{attempt} on {}", self.name()), errno)
    }

    /// The same for the creation of a queue, whose ring is locked memory.
    #[cold]
    pub(crate) fn ring_error(&self, attempt: impl fmt::Display, errno: i32) -> Error {
        let by_limit = locked::blame_limit(format_args!("{attempt} on {}", self.name()), errno);
        by_limit.unwrap_or_else(|| self.error(attempt, errno))
    }

    /// Refuses a size that is zero or over the device's `limit`, where the device would only say EINVAL.
    pub(crate) fn check_size(&self, what: &str, wanted: u32, limit: u32) -> Result<()> {
        let kind = match wanted {
            0 => ErrorKind::InvalidInput,
            _ if wanted > limit => ErrorKind::LimitExceeded,
            _ => return Ok(()),
        };
        let name = self.name();
        let text = format!("cannot have {wanted} {what} on {name}: it allows 1 to {limit}");
        Err(Error::new(kind, text))
    }
}

impl DeviceAttributes {
    fn from_raw(raw: &sys::ibv_device_attr) -> Self {
        Self {
            firmware: sys::text(&raw.fw_ver),
            system_image_guid: Guid(u64::from_be(raw.sys_image_guid)),
            vendor_id: raw.vendor_id,
            vendor_part_id: raw.vendor_part_id,
            hardware_version: raw.hw_ver,
            port_count: raw.phys_port_cnt,
            max_mr_size: raw.max_mr_size,
            max_mr: raw.max_mr.cast_unsigned(),
            max_pd: raw.max_pd.cast_unsigned(),
            max_qp: raw.max_qp.cast_unsigned(),
            max_qp_wr: raw.max_qp_wr.cast_unsigned(),
            max_sge: raw.max_sge.cast_unsigned(),
            max_sge_rd: raw.max_sge_rd.cast_unsigned(),
            max_cq: raw.max_cq.cast_unsigned(),
            max_cqe: raw.max_cqe.cast_unsigned(),
            max_srq: raw.max_srq.cast_unsigned(),
            max_srq_wr: raw.max_srq_wr.cast_unsigned(),
            max_qp_rd_atom: raw.max_qp_rd_atom.cast_unsigned(),
            max_qp_init_rd_atom: raw.max_qp_init_rd_atom.cast_unsigned(),
            atomicity: Atomicity::from_code(raw.atomic_cap),
            capabilities: raw.device_cap_flags,
        }
    }

    /// Whether it has fetch-and-add and compare-and-swap.
    pub fn has_atomics(&self) -> bool {
        self.atomicity != Atomicity::NONE
    }

    /// Whether it has type 2 [memory windows](crate::raw::Window).
    pub fn has_windows(&self) -> bool {
        let types = sys::IBV_DEVICE_MEM_WINDOW_TYPE_2A | sys::IBV_DEVICE_MEM_WINDOW_TYPE_2B;
        self.capabilities & types != 0
    }
}

impl AsFd for Context {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor stays open as long as the context.
        unsafe { BorrowedFd::borrow_raw((*self.raw()).async_fd) }
    }
}

/// Contexts are equal if they come from the same call of `open`.
impl PartialEq for Context {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Context {}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Context").field(&self.name()).finish()
    }
}

impl Drop for Opened {
    fn drop(&mut self) {
        if self.creator.is_current() {
            // SAFETY: everything made from the context held it alive, so none of that is in use.
            unsafe { (self.verbs.ibv_close_device)(self.raw.as_ptr()) };
        }
    }
}
