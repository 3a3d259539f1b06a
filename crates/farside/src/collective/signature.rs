//! What ranks must agree on in a call, packed small enough to remember on every call.

use super::shape::Kind;
use super::{ElementType, Op};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Signature {
    /// From the lowest bits up: 4 of kind, 1 for varied counts, 4 of operator, 23 of type, 32 of root.
    pub form: u64,
    /// The bytes of a block, or a hash of the counts that all ranks give.
    pub size: u64,
}

const VARIED: u64 = 1 << 4;
const CUSTOM_OPERATOR: u64 = 15;
/// A user's type is known only by its size, and counts from here.
const CUSTOM_TYPE: u64 = 16;

impl Signature {
    /// `op` is `None` for no operator and for a user's.
    #[inline(always)]
    pub fn new(
        kind: Kind,
        op: Option<Op>,
        element: Option<ElementType>,
        unit: usize,
        root: usize,
        len: usize,
    ) -> Self {
        let op = op.map_or(CUSTOM_OPERATOR, |op| op as u64);
        let element =
            element.map_or((CUSTOM_TYPE + unit as u64).min(0x7f_ffff), |element| element as u64);
        Self { form: kind as u64 | op << 5 | element << 9 | (root as u64) << 32, size: len as u64 }
    }

    pub fn with_counts(self, counts: &[usize]) -> Self {
        let size = counts.iter().fold(1, |hash, count| mix(hash, *count as u64));
        Self { form: self.form | VARIED, size }
    }

    /// The digest of a team's calls so far, from that of the calls before. It marks all the call's
    /// data, so nothing is accepted from a rank that ever made a different call.
    #[inline(always)]
    pub fn after(self, digest: u64) -> u64 {
        mix(mix(digest, self.form), self.size)
    }

    /// Says how the call of `rank` differs from that of `other_rank`. The bits may come from a peer.
    pub fn difference(self, rank: usize, other: Self, other_rank: usize) -> Option<String> {
        let facts = self.facts().into_iter().zip(other.facts());
        let ((what, ours), (_, theirs)) =
            facts.into_iter().find(|(ours, theirs)| ours != theirs)?;
        Some(format!("the {what} is {ours} on rank {rank}, but {theirs} on rank {other_rank}"))
    }

    pub fn kind(self) -> Option<Kind> {
        Kind::ALL.get(self.form as usize & 15).copied()
    }

    pub fn name(self) -> String {
        let kind = self.kind().map_or("unknown", Kind::name);
        format!("{kind}{}", if self.form & VARIED == 0 { "" } else { "v" })
    }

    fn facts(self) -> [(&'static str, String); 5] {
        let op = Op::ALL.get(self.form as usize >> 5 & 15);
        let code = self.form >> 9 & 0x7f_ffff;
        let (element, unit) = match ElementType::ALL.get(code as usize) {
            Some(element) => (element.to_string(), element.size() as u64),
            None => {
                let unit = code.saturating_sub(CUSTOM_TYPE);
                (format!("a type of {unit} bytes"), unit)
            }
        };
        let count = match self.form & VARIED {
            0 => ("count", (self.size / unit.max(1)).to_string()),
            _ => ("list of counts", format!("one with hash {:x}", self.size)),
        };
        [
            ("operation", self.name()),
            ("type", element),
            ("operator", op.map_or("a function".into(), |op| format!("{op:?}"))),
            ("root", (self.form >> 32).to_string()),
            count,
        ]
    }
}

/// One-to-one in each argument, so a single difference always shows.
#[inline(always)]
pub(super) fn mix(hash: u64, value: u64) -> u64 {
    (hash.rotate_left(29) ^ value).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}
