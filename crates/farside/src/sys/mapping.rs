//! Mapped memory, private or shared through a sealed memfd.

#![allow(unsafe_code, reason = "maps memory")]

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{NonNull, without_provenance_mut};

use farside_verbs::ForkSafety;
use rustix::fs::{
    MemfdFlags, SealFlags, fcntl_add_seals, fcntl_get_seals, fstat, ftruncate, memfd_create,
};
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};
use rustix::param::page_size;
use rustix::process::{Resource, getrlimit};

use super::Fd;
use crate::error::{Error, ErrorKind, Result};

pub(crate) const HUGE_PAGE: usize = 2 << 20;

/// The pages that a mapping should get.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pages {
    /// Explicit huge pages if the system has enough, and otherwise transparent ones where it gives them.
    pub(crate) huge: bool,
    /// The NUMA node.
    pub(crate) node: Option<u32>,
}

impl From<bool> for Pages {
    fn from(huge: bool) -> Self {
        Self { huge, node: None }
    }
}

/// Zero-filled pages. Unless they are explicit huge pages, they take up memory once they are touched.
#[derive(Debug)]
pub(crate) struct Mapping {
    start: NonNull<u8>,
    len: usize,
    /// Whether it should have transparent huge pages.
    is_advised: bool,
    is_writable: bool,
}

/// What a mapping asks of the kernel. Only `Remove` changes contents, and only those of shared
/// memory, which no reference covers.
#[derive(Clone, Copy)]
#[repr(i32)]
enum Advice {
    Huge = libc::MADV_HUGEPAGE,
    Populate = libc::MADV_POPULATE_WRITE,
    Collapse = 25,
    Remove = libc::MADV_REMOVE,
}

// SAFETY: a mapping belongs to no thread, and gives out only a raw pointer.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Memory of this process alone.
    pub(crate) fn private(len: usize, pages: impl Into<Pages>) -> Result<Self> {
        let pages = pages.into();
        let len = whole_pages(len, pages.huge)?;
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        let map = |flags| Self::map_aligned(len, protection, MapFlags::PRIVATE | flags, None);
        if pages.huge
            && let Ok(mapping) = map(MapFlags::HUGETLB | MapFlags::HUGE_2MB)
            && mapping.proves_huge_pages(pages.node)
        {
            return Ok(mapping);
        }
        map(MapFlags::empty())?.with(pages)
    }

    /// Memory that another process can map through the descriptor.
    pub(crate) fn shared(name: &str, len: usize, pages: impl Into<Pages>) -> Result<(Self, Fd)> {
        let pages = pages.into();
        let len = whole_pages(len, pages.huge)?;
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
            Ok::<_, Error>((Self::map_file(&fd, len, true)?, fd))
        };
        if pages.huge
            && let Ok((mapping, fd)) = create(MemfdFlags::HUGETLB | MemfdFlags::HUGE_2MB)
            && mapping.proves_huge_pages(pages.node)
        {
            return Ok((mapping, fd));
        }
        let (mapping, fd) = create(MemfdFlags::empty())?;
        Ok((mapping.with(pages)?, fd))
    }

    /// Maps a peer's memfd, unless touching its first `len` bytes could ever raise SIGBUS.
    pub(crate) fn attach(fd: impl AsFd, len: usize, writable: bool) -> Result<Self> {
        let sealed = fcntl_get_seals(&fd).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
        let size = fstat(&fd).map_or(0, |stat| usize::try_from(stat.st_size).unwrap_or(0));
        if !sealed || size < len.max(1) {
            let text = "the peer's shared memory is too short or not sealed";
            return Err(Error::new(ErrorKind::Protocol, text));
        }
        // Whoever touches a page first decides its size, and an owner that wants huge ones rounds up.
        Self::map_file(fd, size, writable)?.with(size.is_multiple_of(HUGE_PAGE).into())
    }

    fn map_file(fd: impl AsFd, len: usize, writable: bool) -> Result<Self> {
        let mut protection = ProtFlags::READ;
        protection.set(ProtFlags::WRITE, writable);
        Self::map_aligned(len, protection, MapFlags::SHARED, Some(fd.as_fd()))
    }

    /// A whole number of huge pages goes on a boundary of theirs, which not every kernel sees to by itself.
    fn map_aligned(
        len: usize,
        protection: ProtFlags,
        flags: MapFlags,
        fd: Option<BorrowedFd<'_>>,
    ) -> Result<Self> {
        let find_gap = || {
            let (room, none) = (len.checked_add(HUGE_PAGE)?, ProtFlags::empty());
            let gap = Self::map(0, room, none, MapFlags::PRIVATE, None).ok()?;
            Some(gap.start.addr().get().next_multiple_of(HUGE_PAGE))
        };
        let hint = len.is_multiple_of(HUGE_PAGE).then(find_gap).flatten();
        Self::map(hint.unwrap_or(0), len, protection, flags, fd)
    }

    fn map(
        hint: usize,
        len: usize,
        protection: ProtFlags,
        flags: MapFlags,
        fd: Option<BorrowedFd<'_>>,
    ) -> Result<Self> {
        let (hint, flags) = (without_provenance_mut(hint), flags - MapFlags::FIXED);
        // SAFETY: the address is only a hint, so nothing is replaced.
        let start = unsafe {
            match fd {
                Some(fd) => mmap(hint, len, protection, flags, fd, 0),
                None => mmap_anonymous(hint, len, protection, flags),
            }
        };
        let start =
            start.and_then(|start| NonNull::new(start.cast()).ok_or(rustix::io::Errno::NOMEM));
        let start = start.map_err(|cause| Error::system(format_args!("map {len} bytes"), cause))?;
        let is_writable = protection.contains(ProtFlags::WRITE);
        Ok(Self { start, len, is_advised: false, is_writable })
    }

    /// False if the kernel refuses, or the range is not within the mapping.
    fn advise(&self, offset: usize, len: usize, advice: Advice) -> bool {
        if offset.checked_add(len).is_none_or(|end| end > self.len) {
            return false;
        }
        // SAFETY: the range lies in this mapping, and no advice changes bytes under a reference.
        unsafe { libc::madvise(self.start.add(offset).as_ptr().cast(), len, advice as i32) == 0 }
    }

    fn with(mut self, pages: Pages) -> Result<Self> {
        self.is_advised = pages.huge;
        if pages.huge {
            self.advise(0, self.len, Advice::Huge);
        }
        pages.node.map_or(Ok(()), |node| self.prefer(node)).map(|()| self)
    }

    /// Takes every page of a mapping of explicit huge pages now. A cgroup's limit does not fail the
    /// mapping, but answers the first touch with SIGBUS.
    fn proves_huge_pages(&self, node: Option<u32>) -> bool {
        !farside_verbs::fork_safety().is_ok_and(ForkSafety::refuses_huge_pages)
            && node.is_none_or(|node| self.prefer(node).is_ok())
            && self.advise(0, self.len, Advice::Populate)
    }

    /// Has pages come from this NUMA node while it has any, whoever touches them.
    fn prefer(&self, node: u32) -> Result<()> {
        const BITS: u32 = libc::c_ulong::BITS;
        let mut mask: [libc::c_ulong; 1024 / BITS as usize] = [0; _];
        let errno = mask.get_mut((node / BITS) as usize).map(|word| *word = 1 << (node % BITS));
        let errno = errno.map_or(Some(libc::EINVAL), |()| {
            let (start, mode, nodes) = (self.start.as_ptr(), libc::MPOL_PREFERRED, 1025_usize);
            // SAFETY: the range is this mapping, and the kernel reads one bit fewer than `nodes`.
            let returned = unsafe {
                libc::syscall(
                    libc::SYS_mbind,
                    start,
                    self.len,
                    mode as usize,
                    mask.as_ptr(),
                    nodes,
                    0_usize,
                )
            };
            io::Error::last_os_error().raw_os_error().filter(|_| returned != 0)
        });
        let why = match errno {
            None => return Ok(()),
            Some(libc::ENOSYS) if node == 0 => return Ok(()),
            Some(libc::EINVAL | libc::ENOSYS) => {
                "it has no memory that this process may use (\"numactl -H\" lists the nodes)".into()
            }
            Some(errno) => {
                format!(
                    "{} (a container may need CAP_SYS_NICE)",
                    io::Error::from_raw_os_error(errno)
                )
            }
        };
        let text = format!("cannot put memory on NUMA node {node}: {why}");
        Err(Error::new(ErrorKind::InvalidInput, text))
    }

    #[inline(always)]
    pub(crate) fn start(&self) -> NonNull<u8> {
        self.start
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn is_writable(&self) -> bool {
        self.is_writable
    }

    /// Makes huge pages of a range of shared memory that wants them, which takes up its memory now.
    /// Most hosts give shared memory none at a touch, but Linux 6.1 and later give them on request.
    pub(crate) fn collapse(&self, offset: usize, len: usize) {
        let (first, end) = (offset.div_ceil(HUGE_PAGE), (offset + len).min(self.len) / HUGE_PAGE);
        for page in (first..end).filter(|_| self.is_advised) {
            // The kernel passes over a range that is all hole.
            let is_made = self.advise(page * HUGE_PAGE, page_size(), Advice::Populate)
                && self.advise(page * HUGE_PAGE, HUGE_PAGE, Advice::Collapse);
            if !is_made {
                return;
            }
        }
    }

    /// Gives the whole pages within a range of shared memory back to the system. They read as zeros after.
    pub(crate) fn discard(&self, offset: usize, len: usize) {
        let first = offset.next_multiple_of(page_size());
        let end = (offset + len).min(self.len) / page_size() * page_size();
        if first < end {
            self.advise(first, end - first, Advice::Remove);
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
