//! An application's own work on its data: writing it before a call, and reading it after.
//!
//! The loops take 16 elements a step, so that rustc and a C compiler make the same code of them.

use std::hint::black_box;

use crate::bench::buffer::vector;
use crate::bench::pattern::{byte, expect};
use crate::failure::Result;

const STEP: usize = 16;

pub fn buffer(count: usize) -> Result<Vec<f32>> {
    vector(1.0, count)
}

#[inline(never)]
pub fn write(data: &mut [f32], round: u64) {
    let value = f32::from(round as u8);
    let (steps, rest) = data.as_chunks_mut();
    steps.fill([value; STEP]);
    rest.fill(value);
}

#[inline(never)]
pub fn read(data: &[f32]) {
    let add = |sum: u32, value: &f32| sum.wrapping_add(value.to_bits());
    let (steps, rest) = data.as_chunks::<STEP>();
    let mut sums = [0; STEP];
    for step in steps {
        sums.iter_mut().zip(step).for_each(|(sum, value)| *sum = add(*sum, value));
    }
    black_box(sums.into_iter().fold(rest.iter().fold(0, add), u32::wrapping_add));
}

/// An element of the block `name` under `--verify`. Small whole numbers add up exactly in any order.
pub fn element(name: u64, index: usize) -> f32 {
    byte(name, index).into()
}

pub fn fill(data: &mut [f32], name: u64) {
    data.iter_mut().enumerate().for_each(|(index, place)| *place = element(name, index));
}

pub fn check(data: &[f32], name: u64) -> Result {
    expect(data, |index| element(name, index))
}
