//! The local bytes of a message: one span, or a list of them that counts as their concatenation.

use std::sync::Arc;

use super::shared::Span;

#[derive(Clone, Debug)]
pub(crate) enum Spans<const WRITE: bool = false> {
    One(Span<'static, WRITE>),
    /// Each with the offset at which it ends. None is empty.
    Many(Arc<[(Span<'static, WRITE>, usize)]>),
}

impl<const WRITE: bool> FromIterator<Span<'static, WRITE>> for Spans<WRITE> {
    fn from_iter<I: IntoIterator<Item = Span<'static, WRITE>>>(spans: I) -> Self {
        let with_end = |end: &mut usize, span: Span<'static, WRITE>| {
            *end = end.saturating_add(span.len());
            Some((span, *end))
        };
        Self::Many(spans.into_iter().filter(|span| !span.is_empty()).scan(0, with_end).collect())
    }
}

impl<const WRITE: bool> Spans<WRITE> {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::One(span) => span.len(),
            Self::Many(spans) => spans.last().map_or(0, |&(_, end)| end),
        }
    }

    /// The bytes from `offset` on, as far as they lie in one piece.
    #[inline]
    pub(crate) fn at(&self, offset: usize) -> Span<'static, WRITE> {
        match self {
            Self::One(span) => span.skip(offset),
            Self::Many(spans) => spans
                .get(spans.partition_point(|&(_, end)| end <= offset))
                .map_or(Span::EMPTY, |&(span, end)| span.skip(span.len() - (end - offset))),
        }
    }

    /// The pieces of at most `len` bytes from `offset` on, each with its offset.
    #[inline]
    pub(crate) fn parts(
        &self,
        mut offset: usize,
        len: usize,
    ) -> impl Iterator<Item = (Span<'static, WRITE>, usize)> {
        let end = offset.saturating_add(len);
        std::iter::from_fn(move || {
            let (part, start) = (self.at(offset).first(end - offset), offset);
            offset += part.len();
            (!part.is_empty()).then_some((part, start))
        })
    }

    /// Appends at most the first `len` bytes.
    pub(crate) fn append_to(&self, len: usize, bytes: &mut Vec<u8>) {
        bytes.reserve(len.min(self.len()));
        self.parts(0, len).for_each(|(part, _)| part.append_to(bytes));
    }
}

impl Spans<true> {
    /// Copies as many bytes as both have.
    #[inline]
    pub(crate) fn copy_from(&self, source: Span<'_>) {
        self.parts(0, source.len()).for_each(|(part, offset)| part.copy_from(source.skip(offset)));
    }
}
