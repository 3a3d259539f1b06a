//! 32-bit atomics on memory that others may use as 64-bit words at the same time.
//!
//! Rust's memory model leaves atomics of different sizes undefined when they race on the same bytes,
//! and a user may ask for just that. So every atomic that the compiler sees on a region is 64 bits wide,
//! signals and loads included, and those of 32 bits are written in assembly. Such a block may be taken
//! for any Rust code with the same effect: here, an atomic update of the enclosing 64-bit word that
//! leaves its other half alone. x86-64 and aarch64 both order accesses of mixed sizes that way.

#![allow(unsafe_code, reason = "changes shared words in assembly")]

use std::sync::atomic::AtomicU32;

use super::atomic::Operator;

/// Applies `operator`, in sequentially consistent order. Only with `fetch` is the result the old value.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub(super) fn update(
    word: &AtomicU32,
    operator: Operator,
    operand: u32,
    expected: u32,
    fetch: bool,
) -> u32 {
    macro_rules! run {
        ($($arguments:tt)*) => {
            // SAFETY: the instructions touch only the word, which is aligned, valid and mutable.
            unsafe { std::arch::asm!($($arguments)*, word = in(reg) word.as_ptr(), options(nostack)) }
        };
    }
    let mut old = 0;
    // No instruction both does one of these and returns the old value.
    macro_rules! bitwise {
        ($name:literal) => {
            if fetch {
                run!(
                    "mov eax, [{word}]",
                    "2: mov {new:e}, eax",
                    concat!($name, " {new:e}, {operand:e}"),
                    "lock cmpxchg [{word}], {new:e}",
                    "jne 2b",
                    out("eax") old, new = out(reg) _, operand = in(reg) operand
                )
            } else {
                run!(concat!("lock ", $name, " [{word}], {:e}"), in(reg) operand)
            }
        };
    }
    match operator {
        Operator::Add => run!("lock xadd [{word}], {:e}", inout(reg) operand => old),
        Operator::And => bitwise!("and"),
        Operator::Or => bitwise!("or"),
        Operator::Xor => bitwise!("xor"),
        Operator::Swap => run!("xchg [{word}], {:e}", inout(reg) operand => old),
        Operator::CompareSwap => {
            run!("lock cmpxchg [{word}], {new:e}", inout("eax") expected => old, new = in(reg) operand)
        }
    }
    old
}

#[cfg(target_arch = "aarch64")]
#[inline(always)]
pub(super) fn update(
    word: &AtomicU32,
    operator: Operator,
    operand: u32,
    expected: u32,
    _fetch: bool,
) -> u32 {
    let old;
    // `$step` works out the new value, which is stored unless somebody has written the word meanwhile.
    macro_rules! run {
        ($step:literal $(, $($more:tt)+)?) => {
            // SAFETY: the instructions touch only the word, which is aligned, valid and mutable.
            unsafe {
                std::arch::asm!(
                    "2: ldaxr {old:w}, [{word}]",
                    $step,
                    "stlxr {failed:w}, {new:w}, [{word}]",
                    "cbnz {failed:w}, 2b",
                    old = out(reg) old, new = out(reg) _, failed = out(reg) _,
                    word = in(reg) word.as_ptr(), operand = in(reg) operand, $($($more)+,)?
                    options(nostack),
                )
            }
        };
    }
    match operator {
        Operator::Add => run!("add {new:w}, {old:w}, {operand:w}"),
        Operator::And => run!("and {new:w}, {old:w}, {operand:w}"),
        Operator::Or => run!("orr {new:w}, {old:w}, {operand:w}"),
        Operator::Xor => run!("eor {new:w}, {old:w}, {operand:w}"),
        Operator::Swap => run!("mov {new:w}, {operand:w}"),
        Operator::CompareSwap => run!(
            "cmp {old:w}, {expected:w}\n csel {new:w}, {operand:w}, {old:w}, eq",
            expected = in(reg) expected
        ),
    }
    old
}

/// farside is not written for other processors. There, a race of the two sizes is left to the compiler.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
pub(super) fn update(
    word: &AtomicU32,
    operator: Operator,
    operand: u32,
    expected: u32,
    _fetch: bool,
) -> u32 {
    use std::sync::atomic::Ordering::SeqCst;
    let (operand, expected) = (operand.into(), expected.into());
    let update = super::atomic::Update { operator, wide: false, operand, expected };
    let change = |old: u32| update.applied_to(old.into()) as u32;
    word.fetch_update(SeqCst, SeqCst, |old| Some(change(old))).unwrap_or_else(|old| old)
}
