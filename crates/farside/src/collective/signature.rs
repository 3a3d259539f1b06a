//! What ranks must agree on in a call, packed small enough to remember on every call.

use std::fmt::Display;

use super::element::ElementType;
use super::operator::Op;
use crate::config::algorithms::Kind;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Signature {
    /// From the lowest bits up: 4 of kind or purpose, 1 for varied counts, 4 of operator, 23 of type, 32 of root.
    pub form: u64,
    /// The bytes of a block, or a hash of the counts that all ranks give.
    pub size: u64,
}

/// A call of the team that is made of collectives. It stands for their kind, so that they match no
/// collective of the user's, and errors name what the user called.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Purpose {
    Split = 14,
    Share = 15,
}

const KIND: u64 = 15;
const _: () = assert!(Kind::ALL.len() <= Purpose::Split as usize);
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

    #[inline]
    pub fn with_counts(self, counts: &[usize]) -> Self {
        Self { form: self.form | VARIED, size: hash(counts) }
    }

    #[inline(always)]
    pub fn with_purpose(self, purpose: Option<Purpose>) -> Self {
        purpose.map_or(self, |purpose| Self { form: self.form & !KIND | purpose as u64, ..self })
    }

    /// The digest of a team's calls so far, from that of the calls before. It marks all the call's
    /// data, so nothing is accepted from a rank that ever made a different call.
    #[inline(always)]
    pub fn after(self, digest: u64) -> u64 {
        mix(mix(digest, self.form), self.size)
    }

    /// Says how the call of `rank` differs from that of `other_rank`. `lists` are counts that either
    /// has given lately. All of it may come from a peer.
    pub fn difference(
        self,
        rank: usize,
        other: Self,
        other_rank: usize,
        lists: &[&[usize]],
    ) -> Option<String> {
        let say = |what: &str, ours: &dyn Display, theirs: &dyn Display| {
            format!("the {what} is {ours} on rank {rank}, but {theirs} on rank {other_rank}")
        };
        let mut fields = self.fields().into_iter().zip(other.fields());
        if let Some(((what, ours), (_, theirs))) = fields.find(|(ours, theirs)| ours != theirs) {
            return Some(say(what, &ours, &theirs));
        }
        if self.form & VARIED == 0 || self.size == other.size {
            return None;
        }
        let list = |call: Self| lists.iter().find(|list| hash(list) == call.size);
        let first = list(self).zip(list(other)).and_then(|(ours, theirs)| {
            ours.iter().zip(*theirs).enumerate().find(|(_, (ours, theirs))| ours != theirs)
        });
        Some(match first {
            Some((at, (ours, theirs))) => say(&format!("count for rank {at}"), ours, theirs),
            None => format!("ranks {rank} and {other_rank} give different lists of counts"),
        })
    }

    pub fn kind(self) -> Option<Kind> {
        Kind::ALL.get(self.form as usize & KIND as usize).copied()
    }

    pub fn name(self) -> String {
        match self.kind() {
            Some(kind) if self.form & VARIED == 0 => kind.name().into(),
            Some(kind) => format!("{}v", kind.name()),
            None if self.form & KIND == Purpose::Split as u64 => "split".into(),
            None if self.form & KIND == Purpose::Share as u64 => "share".into(),
            None => "unknown".into(),
        }
    }

    fn fields(self) -> [(&'static str, String); 5] {
        let op = Op::ALL.get(self.form as usize >> 5 & 15);
        let code = self.form >> 9 & 0x7f_ffff;
        let (element, unit) = match ElementType::ALL.get(code as usize) {
            Some(element) => (element.to_string(), element.size() as u64),
            None => {
                let unit = code.saturating_sub(CUSTOM_TYPE);
                (format!("a type of {unit} bytes"), unit)
            }
        };
        let count = if self.form & VARIED == 0 { self.size / unit.max(1) } else { 0 };
        [
            ("operation", self.name()),
            ("type", element),
            ("operator", op.map_or("a function".into(), |op| format!("{op:?}"))),
            ("root", (self.form >> 32).to_string()),
            ("count", count.to_string()),
        ]
    }
}

#[inline]
fn hash(counts: &[usize]) -> u64 {
    counts.iter().fold(1, |hash, count| mix(hash, *count as u64))
}

/// One-to-one in each argument, so a single difference always shows.
#[inline(always)]
pub(crate) fn mix(hash: u64, value: u64) -> u64 {
    (hash.rotate_left(29) ^ value).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}
