//! First-in, first-out lists of small numbers, one list for each key.

use std::hash::Hash;

use foldhash::HashMap;

const END: u32 = u32::MAX;

#[derive(Clone, Copy, Debug)]
struct Pair {
    /// A list's first node, or a node's successor.
    forward: u32,
    /// A list's last node, or a node's predecessor.
    back: u32,
}

const EMPTY: Pair = Pair { forward: END, back: END };

/// A node is in at most one list. Every step takes constant time.
#[derive(Debug)]
pub(super) struct Chains<K> {
    /// One list lives outside the map, so that a stream with one key never hashes.
    hot: (K, Pair),
    lists: HashMap<K, Pair>,
    nodes: Vec<Pair>,
}

impl<K: Copy + Eq + Hash + Default> Default for Chains<K> {
    fn default() -> Self {
        Self { hot: (K::default(), EMPTY), lists: HashMap::default(), nodes: Vec::new() }
    }
}

impl<K: Copy + Eq + Hash> Chains<K> {
    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.hot.1.forward == END && self.lists.is_empty()
    }

    #[inline(always)]
    pub(super) fn front(&self, key: &K) -> Option<u32> {
        let node = if self.hot.0 == *key {
            self.hot.1.forward
        } else if self.lists.is_empty() {
            END
        } else {
            self.lists.get(key)?.forward
        };
        (node != END).then_some(node)
    }

    /// The last node of a list.
    pub(super) fn back(&self, key: &K) -> Option<u32> {
        let list = if self.hot.0 == *key { &self.hot.1 } else { self.lists.get(key)? };
        (list.back != END).then_some(list.back)
    }

    #[inline(always)]
    pub(super) fn push(&mut self, key: K, node: u32) {
        self.insert(key, node, None);
    }

    pub(super) fn push_front(&mut self, key: K, node: u32) {
        self.insert(key, node, self.front(&key));
    }

    /// Puts `node` before `successor`, or last.
    #[inline(always)]
    fn insert(&mut self, key: K, node: u32, successor: Option<u32>) {
        if self.nodes.len() <= node as usize {
            self.nodes.resize(node as usize + 1, EMPTY);
        }
        if self.hot.0 != key && self.hot.1.forward == END {
            self.hot = (key, self.lists.remove(&key).unwrap_or(EMPTY));
        }
        let list = if self.hot.0 == key {
            &mut self.hot.1
        } else {
            self.lists.entry(key).or_insert(EMPTY)
        };
        let back = match successor {
            Some(successor) => std::mem::replace(&mut self.nodes[successor as usize].back, node),
            None => std::mem::replace(&mut list.back, node),
        };
        match back {
            END => list.forward = node,
            back => self.nodes[back as usize].forward = node,
        }
        self.nodes[node as usize] = Pair { forward: successor.unwrap_or(END), back };
    }

    /// `node` must be in the list of `key`.
    #[inline(always)]
    pub(super) fn remove(&mut self, key: &K, node: u32) {
        let is_hot = self.hot.0 == *key;
        let Some(list) = (if is_hot { Some(&mut self.hot.1) } else { self.lists.get_mut(key) })
        else {
            return;
        };
        let Pair { forward, back } = self.nodes[node as usize];
        match back {
            END => list.forward = forward,
            back => self.nodes[back as usize].forward = forward,
        }
        match forward {
            END => list.back = back,
            forward => self.nodes[forward as usize].back = back,
        }
        if !is_hot && list.forward == END {
            self.lists.remove(key);
        }
    }
}
