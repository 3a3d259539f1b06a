//! Lets a rank fill its slot for one round while it reads the others' for an earlier one.
//!
//! Each of those copies waits on something else: the rank's caches, another core, or main memory.
//! Made in one loop, their waits overlap.

use crate::collective::schedule::{Area, Step};
use crate::collective::tuning::SHORTEST_INTERLEAVED;

/// Reorders `steps` into waits, interleaved copies and the publication. No copy may depend on another.
/// Steps that do anything else, or that have too
/// little to interleave, stay as they are.
pub(super) fn interleave(steps: Vec<Step>) -> Vec<Step> {
    let (mut ordered, mut posts, mut results, mut last) = (vec![], vec![], vec![], vec![]);
    for &step in &steps {
        match step {
            Step::Claim { .. } | Step::Expect { .. } => ordered.push(step),
            Step::Copy { to, .. } if to.len < SHORTEST_INTERLEAVED => return steps,
            Step::Copy { to, .. } if matches!(to.area, Area::Slot { .. }) => posts.push(step),
            Step::Copy { .. } => results.push(step),
            Step::Publish { .. } => last.push(step),
            _ => return steps,
        }
    }
    if posts.is_empty() || results.len() < posts.len() {
        return steps;
    }
    let mut rest = &results[..];
    for (index, &post) in posts.iter().enumerate() {
        let spare = rest.len() - (posts.len() - index);
        let (taken, left) = rest.split_at(1 + spare.min(1));
        ordered.push(Step::Interleave(1 + taken.len()));
        ordered.extend(taken.iter().chain([&post]));
        rest = left;
    }
    ordered.extend(last.iter().chain(rest));
    ordered
}
