//! What a buffer's format string says about its items.

use farside::ElementType::{self, *};

/// Whether items hold references to Python objects. Field names stand between colons.
#[inline]
pub fn has_objects(format: &[u8]) -> bool {
    format.contains(&b'O')
        && format.split(|&byte| byte == b':').step_by(2).any(|codes| codes.contains(&b'O'))
}

/// What a collective can know about items.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Item {
    Number(ElementType),
    /// Two of this float.
    Complex(ElementType),
    Bool,
    /// Anything else, with its size.
    Opaque(usize),
}

/// NumPy's names.
pub const NAMES: [(&str, Item); 15] = [
    ("uint8", Item::Number(U8)),
    ("int8", Item::Number(I8)),
    ("uint16", Item::Number(U16)),
    ("int16", Item::Number(I16)),
    ("uint32", Item::Number(U32)),
    ("int32", Item::Number(I32)),
    ("uint64", Item::Number(U64)),
    ("int64", Item::Number(I64)),
    ("float16", Item::Number(F16)),
    ("bfloat16", Item::Number(Bf16)),
    ("float32", Item::Number(F32)),
    ("float64", Item::Number(F64)),
    ("complex64", Item::Complex(F32)),
    ("complex128", Item::Complex(F64)),
    ("bool", Item::Bool),
];

impl Item {
    pub fn of(format: &[u8], size: usize) -> Self {
        let native = if cfg!(target_endian = "little") { b'<' } else { b'>' };
        let code = match format {
            [order, code @ ..] if [b'@', b'=', native].contains(order) => code,
            code => code,
        };
        let sized = |types: &[ElementType]| {
            let fitting = types.iter().find(|element| element.size() == size);
            fitting.map_or(Self::Opaque(size), |element| Self::Number(*element))
        };
        match code {
            b"b" | b"h" | b"i" | b"l" | b"q" | b"n" => sized(&[I8, I16, I32, I64]),
            b"B" | b"H" | b"I" | b"L" | b"Q" | b"N" => sized(&[U8, U16, U32, U64]),
            b"e" | b"f" | b"d" => sized(&[F16, F32, F64]),
            // The notation has no code for it, so this one is ours.
            b"E" => sized(&[Bf16]),
            b"Zf" | b"F" => Self::Complex(F32),
            b"Zd" | b"D" => Self::Complex(F64),
            b"?" => Self::Bool,
            _ => Self::Opaque(size),
        }
    }

    /// The elements that an item consists of, and how many.
    pub fn parts(self) -> (ElementType, usize) {
        match self {
            Self::Number(element) => (element, 1),
            Self::Complex(element) => (element, 2),
            Self::Bool => (U8, 1),
            Self::Opaque(size) => (U8, size),
        }
    }

    pub fn name(self) -> String {
        match NAMES.iter().find(|(_, item)| *item == self) {
            Some((name, _)) => (*name).into(),
            None => format!("{}-byte items that are no native numbers", self.parts().1),
        }
    }
}
