//! Pairs of candidates under test. Those of one round take every step together, so that one which
//! leads nowhere does not hold up the others.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use super::Adapter;
use super::candidate::{Candidate, Marks};
use super::conversation::{Batch, Step, Talk, agree_each, malformed};
use crate::config::Config;
use crate::error::Result;

/// How long both sides wait before they tell each other how far they are.
const SLICE: Duration = Duration::from_millis(25);
/// Once one attempt has succeeded, those that are no better get twice its time and this much more.
const GRACE: Duration = Duration::from_millis(100);
/// The same for one that is as good, in the first round. It is likely a second rail, which the endpoint
/// would lack for good if a busy kernel were late with it.
const EQUALS_GRACE: Duration = Duration::from_millis(500);

pub(super) struct Attempt<'a> {
    pub(super) adapter: &'a Arc<Adapter>,
    /// This side's, then the peer's.
    pub(super) ends: [&'a Candidate; 2],
    /// Lower is better. Attempts that are equally good have the same.
    pub(super) tier: u8,
    /// It has missed a step that another took, and gets a quarter of the grace.
    pub(super) is_doubtful: bool,
}

pub(super) struct Round<'a> {
    pub(super) config: &'a Config,
    pub(super) is_client: bool,
    pub(super) marks: Marks,
    pub(super) deadline: Instant,
    pub(super) attempts: Vec<Attempt<'a>>,
    /// The best tier that has a proven route already.
    pub(super) proven_tier: Option<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Progress {
    Nothing,
    /// Something has come from the peer.
    Some,
    Finished,
    GaveUp,
}

impl Round<'_> {
    pub(super) fn time_left(&self) -> Duration {
        self.deadline.saturating_duration_since(Instant::now())
    }

    /// How long an attempt may lag behind one of `tier` that has succeeded.
    fn grace(&self, attempt: &Attempt, tier: u8) -> Duration {
        if attempt.is_doubtful {
            GRACE / 4
        } else if attempt.tier == tier && self.proven_tier.is_none() {
            EQUALS_GRACE
        } else {
            GRACE
        }
    }

    /// Takes a step of each attempt that has not failed, and gives what the peer said of each.
    pub(super) fn step<T, U>(
        &self,
        talk: &mut dyn Talk,
        batch: Batch<T>,
        mut each: impl FnMut(&Attempt, T) -> Step<(U, Vec<u8>)>,
    ) -> Result<Batch<(U, Vec<u8>)>> {
        let steps = self.attempts.iter().zip(batch);
        agree_each(talk, steps.map(|(attempt, it)| it.map(|it| each(attempt, it))).collect())
    }

    /// Polls each attempt until it has finished on both sides, which its flag then says, or until
    /// either gives up.
    ///
    /// Only the pauses count as time, so a host that stalls is not held against a route.
    pub(super) fn wait<T>(
        &self,
        talk: &mut dyn Talk,
        batch: Batch<T>,
        limit: Duration,
        mut poll: impl FnMut(&mut T) -> Step<Progress>,
    ) -> Result<Batch<(T, bool)>> {
        let start = |it| (it, [Progress::Nothing; 2]);
        let mut batch: Batch<_> = batch.into_iter().map(|it| it.map(start)).collect();
        let is_over = |both: &[Progress; 2]| {
            both.contains(&Progress::GaveUp) || *both == [Progress::Finished; 2]
        };
        let mut successes = Vec::from_iter(self.proven_tier.map(|tier| (tier, Duration::ZERO)));
        let mut paused = Duration::ZERO;
        while batch.iter().flatten().any(|(_, both)| !is_over(both)) {
            let mut polled: Vec<Step<()>> = batch.iter().map(|_| Ok(())).collect();
            let slice_end = paused + SLICE;
            loop {
                let mut is_waiting = false;
                for ((it, polled), attempt) in batch.iter_mut().zip(&mut polled).zip(&self.attempts)
                {
                    let Ok((it, both)) = it else { continue };
                    if polled.is_err() || is_over(both) || both[0] == Progress::Finished {
                        continue;
                    }
                    *polled = poll(it).map(|progress| both[0] = progress);
                    let is_outrun = *both == [Progress::Nothing; 2]
                        && (successes.iter()).any(|&(tier, took)| {
                            tier <= attempt.tier && paused >= 2 * took + self.grace(attempt, tier)
                        });
                    if both[0] != Progress::Finished && (is_outrun || paused >= limit) {
                        both[0] = Progress::GaveUp;
                    }
                    is_waiting |=
                        polled.is_ok() && matches!(both[0], Progress::Nothing | Progress::Some);
                }
                if !is_waiting || paused >= slice_end {
                    break;
                }
                let pause = (paused / 4).clamp(Duration::from_micros(50), SLICE / 4);
                thread::sleep(pause);
                paused += pause;
            }
            let told = batch.into_iter().zip(polled).map(|(it, polled)| {
                it.map(|(it, both)| polled.map(|()| ((it, both), vec![both[0] as u8])))
            });
            batch = Vec::new();
            for (it, attempt) in agree_each(talk, told.collect())?.into_iter().zip(&self.attempts) {
                batch.push(match it {
                    Ok(((it, before), said)) => {
                        let both = [before[0], Progress::decode(&said)?];
                        if both == [Progress::Finished; 2]
                            && !successes.iter().any(|it| it.0 == attempt.tier)
                        {
                            successes.push((attempt.tier, paused));
                        }
                        Ok((it, both))
                    }
                    Err(why) => Err(why),
                });
            }
        }
        let outcome = |(it, both)| (it, both == [Progress::Finished; 2]);
        Ok(batch.into_iter().map(|it| it.map(outcome)).collect())
    }
}

impl Progress {
    fn decode(bytes: &[u8]) -> Result<Self> {
        let all = [Self::Nothing, Self::Some, Self::Finished, Self::GaveUp];
        all.into_iter().find(|&progress| bytes == [progress as u8]).ok_or_else(malformed)
    }
}
