//! What an adapter's attempts have shown, so that a second connection to a host need not repeat them.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use farside_verbs::{GidType, Path, PortAddress};

use super::candidate::{Candidate, Marks};
use crate::sys::lock;

/// A switch can change without any event at the hosts.
const SUCCESS_LASTS: Duration = Duration::from_secs(300);
const FAILURE_LASTS: Duration = Duration::from_secs(30);
const MOST_ENTRIES: usize = 1 << 14;

/// The proven path, or why there is none.
pub(super) type Verdict = Result<Path, String>;

/// Both ends' addresses, and the marks. It names ports, and so holds for every process behind them.
#[derive(Debug, PartialEq, Eq, Hash)]
struct Key([[u8; PortAddress::LEN]; 2], GidType, Marks);

#[derive(Debug, Default)]
pub(super) struct History(Mutex<Entries>);

#[derive(Debug, Default)]
struct Entries {
    /// Each with the time at which it expires.
    verdicts: HashMap<Key, (Verdict, Instant)>,
    cleared: Option<Instant>,
}

impl History {
    pub(super) fn get(&self, ends: [&Candidate; 2], marks: Marks, now: Instant) -> Option<Verdict> {
        let entries = lock(&self.0);
        let (verdict, expires) = entries.verdicts.get(&Key::new(ends, marks))?;
        (now < *expires).then(|| verdict.clone())
    }

    /// Keeps the outcome of an attempt, unless the port has changed since that `started`.
    pub(super) fn add(
        &self,
        ends: [&Candidate; 2],
        marks: Marks,
        verdict: &Verdict,
        started: Instant,
    ) {
        let (mut entries, now) = (lock(&self.0), Instant::now());
        if entries.verdicts.len() >= MOST_ENTRIES {
            entries.verdicts.clear();
        }
        if entries.cleared.is_none_or(|cleared| cleared < started) {
            let lasts = if verdict.is_ok() { SUCCESS_LASTS } else { FAILURE_LASTS };
            entries.verdicts.insert(Key::new(ends, marks), (verdict.clone(), now + lasts));
        }
    }

    pub(super) fn forget(&self, peer: &PortAddress) {
        let peer = peer.to_bytes();
        lock(&self.0).verdicts.retain(|Key([_, remote], ..), _| *remote != peer);
    }

    pub(super) fn clear(&self) {
        *lock(&self.0) = Entries { verdicts: HashMap::new(), cleared: Some(Instant::now()) };
    }

    pub(super) fn was_cleared_since(&self, time: Instant) -> bool {
        lock(&self.0).cleared.is_some_and(|cleared| cleared >= time)
    }
}

impl Key {
    fn new(ends: [&Candidate; 2], marks: Marks) -> Self {
        Self(ends.map(|end| end.address.to_bytes()), ends[0].kind, marks)
    }
}
