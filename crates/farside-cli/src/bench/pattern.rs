//! The bytes that `--verify` moves. They differ with the round and with the place.

use crate::failure::{Failure, Result};

pub fn byte(round: u64, index: usize) -> u8 {
    ((index as u64 ^ round << 40).wrapping_add(round + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56)
        as u8
}

#[inline(never)]
pub fn fill(bytes: &mut [u8], round: u64) {
    bytes.iter_mut().enumerate().for_each(|(index, place)| *place = byte(round, index));
}

#[inline(never)]
pub fn check(bytes: &[u8], round: u64) -> Result {
    expect(bytes, |index| byte(round, index))
}

pub fn expect<T: PartialEq + std::fmt::Display>(
    values: &[T],
    expected: impl Fn(usize) -> T,
) -> Result {
    match values.iter().enumerate().find(|(index, value)| **value != expected(*index)) {
        None => Ok(()),
        Some((index, value)) => {
            let (count, expected) = (values.len(), expected(index));
            Err(Failure::Failed(format!(
                "wrong data arrived: element {index} of {count} is {value}, not {expected}"
            )))
        }
    }
}
