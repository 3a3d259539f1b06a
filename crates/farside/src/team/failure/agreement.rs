//! How a team's survivors agree on which ranks are lost. It does no I/O, and its ranks are the job's.
//!
//! The lowest rank that is not gone coordinates. Each other rank tells it that it is undecided. Once
//! every rank has done so or is gone, the coordinator decides, and answers them all.
//!
//! A coordinator may die having answered only some. The next therefore asks every rank, and a rank
//! that has decided answers with the decision, which then stands. A rank takes no decision from one
//! that it holds to be gone. So when all survivors have said "undecided", no earlier decision is
//! left among them, and none can still arrive.

use std::collections::BTreeSet;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(in crate::team) enum Message {
    /// The sender has no decision, and wants the receiver's.
    Undecided,
    /// A bit for each member in the job's order, set if it is lost.
    Decided(Vec<u8>),
    /// The sender has left the team, and takes no part.
    Absent,
}

#[derive(Default)]
pub(in crate::team) struct Agreement {
    /// In order, and empty until this rank begins. Others may write to it before that.
    members: Vec<usize>,
    me: usize,
    gone: BTreeSet<usize>,
    /// The ranks that have said `Undecided` and have no answer yet, and those that were told so.
    undecided: BTreeSet<usize>,
    asked: BTreeSet<usize>,
    /// `Decided` or `Absent`.
    answer: Option<Message>,
}

impl Agreement {
    pub fn begin(&mut self, me: usize, mut members: Vec<usize>) {
        members.sort_unstable();
        (self.me, self.members) = (me, members);
    }

    pub fn withdraw(&mut self) {
        self.answer.get_or_insert(Message::Absent);
    }

    pub fn hear(&mut self, sender: usize, message: Message) {
        match &message {
            Message::Undecided => _ = self.undecided.insert(sender),
            Message::Absent => _ = self.gone.insert(sender),
            Message::Decided(bits) => {
                let is_heeded =
                    !self.gone.contains(&sender) || self.listed(bits).contains(&self.me);
                if is_heeded && self.asked.contains(&sender) {
                    self.answer.get_or_insert(message);
                }
            }
        }
    }

    /// Returns what to send to whom. `is_gone` is told whether the rank has been written to.
    pub fn advance(&mut self, is_gone: impl Fn(usize, bool) -> bool) -> Vec<(usize, Message)> {
        let mut messages = Vec::new();
        if self.answer.is_none() && !self.members.is_empty() {
            let others = || self.members.iter().copied().filter(|rank| *rank != self.me);
            self.gone.extend(others().filter(|rank| is_gone(*rank, self.asked.contains(rank))));
            let mut living = others().filter(|rank| !self.gone.contains(rank)).peekable();
            let awaited: Vec<_> = match living.peek() {
                Some(&coordinator) if coordinator < self.me => vec![coordinator],
                _ => living.filter(|rank| !self.undecided.contains(rank)).collect(),
            };
            if awaited.is_empty() {
                let mut bits = vec![0; self.members.len().div_ceil(8)];
                for (index, rank) in self.members.iter().enumerate() {
                    bits[index / 8] |= u8::from(self.gone.contains(rank)) << (index % 8);
                }
                self.answer = Some(Message::Decided(bits));
            }
            let unasked = awaited.into_iter().filter(|rank| self.asked.insert(*rank));
            messages.extend(unasked.map(|rank| (rank, Message::Undecided)));
        }
        if let Some(answer) = &self.answer {
            messages.extend(
                std::mem::take(&mut self.undecided).into_iter().map(|rank| (rank, answer.clone())),
            );
        }
        messages
    }

    /// The decision, once there is one.
    pub fn lost(&self) -> Option<Vec<usize>> {
        let Some(Message::Decided(bits)) = &self.answer else { return None };
        Some(self.listed(bits))
    }

    fn listed(&self, bits: &[u8]) -> Vec<usize> {
        let is_set =
            |index: usize| bits.get(index / 8).is_some_and(|byte| byte >> (index % 8) & 1 == 1);
        self.members
            .iter()
            .enumerate()
            .filter(|(index, _)| is_set(*index))
            .map(|(_, rank)| *rank)
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    const SIZE: usize = 5;

    /// Ranks begin, die and learn of deaths at random moments. What a rank has sent may be lost with
    /// it, or arrive after the news of its death.
    fn run(random: &mut fastrand::Rng) {
        let mut ranks: [Agreement; SIZE] = Default::default();
        let mut wires: [[VecDeque<Message>; SIZE]; SIZE] = Default::default();
        let (mut is_dead, mut knows) = ([false; SIZE], [[false; SIZE]; SIZE]);
        let mut deaths: Vec<_> = (0..random.usize(..SIZE)).map(|_| random.usize(..600)).collect();
        let was_dead_at_first = random.usize(..SIZE);
        is_dead[was_dead_at_first] = true;
        deaths.pop();
        for time in 0..3000 {
            if deaths.contains(&time) {
                // The coordinator's death is the hard case.
                let lowest = is_dead.iter().position(|is_dead| !is_dead);
                let victim = lowest.filter(|_| random.bool()).unwrap_or(random.usize(..SIZE));
                is_dead[victim] = true;
                wires[victim]
                    .iter_mut()
                    .for_each(|wire| wire.truncate(random.usize(..=wire.len())));
            }
            let (me, other) = (random.usize(..SIZE), random.usize(..SIZE));
            match random.u8(..3) {
                _ if is_dead[me] => continue,
                0 if ranks[me].members.is_empty() => ranks[me].begin(me, (0..SIZE).collect()),
                1 => knows[me][other] = is_dead[other],
                _ => wires[other][me]
                    .pop_front()
                    .into_iter()
                    .for_each(|it| ranks[me].hear(other, it)),
            }
            for (rank, message) in ranks[me].advance(|rank, _| knows[me][rank]) {
                wires[me][rank].push_back(message);
            }
        }
        let mut decisions = (0..SIZE).filter(|rank| !is_dead[*rank]).map(|rank| ranks[rank].lost());
        let lost = decisions.next().flatten().expect("a survivor has not decided");
        assert!(decisions.all(|other| other.as_ref() == Some(&lost)), "survivors differ");
        assert!(lost.contains(&was_dead_at_first) && lost.iter().all(|rank| is_dead[*rank]));
    }

    #[test]
    fn survivors_decide_alike_whoever_dies_meanwhile() {
        let mut random = fastrand::Rng::with_seed(9);
        (0..2000).for_each(|_| run(&mut random));
    }
}
