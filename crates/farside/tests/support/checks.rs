//! Data to move, and assertions that say what differs.

use std::fmt::Debug;
use std::time::{Duration, Instant};

use farside::{Error, ErrorKind};

/// How long to wait for what should happen at once, on a busy machine or an emulated one.
pub const PATIENCE: Duration = Duration::from_secs(20);

/// Bytes that differ with `seed` and with any shift, and of which none is zero.
pub fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(len + 8);
    for index in 0..len.div_ceil(8) as u64 {
        let word = (index + ((seed as u64) << 32) + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        bytes.extend_from_slice(&(word ^ word >> 29 | 0x0101_0101_0101_0101).to_le_bytes());
    }
    bytes.truncate(len);
    bytes
}

/// As `assert_eq`, without printing megabytes.
#[track_caller]
pub fn assert_same(found: &[u8], expected: &[u8]) {
    assert_eq!(found.len(), expected.len(), "the lengths differ");
    if found != expected {
        let at = found.iter().zip(expected).position(|(a, b)| a != b).unwrap();
        panic!("byte {at} of {} is {}, not {}", found.len(), found[at], expected[at]);
    }
}

/// Asserts that `result` is an error of that kind whose text has all of `words`.
#[track_caller]
pub fn assert_error<T: Debug>(
    result: Result<T, impl Into<Error>>,
    kind: ErrorKind,
    words: &[&str],
) {
    let error: Error = result.map_err(Into::into).expect_err("it should have failed");
    assert_eq!(error.kind(), kind, "{error}");
    for word in words {
        assert!(error.to_string().contains(word), "{word:?} is missing from: {error}");
    }
}

/// Waits until `holds`, without calling the library.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let (start, mut pause) = (Instant::now(), Duration::from_millis(1));
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "waited in vain until {what}");
        std::thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(25));
    }
}
