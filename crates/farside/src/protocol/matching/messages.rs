//! The queue of unexpected messages.

use super::{ANY_PEER, Label, Pattern, entry};
use crate::protocol::chains::Chains;

/// Waiting messages are indexed for this many masks at a time.
const MOST_INDEXES: usize = 16;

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
        if self.is_empty() { None } else { self.look_up(Pattern::new(pattern.label, pattern.mask)) }
    }

    fn look_up(&mut self, pattern: Pattern) -> Option<u32> {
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
