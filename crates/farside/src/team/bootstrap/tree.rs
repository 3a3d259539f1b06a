//! An all-gather over a binary tree: 2 log N steps, in which no rank handles the data more than a
//! few times. A subtree is a run of ranks that starts with its root, so its entries join in rank order.

use std::sync::Arc;

use crate::error::Result;
use crate::team::wire::{Reader, Writer, malformed};

/// Ordered messages between a rank and its neighbours in the tree.
pub(super) trait Links {
    fn send(&mut self, ranks: &[usize], bytes: Arc<[u8]>) -> Result<()>;
    fn receive(&mut self, rank: usize) -> Result<Arc<[u8]>>;
}

/// One rank's place.
#[derive(Clone, Copy)]
pub(super) struct Tree {
    pub rank: usize,
    pub parent: Option<usize>,
    /// Where its subtree ends.
    end: usize,
    size: usize,
}

impl Tree {
    pub fn new(rank: usize, size: usize) -> Self {
        let mut node = Self { rank: 0, parent: None, end: size, size };
        while node.rank != rank {
            let (parent, middle) = (Some(node.rank), node.middle());
            node = match rank < middle {
                true => Self { rank: node.rank + 1, parent, end: middle, size },
                false => Self { rank: middle, parent, ..node },
            };
        }
        node
    }

    /// Where the second child's subtree starts.
    fn middle(&self) -> usize {
        self.rank + 1 + (self.end - self.rank) / 2
    }

    pub fn children(&self) -> Vec<usize> {
        [self.rank + 1, self.middle()].into_iter().filter(|child| *child < self.end).collect()
    }

    /// Returns what [`Self::entries`] reads.
    pub fn all_gather(&self, links: &mut impl Links, own: &[u8]) -> Result<Arc<[u8]>> {
        let (children, mut subtree) = (self.children(), Writer::default().bytes(own).0);
        for &child in &children {
            subtree.extend_from_slice(&links.receive(child)?);
        }
        let mut all: Arc<[u8]> = subtree.into();
        if let Some(parent) = self.parent {
            links.send(&[parent], all)?;
            all = links.receive(parent)?;
        }
        links.send(&children, all.clone()).map(|()| all)
    }

    pub fn entries(&self, all: &[u8]) -> Result<Vec<Vec<u8>>> {
        let mut reader = Reader(all);
        (0..self.size)
            .map(|rank| reader.bytes().map(<[u8]>::to_vec).ok_or_else(|| malformed(rank)))
            .collect()
    }
}
