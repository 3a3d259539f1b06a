//! Where a rank is in its schedule. It unrolls loops.

use super::schedule::{Area, Extent, Schedule, Step};

#[derive(Default)]
pub(super) struct Position {
    next: usize,
    /// How far the present lap has moved on in private memory.
    shift: usize,
    /// The rounds that repeated laps have added.
    added_rounds: u32,
}

impl Position {
    pub fn rewind(&mut self) {
        *self = Self::default();
    }

    #[inline(always)]
    pub fn advance(&mut self, steps: usize) {
        self.next += steps;
    }

    /// The steps from here on, as the schedule has them. That is how they run outside a loop.
    pub fn rest<'a>(&self, schedule: &'a Schedule) -> &'a [Step] {
        &schedule.steps[self.next..]
    }

    /// How many rounds a call has taken that is at its end.
    pub fn rounds(&self, schedule: &Schedule) -> u64 {
        u64::from(schedule.rounds) + u64::from(self.added_rounds)
    }

    /// The next step that does something.
    #[inline(always)]
    pub fn step(&mut self, schedule: &Schedule) -> Option<Step> {
        loop {
            match *schedule.steps.get(self.next)? {
                Step::Repeat { from, len, stride, rounds } if self.shift + stride < len => {
                    self.shift += stride;
                    (self.next, self.added_rounds) = (from, self.round(rounds));
                }
                Step::Repeat { .. } => (self.next, self.shift) = (self.next + 1, 0),
                step if self.added_rounds == 0 => return Some(step),
                step => return Some(self.moved(step)),
            }
        }
    }

    /// The target, source and manner of one of the copies that follow an `Interleave`.
    pub fn copy_ahead(&self, schedule: &Schedule, ahead: usize) -> (Extent, Extent, bool) {
        match self.moved(schedule.steps[self.next + ahead]) {
            Step::Copy { to, from, stream } => (to, from, stream),
            _ => unreachable!("only copies are interleaved"),
        }
    }

    fn round(&self, round: u32) -> u32 {
        round.wrapping_add(self.added_rounds)
    }

    fn moved(&self, step: Step) -> Step {
        let moved = |extent: Extent| match extent.area {
            Area::Slot { member, round, inline } => {
                Extent { area: Area::Slot { member, round: self.round(round), inline }, ..extent }
            }
            _ => Extent { offset: extent.offset + self.shift, ..extent },
        };
        match step {
            Step::Copy { to, from, stream } => {
                Step::Copy { to: moved(to), from: moved(from), stream }
            }
            Step::Reduce { to, left, right, stream } => {
                Step::Reduce { to: moved(to), left: moved(left), right: moved(right), stream }
            }
            Step::Claim { round, inline } => Step::Claim { round: self.round(round), inline },
            Step::Publish { round } => Step::Publish { round: self.round(round) },
            Step::Expect { member, round } => Step::Expect { member, round: self.round(round) },
            Step::Release { rounds } => Step::Release { rounds: self.round(rounds) },
            // No loop holds the others.
            step => step,
        }
    }
}
