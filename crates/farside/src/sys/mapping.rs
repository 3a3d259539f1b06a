//! Mapped memory, private or shared through a sealed memfd.

use std::os::fd::AsFd;
use std::ptr::{NonNull, null_mut};

use rustix::fs::{
    MemfdFlags, SealFlags, fcntl_add_seals, fcntl_get_seals, fstat, ftruncate, memfd_create,
};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, mmap_anonymous, munmap};
use rustix::param::page_size;
use rustix::process::{Resource, getrlimit};

use super::Fd;
use crate::{Error, ErrorKind, Result};

pub(crate) const HUGE_PAGE: usize = 2 << 20;

/// Zero-filled pages, which take up memory once they are touched.
#[derive(Debug)]
pub(crate) struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: a mapping belongs to no thread, and gives out only a raw pointer.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Memory of this process alone.
    pub(crate) fn private(len: usize, huge: bool) -> Result<Self> {
        let map = |len, flags| {
            let protection = ProtFlags::READ | ProtFlags::WRITE;
            // SAFETY: the kernel chooses the address, so nothing is replaced.
            let start =
                unsafe { mmap_anonymous(null_mut(), len, protection, MapFlags::PRIVATE | flags) };
            Self::adopt(start, len)
        };
        let len = whole_pages(len, huge)?;
        if huge && let Ok(mapping) = map(len, MapFlags::HUGETLB | MapFlags::HUGE_2MB) {
            return Ok(mapping);
        }
        Ok(map(len, MapFlags::empty())?.advised(huge))
    }

    /// Memory that another process can map through the descriptor.
    pub(crate) fn shared(name: &str, len: usize, huge: bool) -> Result<(Self, Fd)> {
        let len = whole_pages(len, huge)?;
        // The kernel would answer with SIGXFSZ.
        if let Some(limit) = getrlimit(Resource::Fsize).current.filter(|&limit| limit < len as u64)
        {
            let text = format!(
                "cannot create {len} bytes of shared memory: files may have {limit} (raise that with \"ulimit -f\")"
            );
            return Err(Error::new(ErrorKind::System, text));
        }
        let create = |flags| {
            let failed =
                |cause| Error::system(format_args!("create {len} bytes of shared memory"), cause);
            let flags = flags | MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
            let fd = Fd::new(memfd_create(name, flags).map_err(failed)?);
            ftruncate(&fd, len as u64).map_err(failed)?;
            fcntl_add_seals(&fd, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)
                .map_err(failed)?;
            Ok((Self::attach(&fd, len, true)?, fd))
        };
        if huge && let Ok(both) = create(MemfdFlags::HUGETLB | MemfdFlags::HUGE_2MB) {
            return Ok(both);
        }
        create(MemfdFlags::empty()).map(|(mapping, fd)| (mapping.advised(huge), fd))
    }

    /// Maps a peer's memfd, unless touching its first `len` bytes could ever raise SIGBUS.
    pub(crate) fn attach(fd: impl AsFd, len: usize, writable: bool) -> Result<Self> {
        let sealed = fcntl_get_seals(&fd).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
        let size = fstat(&fd).map_or(0, |stat| usize::try_from(stat.st_size).unwrap_or(0));
        if !sealed || size < len.max(1) {
            let text = "the peer's shared memory is too short or not sealed";
            return Err(Error::new(ErrorKind::Protocol, text));
        }
        let mut protection = ProtFlags::READ;
        protection.set(ProtFlags::WRITE, writable);
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start = unsafe { mmap(null_mut(), size, protection, MapFlags::SHARED, &fd, 0) };
        Self::adopt(start, size)
    }

    fn adopt(start: rustix::io::Result<*mut std::ffi::c_void>, len: usize) -> Result<Self> {
        let start =
            start.and_then(|start| NonNull::new(start.cast()).ok_or(rustix::io::Errno::NOMEM));
        let start = start.map_err(|cause| Error::system(format_args!("map {len} bytes"), cause))?;
        Ok(Self { start, len })
    }

    fn advised(self, huge: bool) -> Self {
        if huge {
            // SAFETY: the range is this mapping, and the advice changes no contents.
            _ = unsafe { madvise(self.start.as_ptr().cast(), self.len, Advice::LinuxHugepage) };
        }
        self
    }

    #[inline(always)]
    pub(crate) fn start(&self) -> NonNull<u8> {
        self.start
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Gives the whole pages within a range of shared memory back to the system. They read as zeros after.
    pub(crate) fn discard(&self, offset: usize, len: usize) {
        let first = offset.next_multiple_of(page_size());
        let end = (offset + len).min(self.len) / page_size() * page_size();
        if first < end {
            // SAFETY: the range lies in this mapping. The kernel refuses this advice for private
            // memory, and no reference covers shared memory.
            _ = unsafe {
                madvise(self.start.as_ptr().add(first).cast(), end - first, Advice::LinuxRemove)
            };
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is this mapping, and whatever points into it keeps it alive.
        _ = unsafe { munmap(self.start.as_ptr().cast(), self.len) };
    }
}

fn whole_pages(len: usize, huge: bool) -> Result<usize> {
    let rounded = len.max(1).checked_next_multiple_of(if huge { HUGE_PAGE } else { page_size() });
    rounded.filter(|&len| isize::try_from(len).is_ok()).ok_or_else(|| {
        let text = format!("cannot map {len} bytes: that is more than an address space holds");
        Error::new(ErrorKind::LimitExceeded, text)
    })
}
