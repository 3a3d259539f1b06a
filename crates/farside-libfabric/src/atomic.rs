//! What libfabric's atomic operators do with each type.

use std::ffi::c_int;

use crate::error::Result;
use crate::sys::constants::*;

/// The most bytes of one operation's operands. The target holds a lock while it applies them.
pub const LONGEST: usize = 64 << 10;

/// Which of the three families of calls an operation belongs to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    Plain,
    Fetch,
    Compare,
}

/// Changes the target by the operands and the values to compare with. Each is as long as the target.
type Apply = fn(c_int, &mut [u8], &[u8], &[u8]) -> Option<()>;

/// An operator on a type that has it.
#[derive(Clone, Copy)]
pub struct Atomic {
    pub datatype: c_int,
    pub op: c_int,
    /// Of one element.
    pub size: usize,
    apply: Apply,
}

impl Atomic {
    pub fn new(datatype: c_int, op: c_int) -> Result<Self> {
        fn of<T: Number<N>, const N: usize>() -> (usize, Apply) {
            (N, apply::<T, N>)
        }
        let (size, apply) = match datatype {
            FI_INT8 => of::<i8, 1>(),
            FI_UINT8 => of::<u8, 1>(),
            FI_INT16 => of::<i16, 2>(),
            FI_UINT16 => of::<u16, 2>(),
            FI_INT32 => of::<i32, 4>(),
            FI_UINT32 => of::<u32, 4>(),
            FI_INT64 => of::<i64, 8>(),
            FI_UINT64 => of::<u64, 8>(),
            FI_INT128 => of::<i128, 16>(),
            FI_UINT128 => of::<u128, 16>(),
            FI_FLOAT => of::<f32, 4>(),
            FI_DOUBLE => of::<f64, 8>(),
            _ => return Err(FI_EOPNOTSUPP),
        };
        let zero = &[0; 16][..size];
        apply(op, &mut [0; 16][..size], zero, zero).ok_or(FI_EOPNOTSUPP)?;
        Ok(Self { datatype, op, size, apply })
    }

    pub fn in_form(self, form: Form) -> Result<Self> {
        let fits = match self.op {
            FI_ATOMIC_READ => form == Form::Fetch,
            _ => self.compares() == (form == Form::Compare),
        };
        fits.then_some(self).ok_or(FI_EOPNOTSUPP)
    }

    fn compares(&self) -> bool {
        self.op >= FI_CSWAP
    }

    /// How many bytes of operands go with a target of `len`.
    pub fn operands(&self, len: usize) -> usize {
        if self.op == FI_ATOMIC_READ { 0 } else { len * (1 + usize::from(self.compares())) }
    }

    /// `operands` must have the length that [`Self::operands`] gives.
    pub fn apply(&self, target: &mut [u8], operands: &[u8]) {
        let compared = if self.compares() { &operands[target.len()..] } else { operands };
        (self.apply)(self.op, target, operands, compared);
    }
}

trait Number<const N: usize>: Copy + PartialOrd + Default + From<bool> {
    fn read(bytes: [u8; N]) -> Self;
    fn write(self) -> [u8; N];
    /// The operators that differ between integers and floats.
    fn combine(self, op: c_int, operand: Self, mask: Self) -> Option<Self>;
}

macro_rules! numbers {
    ($($type:ty),*: |$this:ident, $op:ident, $operand:ident, $mask:pat_param| $combine:expr) => {$(
        impl Number<{ size_of::<$type>() }> for $type {
            fn read(bytes: [u8; size_of::<$type>()]) -> Self {
                Self::from_ne_bytes(bytes)
            }

            fn write(self) -> [u8; size_of::<$type>()] {
                self.to_ne_bytes()
            }

            fn combine(self, $op: c_int, $operand: Self, $mask: Self) -> Option<Self> {
                let $this = self;
                Some($combine)
            }
        }
    )*};
}

numbers!(i8, u8, i16, u16, i32, u32, i64, u64, i128, u128: |old, op, operand, mask| match op {
    FI_SUM => old.wrapping_add(operand),
    FI_PROD => old.wrapping_mul(operand),
    FI_BOR => old | operand,
    FI_BAND => old & operand,
    FI_BXOR => old ^ operand,
    FI_MSWAP => operand & mask | old & !mask,
    _ => return None,
});

numbers!(f32, f64: |old, op, operand, _| match op {
    FI_SUM => old + operand,
    FI_PROD => old * operand,
    _ => return None,
});

fn apply<T: Number<N>, const N: usize>(
    op: c_int,
    target: &mut [u8],
    operands: &[u8],
    compared: &[u8],
) -> Option<()> {
    let others = operands.as_chunks().0.iter().zip(compared.as_chunks().0);
    for (place, (operand, compared)) in target.as_chunks_mut().0.iter_mut().zip(others) {
        let (old, operand, compared) = (T::read(*place), T::read(*operand), T::read(*compared));
        let swap_if = |holds: bool| if holds { operand } else { old };
        let (was_true, is_true) = (old != T::default(), operand != T::default());
        let new = match op {
            FI_MIN => swap_if(operand < old),
            FI_MAX => swap_if(operand > old),
            FI_LOR => (was_true || is_true).into(),
            FI_LAND => (was_true && is_true).into(),
            FI_LXOR => (was_true != is_true).into(),
            FI_ATOMIC_READ => old,
            FI_ATOMIC_WRITE => operand,
            FI_CSWAP => swap_if(compared == old),
            FI_CSWAP_NE => swap_if(compared != old),
            FI_CSWAP_LE => swap_if(compared <= old),
            FI_CSWAP_LT => swap_if(compared < old),
            FI_CSWAP_GE => swap_if(compared >= old),
            FI_CSWAP_GT => swap_if(compared > old),
            _ => old.combine(op, operand, compared)?,
        };
        *place = new.write();
    }
    Some(())
}
