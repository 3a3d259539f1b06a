//! Which ranks of a team share memory.

/// A host is the ranks that share a segment. A machine can have several.
#[derive(Clone, Debug)]
pub(crate) struct Topology {
    /// Each host's ranks in order. The first is its leader, and hosts are in their leaders' order.
    pub hosts: Vec<Vec<usize>>,
    /// Each rank's host, and its place there.
    pub places: Vec<(usize, usize)>,
}

impl Topology {
    /// Groups the ranks that have equal labels.
    pub fn new<L: Eq + std::hash::Hash>(labels: impl Iterator<Item = L>) -> Self {
        let mut numbers = std::collections::HashMap::new();
        let (mut hosts, mut places) = (Vec::<Vec<usize>>::new(), Vec::new());
        for (rank, label) in labels.enumerate() {
            let host = *numbers.entry(label).or_insert(hosts.len());
            hosts.resize_with(numbers.len(), Vec::new);
            places.push((host, hosts[host].len()));
            hosts[host].push(rank);
        }
        Self { hosts, places }
    }

    pub fn size(&self) -> usize {
        self.places.len()
    }

    /// The most ranks that one host has.
    pub fn widest(&self) -> usize {
        self.hosts.iter().map(Vec::len).max().unwrap_or(0)
    }

    /// Whether each host's ranks are consecutive.
    pub fn is_grouped(&self) -> bool {
        self.places.is_sorted()
    }

    /// The ranks on the host of `rank`, itself included.
    pub fn neighbours(&self, rank: usize) -> &[usize] {
        &self.hosts[self.places[rank].0]
    }
}
