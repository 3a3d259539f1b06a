//! Data that is folded on its way to another core: cut into short strips, each on a page of its own.
//!
//! On Skylake, a core hands over lines from its first cache half as fast as from its second. That
//! cache files a line by its place in its page, and holds eight for each place. So strips that all lie
//! at one place push each other out to the second cache, and evict little of the caller's data.

use super::bulk::prefetch_for_write;
use super::shared::{Span, SpanMut};

pub(crate) const STRIP: usize = 256;
const PAGE: usize = 4096;
const SPREAD: usize = PAGE / STRIP;
/// How much is being fetched while a strip is read.
const AHEAD: usize = 4 * STRIP;

/// How many bytes `len` bytes of data lie over when folded.
#[inline(always)]
pub(crate) const fn room(len: usize) -> usize {
    len.div_ceil(STRIP) * PAGE
}

/// `folded` must have [`room`] for the data.
#[inline(always)]
pub(crate) fn write(folded: SpanMut<'_>, data: Span<'_>) {
    assert!(room(data.len()) <= folded.len());
    // SAFETY: that was just checked.
    let mut done = unsafe { write_whole_strips(folded, data) };
    while done * STRIP < data.len() {
        folded.skip(done * PAGE).copy_from(data.skip(done * STRIP).first(STRIP));
        done += 1;
    }
}

/// Returns how many it wrote.
///
/// # Safety
/// `folded` must have [`room`] for the data.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
unsafe fn write_whole_strips(folded: SpanMut<'_>, data: Span<'_>) -> usize {
    let strips = data.len() / STRIP;
    if strips == 0 || !is_x86_feature_detected!("avx2") {
        return 0;
    }
    // SAFETY: the CPU has AVX2, and both spans hold that many strips.
    unsafe {
        std::arch::asm!(
            "2:",
            ".irp n, 0,1,2,3,4,5,6,7",
            "vmovdqu ymm\\n, [rsi + 32 * \\n]",
            ".endr",
            ".irp n, 0,1,2,3,4,5,6,7",
            "vmovdqu [rdi + 32 * \\n], ymm\\n",
            ".endr",
            "add rsi, 8 * 32",
            "add rdi, {PAGE}",
            "dec rdx",
            "jnz 2b",
            "vzeroupper",
            PAGE = const PAGE,
            in("rsi") data.start().as_ptr(),
            in("rdi") folded.start().as_ptr(),
            in("rdx") strips,
            clobber_abi("C"),
            options(nostack),
        );
    }
    strips
}

const _: () = assert!(STRIP == 8 * 32);

#[cfg(not(target_arch = "x86_64"))]
unsafe fn write_whole_strips(_: SpanMut<'_>, _: Span<'_>) -> usize {
    0
}

/// Gives `visit` each strip of `len` bytes of data, with its offset in the data. `folded` must have
/// [`room`] for them. The lines are fetched for writing, so the reader should be their next writer.
#[inline(always)]
pub(crate) fn read<'a>(folded: Span<'a>, len: usize, mut visit: impl FnMut(usize, Span<'a>)) {
    assert!(room(len) <= folded.len());
    // A CPU that ran ahead of the wait for the data would take the lines from their writer.
    // SAFETY: every x86-64 CPU has the instruction, and it touches no memory.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!("lfence", options(nostack, preserves_flags));
    }
    for at in (0..len.min(AHEAD)).step_by(STRIP) {
        fetch(folded, at);
    }
    let mut at = 0;
    while at < len {
        if at + AHEAD < len {
            fetch(folded, at + AHEAD);
        }
        // SAFETY: the strip lies within the room that was checked.
        visit(at, unsafe { Span::new(folded.start().add(at * SPREAD), STRIP.min(len - at)) });
        at += STRIP;
    }
}

/// Asks for the strip that starts at `at` in the data.
#[inline(always)]
fn fetch(folded: Span<'_>, at: usize) {
    for line in 0..STRIP / 64 {
        prefetch_for_write(folded.start().as_ptr().wrapping_add(at * SPREAD + line * 64));
    }
}
