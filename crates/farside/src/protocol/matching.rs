//! Tag matching. A message goes to the oldest receive that fits it. A receive takes the oldest message
//! of one sender, and senders take turns. Each step takes constant time for each mask that is in use.

use super::chains::Chains;

/// The source of a pattern that takes messages from every peer.
pub(crate) const ANY_PEER: u64 = 0;

/// Teams keep their tags in other spaces.
pub(crate) const USER_SPACE: u32 = 0;
/// Those of teams: for the data of collectives, for news of failures, and for setting a team up.
pub(crate) const COLLECTIVE_SPACE: u32 = 1;
pub(crate) const NOTICE_SPACE: u32 = 2;
pub(crate) const FORMING_SPACE: u32 = 3;

/// Waiting messages are indexed for this many masks at a time.
const MOST_INDEXES: usize = 16;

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

    #[inline(always)]
    fn masked(self, mask: u64) -> Self {
        Self { tag: self.tag & mask, ..self }
    }
}

/// What a receive asks for: the bits of the tag that are set in `mask`. Its label has no others.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Pattern {
    pub(crate) label: Label,
    pub(crate) mask: u64,
}

impl Pattern {
    #[inline(always)]
    pub(crate) fn new(label: Label, mask: u64) -> Self {
        Self { label: label.masked(mask), mask }
    }

    /// The same tags, from this source.
    pub(crate) fn from(self, source: u64) -> Self {
        Self { label: Label { source, ..self.label }, ..self }
    }

    #[inline(always)]
    pub(crate) fn admits(&self, source: u64) -> bool {
        self.label.source == source || self.label.source == ANY_PEER
    }

    #[inline(always)]
    pub(crate) fn fits(&self, message: &Label) -> bool {
        (self.label.tag ^ message.tag) & self.mask == 0
            && self.label.space == message.space
            && self.admits(message.source)
    }

    #[inline(always)]
    fn is_exact(&self) -> bool {
        self.mask == u64::MAX
    }
}

/// Receives that wait for a message, known by small numbers of the caller's.
#[derive(Debug, Default)]
pub(crate) struct Receives {
    /// Each receive's pattern, and its place in time, which is 0 once it has gone.
    entries: Vec<(Pattern, u64)>,
    posted: u64,
    removed: u64,
    from_one: Chains<Label>,
    from_any: Chains<Label>,
    masked: Chains<Pattern>,
    /// The masks of those, each with how many have it.
    masks: Vec<(u64, usize)>,
}

impl Receives {
    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.posted == self.removed
    }

    pub(crate) fn len(&self) -> usize {
        (self.posted - self.removed) as usize
    }

    #[inline(always)]
    pub(crate) fn post(&mut self, id: u32, pattern: Pattern) {
        self.posted += 1;
        *entry(&mut self.entries, id) = (pattern, self.posted);
        match pattern.label.source {
            _ if !pattern.is_exact() => self.post_masked(id, pattern),
            ANY_PEER => self.from_any.push(pattern.label, id),
            _ => self.from_one.push(pattern.label, id),
        }
    }

    fn post_masked(&mut self, id: u32, pattern: Pattern) {
        self.masked.push(pattern, id);
        match self.masks.iter_mut().find(|(mask, _)| *mask == pattern.mask) {
            Some((_, count)) => *count += 1,
            None => self.masks.push((pattern.mask, 1)),
        }
    }

    /// `id` must be posted.
    #[inline(always)]
    pub(crate) fn remove(&mut self, id: u32) {
        self.removed += 1;
        let (pattern, place) = &mut self.entries[id as usize];
        *place = 0;
        match pattern.label.source {
            _ if !pattern.is_exact() => self.remove_masked(id),
            ANY_PEER => self.from_any.remove(&pattern.label, id),
            _ => self.from_one.remove(&pattern.label, id),
        }
    }

    fn remove_masked(&mut self, id: u32) {
        let pattern = self.pattern(id);
        self.masked.remove(&pattern, id);
        self.masks.retain_mut(|(mask, count)| {
            *count -= usize::from(*mask == pattern.mask);
            *count > 0
        });
    }

    #[inline(always)]
    pub(crate) fn find(&self, message: &Label) -> Option<u32> {
        let named = self.from_one.front(message);
        if self.from_any.is_empty() && self.masks.is_empty() {
            return named;
        }
        let masked = self.masks.iter().flat_map(|&(mask, _)| {
            [*message, message.anyone()].map(|label| self.masked.front(&Pattern::new(label, mask)))
        });
        let candidates = [named, self.from_any.front(&message.anyone())].into_iter().chain(masked);
        candidates.flatten().min_by_key(|&id| self.entries[id as usize].1)
    }

    /// Whether one has exactly this pattern.
    pub(crate) fn has(&self, pattern: &Pattern) -> bool {
        match pattern.label.source {
            _ if !pattern.is_exact() => self.masked.front(pattern),
            ANY_PEER => self.from_any.front(&pattern.label),
            _ => self.from_one.front(&pattern.label),
        }
        .is_some()
    }

    /// `id` must have been posted.
    pub(crate) fn pattern(&self, id: u32) -> Pattern {
        self.entries[id as usize].0
    }

    pub(crate) fn patterns(&self) -> impl Iterator<Item = Pattern> {
        self.entries.iter().filter(|(_, place)| *place != 0).map(|(pattern, _)| *pattern)
    }
}

/// Messages that wait for a receive, known by small numbers of the caller's.
#[derive(Debug, Default)]
pub(crate) struct Messages {
    /// Each message's label, and its place in time, which is 0 once it has gone.
    entries: Vec<(Label, u64)>,
    len: usize,
    /// One is built when a receive first needs it.
    indexes: Vec<Index>,
}

/// The messages, by the bits of their tags that one mask leaves.
#[derive(Debug, Default)]
struct Index {
    mask: u64,
    by_sender: Chains<Label>,
    /// The first of each of those lists, in the order in which the senders get their turns.
    turns: Chains<Label>,
}

impl Index {
    #[inline]
    fn push(&mut self, id: u32, label: Label) {
        let key = label.masked(self.mask);
        if self.by_sender.front(&key).is_none() {
            self.turns.push(key.anyone(), id);
        }
        self.by_sender.push(key, id);
    }

    /// False if the message belongs in the middle of a list, where only a search could put it.
    fn restore(&mut self, id: u32, entries: &[(Label, u64)]) -> bool {
        let (label, arrival) = entries[id as usize];
        let key = label.masked(self.mask);
        let is_later = |other: &u32| entries[*other as usize].1 > arrival;
        let first = self.by_sender.front(&key);
        if first.as_ref().is_none_or(is_later) {
            first.inspect(|&first| self.turns.remove(&key.anyone(), first));
            self.turns.push_front(key.anyone(), id);
            self.by_sender.push_front(key, id);
        } else if self.by_sender.back(&key).as_ref().is_some_and(is_later) {
            return false;
        } else {
            self.by_sender.push(key, id);
        }
        true
    }

    #[inline]
    fn remove(&mut self, id: u32, label: Label) {
        let key = label.masked(self.mask);
        let is_first = self.by_sender.front(&key) == Some(id);
        self.by_sender.remove(&key, id);
        if is_first {
            self.turns.remove(&key.anyone(), id);
            self.by_sender.front(&key).inspect(|&next| self.turns.push(key.anyone(), next));
        }
    }
}

impl Messages {
    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Adds a message that came after all the others of its sender. `arrival` counts from 1.
    pub(crate) fn push(&mut self, id: u32, label: Label, arrival: u64) {
        *entry(&mut self.entries, id) = (label, arrival);
        self.len += 1;
        self.indexes.iter_mut().for_each(|index| index.push(id, label));
    }

    /// Puts a message back where it once stood.
    pub(crate) fn restore(&mut self, id: u32, label: Label, arrival: u64) {
        *entry(&mut self.entries, id) = (label, arrival);
        self.len += 1;
        self.indexes.retain_mut(|index| index.restore(id, &self.entries));
    }

    /// `id` must be waiting.
    pub(crate) fn remove(&mut self, id: u32) {
        let (label, arrival) = &mut self.entries[id as usize];
        (*arrival, self.len) = (0, self.len - 1);
        self.indexes.iter_mut().for_each(|index| index.remove(id, *label));
    }

    #[inline(always)]
    pub(crate) fn find(&mut self, pattern: &Pattern) -> Option<u32> {
        if self.is_empty() { None } else { self.look_up(pattern) }
    }

    fn look_up(&mut self, pattern: &Pattern) -> Option<u32> {
        let known = self.indexes.iter().position(|index| index.mask == pattern.mask);
        let place = known.unwrap_or_else(|| self.build_index(pattern.mask));
        let Index { by_sender, turns, .. } = &self.indexes[place];
        if pattern.label.source == ANY_PEER { turns } else { by_sender }.front(&pattern.label)
    }

    #[cold]
    fn build_index(&mut self, mask: u64) -> usize {
        let is_waiting = |&id: &usize| self.entries[id].1 != 0;
        let mut ids: Vec<_> = (0..self.entries.len()).filter(is_waiting).collect();
        ids.sort_unstable_by_key(|&id| self.entries[id].1);
        let mut index = Index { mask, ..Index::default() };
        ids.into_iter().for_each(|id| index.push(id as u32, self.entries[id].0));
        if self.indexes.len() == MOST_INDEXES {
            self.indexes.remove(0);
        }
        self.indexes.push(index);
        self.indexes.len() - 1
    }
}

#[inline(always)]
fn entry<T: Default>(entries: &mut Vec<T>, id: u32) -> &mut T {
    if entries.len() <= id as usize {
        entries.resize_with(id as usize + 1, T::default);
    }
    &mut entries[id as usize]
}
