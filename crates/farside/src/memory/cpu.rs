//! What differs between CPUs, as measured on AMD's Zen 3 and 4 and on a Xeon of Intel's Skylake family.
//!
//! No answer changes a result.

use std::sync::LazyLock;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code, reason = "only x86-64 is tuned"))]
pub(crate) enum Family {
    Amd,
    /// The Xeons from Skylake to Cooper Lake, which share a model number.
    Skylake,
    Other,
}

#[cfg(test)]
thread_local! {
    /// Lets a test take the paths of another CPU than its own.
    pub(crate) static PRETENDED: std::cell::Cell<Option<Family>> = const { std::cell::Cell::new(None) };
}

#[inline]
fn family() -> Family {
    #[cfg(test)]
    if let Some(family) = PRETENDED.get() {
        return family;
    }
    static FAMILY: LazyLock<Family> = LazyLock::new(detect);
    *FAMILY
}

#[cfg(target_arch = "x86_64")]
fn detect() -> Family {
    use std::arch::x86_64::__cpuid;
    // The start of the vendor's name, and the family and model without the stepping.
    match (&__cpuid(0).ebx.to_le_bytes(), __cpuid(1).eax & 0x0fff_0ff0) {
        (b"Auth", _) => Family::Amd,
        (b"Genu", 0x0005_0650) => Family::Skylake,
        _ => Family::Other,
    }
}

#[cfg(not(target_arch = "x86_64"))]
fn detect() -> Family {
    Family::Other
}

/// On AMD's CPUs `rep movsb` never beats a loop, and is twenty times slower where the target lies
/// up to 31 bytes further into its page than the source, as a `Vec` does.
#[inline]
pub(crate) fn shuns_rep_movsb() -> bool {
    family() == Family::Amd
}

/// Whether reading a line that another core has written also gives the right to write it.
#[inline]
pub(crate) fn reads_take_lines() -> bool {
    family() == Family::Amd
}

/// Whether lines pass faster between cores once they have left both cores' own caches. On AMD's
/// CPUs that is twice as fast, and on Intel's up to a third slower.
#[inline]
pub(crate) fn prefers_cold_lines() -> bool {
    family() == Family::Amd
}

/// Whether a core hands over lines from its first cache at half the rate of those from its second.
pub(crate) fn hands_over_slowly() -> bool {
    family() == Family::Skylake
}

/// Whether arithmetic on 512 bits lowers the core's clock by more than it saves.
#[cfg(target_arch = "x86_64")]
pub(crate) fn slows_for_avx512() -> bool {
    family() == Family::Skylake
}

/// Whether data that is larger than the caches should be written around them.
#[inline]
pub(crate) fn streams_well() -> bool {
    family() != Family::Skylake
}
