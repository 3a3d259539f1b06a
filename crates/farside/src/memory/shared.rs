//! Bytes which a peer or a device may be writing at the same time. Only this module, `bulk` and
//! `half_word` touch them.
//!
//! No reference ever covers such bytes. Copies go through code that the optimiser cannot see into,
//! so a race gives torn bytes and nothing worse. Words are read and written atomically.

#![allow(unsafe_code, reason = "reads and writes shared bytes")]

use std::ffi::c_void;
use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use zerocopy::{FromBytes, IntoBytes};

use super::bulk;
use super::registry::Registry;
use crate::sys::Mapping;

/// Initialised bytes that stay valid for `'a`, and may be written if `WRITE` is set.
#[derive(Clone, Copy, Debug)]
pub struct Span<'a, const WRITE: bool = false> {
    start: NonNull<u8>,
    len: usize,
    /// Registrations that cover the bytes, and live as long.
    registry: Option<NonNull<Registry>>,
    life: PhantomData<&'a [u8]>,
}

pub(crate) type SpanMut<'a> = Span<'a, true>;

// SAFETY: every access through a span tolerates races, and a `Registry` is `Sync`.
unsafe impl<const WRITE: bool> Send for Span<'_, WRITE> {}
// SAFETY: as above.
unsafe impl<const WRITE: bool> Sync for Span<'_, WRITE> {}

impl<'a, const WRITE: bool> Span<'a, WRITE> {
    pub(crate) const EMPTY: Self = Self {
        start: NonNull::<u64>::dangling().cast(),
        len: 0,
        registry: None,
        life: PhantomData,
    };

    /// # Safety
    /// For `'a`, the bytes must be initialised and readable, and no `&mut` may be used on them. With
    /// `WRITE` they must be writable with any values, and no `&` may be used on them either.
    #[inline(always)]
    pub(crate) unsafe fn new(start: NonNull<u8>, len: usize) -> Self {
        Self { start, len, ..Self::EMPTY }
    }

    /// The same bytes, for a plain copy. A call that is given this leaves `self` in registers.
    #[inline(always)]
    pub(crate) fn without_registry(self) -> Self {
        Self { start: self.start, len: self.len, ..Self::EMPTY }
    }

    /// All of a mapping, or nothing if it lacks the right to write.
    pub(crate) fn of_mapping(mapping: &'a Mapping) -> Self {
        let len = if WRITE && !mapping.is_writable() { 0 } else { mapping.len() };
        Self { start: mapping.start(), len, ..Self::EMPTY }
    }

    /// # Safety
    /// What the span promises for `'a` must hold for as long as any copy of the result is used, or is
    /// registered with an adapter.
    #[inline(always)]
    pub(crate) unsafe fn extend(self) -> Span<'static, WRITE> {
        let Self { start, len, registry, .. } = self;
        Span { start, len, registry, life: PhantomData }
    }

    #[inline(always)]
    pub(crate) fn registered(self, registry: Option<&'a Registry>) -> Self {
        Self { registry: registry.map(NonNull::from), ..self }
    }

    #[inline(always)]
    pub(crate) fn registry(self) -> Option<&'a Registry> {
        // SAFETY: it came from a reference that lives for `'a`.
        self.registry.map(|registry| unsafe { registry.as_ref() })
    }

    #[inline(always)]
    pub(crate) fn start(self) -> NonNull<u8> {
        self.start
    }

    #[inline(always)]
    pub(crate) fn address(self) -> u64 {
        self.start.as_ptr().expose_provenance() as u64
    }

    #[inline(always)]
    pub(crate) fn len(self) -> usize {
        self.len
    }

    #[inline(always)]
    pub(crate) fn is_empty(self) -> bool {
        self.len == 0
    }

    /// A part of the span, if it lies within.
    #[inline(always)]
    pub(crate) fn get(self, offset: usize, len: usize) -> Option<Self> {
        (offset.checked_add(len)? <= self.len).then(|| self.skip(offset).first(len))
    }

    /// At most the first `len` bytes.
    #[inline(always)]
    pub(crate) fn first(self, len: usize) -> Self {
        Self { len: len.min(self.len), ..self }
    }

    /// What is left, if anything, after `count` bytes.
    #[inline(always)]
    pub(crate) fn skip(self, count: usize) -> Self {
        let count = count.min(self.len);
        // SAFETY: the result is within the span or at its end.
        let start = unsafe { self.start.add(count) };
        Self { start, len: self.len - count, ..self }
    }

    #[inline(always)]
    pub(crate) fn readable(self) -> Span<'a> {
        let Self { start, len, registry, life } = self;
        Span { start, len, registry, life }
    }

    /// A private copy of the first bytes, if there are enough.
    #[inline(always)]
    pub(crate) fn read<T: FromBytes + IntoBytes>(self) -> Option<T> {
        let mut value = T::new_zeroed();
        Span::of_mut(value.as_mut_bytes()).copy_from(self.get(0, size_of::<T>())?.readable());
        Some(value)
    }

    /// The eight bytes at `offset`, aligned or not, or 0 if the span ends before.
    #[inline(always)]
    pub(crate) fn load(self, offset: usize) -> u64 {
        #[cfg(target_arch = "x86_64")]
        return self.get(offset, 8).map_or(0, |word| {
            let value;
            // SAFETY: the bytes are within the span.
            unsafe {
                std::arch::asm!("mov {}, [{}]", lateout(reg) value, in(reg) word.start.as_ptr(), options(nostack, readonly, preserves_flags));
            }
            value
        });
        #[cfg(not(target_arch = "x86_64"))]
        return self.skip(offset).read().unwrap_or(0);
    }

    #[inline]
    pub(crate) fn append_to(self, bytes: &mut Vec<u8>) {
        bytes.reserve(self.len);
        let room = NonNull::from(bytes.spare_capacity_mut()).cast();
        // SAFETY: the room was just reserved. The copy only writes it, and so initialises it.
        unsafe {
            SpanMut::new(room, self.len).copy_from(self.readable());
            bytes.set_len(bytes.len() + self.len);
        }
    }

    pub(crate) fn to_vec(self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.len);
        self.append_to(&mut bytes);
        bytes
    }

    /// A relaxed load of the aligned word at `offset`: the one atomic that read-only pages allow.
    #[inline(always)]
    pub(crate) fn load_word(self, offset: usize) -> Option<u64> {
        self.atomic::<AtomicU64>(offset).map(|word| word.load(Relaxed))
    }

    #[inline(always)]
    fn atomic<A: Atomic>(self, offset: usize) -> Option<&'a A> {
        let atomic = self.get(offset, size_of::<A>())?.start.cast::<A>();
        // SAFETY: in bounds, aligned and valid for `'a`; an atomic may change under a reference.
        if atomic.is_aligned() { Some(unsafe { atomic.as_ref() }) } else { None }
    }

    pub(crate) fn io_vector(self) -> libc::iovec {
        libc::iovec { iov_base: self.start.as_ptr().cast(), iov_len: self.len }
    }
}

impl<'a> Span<'a> {
    #[inline(always)]
    pub(crate) fn of(bytes: &'a [u8]) -> Self {
        Self { start: NonNull::from(bytes).cast(), len: bytes.len(), ..Self::EMPTY }
    }

    /// Writes `self`, then `next`, to a non-blocking socket. Returns how many bytes it took.
    pub(crate) fn send(self, next: Span<'_>, socket: BorrowedFd<'_>) -> io::Result<usize> {
        let (fd, flags) = (socket.as_raw_fd(), libc::MSG_NOSIGNAL | libc::MSG_DONTWAIT);
        let mut parts = [self.io_vector(), next.io_vector()];
        // SAFETY: the kernel only reads the spans, during the call.
        count(unsafe { libc::sendmsg(fd, &message(&mut parts), flags) })
    }
}

impl<'a> SpanMut<'a> {
    #[inline(always)]
    pub(crate) fn of_mut(bytes: &'a mut [u8]) -> Self {
        Self { len: bytes.len(), start: NonNull::from(bytes).cast(), ..Self::EMPTY }
    }

    /// The aligned word at `offset`.
    #[inline(always)]
    pub(crate) fn word(self, offset: usize) -> Option<&'a AtomicU64> {
        self.atomic(offset)
    }

    #[inline(always)]
    pub(crate) fn words<const N: usize>(self, offset: usize) -> Option<&'a [AtomicU64; N]> {
        self.atomic(offset)
    }

    /// As [`Self::word`], for 32 bits. Where the bytes may be a 64-bit word too, only the module
    /// `half_word` may use the result.
    #[inline(always)]
    pub(crate) fn half_word(self, offset: usize) -> Option<&'a AtomicU32> {
        self.atomic(offset)
    }

    /// Writes the eight bytes at `offset`, aligned or not, unless the span ends before.
    #[inline(always)]
    pub(crate) fn store(self, offset: usize, value: u64) {
        let Some(word) = self.get(offset, 8) else { return };
        // SAFETY: the bytes are within the span.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            std::arch::asm!("mov [{}], {}", in(reg) word.start.as_ptr(), in(reg) value, options(nostack, preserves_flags));
        }
        #[cfg(not(target_arch = "x86_64"))]
        word.copy_from(Span::of(value.as_bytes()));
    }

    /// Copies as many bytes as both spans have. They may overlap.
    #[inline(always)]
    pub(crate) fn copy_from(self, source: Span<'_>) {
        let len = self.len.min(source.len);
        let (to, from) =
            (Self { len, registry: None, ..self }, Span { len, registry: None, ..source });
        #[cfg(target_arch = "x86_64")]
        if len == 8 {
            return to.store(0, from.load(0));
        } else if (8..=16).contains(&len) {
            let (head, tail) = (from.load(0), from.load(len - 8));
            to.store(0, head);
            return to.store(len - 8, tail);
        }
        if len <= bulk::SHORT || !bulk::copy(to, from) {
            to.memmove(from);
        }
    }

    /// As [`Self::copy_from`], by the C library whatever the length.
    #[inline(always)]
    pub(super) fn memmove(self, source: Span<'_>) {
        type Move = unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void;
        static MOVE: Move = libc::memmove;

        let len = self.len.min(source.len);
        let (to, from) = (self.start.as_ptr().cast(), source.start.as_ptr().cast());
        // SAFETY: both spans have `len` bytes. The volatile read hides what is called from the optimiser.
        unsafe { (&raw const MOVE).read_volatile()(to, from, len) };
    }

    /// Fills `self`, then `next`, from a non-blocking socket. Returns how many bytes came.
    pub(crate) fn receive(self, next: SpanMut<'_>, socket: BorrowedFd<'_>) -> io::Result<usize> {
        let (fd, flags) = (socket.as_raw_fd(), libc::MSG_DONTWAIT);
        let mut parts = [self.io_vector(), next.io_vector()];
        // SAFETY: both spans are writable, and the kernel writes them only during the call.
        count(unsafe { libc::recvmsg(fd, &mut message(&mut parts), flags) })
    }

    /// Fills each span in turn from an address in another process. Returns how many bytes came.
    pub(crate) fn read_process(process: i32, parts: [(SpanMut<'_>, u64); 2]) -> io::Result<usize> {
        let local = parts.map(|(span, _)| span.io_vector());
        let remote = parts.map(|(span, address)| libc::iovec {
            iov_base: std::ptr::without_provenance_mut(address as usize),
            iov_len: span.len,
        });
        // SAFETY: the spans are writable, and the kernel checks the other process's addresses.
        count(unsafe { libc::process_vm_readv(process, local.as_ptr(), 2, remote.as_ptr(), 2, 0) })
    }
}

/// A type of which any bytes are a value, and may change under a reference.
trait Atomic {}
impl Atomic for AtomicU32 {}
impl Atomic for AtomicU64 {}
impl<const N: usize> Atomic for [AtomicU64; N] {}

/// A writable mapping that is reached through spans alone. With `LEN`, only that many bytes are used, and
/// the compiler can drop the bounds checks of offsets that it knows.
#[derive(Debug)]
pub(crate) struct Window<const LEN: usize = 0>(Mapping);

impl<const LEN: usize> Window<LEN> {
    pub(crate) fn new(mapping: Mapping) -> Self {
        assert!(mapping.is_writable() && mapping.len() >= LEN, "mappings are made or attached so");
        Self(mapping)
    }

    #[inline(always)]
    pub(crate) fn span(&self) -> SpanMut<'_> {
        let len = if LEN == 0 { self.0.len() } else { LEN };
        // SAFETY: the pages are mapped while `self` lives, at a page boundary, and nothing makes
        // references to them.
        unsafe {
            std::hint::assert_unchecked(self.0.start().addr().get().is_multiple_of(4096));
            Span::new(self.0.start(), len)
        }
    }

    pub(crate) fn discard(&self, offset: usize, len: usize) {
        self.0.discard(offset, len);
    }
}

fn message(parts: &mut [libc::iovec; 2]) -> libc::msghdr {
    // SAFETY: all zeros is an empty message.
    let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
    (message.msg_iov, message.msg_iovlen) = (parts.as_mut_ptr(), 2);
    message
}

fn count(result: isize) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}
