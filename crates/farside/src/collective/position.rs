//! Where a rank is in its schedule. It unrolls loops, and turns the steps of streams into plain ones.

use super::schedule::{Announcement, Area, Extent, Schedule, Step};
use super::tuning::FRAGMENT;

#[derive(Default)]
pub(super) struct Position {
    next: usize,
    /// How far the present lap has moved on in private memory.
    shift: usize,
    /// The rounds that repeated laps have added.
    added_rounds: u32,
    /// By member: where this rank's block starts in its stream. These and `longest` come from
    /// shared memory, so they only ever choose a part of an extent.
    starts: Vec<usize>,
    longest: usize,
}

impl Position {
    pub fn rewind(&mut self) {
        (self.next, self.shift, self.added_rounds, self.longest) = (0, 0, 0, 0);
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

    pub fn learn(&mut self, member: u16, [start, _, total]: Announcement) {
        let member = usize::from(member);
        self.starts.resize(self.starts.len().max(member + 1), 0);
        self.starts[member] = start as usize;
        self.longest = self.longest.max(total as usize);
    }

    /// The next step that does something, for the rank that is `me` on its host.
    #[inline(always)]
    pub fn step(&mut self, schedule: &Schedule, me: usize) -> Option<Step> {
        loop {
            let step = match *schedule.steps.get(self.next)? {
                Step::Repeat { from, len, stride, rounds } => {
                    self.shift += stride;
                    if self.shift < len.max(self.longest) {
                        (self.next, self.added_rounds) = (from, self.round(rounds));
                        continue;
                    }
                    (self.shift, self.longest) = (0, 0);
                    None
                }
                Step::Pack { round, from, start } => self
                    .window(me as u16, round, from, start)
                    .map(|(to, from)| Step::Copy { to, from, stream: false }),
                Step::ExpectPart { member, round, to } => self
                    .window(member, round, to, self.starts[usize::from(member)])
                    .map(|_| Step::Expect { member, round: self.round(round) }),
                Step::Unpack { member, round, to } => self
                    .window(member, round, to, self.starts[usize::from(member)])
                    .map(|(from, to)| Step::Copy { to, from, stream: false }),
                step if self.added_rounds == 0 => Some(step),
                step => Some(self.moved(step)),
            };
            match step {
                Some(step) => return Some(step),
                None => self.next += 1,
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

    /// What this lap's slot of `member` holds of a block at `start` in its stream: in the slot, and in the block.
    fn window(
        &self,
        member: u16,
        round: u32,
        block: Extent,
        start: usize,
    ) -> Option<(Extent, Extent)> {
        let area = Area::Slot { member, round: self.round(round), inline: false };
        let slot = Extent::new(area, FRAGMENT).part(start.saturating_sub(self.shift)..FRAGMENT);
        let part = block.part(self.shift.saturating_sub(start)..block.len).first(slot.len);
        (part.len > 0).then(|| (slot.first(part.len), part))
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
            // No loop holds the others, and an announcement comes before any loop.
            step => step,
        }
    }
}
