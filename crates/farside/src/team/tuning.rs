//! The intervals and limits of teams.

use std::time::Duration;

/// The most ranks in a job.
pub(super) const MOST_RANKS: usize = 1 << 20;
/// A rank that has waited this long compares its calls with the rank that it waits for.
pub(super) const STALL: Duration = Duration::from_secs(1);
/// The time between hearing of a lost rank and failing. The news spreads before survivors exit and
/// are blamed in turn, and calls that need nothing more from the lost rank finish.
pub(super) const GRACE: Duration = Duration::from_millis(250);
/// How long one address of a rank is tried alone, before the next is tried as well.
pub(super) const NEXT_ADDRESS: Duration = Duration::from_secs(1);
/// How often all addresses of a rank are tried, and the first pause between, which then doubles.
pub(super) const DIAL_ROUNDS: u32 = 6;
pub(super) const REDIAL: Duration = Duration::from_millis(50);
/// While a team forms, a waiting rank looks this often for another's failure.
pub(super) const FORMING_CHECK: Duration = Duration::from_millis(50);
/// For how many of the teams that it has left a rank still answers and passes news on.
pub(super) const FORMER_TEAMS: usize = 64;
