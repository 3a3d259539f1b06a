//! Tag matching. A message goes to the oldest receive that fits it. A receive takes the oldest message
//! of one sender, and senders take turns. Each step takes constant time for each mask that is in use.

mod messages;
mod receives;

pub(crate) use messages::Messages;
pub(crate) use receives::Receives;

/// The source of a pattern that takes messages from every peer.
pub(crate) const ANY_PEER: u64 = 0;

/// Teams keep their tags in other spaces.
pub(crate) const USER_SPACE: u32 = 0;
/// Those of teams: for the data of collectives, for news of failures, and for setting a team up.
pub(crate) const COLLECTIVE_SPACE: u32 = 1;
pub(crate) const NOTICE_SPACE: u32 = 2;
pub(crate) const FORMING_SPACE: u32 = 3;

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

#[inline(always)]
fn entry<T: Default>(entries: &mut Vec<T>, id: u32) -> &mut T {
    if entries.len() <= id as usize {
        entries.resize_with(id as usize + 1, T::default);
    }
    &mut entries[id as usize]
}
