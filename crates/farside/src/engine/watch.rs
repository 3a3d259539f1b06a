//! Waiting for words in local regions.
//!
//! Peers and adapters write words unseen, so the words are polled. Where there are many, a poll looks
//! at a few in turn, signals say which word they changed, and a timer looks at all.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::Engine;
use super::mailbox::Mailbox;
use super::operations::{OperationId, Operations, Purpose};
use super::peer::PeerId;
use crate::error::Result;
use crate::memory::atomic::Until;
use crate::memory::backing::{Memory, Sleeper};
use crate::memory::grant::WordId;
use crate::transport::io::Io;

/// Only a signal wakes a sleeper. For other writes, it looks again after pauses that grow between these.
const PAUSES: (Duration, Duration) = (Duration::from_micros(50), Duration::from_millis(20));
/// With many words, a pause is this many times as long as a look at all, so that other work goes on.
const PAUSE_PER_LOOK: u32 = 10;
const WORDS_PER_POLL: usize = 64;

/// Ordered so that the waits which one value ends are a few ranges.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Condition {
    Equal(u64),
    AtLeast(u64),
    /// Of the word's last value, since the wait would have ended otherwise.
    Changed,
}

struct Word {
    memory: Arc<Memory>,
    offset: usize,
    /// Its last value, which ends none of its waits.
    seen: u64,
    waits: usize,
}

#[derive(Default)]
pub(super) struct Watches {
    words: Vec<Word>,
    positions: HashMap<WordId, usize>,
    /// The next word to poll.
    cursor: usize,
    waits: BTreeSet<(WordId, Condition, OperationId)>,
    /// By the index of the operation.
    conditions: HashMap<u32, (WordId, Condition)>,
    /// By the address of the memory: how many of its words are watched, and what has signals reported.
    regions: HashMap<usize, (usize, Option<Sleeper>)>,
    /// Whether a region lacks its sleeper.
    is_deaf: bool,
    pause: Duration,
    /// How long the last look at many words took.
    look: Duration,
    next_look: Option<Instant>,
}

impl Watches {
    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.words.is_empty()
    }

    /// Ends the waits whose words are as wanted, among the next few. True if there was one.
    pub(super) fn check(&mut self, operations: &mut Operations) -> bool {
        self.check_some(WORDS_PER_POLL, operations)
    }

    pub(super) fn check_all(&mut self, operations: &mut Operations) -> bool {
        self.check_some(usize::MAX, operations)
    }

    fn check_some(&mut self, most: usize, operations: &mut Operations) -> bool {
        let news = operations.news;
        for _ in 0..self.words.len().min(most) {
            self.cursor = if self.cursor + 1 < self.words.len() { self.cursor + 1 } else { 0 };
            self.check_at(self.cursor, operations);
        }
        operations.news != news
    }

    /// A signal has changed this word.
    #[inline]
    pub(super) fn check_word(&mut self, word: WordId, operations: &mut Operations) {
        if !self.is_empty()
            && let Some(&position) = self.positions.get(&word)
        {
            self.check_at(position, operations);
        }
    }

    /// The waits that end stay listed until they are [removed](Self::remove), when they are settled.
    #[inline(always)]
    fn check_at(&mut self, position: usize, operations: &mut Operations) {
        let word = &mut self.words[position];
        if let Some(value) = word.memory.load(word.offset).filter(|&value| value != word.seen) {
            word.seen = value;
            let id = word.memory.word_id(word.offset);
            self.end_waits(id, value, operations);
        }
    }

    fn end_waits(&self, word: WordId, value: u64, operations: &mut Operations) {
        use Condition::{AtLeast, Changed, Equal};
        for (low, high) in
            [(Equal(value), Equal(value)), (AtLeast(0), AtLeast(value)), (Changed, Changed)]
        {
            let range = (word, low, OperationId::FIRST)..=(word, high, OperationId::NONE);
            for &(_, _, id) in self.waits.range(range) {
                operations.pending(id).into_iter().for_each(|operation| operation.value = value);
                operations.finish_part(id);
            }
        }
    }

    /// Lists a word, if it is not listed, for one more wait.
    fn add_word(&mut self, memory: &Arc<Memory>, offset: usize) -> usize {
        let id = memory.word_id(offset);
        let position = *self.positions.entry(id).or_insert_with(|| {
            self.words.push(Word { memory: memory.clone(), offset, seen: 0, waits: 0 });
            let (words, sleeper) = self.regions.entry(id.memory).or_default();
            *words += 1;
            self.is_deaf |= sleeper.is_none();
            self.words.len() - 1
        });
        self.words[position].waits += 1;
        position
    }

    /// Forgets a wait that has ended, in whatever way.
    pub(super) fn remove(&mut self, operation: OperationId) {
        let Some((id, condition)) = self.conditions.remove(&operation.index()) else { return };
        self.waits.remove(&(id, condition, operation));
        let position = self.positions[&id];
        self.words[position].waits -= 1;
        if self.words[position].waits > 0 {
            return;
        }
        self.positions.remove(&id);
        self.words.swap_remove(position);
        if self.words.len() == WORDS_PER_POLL {
            self.look = Duration::ZERO;
        }
        if let Some(moved) = self.words.get(position) {
            self.positions.insert(moved.memory.word_id(moved.offset), position);
        }
        let (words, _) = self.regions.entry(id.memory).or_default();
        *words -= 1;
        if *words == 0 {
            self.regions.remove(&id.memory);
        }
    }

    /// Has signals reported for the last `count` words, before which all have that.
    fn listen(&mut self, count: usize, worker: &Arc<Mailbox>) {
        if !std::mem::take(&mut self.is_deaf) {
            return;
        }
        for Word { memory, offset, .. } in self.words.iter().rev().take(count) {
            let (_, sleeper) = self.regions.entry(memory.word_id(*offset).memory).or_default();
            sleeper.get_or_insert_with(|| Sleeper::new(memory.clone(), worker.clone()));
        }
    }

    /// Asks to be woken by signals. False if a wait has ended meanwhile.
    ///
    /// A peer looks for sleepers without a fence after its signal, so it can miss one that is just
    /// going to sleep. The first pause bounds what that costs.
    pub(super) fn arm(
        &mut self,
        worker: &Arc<Mailbox>,
        operations: &mut Operations,
        io: &mut Io,
    ) -> bool {
        if self.is_empty() {
            return true;
        }
        self.listen(WORDS_PER_POLL, worker);
        self.plan_look(io);
        !self.check(operations)
    }

    fn plan_look(&mut self, io: &mut Io) {
        let pause = self.pause.max(self.look * PAUSE_PER_LOOK);
        let when = Instant::now() + pause;
        io.wake_at(*self.next_look.insert(self.next_look.map_or(when, |due| due.min(when))));
    }

    /// Looks at all words, if that is due. True if a wait has ended.
    pub(super) fn on_timer(
        &mut self,
        now: Instant,
        operations: &mut Operations,
        io: &mut Io,
    ) -> bool {
        if self.next_look.take_if(|due| *due <= now).is_none() {
            self.next_look.inspect(|&due| io.wake_at(due));
            return false;
        }
        self.pause = (self.pause * 2).min(PAUSES.1);
        let (start, has_ended) = (Instant::now(), self.check_all(operations));
        // Polls may be too rare to get round.
        if self.words.len() > WORDS_PER_POLL {
            self.look = start.elapsed();
            self.plan_look(io);
        }
        has_ended
    }
}

impl Engine {
    /// Waits for an aligned word. The wait fails with `peer`, if one is given.
    pub(crate) fn watch(
        &mut self,
        peer: PeerId,
        memory: &Arc<Memory>,
        offset: usize,
        until: Until,
    ) -> Result<OperationId> {
        let met = memory.load(offset).filter(|&word| until.holds(word));
        if let Some(word) = met {
            return Ok(self.done_operation(Ok(word)));
        } else if peer != PeerId::NONE && self.peers[peer].is_down() {
            self.peers[peer].check()?;
        }
        let Self { watches, operations, .. } = self;
        let position = watches.add_word(memory, offset);
        watches.pause = PAUSES.0;
        if watches.words.len() > WORDS_PER_POLL {
            // From here on, a poll no longer sees all words.
            let count =
                if watches.words.len() == WORDS_PER_POLL + 1 { WORDS_PER_POLL + 1 } else { 1 };
            watches.listen(count, &self.mailbox);
            watches.check_some(count, operations);
            watches.plan_look(&mut self.peers.io);
        }
        watches.check_at(position, operations);

        let id = operations.begin(peer, Purpose::Waiting);
        let (word, seen) = (memory.word_id(offset), watches.words[position].seen);
        let condition = match until {
            Until::Equal(value) => Condition::Equal(value),
            Until::AtLeast(value) => Condition::AtLeast(value),
            Until::NotEqual(_) => Condition::Changed,
        };
        watches.waits.insert((word, condition, id));
        watches.conditions.insert(id.index(), (word, condition));
        if let Some(operation) = operations.get(id) {
            (operation.extra().listeners.is_watch, operation.value) = (true, seen);
        }
        if until.holds(seen) {
            operations.finish_part(id);
        }
        self.peers.io.disarm();
        Ok(id)
    }
}
