//! A completion as the device wrote it.

use std::fmt;

use crate::{Error, ErrorKind, Result, Status, sys};

/// One entry of a completion queue.
///
/// After a failure devices define only the id, status, queue pair and vendor code, so put the
/// kind of operation in the id.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct WorkCompletion(sys::ibv_wc);

impl WorkCompletion {
    pub(crate) fn flushed(qp_num: u32) -> Self {
        let status = Status::FLUSHED.code();
        Self(sys::ibv_wc { status, qp_num, ..Default::default() })
    }

    /// The id that the request was posted with.
    #[inline]
    pub fn id(&self) -> u64 {
        self.0.wr_id
    }

    /// How the request ended.
    #[inline]
    pub fn status(&self) -> Status {
        Status::from_code(self.0.status)
    }

    /// The number of the local queue pair.
    #[inline]
    pub fn qp_number(&self) -> u32 {
        self.0.qp_num
    }

    /// The bytes that a receive, read or atomic moved; 0 after a failure. Devices need not fill it
    /// in for sends and writes.
    #[inline]
    pub fn byte_len(&self) -> u32 {
        if self.status().is_success() { self.0.byte_len } else { 0 }
    }

    /// The immediate that a successful receive carried, in host byte order.
    #[inline]
    pub fn immediate(&self) -> Option<u32> {
        let carried = self.status().is_success() && self.0.wc_flags & sys::IBV_WC_WITH_IMM != 0;
        carried.then(|| u32::from_be(self.0.imm_data))
    }

    /// Whether this receive was used up by a write with an immediate, which leaves its buffer alone.
    #[inline]
    pub fn is_remote_write(&self) -> bool {
        self.status().is_success() && self.0.opcode == sys::IBV_WC_RECV_RDMA_WITH_IMM
    }

    /// The device's own code for a failure.
    #[inline]
    pub fn vendor_error(&self) -> u32 {
        self.0.vendor_err
    }

    /// Turns a failure into an error that gives its status and usual cause.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.check_as("request")
    }

    #[inline]
    pub(crate) fn check_as(&self, operation: impl fmt::Display) -> Result<()> {
        if self.status().is_success() { Ok(()) } else { Err(self.failure(&operation)) }
    }

    #[cold]
    fn failure(&self, operation: &dyn fmt::Display) -> Error {
        let (status, number) = (self.status(), self.qp_number());
        let vendor = match self.vendor_error() {
            0 => String::new(),
            code => format!(", vendor code {code:#x}"),
        };
        let remedy = status.remedy();
        let text =
            format!("a {operation} on queue pair {number} failed: {status}{vendor} ({remedy})");
        Error::new(ErrorKind::WorkFailed, text)
    }
}

impl fmt::Debug for WorkCompletion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WorkCompletion")
            .field("id", &self.id())
            .field("status", &self.status())
            .field("qp_number", &self.qp_number())
            .finish_non_exhaustive()
    }
}
