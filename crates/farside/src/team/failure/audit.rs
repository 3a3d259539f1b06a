//! Finds disagreements that make no rank wait, as when each takes itself for a broadcast's root.
//!
//! Each second, a rank whose latest call has a root compares its calls with those of its parent in
//! the team's tree. If any ranks differ, so does some such pair.

use super::Detector;
use super::notice::{Notice, Reason};

impl Detector {
    pub(super) fn audit(&self) {
        let teams: Vec<_> = self.peers.table().teams.values().cloned().collect();
        for status in teams {
            let Some(parent) = status.parent.filter(|_| status.is_unconfirmed()) else { continue };
            match status.last_calls_of(parent) {
                Some(history) => {
                    if let Some(failure) = status.compare(parent, &history) {
                        self.spread(&status, failure, None);
                    }
                }
                None => {
                    let endpoint = self.peers.table().endpoint(status.members[parent]).cloned();
                    self.peers.send(&endpoint, &Notice::calls(&status, Reason::Unconfirmed));
                }
            }
        }
    }
}
