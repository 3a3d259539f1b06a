//! Sizes and times as people type them.

use std::time::Duration;

use crate::error::{Error, ErrorKind, Result};

/// Reads a size in bytes. Every suffix is a power of 1024, in any letter case.
///
/// ```
/// assert_eq!(farside::parse_size("8")?, 8);
/// assert_eq!(farside::parse_size("4KiB")?, 4096);
/// assert_eq!(farside::parse_size("1.5m")?, 1536 * 1024);
/// # Ok::<(), farside::Error>(())
/// ```
pub fn parse_size(text: &str) -> Result<usize> {
    let size = quantity(text, |number, unit| match unit {
        "" | "b" | "byte" | "bytes" if !number.contains('.') => Some(1),
        "k" | "ki" | "kb" | "kib" => Some(1 << 10),
        "m" | "mi" | "mb" | "mib" => Some(1 << 20),
        "g" | "gi" | "gb" | "gib" => Some(1 << 30),
        "t" | "ti" | "tb" | "tib" => Some(1 << 40),
        _ => None,
    });
    // No allocation can be larger, and callers may add two sizes without overflow.
    let size = size.and_then(|size| isize::try_from(size).ok());
    size.map(isize::cast_unsigned).ok_or_else(|| {
        let text = format!("{text:?} is not a size (use a form such as 8, 4K, 4KiB or 1.5m)");
        Error::new(ErrorKind::InvalidInput, text)
    })
}

/// Reads a time. It needs a unit, since other tools differ on what a bare number means.
///
/// ```
/// # use std::time::Duration;
/// assert_eq!(farside::parse_duration("500ms")?, Duration::from_millis(500));
/// assert_eq!(farside::parse_duration("1.5m")?, Duration::from_secs(90));
/// # Ok::<(), farside::Error>(())
/// ```
pub fn parse_duration(text: &str) -> Result<Duration> {
    const SECOND: u64 = 1_000_000_000;
    let nanos = quantity(text, |_, unit| match unit {
        "ns" => Some(1),
        "us" | "µs" | "μs" | "usec" => Some(1_000),
        "ms" | "msec" | "millisecond" | "milliseconds" => Some(1_000_000),
        "s" | "sec" | "secs" | "second" | "seconds" => Some(SECOND),
        "m" | "min" | "mins" | "minute" | "minutes" => Some(60 * SECOND),
        "h" | "hr" | "hour" | "hours" => Some(3600 * SECOND),
        _ => None,
    });
    nanos.map(Duration::from_nanos).ok_or_else(|| {
        let text = format!("{text:?} is not a time (use a form such as 500ms, 10s or 1.5m)");
        Error::new(ErrorKind::InvalidInput, text)
    })
}

/// A decimal number times its unit, rounded down. Integers keep it exact, where floats would not.
fn quantity(text: &str, scale: impl Fn(&str, &str) -> Option<u64>) -> Option<u64> {
    let text = text.trim().to_lowercase();
    let end = text.find(|c: char| !c.is_ascii_digit() && c != '.' && c != '_');
    let (number, unit) = text.split_at(end.unwrap_or(text.len()));
    let scale = scale(number, unit.trim_start())?;
    let number = number.replace('_', "");
    let (whole, fraction) = number.split_once('.').unwrap_or((&number, ""));
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    let divisor = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
    (digits.checked_mul(scale.into())? / divisor).try_into().ok()
}

pub(super) fn show_size(size: usize) -> String {
    let units = [("TiB", 1 << 40), ("GiB", 1 << 30), ("MiB", 1 << 20)];
    in_largest(size as u128, units.into_iter().chain([("KiB", 1 << 10)]), "")
}

pub(super) fn show_duration(time: Duration) -> String {
    let units = [("s", 1_000_000_000), ("ms", 1_000_000), ("us", 1_000)];
    in_largest(time.as_nanos(), units.into_iter(), "ns")
}

fn in_largest(
    value: u128,
    mut units: impl Iterator<Item = (&'static str, u128)>,
    smallest: &str,
) -> String {
    match units.find(|&(_, scale)| value > 0 && value.is_multiple_of(scale)) {
        Some((unit, scale)) => format!("{}{unit}", value / scale),
        None => format!("{value}{smallest}"),
    }
}
