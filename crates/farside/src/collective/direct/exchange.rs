//! An alltoall within a host, of blocks whose lengths only their two ends know.
//!
//! A member's stream is all that it has for the others, end to end, starting with the member after
//! it. In the first round it posts a table with an entry for each reader: the bytes from that one's
//! block to the end of the stream. A stream that fits follows the table in the same slot. A longer one
//! takes further rounds, a window of one slot in each, and a reader waits only for the windows that
//! hold its block.
//!
//! A slot's head starts with the length of a short stream, whose entries have 4 bytes, or with
//! [`LONG`], and then they have 8. What comes from shared memory only ever chooses a part of a span.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::{Block, Round, Stage, Stop};
use crate::collective::schedule::INLINE;
use crate::collective::segment::Awaited;
use crate::collective::tuning::{FRAGMENT, ROUNDS_AHEAD, SHORTEST_INTERLEAVED, STREAMING};
use crate::memory::bulk;
use crate::memory::interleave::Move;
use crate::memory::shared::{Span, SpanMut};
use crate::memory::store_policy::StorePolicy;

const LONG: u32 = u32::MAX;
/// The stage of the first window. Each further one is a stage.
const WINDOWS: Stage = 2;

/// What a rank has for one member, and where it puts what that one has for it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pair {
    pub sent: Block,
    pub received: Block,
}

/// The present call's state. Its memory serves one call after another.
#[derive(Default)]
pub(in crate::collective) struct Exchange {
    /// By member.
    pairs: Vec<Pair>,
    /// The members whose streams are long and hold a block for this rank, and where that starts.
    incoming: Vec<(usize, usize)>,
    /// The windows of the rank's own stream, and of the longest on the host.
    own_windows: usize,
    windows: usize,
}

impl Exchange {
    #[inline(always)]
    pub fn begin(&mut self, pairs: impl Iterator<Item = Pair>) {
        self.pairs.clear();
        for pair in pairs {
            self.pairs.push(pair);
        }
    }

    /// As [`Round::advance`]. The buffers must lie apart, unless the rank's stream is short.
    #[inline(always)]
    pub fn advance(
        &mut self,
        first: &Round,
        input: Span<'_>,
        output: SpanMut<'_>,
        stage: &mut Stage,
    ) -> Result<u64, Stop> {
        if *stage == 0 {
            self.post(first, input, output, stage).map_err(Stop::Late)?;
        }
        if *stage < WINDOWS {
            first.expect_all().map_err(Stop::Late)?;
            self.read_tables(first, output)?;
            first.segment.release(first.round + 1);
            *stage = WINDOWS;
        }
        if self.windows > 0 {
            self.stream(first, input, output, stage)?;
        }
        Ok(1 + self.windows as u64)
    }

    /// A block of the rank's stream.
    #[inline(always)]
    fn outgoing(&self, me: usize, index: usize) -> Block {
        let member = me + 1 + index;
        self.pairs[member.checked_sub(self.pairs.len()).unwrap_or(member)].sent
    }

    #[inline(always)]
    fn post(
        &mut self,
        first: &Round,
        input: Span<'_>,
        output: SpanMut<'_>,
        stage: &mut Stage,
    ) -> Result<(), Awaited> {
        let (me, readers) = (first.segment.me, first.segment.members - 1);
        let total: usize = self.pairs.iter().map(|pair| pair.sent.len).sum();
        let total = total - self.pairs[me].sent.len;
        let (head, len) = (first.segment.slot(me, first.round, true), 4 * readers + total);
        let mut left = total;
        let is_long = len > FRAGMENT;
        let posted = if is_long { (8 * readers).max(INLINE + 1) } else { len };
        let Some(slot) = first.claim(*stage, posted)? else { return Ok(()) };
        for index in 0..readers {
            let block = self.outgoing(me, index);
            if is_long {
                slot.skip(8 * index).copy_from(Span::of(&(left as u64).to_ne_bytes()));
            } else {
                write_entry(slot, index, left as u32);
                first.stores.copy(slot.skip(len - left), block.of(input));
            }
            left -= block.len;
        }
        write_entry(head, 0, if is_long { LONG } else { total as u32 });
        first.publish(stage, posted);
        self.own_windows = if is_long { total.div_ceil(FRAGMENT) } else { 0 };
        let own = self.pairs[me];
        if !is_long {
            own.received.of(output).copy_from(own.sent.of(input));
        }
        Ok(())
    }

    /// Takes the blocks of the short streams, and notes where they are in the long ones.
    #[inline(always)]
    fn read_tables(&mut self, first: &Round, output: SpanMut<'_>) -> Result<(), Stop> {
        let (me, readers) = (first.segment.me, first.segment.members - 1);
        self.incoming.clear();
        self.windows = self.own_windows;
        // This rank is the first reader of the member before it.
        for index in 0..readers {
            let member = if index < me { me - 1 - index } else { me + readers - index };
            let (to, is_last) = (self.pairs[member].received, index + 1 == readers);
            let total = read_entry(first.segment.slot(member, first.round, true), 0);
            let sent = if total == LONG as usize {
                let table = first.segment.slot(member, first.round, false);
                let [total, left, next] =
                    [0, index, index + 1].map(|at| table.load(8 * at) as usize);
                self.windows = self.windows.max(total.div_ceil(FRAGMENT));
                if to.len > 0 {
                    self.incoming.push((member, total.saturating_sub(left)));
                }
                left.wrapping_sub(if is_last { 0 } else { next })
            } else {
                let len = 4 * readers + total;
                let slot = first.segment.slot(member, first.round, len <= INLINE);
                let left = read_entry(slot, index);
                to.of(output).copy_from(slot.skip(len.wrapping_sub(left)).first(left).readable());
                left.wrapping_sub(if is_last { 0 } else { read_entry(slot, index + 1) })
            };
            if sent != to.len {
                return Err(Stop::Differs { member, sent, expected: to.len });
            }
        }
        Ok(())
    }

    /// Posts windows ahead of those that it reads.
    #[inline(never)]
    fn stream(
        &self,
        first: &Round,
        input: Span<'_>,
        output: SpanMut<'_>,
        stage: &mut Stage,
    ) -> Result<(), Stop> {
        let Round { segment, stores, digest, .. } = *first;
        let (me, own) = (segment.me, self.pairs[segment.me]);
        let round = |window: usize| first.round + 1 + window as u64;
        let incoming = || {
            self.incoming
                .iter()
                .map(|&(member, start)| (member, start, self.pairs[member].received))
        };
        let ends = incoming().map(|(_, start, to)| start.saturating_add(to.len).div_ceil(FRAGMENT));
        let busy = ends.max().unwrap_or(0).clamp(self.own_windows, self.windows);
        let received: usize = self.pairs.iter().map(|pair| pair.received.len).sum();
        let stream = received.saturating_mul(segment.members) > STREAMING;
        let own_piece = own.sent.len.div_ceil(self.own_windows.max(1)).next_multiple_of(64);

        for time in *stage - WINDOWS..busy + ROUNDS_AHEAD {
            let (writes, behind) = (time < self.own_windows, time.checked_sub(ROUNDS_AHEAD));
            let arrivals = incoming().filter_map(|(member, start, to)| {
                let (in_slot, part) = overlap(behind?, start, to)?;
                Some((member, round(behind?), in_slot, part))
            });
            if writes {
                first
                    .wait(Awaited::Room { round: round(time), inline: false })
                    .map_err(Stop::Late)?;
            }
            for (member, round, ..) in arrivals.clone() {
                first.wait(Awaited::Flag { member, round, digest }).map_err(Stop::Late)?;
            }
            let reads = arrivals.map(|(member, round, in_slot, part)| Move {
                to: part.of(output),
                from: in_slot.of(segment.slot(member, round, false)).readable(),
                stream,
            });
            let piece = Block { start: time * own_piece, len: own_piece };
            let kept = writes.then(|| Move {
                to: piece.of(own.received.of(output)),
                from: piece.of(own.sent.of(input)),
                stream,
            });
            let mut results = reads.chain(kept);
            if writes {
                let (slot, mut end) = (segment.slot(me, round(time), false), 0);
                for block in (0..segment.members - 1).map(|index| self.outgoing(me, index)) {
                    if let Some((in_slot, part)) = overlap(time, end, block) {
                        post_beside(stores, in_slot.of(slot), part.of(input), &mut results);
                    }
                    end += block.len;
                }
                segment.publish(round(time), digest);
            }
            results.for_each(|result| copy_result(stores, result));
            behind.inspect(|behind| segment.release(round(behind + 1)));
            *stage += 1;
            if first.end.is_some_and(|end| Instant::now() >= end) {
                return Err(Stop::Turn);
            }
        }
        segment.release(round(self.windows));
        Ok(())
    }
}

#[inline(always)]
fn write_entry(slot: SpanMut<'_>, index: usize, value: u32) {
    slot.half_word(4 * index).inspect(|entry| entry.store(value, Relaxed));
}

#[inline(always)]
fn read_entry(slot: SpanMut<'_>, index: usize) -> usize {
    slot.half_word(4 * index).map_or(0, |entry| entry.load(Relaxed) as usize)
}

/// What `window` holds of a block that lies at `start` in a stream: in the slot, and in the block's buffer.
fn overlap(window: usize, start: usize, block: Block) -> Option<(Block, Block)> {
    let edge = window * FRAGMENT;
    let (from, to) = (start.max(edge), start.saturating_add(block.len).min(edge + FRAGMENT));
    let part = |start| Block { start, len: to - from };
    (from < to).then(|| (part(from - edge), part(block.start + (from - start))))
}

/// Fills a part of the rank's slot, and makes up to two of `results` in the same loop.
fn post_beside<'a>(
    stores: &StorePolicy,
    to: SpanMut<'a>,
    from: Span<'a>,
    results: &mut impl Iterator<Item = Move<'a>>,
) {
    if from.len() < SHORTEST_INTERLEAVED {
        return stores.copy(to, from);
    }
    let (post, beside) = (Move { to, from, stream: false }, [results.next(), results.next()]);
    let is_done = match beside {
        [Some(one), Some(other)] => stores.interleave([one, other, post]),
        [Some(one), None] => stores.interleave([one, post]),
        _ => false,
    };
    if !is_done {
        stores.copy(to, from);
        beside.into_iter().flatten().for_each(|result| copy_result(stores, result));
    }
}

fn copy_result(stores: &StorePolicy, Move { to, from, stream }: Move<'_>) {
    if stream { bulk::stream(to, from) } else { stores.copy_out(to, from) }
}
