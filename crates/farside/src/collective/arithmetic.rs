//! What each built-in operator does to each element type, written without branches so that it vectorises.
//!
//! Every rule is commutative bit for bit, which lets two ranks combine the same pair in either order.

use std::marker::PhantomData;
use std::ops;

use half::{bf16, f16};

use super::element::ElementType;
use super::operator::Op;
use crate::memory::element::Element;
use crate::memory::local::Plain;
use crate::memory::located::Located;
use crate::memory::reduce::{Kernel, Rule, combine_with};
use crate::memory::shared::{Span, SpanMut};

/// For floats, `op` must be one that takes them.
#[inline(always)]
pub(super) fn kernel_for(element: ElementType, op: Op) -> Kernel {
    RULES[element as usize][op as usize]
}

static RULES: [[Kernel; Op::ALL.len()]; ElementType::ALL.len()] = {
    let mut rules = [[rule_for(ElementType::U8, Op::Sum); _]; _];
    let mut index = 0;
    while index < ElementType::ALL.len() * Op::ALL.len() {
        let (element, op) =
            (ElementType::ALL[index / Op::ALL.len()], Op::ALL[index % Op::ALL.len()]);
        rules[element as usize][op as usize] = rule_for(element, op);
        index += 1;
    }
    rules
};

/// Types that give the same bits share one.
const fn rule_for(element: ElementType, op: Op) -> Kernel {
    use ElementType::*;
    match element {
        U8 => integer::<u8, u8>(op),
        I8 => integer::<u8, i8>(op),
        U16 => integer::<u16, u16>(op),
        I16 => integer::<u16, i16>(op),
        U32 => integer::<u32, u32>(op),
        I32 => integer::<u32, i32>(op),
        U64 => integer::<u64, u64>(op),
        I64 => integer::<u64, i64>(op),
        F16 => number::<f16, f16>(op),
        Bf16 => number::<bf16, bf16>(op),
        F32 => number::<f32, f32>(op),
        F64 => number::<f64, f64>(op),
    }
}

const fn integer<Unsigned: Integer, Ordered: Number>(op: Op) -> Kernel {
    match op {
        Op::BitAnd => Kernel::new::<BitAnd<u8>>(),
        Op::BitOr => Kernel::new::<BitOr<u8>>(),
        Op::BitXor => Kernel::new::<BitXor<u8>>(),
        Op::And => Kernel::new::<And<Unsigned>>(),
        Op::Or => Kernel::new::<Or<Unsigned>>(),
        Op::Xor => Kernel::new::<Xor<Unsigned>>(),
        _ => number::<Unsigned, Ordered>(op),
    }
}

const fn number<Added: Number, Ordered: Number>(op: Op) -> Kernel {
    match op {
        Op::Product => Kernel::new::<Product<Added>>(),
        Op::Min => Kernel::new::<Min<Ordered>>(),
        Op::Max => Kernel::new::<Max<Ordered>>(),
        _ => Kernel::new::<Sum<Added>>(),
    }
}

/// The instance of a generic function for an [`ElementType`].
macro_rules! instance {
    ($function:ident, $element:expr) => {
        instance!($function, $element, U8 u8, I8 i8, U16 u16, I16 i16, U32 u32, I32 i32, U64 u64,
            I64 i64, F16 f16, Bf16 bf16, F32 f32, F64 f64)
    };
    ($function:ident, $element:expr, $($variant:ident $number:ty),*) => {
        match $element {
            $(ElementType::$variant => $function::<$number>),*
        }
    };
}

/// Turns sums into averages.
pub(super) fn divide(element: ElementType, sums: SpanMut<'_>, ranks: usize) {
    fn each<T: Number>(sums: SpanMut<'_>, ranks: usize) {
        combine_with(|sum: T, _| sum.share(ranks), sums, sums.readable(), sums.readable());
    }
    instance!(each, element)(sums, ranks);
}

/// Combines [`Located`] numbers. `op` is `Min` or `Max`.
pub(super) fn combine_located(
    element: ElementType,
    op: Op,
    to: SpanMut<'_>,
    left: Span<'_>,
    right: Span<'_>,
) {
    fn each<T: Number + Element>(op: Op, to: SpanMut<'_>, left: Span<'_>, right: Span<'_>) {
        let pick = |a: T, b: T| if op == Op::Min { a.least(b) } else { a.greatest(b) };
        let combine = |a: Located<T>, b: Located<T>| {
            let best = pick(a.value(), b.value());
            // Picking makes every NaN the same, so bits can be compared.
            let claim = |it: Located<T>| match pick(it.value(), it.value()).to_word() {
                word if word == best.to_word() => it.location(),
                _ => u64::MAX,
            };
            Located::new(best, claim(a).min(claim(b)))
        };
        combine_with(combine, to, left, right);
    }
    instance!(each, element)(op, to, left, right);
}

trait Number: Plain {
    fn sum(self, other: Self) -> Self;
    fn product(self, other: Self) -> Self;
    fn least(self, other: Self) -> Self;
    fn greatest(self, other: Self) -> Self;
    fn share(self, ranks: usize) -> Self;
}

trait Integer: Number + From<bool> + PartialEq {}

impl<T: Number + From<bool> + PartialEq> Integer for T {}

macro_rules! rules {
    ($($name:ident[$($bound:path)?] |$a:ident, $b:ident| $value:expr;)*) => {$(
        struct $name<T>(PhantomData<T>);

        impl<T: Number $(+ $bound)?> Rule for $name<T> {
            type Number = T;

            #[inline(always)]
            fn apply($a: T, $b: T) -> T {
                $value
            }
        }
    )*};
}

rules! {
    Sum[] |a, b| a.sum(b);
    Product[] |a, b| a.product(b);
    Min[] |a, b| a.least(b);
    Max[] |a, b| a.greatest(b);
    BitAnd[ops::BitAnd<Output = T>] |a, b| a & b;
    BitOr[ops::BitOr<Output = T>] |a, b| a | b;
    BitXor[ops::BitXor<Output = T>] |a, b| a ^ b;
    And[Integer] |a, b| T::from(is_set(a) & is_set(b));
    Or[Integer] |a, b| T::from(is_set(a) | is_set(b));
    Xor[Integer] |a, b| T::from(is_set(a) ^ is_set(b));
}

#[inline(always)]
fn is_set<T: Integer>(value: T) -> bool {
    value != T::from(false)
}

macro_rules! numbers {
    ($($number:ty),* => |$a:ident, $b:ident, $ranks:ident|
        $sum:expr, $product:expr, $least:expr, $greatest:expr, $share:expr) => {$(
        impl Number for $number {
            numbers!(@method sum($a, $b: Self) $sum);
            numbers!(@method product($a, $b: Self) $product);
            numbers!(@method least($a, $b: Self) $least);
            numbers!(@method greatest($a, $b: Self) $greatest);
            numbers!(@method share($a, $ranks: usize) $share);
        }
    )*};
    (@method $name:ident($a:ident, $b:ident: $type:ty) $value:expr) => {
        #[inline(always)]
        fn $name(self, $b: $type) -> Self {
            let $a = self;
            $value
        }
    };
}

numbers!(u8, u16, u32, u64 => |a, b, ranks|
    a.wrapping_add(b), a.wrapping_mul(b), a.min(b), a.max(b), (a as u64 / ranks as u64) as Self);
numbers!(i8, i16, i32, i64 => |a, b, ranks|
    a.wrapping_add(b), a.wrapping_mul(b), a.min(b), a.max(b), (a as i64 / ranks as i64) as Self);

/// Which payload a NaN keeps depends on the order of operands, which the compiler may swap.
macro_rules! one_nan {
    ($value:expr) => {{
        let value = $value;
        if value.is_nan() { Self::NAN } else { value }
    }};
}

/// Equal operands can differ only in the sign of zero, which `$merge` settles.
macro_rules! pick {
    ($a:ident $wins:tt $b:ident, $merge:tt) => {{
        let (first, second) = (if $a $wins $b { $a } else { $b }, if $b $wins $a { $b } else { $a });
        let merged = Self::from_bits(first.to_bits() $merge second.to_bits());
        if $a.is_nan() | $b.is_nan() { Self::NAN } else { merged }
    }};
}

numbers!(f32, f64 => |a, b, ranks|
    one_nan!(a + b), one_nan!(a * b), pick!(a < b, |), pick!(a > b, &), one_nan!(a / ranks as Self));

// `f32` has over twice the precision of either, so rounding twice gives the correctly rounded result.
numbers!(f16, bf16 => |a, b, ranks|
    Self::narrow(a.widen().sum(b.widen())),
    Self::narrow(a.widen().product(b.widen())),
    Self::narrow(a.widen().least(b.widen())),
    Self::narrow(a.widen().greatest(b.widen())),
    Self::narrow(a.widen().share(ranks)));

/// A float of 16 bits. The `half` crate tests the CPU at each conversion, which stops vectorising.
trait Narrow {
    fn widen(self) -> f32;
    fn narrow(value: f32) -> Self;
}

/// The difference between the exponent biases of `f32` and `f16`, in place.
const REBIAS: u32 = (127 - 15) << 23;
const LEAST_NORMAL: u32 = REBIAS + (1 << 23);

impl Narrow for f16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        let (sign, magnitude) =
            (u32::from(self.to_bits() & 0x8000) << 16, u32::from(self.to_bits() & 0x7fff));
        let subnormal = (magnitude as i32 as f32 / (1 << 24) as f32).to_bits();
        let normal = (magnitude << 13) + REBIAS;
        let finite = if magnitude < 0x0400 { subnormal } else { normal };
        f32::from_bits(sign | if magnitude < 0x7c00 { finite } else { normal + REBIAS })
    }

    #[inline(always)]
    fn narrow(value: f32) -> Self {
        let (sign, magnitude) = (value.to_bits() >> 16 & 0x8000, value.abs().to_bits());
        // Beside 0.5, an `f32`'s last place is worth exactly an `f16`'s least subnormal.
        let subnormal = (value.abs() + 0.5).to_bits().wrapping_sub(0.5f32.to_bits());
        let rounded = magnitude.wrapping_add(0xfff + (magnitude >> 13 & 1));
        let normal = (rounded.wrapping_sub(REBIAS) >> 13).min(0x7c00);
        let number = if magnitude < LEAST_NORMAL { subnormal } else { normal };
        Self::from_bits(if value.is_nan() { 0x7e00 } else { sign | number } as u16)
    }
}

/// It is the upper half of an `f32`.
impl Narrow for bf16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    /// The only NaN that gets here is `f32::NAN`, which rounding leaves alone.
    #[inline(always)]
    fn narrow(value: f32) -> Self {
        let bits = value.to_bits();
        Self::from_bits((bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16) as u16)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sixteen_bit_floats_round_as_the_half_crate_does() {
        for a in 0..=u16::MAX {
            for b in [0, 1, 0x03ff, 0x3c01, 0x7bff, 0xfc00, a.wrapping_mul(40503)] {
                let (x, y) = (f16::from_bits(a), f16::from_bits(b));
                let plain = |value: f16| if value.is_nan() { f16::NAN } else { value }.to_bits();
                assert_eq!(x.sum(y).to_bits(), plain(x + y), "{x} + {y}");
                assert_eq!(x.product(y).to_bits(), plain(x * y), "{x} * {y}");
                let (x, y) = (bf16::from_bits(a), bf16::from_bits(b));
                let plain = |value: bf16| if value.is_nan() { bf16::NAN } else { value }.to_bits();
                assert_eq!(x.sum(y).to_bits(), plain(x + y), "{x} + {y}");
                assert_eq!(x.product(y).to_bits(), plain(x * y), "{x} * {y}");
            }
        }
    }
}
