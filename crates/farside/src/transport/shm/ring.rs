//! A one-way ring between two processes that need not trust each other.
//!
//! Each piece takes one cell: a cache line with a stamp, a header and room for a few bytes. Longer
//! pieces lie in the bulk area, at a place that both ends work out from the stamps. The reader
//! never writes a cell, and tells the writer how far it has come only now and then.

use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release};

use crate::error::Result;
use crate::protocol::violation;

/// Shared 64-bit words, by byte offset. The model checker brings its own.
pub(crate) trait Words {
    fn load(&self, at: usize, order: Ordering) -> u64;
    fn store(&self, at: usize, value: u64, order: Ordering);
    fn swap(&self, at: usize, value: u64, order: Ordering) -> u64;
    fn fetch_or(&self, at: usize, value: u64, order: Ordering) -> u64;
    /// A sequentially consistent fence.
    fn fence(&self);
}

const CELL: usize = 64;
const CELL_HEADER: usize = 8;
const CELL_BYTES: usize = 40;
pub(super) const INLINE: usize = CELL - CELL_BYTES;

// Words with different writers lie two lines apart, because lines are fetched in pairs.
/// The reader's position in cells, then in bulk bytes, as two halves of a word.
const CONSUMED: usize = 0;
/// Clear while the reader is not polling, and wants a notification. A new ring starts so.
const POLLED: usize = 128;
/// Set while the writer sleeps until there is room.
const STARVED: usize = 256;
/// Set while the reader would rather read long messages from the writer's own memory.
const READS: usize = 384;
const FIRST_CELL: usize = 512;

/// Positions count up for ever, and wrap at 32 bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Position {
    cells: u32,
    bulk: u32,
}

/// A ring's measures, both powers of two: `CELLS` cells, and `BULK` bytes for longer pieces.
pub(crate) struct Shape<const CELLS: usize, const BULK: usize>;

impl<const CELLS: usize, const BULK: usize> Shape<CELLS, BULK> {
    pub(crate) const BULK_START: usize = (FIRST_CELL + CELLS * CELL).next_multiple_of(4096);
    pub(crate) const LEN: usize = Self::BULK_START + BULK;
    /// Small enough that a full ring always holds more than the reader keeps unpublished.
    pub(crate) const LONGEST_PIECE: usize = BULK / 4;

    #[inline(always)]
    fn cell(at: Position) -> usize {
        FIRST_CELL + at.cells as usize % CELLS * CELL
    }

    /// Where a piece's bytes lie, and the position after it. Bytes never wrap around: they start a
    /// new lap.
    #[inline(always)]
    fn place(at: Position, len: usize) -> (usize, Position) {
        let cells = at.cells.wrapping_add(1);
        if len <= INLINE {
            return (Self::cell(at) + CELL_BYTES, Position { cells, ..at });
        }
        let (len, offset) = (len.next_multiple_of(CELL), at.bulk as usize % BULK);
        let (skipped, offset) = if offset + len > BULK { (BULK - offset, 0) } else { (0, offset) };
        (
            Self::BULK_START + offset,
            Position { cells, bulk: at.bulk.wrapping_add((skipped + len) as u32) },
        )
    }
}

/// The sending end.
#[derive(Debug, Default)]
pub(crate) struct Writer<const CELLS: usize, const BULK: usize> {
    next: Position,
    /// The reader's position when we last looked. A false one harms only what the reader gets.
    consumed: Position,
    /// The length of the last piece that there was no room for.
    refused: usize,
}

impl<const CELLS: usize, const BULK: usize> Writer<CELLS, BULK> {
    /// Adds a piece of at most `LONGEST_PIECE` bytes, which `fill` writes at the offset that it is
    /// given. False if there is no room.
    #[inline(always)]
    pub(crate) fn push(
        &mut self,
        ring: &impl Words,
        header: [u64; 4],
        len: usize,
        fill: impl FnOnce(usize),
    ) -> bool {
        let (bytes, after) = Shape::<CELLS, BULK>::place(self.next, len);
        if !self.reaches(after) && !self.look_and_reach(ring, after) {
            self.refused = len;
            return false;
        }
        fill(bytes);
        let cell = Shape::<CELLS, BULK>::cell(self.next);
        for (index, word) in header.into_iter().enumerate() {
            ring.store(cell + CELL_HEADER + 8 * index, word, Relaxed);
        }
        // Pairs with the acquiring load in `Reader::peek`.
        ring.store(cell, u64::from(after.cells) | (len as u64) << 32, Release);
        self.next = after;
        true
    }

    #[inline(always)]
    fn reaches(&self, end: Position) -> bool {
        end.cells.wrapping_sub(self.consumed.cells) as usize <= CELLS
            && end.bulk.wrapping_sub(self.consumed.bulk) as usize <= BULK
    }

    #[inline]
    fn look_and_reach(&mut self, ring: &impl Words, end: Position) -> bool {
        // Pairs with the releasing store in `Reader::publish`.
        let word = ring.load(CONSUMED, Acquire);
        self.consumed = Position { cells: word as u32, bulk: (word >> 32) as u32 };
        self.reaches(end)
    }

    /// Whether the reader must be notified; true once each time that it stops polling. A no is
    /// final only if a fence lies between the last push and this call.
    #[inline(always)]
    pub(crate) fn owes_notification(&self, ring: &impl Words) -> bool {
        ring.load(POLLED, Relaxed) == 0 && ring.swap(POLLED, 1, Relaxed) == 0
    }

    /// Asks for a notification once there is room for the piece that was refused. False if there is already.
    pub(crate) fn await_room(&mut self, ring: &impl Words) -> bool {
        ring.store(STARVED, 1, Relaxed);
        // Pairs with the fence in `Reader::publish`: one of us sees the other's store.
        ring.fence();
        let (_, end) = Shape::<CELLS, BULK>::place(self.next, self.refused);
        !self.look_and_reach(ring, end)
    }

    pub(crate) fn is_read_in_place(&self, ring: &impl Words) -> bool {
        ring.load(READS, Relaxed) != 0
    }

    /// Whether the reader is known to have finished with everything.
    pub(crate) fn is_drained(&mut self, ring: &impl Words) -> bool {
        self.look_and_reach(ring, self.next);
        self.consumed == self.next
    }

    /// Where the cell lies that is `distance` after the next.
    #[inline(always)]
    pub(crate) fn cell_ahead(&self, distance: u32) -> usize {
        Shape::<CELLS, BULK>::cell(Position {
            cells: self.next.cells.wrapping_add(distance),
            bulk: 0,
        })
    }

    /// Where the bytes of a next piece of `len` would lie, if they need bulk and it is free.
    #[inline(always)]
    pub(crate) fn free_bulk(&self, len: usize) -> Option<usize> {
        let (offset, after) = Shape::<CELLS, BULK>::place(self.next, len);
        (len > INLINE && self.reaches(after)).then_some(offset)
    }

    /// Changes whenever the bulk area is written.
    pub(crate) fn bulk_written(&self) -> u32 {
        self.next.bulk
    }
}

/// A piece, still in the ring.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Cell {
    pub(crate) header: [u64; 4],
    pub(crate) offset: usize,
    pub(crate) len: usize,
}

/// The receiving end.
#[derive(Debug, Default)]
pub(crate) struct Reader<const CELLS: usize, const BULK: usize> {
    next: Position,
    published: Position,
}

impl<const CELLS: usize, const BULK: usize> Reader<CELLS, BULK> {
    #[inline(always)]
    fn stamp(&self, ring: &impl Words) -> Option<usize> {
        let stamp = ring.load(Shape::<CELLS, BULK>::cell(self.next), Acquire);
        (stamp as u32 == self.next.cells.wrapping_add(1)).then_some((stamp >> 32) as usize)
    }

    #[inline(always)]
    pub(crate) fn has_piece(&self, ring: &impl Words) -> bool {
        self.stamp(ring).is_some()
    }

    /// Where the cell after the next lies.
    #[inline(always)]
    pub(crate) fn second_cell(&self) -> usize {
        Shape::<CELLS, BULK>::cell(Position { cells: self.next.cells.wrapping_add(1), bulk: 0 })
    }

    /// The next piece. Its header and length are copies, which the writer can no longer change.
    #[inline(always)]
    pub(crate) fn peek(&self, ring: &impl Words) -> Result<Option<Cell>> {
        let Some(len) = self.stamp(ring) else { return Ok(None) };
        if len > Shape::<CELLS, BULK>::LONGEST_PIECE {
            return Err(violation("a piece longer than its ring allows"));
        }
        Ok(Some(self.cell(ring, len)))
    }

    /// The next piece, if its bytes lie within its cell.
    #[inline(always)]
    pub(crate) fn peek_short(&self, ring: &impl Words) -> Option<Cell> {
        self.stamp(ring).filter(|&len| len <= INLINE).map(|len| self.cell(ring, len))
    }

    #[inline(always)]
    fn cell(&self, ring: &impl Words, len: usize) -> Cell {
        let cell = Shape::<CELLS, BULK>::cell(self.next);
        let header =
            std::array::from_fn(|index| ring.load(cell + CELL_HEADER + 8 * index, Relaxed));
        Cell { header, offset: Shape::<CELLS, BULK>::place(self.next, len).0, len }
    }

    /// Passes the piece of `len` bytes that `peek` gave. True if the writer must be notified.
    #[inline(always)]
    pub(crate) fn consume(&mut self, ring: &impl Words, len: usize) -> bool {
        (_, self.next) = Shape::<CELLS, BULK>::place(self.next, len);
        let due = self.next.cells.wrapping_sub(self.published.cells) as usize >= CELLS.div_ceil(4)
            || self.next.bulk.wrapping_sub(self.published.bulk) as usize >= BULK / 8;
        due && self.publish(ring)
    }

    /// Tells the writer how far we are. True if it must be notified.
    pub(crate) fn publish(&mut self, ring: &impl Words) -> bool {
        self.published = self.next;
        ring.store(CONSUMED, u64::from(self.next.cells) | u64::from(self.next.bulk) << 32, Release);
        ring.fence();
        ring.load(STARVED, Relaxed) != 0 && ring.swap(STARVED, 0, Relaxed) != 0
    }

    /// Says whether the writer should leave its long messages to be read in place.
    pub(crate) fn read_in_place(&self, ring: &impl Words, is_wanted: bool) {
        if ring.load(READS, Relaxed) != u64::from(is_wanted) {
            ring.store(READS, is_wanted.into(), Relaxed);
        }
    }

    /// Spares the writer its notifications.
    pub(crate) fn start_polling(&self, ring: &impl Words) {
        ring.store(POLLED, 1, Relaxed);
    }

    /// Asks for a notification with the next piece. False if one is there already.
    pub(crate) fn stop_polling(&self, ring: &impl Words) -> bool {
        ring.store(POLLED, 0, Relaxed);
        // Pairs with the writer's fence before `owes_notification`: one of us sees the other's store.
        ring.fence();
        !self.has_piece(ring)
    }
}
