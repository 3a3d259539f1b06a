//! Frames through shared memory: a ring each way, and a Unix socket beside them.

pub(crate) mod attach;
mod choice;
pub(crate) mod doorbell;
#[cfg(test)]
mod model;
#[cfg(any(test, fuzzing))]
mod pair;
pub(crate) mod ring;
mod single_copy;
mod socket;

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU64, Ordering, fence};

use rustix::io::Errno;

use ring::{Reader, Shape, Words, Writer};
use single_copy::SingleCopy;
use socket::Socket;

use super::hung_up;
use super::io::{Io, LinkId};
use super::link::{Driver, Limits, Piece, Ready, Sent, Submitted};
use super::slice::{Action, Slice, SliceEvent, Taken};
use crate::config::Config;
use crate::error::Result;
use crate::memory::bulk::{prefetch, prefetch_for_write};
use crate::memory::shared::{Span, Window};
use crate::memory::store_policy::StorePolicy;
use crate::protocol::frame::{Header, MOST_UNPACKS};
use crate::protocol::violation;
use crate::sys::{Fd, Interest, Mapping};

const CELLS: usize = 256;
const BULK: usize = 256 << 10;
const RING_LEN: usize = Shape::<CELLS, BULK>::LEN;
/// Long payloads go in pieces, so that both cores copy at once and the pieces stay in cache.
const FRAGMENT: usize = 16 << 10;
/// After a piece, a writer claims the cell that is this far ahead.
const CLAIMED_CELL: u32 = 8;
/// The peer reads slices in order, so more would keep a later message waiting.
const MOST_READABLE: usize = 8;
/// After this many fences, a stream of sends is worth the ticks that make them needless.
const FENCED_SENDS: u32 = 8;

// What a packet on the socket starts with.
const WAKE: u8 = 1;
const PING: u8 = 2;
/// With the sender's doorbell, and our number at it.
const DOORBELL: u8 = 3;
/// With a region's memfd.
const REGION: u8 = 4;

impl<const LEN: usize> Window<LEN> {
    #[inline(always)]
    fn at(&self, at: usize) -> &AtomicU64 {
        self.span().word(at).expect("rings and doorbells mask their offsets")
    }
}

impl<const LEN: usize> Words for Window<LEN> {
    #[inline(always)]
    fn load(&self, at: usize, order: Ordering) -> u64 {
        self.at(at).load(order)
    }

    #[inline(always)]
    fn store(&self, at: usize, value: u64, order: Ordering) {
        self.at(at).store(value, order);
    }

    #[inline(always)]
    fn swap(&self, at: usize, value: u64, order: Ordering) -> u64 {
        self.at(at).swap(value, order)
    }

    #[inline(always)]
    fn fetch_or(&self, at: usize, value: u64, order: Ordering) -> u64 {
        self.at(at).fetch_or(value, order)
    }

    #[inline(always)]
    fn fence(&self) {
        fence(Ordering::SeqCst);
    }
}

#[derive(Clone, Copy)]
pub(super) struct Settings {
    eager_limit: usize,
    single_copy: Option<bool>,
}

impl Settings {
    pub(super) fn of(config: &Config) -> Self {
        Self { eager_limit: config.shm_eager_limit, single_copy: config.single_copy }
    }
}

/// A worker's own doorbell.
#[derive(Debug)]
pub(crate) struct Doorbell {
    pub(crate) page: Window<{ doorbell::LEN }>,
    fd: Fd,
}

impl Doorbell {
    pub(crate) fn new() -> Result<Self> {
        let (mapping, fd) = Mapping::shared("farside-doorbell", doorbell::LEN, false)?;
        Ok(Self { page: Window::new(mapping), fd })
    }
}

/// One end of a pair of rings.
#[derive(Debug)]
pub(crate) struct ShmLink {
    outbound: Window<RING_LEN>,
    inbound: Window<RING_LEN>,
    writer: Writer<CELLS, BULK>,
    reader: Reader<CELLS, BULK>,
    socket: Socket,
    /// The peer's doorbell and our number at it. Until it comes, every notification goes through the socket.
    doorbell: Option<(Window<{ doorbell::LEN }>, usize)>,
    /// Memfds that came ahead of their answers. `None` stands for one that there was no room for.
    descriptors: VecDeque<Option<Fd>>,
    /// How much bulk had been written at the last heartbeat, and when its pages were last given back.
    bulk_marks: [u32; 2],
    /// Whether the ring was written with no fence since.
    is_unconfirmed: bool,
    /// Whether the socket has brought anything since the last heartbeat.
    has_heard: bool,
    store_policy: StorePolicy,
    single_copy: Option<Box<SingleCopy>>,
    eager_limit: usize,
}

impl ShmLink {
    fn new(socket: Socket, outbound: Window<RING_LEN>, inbound: Window<RING_LEN>) -> Self {
        let (writer, reader) = Default::default();
        Self {
            outbound,
            inbound,
            writer,
            reader,
            socket,
            doorbell: None,
            descriptors: VecDeque::new(),
            bulk_marks: [0; 2],
            is_unconfirmed: false,
            has_heard: false,
            store_policy: StorePolicy::default(),
            single_copy: None,
            eager_limit: BULK,
        }
    }

    #[inline(always)]
    fn push(&mut self, header: Header, bytes: Span<'_>) -> bool {
        let (ring, store_policy) = (&self.outbound, &self.store_policy);
        self.writer.push(
            ring,
            header.to_words(),
            bytes.len(),
            #[inline(always)]
            |at| store_policy.copy(ring.span().skip(at), bytes),
        )
    }

    /// Takes the lines that the next pieces will fill out of the reader's cache, so that their
    /// stores need not wait for that.
    #[inline(always)]
    fn claim_lines(&self, len: usize) {
        let claim = |at| prefetch_for_write(self.outbound.span().start().as_ptr().wrapping_add(at));
        claim(self.writer.cell_ahead(CLAIMED_CELL));
        if let Some(start) =
            self.writer.free_bulk(len).filter(|_| self.store_policy.wants_lines(len))
        {
            (start..start + len).step_by(64).for_each(claim);
        }
    }

    /// Notifies the reader if it is seen not to poll. It may have stopped too lately to be seen, so
    /// [`Driver::confirm`] must follow some time. A fence here would make every send wait for its line.
    #[inline(always)]
    fn alert(&self) {
        if self.writer.owes_notification(&self.outbound) {
            self.notify();
        }
    }

    /// The first writes after a sleep are fenced, so that the worker can stay asleep.
    #[inline(never)]
    fn submit_first(&mut self, io: &mut Io) -> Submitted {
        if io.is_armed() && io.fenced_sends < FENCED_SENDS {
            io.fenced_sends += 1;
            self.confirm();
            return Submitted::Gone;
        }
        self.alert();
        self.is_unconfirmed = true;
        Submitted::Unconfirmed
    }

    #[cold]
    fn notify(&self) {
        if self
            .doorbell
            .as_ref()
            .is_none_or(|(doorbell, number)| doorbell::notify(doorbell, *number))
        {
            // A socket that is full wakes the peer as well.
            _ = self.socket.send(&[WAKE], None);
        }
    }

    /// Offers `take` the next piece if it lies within its cell, and passes it if that gives something.
    /// This is [`Driver::peek`] and [`Driver::consume`] for the commonest case, in fewer instructions.
    #[inline(always)]
    pub(crate) fn take_short<T>(&mut self, take: impl FnOnce(Piece<'_>) -> Option<T>) -> Option<T> {
        let cell = self.reader.peek_short(&self.inbound)?;
        let bytes = self.inbound.span().readable().get(cell.offset, cell.len)?;
        let taken = take(Piece { header: Header::from_words(cell.header), bytes })?;
        self.consume(0, true);
        Some(taken)
    }

    /// Reads what the socket holds. True if the ring must be polled, even if it is empty: a writer
    /// that has notified takes that for granted.
    pub(crate) fn read_socket(&mut self) -> Result<bool> {
        let (mut packet, mut was_notified) = ([0; 3], false);
        for _ in 0..1024 {
            match self.socket.receive(&mut packet) {
                Err(Errno::AGAIN | Errno::INTR) => break,
                Ok((0, _)) | Err(_) => return Err(hung_up()),
                Ok((_, fd)) if packet[0] == DOORBELL => {
                    let page = fd.and_then(|fd| Mapping::attach(fd, doorbell::LEN, true).ok());
                    let number = usize::from(u16::from_le_bytes([packet[1], packet[2]]));
                    self.doorbell = page.map(|page| (Window::new(page), number));
                }
                Ok((_, fd)) if packet[0] == REGION => self.descriptors.push_back(fd),
                Ok(_) => was_notified |= packet[0] == WAKE,
            }
            if self.descriptors.len() > MOST_UNPACKS {
                return Err(violation("descriptors that nobody asked for"));
            }
        }
        Ok(was_notified || self.has_piece())
    }

    /// Tells the peer how its next long messages should come.
    fn publish_choice(&self) {
        let is_wanted = self.single_copy.as_ref().is_some_and(|it| it.wants_to_read());
        self.reader.read_in_place(&self.inbound, is_wanted);
    }

    /// Called at each heartbeat. A ring that has gone idle gives its bulk pages back.
    fn tidy(&mut self) {
        if self.reader.publish(&self.inbound) {
            self.notify();
        }
        let written = self.writer.bulk_written();
        let [before, discarded] = self.bulk_marks;
        self.bulk_marks[0] = written;
        if written == before && written != discarded && self.writer.is_drained(&self.outbound) {
            self.outbound.discard(Shape::<CELLS, BULK>::BULK_START, BULK);
            self.bulk_marks[1] = written;
        }
    }
}

impl Driver for ShmLink {
    fn attach(&mut self, io: &mut Io, id: LinkId) -> Result<()> {
        let own = io.doorbell.take().map_or_else(Doorbell::new, Ok)?;
        let [low, high] = ((id.index % doorbell::BITS) as u16).to_le_bytes();
        _ = self.socket.send(&[DOORBELL, low, high], Some(io.doorbell.insert(own).fd.as_fd()));
        let Settings { eager_limit, single_copy } = io.shm;
        self.eager_limit = eager_limit;
        if single_copy != Some(false) {
            self.single_copy = SingleCopy::new(self.socket.as_fd(), single_copy.is_some());
            self.publish_choice();
        }
        io.poller.add(&self.socket, id.token, Interest::IN)
    }

    fn stop(&mut self, io: &mut Io) {
        self.single_copy = None;
        io.poller.remove(&self.socket);
    }

    fn limits(&self) -> Limits {
        Limits { eager: self.eager_limit, slice: BULK, readable: MOST_READABLE }
    }

    #[inline(always)]
    fn send_whole(&mut self, header: Header, payload: Span<'_>) -> bool {
        let is_sent = payload.len() <= FRAGMENT && self.push(header, payload);
        if is_sent {
            self.claim_lines(payload.len());
        }
        is_sent
    }

    #[inline(always)]
    fn send_short(&mut self, header: Header, payload: Span<'_>) -> bool {
        let is_sent = self.is_unconfirmed
            && payload.len() <= ring::INLINE
            && self.send_whole(header, payload);
        if is_sent {
            self.alert();
        }
        is_sent
    }

    fn send(&mut self, header: Header, payload: Span<'_>, sent: &mut Sent) -> Result<bool> {
        while *sent != Some(payload.len()) {
            let done = sent.unwrap_or(0);
            let piece = payload.skip(done).first(FRAGMENT);
            if !self.push(header, piece) {
                return Ok(false);
            }
            *sent = Some(done + piece.len());
            self.alert();
        }
        Ok(true)
    }

    #[inline(always)]
    fn submit(&mut self, io: &mut Io) -> Result<Submitted> {
        if !self.is_unconfirmed {
            return Ok(self.submit_first(io));
        }
        self.alert();
        Ok(Submitted::Gone)
    }

    fn confirm(&mut self) {
        self.is_unconfirmed = false;
        self.outbound.fence();
        self.alert();
    }

    fn await_room(&mut self, _: &mut Io) -> bool {
        self.writer.await_room(&self.outbound)
    }

    fn on_ready(&mut self, _: &mut Io, events: Interest) -> Result<Ready> {
        self.has_heard |= events.contains(Interest::IN);
        Ok(if self.read_socket()? { Ready::Pieces } else { Ready::Nothing })
    }

    #[inline(always)]
    fn is_polled(&self) -> bool {
        true
    }

    fn start_polling(&mut self) {
        self.reader.start_polling(&self.inbound);
    }

    fn stop_polling(&mut self) -> bool {
        self.reader.stop_polling(&self.inbound)
    }

    #[inline(always)]
    fn has_piece(&self) -> bool {
        self.reader.has_piece(&self.inbound)
    }

    #[inline(always)]
    fn peek(&self, _: usize) -> Result<Option<Piece<'_>>> {
        let Some(cell) = self.reader.peek(&self.inbound)? else { return Ok(None) };
        let ring = self.inbound.span().readable();
        // The look for a further piece would miss the cache, so that line comes while this piece is handled.
        prefetch(ring.start().as_ptr().wrapping_add(self.reader.second_cell()));
        let bytes = ring.skip(cell.offset).first(cell.len);
        Ok(Some(Piece { header: Header::from_words(cell.header), bytes }))
    }

    #[inline(always)]
    fn consume(&mut self, len: usize, _: bool) {
        if self.reader.consume(&self.inbound, len) {
            self.notify();
        }
    }

    fn heartbeat(&mut self, _: &mut Io, pings: bool) -> Result<bool> {
        self.tidy();
        if pings {
            _ = self.socket.send(&[PING], None);
        }
        Ok(std::mem::take(&mut self.has_heard))
    }

    fn passes_descriptors(&self) -> bool {
        true
    }

    fn send_descriptor(&self, fd: BorrowedFd<'_>) -> bool {
        self.socket.send(&[REGION], Some(fd)).is_ok()
    }

    fn take_descriptor(&mut self) -> Option<Fd> {
        // If the socket has ended, its readiness reports that.
        _ = self.read_socket();
        self.descriptors.pop_front().flatten()
    }

    fn start_slice(&mut self, io: &mut Io, slice: Slice<'_>) -> Taken {
        match (slice.action, &mut self.single_copy) {
            (Action::Expose { .. }, Some(copy)) if self.writer.is_read_in_place(&self.outbound) => {
                copy.expose(slice.id, slice.local)
            }
            (Action::Fetch(key, sink), Some(copy)) => {
                // A read may have to wait for a poll. The worker does not sleep meanwhile, since
                // `await_room` finds room. If the ring is full, the peer wakes it by making some.
                io.disarm();
                let taken = copy.fetch(key, sink, io.polls);
                self.publish_choice();
                taken
            }
            _ => Taken::Unable,
        }
    }

    fn end_exposure(&mut self, _: &mut Io, id: u32) {
        self.single_copy.iter_mut().for_each(|copy| copy.end_exposure(id));
    }

    fn await_body(&mut self) {
        self.single_copy.iter_mut().for_each(|copy| copy.await_body());
    }

    fn end_body(&mut self, len: usize) {
        self.single_copy.iter_mut().for_each(|copy| copy.end_body(len));
        self.publish_choice();
    }

    fn next_event(&mut self) -> Option<(u32, SliceEvent)> {
        self.single_copy.as_mut()?.events.pop_front()
    }

    fn has_events(&self) -> bool {
        self.single_copy.as_ref().is_some_and(|copy| !copy.events.is_empty())
    }
}
