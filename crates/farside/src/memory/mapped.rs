//! A peer's region, mapped into this process.

#![allow(unsafe_code, reason = "keeps spans beside the mapping that they cover")]

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rustix::io::Errno;

use super::backing::STATUS;
use super::shared::{Span, SpanMut, Window};
use crate::error::{Error, Result};
use crate::memory::access::Access;
use crate::protocol::frame::Terms;
use crate::protocol::violation;
use crate::sys::{Fd, Mapping};

/// Each span is the granted range if the grant has that right, and empty if not. So one check of
/// bounds covers rights too, and nothing is written through a read-only mapping.
#[derive(Debug)]
pub(crate) struct Mapped {
    for_put: SpanMut<'static>,
    for_get: Span<'static>,
    for_atomics: SpanMut<'static>,
    live: &'static AtomicU64,
    serial: u64,
    sleepers: &'static AtomicU64,
    range: Span<'static>,
    _window: Window,
}

impl Mapped {
    pub(crate) fn new(fd: Option<Fd>, terms: &Terms) -> Result<Self> {
        let fd = fd.ok_or_else(|| Error::system("receive a descriptor", Errno::MFILE))?;
        let access = Access::from_bits(terms.access);
        let window = Window::new(Mapping::attach(
            fd,
            0,
            access.contains(Access::WRITE) || access.contains(Access::ATOMIC),
        )?);
        // SAFETY: the result keeps the window, and no span that it gives out outlives it.
        let all = unsafe { window.span().extend() };
        let status = terms.status.get() as usize;
        let parts = (
            all.get(terms.address.get() as usize, terms.len.get() as usize),
            all.word(status),
            all.word(status / STATUS * STATUS),
        );
        let (Some(range), Some(live), Some(sleepers)) = parts else {
            return Err(violation("a range outside its memory"));
        };
        let with = |has_right| if has_right { range } else { Span::EMPTY };
        Ok(Self {
            for_put: with(access.contains(Access::WRITE)),
            for_get: with(access.contains(Access::READ)).readable(),
            for_atomics: with(
                access.contains(Access::ATOMIC) && terms.flags & Terms::ADAPTER_ATOMICS == 0,
            ),
            live,
            serial: terms.serial.get(),
            sleepers,
            range: range.readable(),
            _window: window,
        })
    }

    #[inline(always)]
    pub(crate) fn is_live(&self) -> bool {
        self.live.load(Relaxed) == self.serial
    }

    /// Whether the owner sleeps on a word of the region.
    #[inline(always)]
    pub(crate) fn has_sleepers(&self) -> bool {
        self.sleepers.load(Relaxed) != 0
    }

    #[inline(always)]
    pub(crate) fn for_put(&self) -> SpanMut<'_> {
        self.for_put
    }

    #[inline(always)]
    pub(crate) fn for_get(&self) -> Span<'_> {
        self.for_get
    }

    #[inline(always)]
    pub(crate) fn for_atomics(&self) -> SpanMut<'_> {
        self.for_atomics
    }

    pub(crate) fn range(&self) -> Span<'_> {
        self.range
    }
}
