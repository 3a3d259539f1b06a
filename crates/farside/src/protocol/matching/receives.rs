//! The queue of posted receives.
//!
//! Most messages fit one of the oldest few receives, so a new receive only joins a list. The list is
//! moved into hash tables when a search would have to go further.

use std::collections::VecDeque;

use super::{ANY_PEER, Label, Pattern, entry};
use crate::protocol::chains::Chains;

/// Comparing this many receives costs less than hashing one.
const MOST_SCANNED: usize = 8;
/// A list for each space keeps a team's long-lived receives out of the user's way.
const SPACES: usize = 4;

/// Receives that wait for a message, known by small numbers of the caller's.
#[derive(Debug, Default)]
pub(crate) struct Receives {
    /// Each receive's pattern, and its place in time, which is 0 once it has gone.
    entries: Vec<(Pattern, u64)>,
    posted: u64,
    spaces: [Space; SPACES],
    from_one: Chains<Label>,
    from_any: Chains<Label>,
    masked: Chains<Pattern>,
    /// The masks of those, each with how many have it.
    masks: Vec<(u64, usize)>,
}

#[derive(Debug, Default)]
struct Space {
    /// How many of its receives are in the tables. They are older than all of the list.
    hashed: usize,
    listed: VecDeque<u32>,
}

#[inline(always)]
fn space_of(label: &Label) -> usize {
    label.space as usize % SPACES
}

impl Receives {
    /// False if a receive could take a message in the space of `label`.
    #[inline(always)]
    pub(crate) fn has_none_beside(&self, label: &Label) -> bool {
        let space = &self.spaces[space_of(label)];
        space.hashed | space.listed.len() == 0
    }

    pub(crate) fn len(&self) -> usize {
        self.spaces.iter().map(|space| space.hashed + space.listed.len()).sum()
    }

    #[inline(always)]
    pub(crate) fn post(&mut self, id: u32, pattern: Pattern) {
        self.posted += 1;
        *entry(&mut self.entries, id) = (pattern, self.posted);
        self.spaces[space_of(&pattern.label)].listed.push_back(id);
    }

    /// `id` must be posted.
    #[inline(always)]
    pub(crate) fn remove(&mut self, id: u32) {
        let (pattern, place) = &mut self.entries[id as usize];
        *place = 0;
        let listed = &mut self.spaces[space_of(&pattern.label)].listed;
        if listed.front() == Some(&id) {
            listed.pop_front();
        } else {
            self.remove_from_within(id);
        }
    }

    #[inline(never)]
    fn remove_from_within(&mut self, id: u32) {
        let pattern = self.pattern(id);
        let space = space_of(&pattern.label);
        let listed = &mut self.spaces[space].listed;
        if let Some(position) = listed.iter().take(MOST_SCANNED).position(|&other| other == id) {
            listed.remove(position);
            return;
        }
        self.hash_listed(space);
        self.spaces[space].hashed -= 1;
        match pattern.label.source {
            _ if !pattern.is_exact() => {
                self.masked.remove(&pattern, id);
                self.masks.retain_mut(|(mask, count)| {
                    *count -= usize::from(*mask == pattern.mask);
                    *count > 0
                });
            }
            ANY_PEER => self.from_any.remove(&pattern.label, id),
            _ => self.from_one.remove(&pattern.label, id),
        }
    }

    /// The oldest that fits.
    #[inline(always)]
    pub(crate) fn find(&mut self, message: &Label) -> Option<u32> {
        let space = &self.spaces[space_of(message)];
        match space.listed.front() {
            Some(&id) if space.hashed == 0 && self.entries[id as usize].0.fits(message) => Some(id),
            _ => self.search(message),
        }
    }

    #[inline(never)]
    fn search(&mut self, message: &Label) -> Option<u32> {
        let Space { hashed, listed } = &self.spaces[space_of(message)];
        let fits = |id: &u32| self.entries[*id as usize].0.fits(message);
        let found = (*hashed > 0).then(|| self.look_up(message)).flatten();
        let found = found.or_else(|| listed.iter().copied().take(MOST_SCANNED).find(fits));
        if found.is_some() || listed.len() <= MOST_SCANNED {
            return found;
        }
        self.hash_listed(space_of(message));
        self.look_up(message)
    }

    fn look_up(&self, message: &Label) -> Option<u32> {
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

    fn hash_listed(&mut self, space: usize) {
        while let Some(id) = self.spaces[space].listed.pop_front() {
            self.spaces[space].hashed += 1;
            let pattern = self.pattern(id);
            match pattern.label.source {
                _ if !pattern.is_exact() => {
                    self.masked.push(pattern, id);
                    match self.masks.iter_mut().find(|(mask, _)| *mask == pattern.mask) {
                        Some((_, count)) => *count += 1,
                        None => self.masks.push((pattern.mask, 1)),
                    }
                }
                ANY_PEER => self.from_any.push(pattern.label, id),
                _ => self.from_one.push(pattern.label, id),
            }
        }
    }

    /// Whether one has exactly this pattern.
    pub(crate) fn has(&mut self, pattern: &Pattern) -> bool {
        self.hash_listed(space_of(&pattern.label));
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_finds_the_oldest_receive_that_fits_whether_listed_or_hashed() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let (mut receives, mut posted) = (Receives::default(), Vec::<(u32, Pattern)>::new());
            let (tags, eagerness) = (random.u64(1..40), random.u8(3..7));
            for id in 0..300 {
                let (tag, space) = (random.u64(..tags), random.u32(..2) * random.u32(..6));
                let label = Label { tag, source: random.u64(1..3), space };
                if random.u8(..10) < eagerness {
                    let label = if random.u8(..5) == 0 { label.anyone() } else { label };
                    let pattern = Pattern::new(label, [u64::MAX, !1, 0][random.usize(..9) / 4]);
                    receives.post(id, pattern);
                    posted.push((id, pattern));
                    continue;
                }
                let oldest = posted.iter().position(|(_, pattern)| pattern.fits(&label));
                assert_eq!(receives.find(&label), oldest.map(|at| posted[at].0));
                // If none fits, some receive is cancelled instead.
                if let Some(at) = oldest.or_else(|| random.choice(0..posted.len())) {
                    receives.remove(posted.remove(at).0);
                }
                assert_eq!(receives.len(), posted.len());
            }
        }
    }
}
