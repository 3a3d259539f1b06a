//! Tag matching. A message goes to the oldest receive that fits it, and a receive takes the oldest
//! message. Exact tags take constant time; a mask searches its space in order.

use super::chains::Chains;

/// The source of a pattern that takes messages from every peer.
pub(crate) const ANY_PEER: u64 = 0;

/// What a message is matched by.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Label {
    pub(crate) tag: u64,
    pub(crate) source: u64,
    /// Keeps the tags of teams apart from each other and from the user's, which are in space 0.
    pub(crate) space: u32,
}

impl Label {
    #[inline(always)]
    fn anyone(self) -> Self {
        Self { source: ANY_PEER, ..self }
    }
}

/// What a receive asks for: the bits of the tag that are set in `mask`.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Pattern {
    pub(crate) label: Label,
    pub(crate) mask: u64,
}

impl Pattern {
    #[inline(always)]
    pub(crate) fn fits(&self, message: &Label) -> bool {
        let Label { tag, source, space } = self.label;
        (tag ^ message.tag) & self.mask == 0
            && space == message.space
            && (source == message.source || source == ANY_PEER)
    }

    #[inline(always)]
    fn is_exact(&self) -> bool {
        self.mask == u64::MAX
    }
}

/// Receives that wait for a message, known by small numbers of the caller's.
#[derive(Debug, Default)]
pub(crate) struct Receives {
    /// Each receive's pattern, and its place in time.
    entries: Vec<(Pattern, u64)>,
    posted: u64,
    removed: u64,
    from_one: Chains<Label>,
    from_any: Chains<Label>,
    masked: Chains<u32>,
}

impl Receives {
    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.posted == self.removed
    }

    #[inline(always)]
    pub(crate) fn post(&mut self, id: u32, pattern: Pattern) {
        self.posted += 1;
        *entry(&mut self.entries, id) = (pattern, self.posted);
        match pattern.label.source {
            _ if !pattern.is_exact() => self.masked.push(pattern.label.space, id),
            ANY_PEER => self.from_any.push(pattern.label, id),
            _ => self.from_one.push(pattern.label, id),
        }
    }

    /// `id` must be posted.
    #[inline(always)]
    pub(crate) fn remove(&mut self, id: u32) {
        self.removed += 1;
        let (pattern, _) = &self.entries[id as usize];
        match pattern.label.source {
            _ if !pattern.is_exact() => self.masked.remove(&pattern.label.space, id),
            ANY_PEER => self.from_any.remove(&pattern.label, id),
            _ => self.from_one.remove(&pattern.label, id),
        }
    }

    #[inline(always)]
    pub(crate) fn find(&self, message: &Label) -> Option<u32> {
        let named = self.from_one.front(message);
        if self.from_any.is_empty() && self.masked.is_empty() {
            return named;
        }
        let masked =
            self.masked.iter(&message.space).find(|&id| self.entries[id as usize].0.fits(message));
        let candidates = [named, self.from_any.front(&message.anyone()), masked];
        candidates.into_iter().flatten().min_by_key(|&id| self.entries[id as usize].1)
    }
}

/// Messages that wait for a receive, known by small numbers of the caller's.
#[derive(Debug, Default)]
pub(crate) struct Messages {
    /// Each message's label, and its place in time.
    entries: Vec<(Label, u64)>,
    by_sender: Chains<Label>,
    by_tag: Chains<Label>,
    by_space: Chains<u32>,
}

impl Messages {
    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.by_space.is_empty()
    }

    /// Adds a message that arrived after all the others.
    pub(crate) fn push(&mut self, id: u32, label: Label, arrival: u64) {
        *entry(&mut self.entries, id) = (label, arrival);
        self.by_sender.push(label, id);
        self.by_tag.push(label.anyone(), id);
        self.by_space.push(label.space, id);
    }

    /// Puts a message back where it once stood.
    pub(crate) fn restore(&mut self, id: u32, label: Label, arrival: u64) {
        *entry(&mut self.entries, id) = (label, arrival);
        let later = |other: &u32| self.entries[*other as usize].1 > arrival;
        let successors = [
            self.by_sender.iter(&label).find(later),
            self.by_tag.iter(&label.anyone()).find(later),
            self.by_space.iter(&label.space).find(later),
        ];
        self.by_sender.insert(label, id, successors[0]);
        self.by_tag.insert(label.anyone(), id, successors[1]);
        self.by_space.insert(label.space, id, successors[2]);
    }

    /// `id` must be waiting.
    pub(crate) fn remove(&mut self, id: u32) {
        let (label, _) = self.entries[id as usize];
        self.by_sender.remove(&label, id);
        self.by_tag.remove(&label.anyone(), id);
        self.by_space.remove(&label.space, id);
    }

    #[inline(always)]
    pub(crate) fn find(&self, pattern: &Pattern) -> Option<u32> {
        match pattern.label.source {
            _ if self.is_empty() => None,
            _ if !pattern.is_exact() => self
                .by_space
                .iter(&pattern.label.space)
                .find(|&id| pattern.fits(&self.entries[id as usize].0)),
            ANY_PEER => self.by_tag.front(&pattern.label),
            _ => self.by_sender.front(&pattern.label),
        }
    }
}

#[inline(always)]
fn entry<T: Default>(entries: &mut Vec<T>, id: u32) -> &mut T {
    if entries.len() <= id as usize {
        entries.resize_with(id as usize + 1, T::default);
    }
    &mut entries[id as usize]
}
