//! One queue pair: its chain of send requests, its posted receives, and the credit between the two ends.

#![allow(unsafe_code, reason = "posts work requests")]

use std::collections::VecDeque;
use std::mem::take;

use farside_verbs::raw::{Piece, ReceiveChain, SendChain, SendFlags};
use farside_verbs::{QueuePair, RemoteAddress};

use super::buffers::{Buffer, LONGEST_PIECE};
use super::device::{Device, LEAST_SENDS};
use super::fabric::Completion;
use super::log::{Log, Record};
use crate::error::{Error, Result, contain_panic};
use crate::memory::shared::Span;
use crate::protocol::frame::{HEADER, Header, Kind};
use crate::protocol::receive_credit::{Content, LEAST_WINDOW, ReceiveCredit};
use crate::protocol::violation;
use crate::route::{Route, from_verbs};
use crate::transport::counts::LinkCounts;
use crate::transport::slice::Place;

const CHAIN: usize = 32;
const SIGNAL_EVERY: u64 = 64;
/// A slice may take two requests, and a probe after them.
const HEADROOM: u64 = 2;
const MOST_STAGING: usize = 256;
/// The window widens once the peer has used it up this often. A greeting alone does so once or twice.
const MOST_SHORTAGES: u32 = 8;
/// After this many heartbeats without traffic, it gives back what it has borrowed.
const IDLE_BEATS: u32 = 3;

pub(super) struct Pair {
    pub(super) queue_pair: QueuePair,
    pub(super) number: u32,
    pub(super) generation: u32,
    /// Its rail, as a number and as a set.
    rail: usize,
    pub(super) rail_bit: u8,
    /// Its device's place in the fabric, and its completion queue's there.
    pub(super) device: usize,
    pub(super) queue: usize,
    /// The upper bits of its requests' ids.
    pub(super) id: u64,

    chain: SendChain,
    pub(super) inline: usize,
    /// The numbers of the last request made, of the last signalled, and of the last known to be done.
    pub(super) made: u64,
    signalled: u64,
    pub(super) done: u64,
    /// How many may be outstanding.
    allowance: u64,
    /// Whether something waits for an unsignalled request of the chain.
    pub(super) wants_signal: bool,
    pub(super) log: Log,
    /// Its staging buffers, wherever they are.
    staging: usize,

    credit: ReceiveCredit,
    /// The buffers of its receives, oldest first. The last are still in `refill`.
    receives: VecDeque<Buffer>,
    refill: ReceiveChain,
    /// How often the peer has used up their credit since it was last idle.
    shortages: u32,

    /// What it ran out of since it last tried to borrow.
    lacks_room: bool,
    lacks_buffer: bool,
    /// A send is wanted that shows that the lane works, and has the peer acknowledge.
    pub(super) wants_ping: bool,
    /// The last such send, and the last that answered one of the peer's.
    last_ping: u64,
    last_answer: u64,
    /// Its bytes at the last heartbeat, and for how many they have stood still.
    idle: (u64, u32),
    pub(super) failure: Option<Error>,
    pub(super) counts: LinkCounts,
}

impl Pair {
    /// `place` is the device's.
    pub(super) fn new(
        device: &mut Device,
        place: usize,
        route: &Route,
        rail: usize,
        generation: u32,
        id: u64,
    ) -> Result<Self> {
        let (queue, sizes) = (device.join()?, device.sizes);
        let builder = route.adapter.domain.queue_pair(&device.queues[queue].completions);
        let builder =
            builder.sends(sizes.send_depth).receives(sizes.receive_depth).inline(sizes.inline);
        let made = builder.port(route.port()).build().map_err(from_verbs).and_then(|queue_pair| {
            Ok((queue_pair, device.pool.take(&route.adapter, LEAST_WINDOW as usize + 1)?))
        });
        let (queue_pair, mut buffers) = made.inspect_err(|_| device.leave(queue))?;
        let mut pair = Self {
            inline: queue_pair.capacities().inline as usize,
            number: queue_pair.number(),
            queue_pair,
            generation,
            rail,
            rail_bit: 1 << rail,
            device: place,
            queue,
            id,
            chain: SendChain::with_capacity(LEAST_SENDS as usize),
            made: 0,
            signalled: 0,
            done: 0,
            allowance: LEAST_SENDS.min(sizes.send_depth).into(),
            wants_signal: false,
            log: Log::default(),
            staging: 1,
            credit: ReceiveCredit::default(),
            receives: VecDeque::new(),
            refill: ReceiveChain::with_capacity(1),
            shortages: 0,
            lacks_room: false,
            lacks_buffer: false,
            wants_ping: false,
            last_ping: 0,
            last_answer: 0,
            idle: (0, 0),
            failure: None,
            counts: LinkCounts::default(),
        };
        pair.log.free.extend(buffers.pop());
        buffers.into_iter().for_each(|buffer| pair.add_receive(buffer));
        // The peer knows of these without being told.
        pair.credit = ReceiveCredit::new();
        Ok(pair)
    }

    /// Whether there is room for a slice's requests. If not, a completion is due.
    #[inline(always)]
    pub(super) fn has_room(&mut self) -> bool {
        if self.made - self.done + HEADROOM < self.allowance {
            return true;
        }
        self.lacks_room = true;
        false
    }

    /// Whether there is room for a probe, which may use the headroom.
    pub(super) fn has_any_room(&self) -> bool {
        self.made - self.done < self.allowance
    }

    /// Adds a read of the peer's probe word. There must be room.
    pub(super) fn read_probe(&mut self, device: &Device, word: RemoteAddress) {
        let ((own, key), (chain, id, flags)) = (device.probe(), self.next(false));
        chain.read(id, Piece { address: own.address, len: 8, key }, word, flags);
    }

    /// The chain, and the id and flags of one request, which the caller must add to it. There must be
    /// room. The request's memory must stay valid until it is done or the queue pair is destroyed.
    #[inline(always)]
    pub(super) fn next(&mut self, is_inline: bool) -> (&mut SendChain, u64, SendFlags) {
        if self.chain.is_full() {
            self.post_full_chain();
        }
        self.made += 1;
        self.counts.inlined += u64::from(is_inline);
        let mut flags = if is_inline { SendFlags::INLINE } else { SendFlags::empty() };
        // Unsignalled requests hold their room until a later one is signalled, so they may not use it up.
        let unsignalled = self.made - self.signalled;
        if unsignalled >= SIGNAL_EVERY || 2 * unsignalled + 1 >= self.allowance {
            flags |= SendFlags::SIGNALED;
            self.count_signal();
        }
        (&mut self.chain, self.id | u64::from(self.made as u32), flags)
    }

    fn count_signal(&mut self) {
        self.signalled = self.made;
        self.counts.signalled += 1;
    }

    #[inline(never)]
    fn post_full_chain(&mut self) {
        self.post();
    }

    /// Gives the adapter the requests that have gathered.
    #[inline(always)]
    pub(super) fn post(&mut self) {
        if self.chain.is_empty() {
            return;
        }
        if self.wants_signal {
            self.signal_last();
        }
        self.counts.posts += 1;
        // SAFETY: `next` demands that the memory is valid, and none of it is under a reference
        // meanwhile: it is a staging buffer, or a buffer that its operation owns or borrows.
        if let Err(failure) = unsafe { self.queue_pair.post_raw(&mut self.chain) } {
            self.fail(failure.into());
        }
        self.chain.clear();
    }

    fn signal_last(&mut self) {
        self.wants_signal = false;
        if self.signalled < self.made {
            self.chain.signal_last();
            self.count_signal();
        }
    }

    /// Its receives then complete with an error, which is how the link hears of it.
    #[cold]
    fn fail(&mut self, error: farside_verbs::Error) {
        self.failure.get_or_insert(from_verbs(error));
        _ = self.queue_pair.move_to_error();
    }

    /// Sends the piece of a frame that has this number, if there is credit and room.
    #[inline(always)]
    pub(super) fn send_piece(
        &mut self,
        number: u64,
        header: Option<Header>,
        bytes: Span<'_>,
    ) -> bool {
        self.send(Record::Piece(number), Content::Piece, header, bytes)
    }

    pub(super) fn send_report(&mut self, report: &[u8]) -> bool {
        let is_sent =
            self.send(Record::Report(self.made + 1), Content::Report, None, Span::of(report));
        self.wants_signal |= is_sent;
        is_sent
    }

    #[inline(always)]
    fn send(
        &mut self,
        record: Record,
        content: Content,
        header: Option<Header>,
        bytes: Span<'_>,
    ) -> bool {
        if !self.credit.may_send() || !self.has_room() {
            return false;
        }
        let Some(piece) = self.log.append(record, header, bytes) else { return self.lack_buffer() };
        self.counts.bytes_sent += u64::from(piece.len);
        let immediate = self.credit.spend(content, false);
        let (chain, id, flags) = self.next(piece.len as usize <= self.inline);
        chain.send_with_immediate(id, piece, immediate, flags);
        true
    }

    /// Copies a put of up to a piece's payload, and has the adapter write it, if there is room.
    #[inline(always)]
    pub(super) fn write(&mut self, place: Place<'_>, data: Span<'_>, is_inline: bool) -> bool {
        if !self.has_room() {
            return false;
        }
        let header =
            Header::new(Kind::Put, [place.terms.handle.get().into(), place.offset as u64, 0]);
        let logged =
            self.log.append(Record::Write(self.made + 1), Some(header.carrying(data.len())), data);
        let Some(frame) = logged else { return self.lack_buffer() };
        let piece =
            Piece { address: frame.address + HEADER as u64, len: data.len() as u32, ..frame };
        let target = self.address_of(place);
        self.counts.bytes_sent += data.len() as u64;
        let (chain, id, flags) = self.next(is_inline);
        chain.write(id, piece, target, flags);
        self.wants_signal |= !is_inline;
        true
    }

    #[inline(always)]
    pub(super) fn address_of(&self, Place { terms, offset }: Place<'_>) -> RemoteAddress {
        let key = terms.rkeys[self.rail % terms.rkeys.len()].get();
        RemoteAddress { address: terms.address.get().wrapping_add(offset as u64), key }
    }

    /// A staging buffer for a read to land in.
    pub(super) fn take_buffer(&mut self) -> Option<Buffer> {
        let buffer = self.log.take_buffer();
        self.lacks_buffer |= buffer.is_none();
        buffer
    }

    #[cold]
    fn lack_buffer(&mut self) -> bool {
        self.lacks_buffer = true;
        false
    }

    /// Borrows more of what it ran out of. False if it has to wait for what it has.
    pub(super) fn grow(&mut self, device: &mut Device) -> bool {
        let before = (self.allowance, self.staging);
        if take(&mut self.lacks_room) {
            let wanted =
                u64::from(device.sizes.send_depth).min(8 * self.allowance) - self.allowance;
            self.allowance += u64::from(device.borrow_entries(self.queue, wanted as u32));
            // Chains start short, so that an idle endpoint takes little memory.
            if before.0 <= LEAST_SENDS.into() && self.allowance > before.0 {
                self.post();
                self.chain = SendChain::with_capacity(CHAIN);
            }
        }
        if take(&mut self.lacks_buffer) {
            let more = device.borrow_buffers(MOST_STAGING.min(4 * self.staging) - self.staging);
            if more.is_empty() && !self.log.is_empty() {
                self.ask_once();
            }
            self.staging += more.len();
            self.log.free.extend(more);
        }
        before != (self.allowance, self.staging)
    }

    /// Has the peer acknowledge what has been sent, unless it has been asked since.
    pub(super) fn ask_once(&mut self) {
        self.wants_ping |= self.last_ping < self.made;
    }

    /// Sends what the peer should hear although no frame is at hand: credit, an acknowledgement or a ping.
    #[inline(always)]
    pub(super) fn tell_peer(&mut self) {
        if self.credit.is_due() || self.wants_ping && self.credit.may_send() {
            self.send_bare(Content::Nothing);
        }
    }

    #[inline(never)]
    fn send_bare(&mut self, content: Content) -> bool {
        if !self.has_room() {
            return false;
        }
        let asks = self.credit.may_send() && take(&mut self.wants_ping);
        let (answers, immediate) = (self.credit.is_asked(), self.credit.spend(content, asks));
        let (chain, id, flags) = self.next(false);
        chain.send_with_immediate(id, Piece::default(), immediate, flags);
        self.last_ping = if asks { self.made } else { self.last_ping };
        self.last_answer = if answers { self.made } else { self.last_answer };
        self.wants_signal |= asks || answers;
        self.post();
        true
    }

    /// Whether the peer waits for an acknowledgement that may not have reached it.
    pub(super) fn owes_answer(&self) -> bool {
        self.credit.is_asked() || self.last_answer > self.done
    }

    /// Notes that the requests up to the one whose number ends in these bits are done.
    #[inline]
    pub(super) fn complete(&mut self, number: u32) {
        let posted = self.made - self.chain.len() as u64;
        self.done = posted.min(self.done + u64::from(number.wrapping_sub(self.done as u32)));
    }

    /// Takes in a receive. Returns its buffer, what that holds, and how many pieces it acknowledges.
    #[inline(always)]
    pub(super) fn receive(&mut self, completion: &Completion) -> Result<(Buffer, Content, u32)> {
        let immediate =
            completion.0.immediate().filter(|_| completion.0.byte_len() as usize <= LONGEST_PIECE);
        let (content, acknowledged) = self.credit.arrive(immediate.ok_or_else(malformed)?)?;
        self.counts.bytes_received += u64::from(completion.0.byte_len());
        Ok((self.receives.pop_front().ok_or_else(malformed)?, content, acknowledged))
    }

    #[inline(always)]
    pub(super) fn peer_has_run_out(&self) -> bool {
        self.credit.peer_has_run_out()
    }

    /// Posts more receives, for a peer that keeps using all that it has.
    #[inline(never)]
    pub(super) fn widen_window(&mut self, device: &mut Device) {
        self.shortages = self.shortages.saturating_add(1);
        if self.shortages < MOST_SHORTAGES {
            return;
        }
        let window = self.credit.window;
        let wanted = device.sizes.receive_depth.min(4 * window).saturating_sub(window);
        let entries = device.borrow_entries(self.queue, wanted);
        let more = device.borrow_buffers(entries as usize);
        device.queues[self.queue].spare += entries - more.len() as u32;
        if window == LEAST_WINDOW && self.refill.is_empty() {
            self.refill = ReceiveChain::with_capacity(CHAIN);
        }
        self.credit.window += more.len() as u32;
        more.into_iter().for_each(|buffer| self.add_receive(buffer));
    }

    /// Takes back the buffer of a receive that the peer does not want again.
    pub(super) fn narrow_window(&mut self, device: &mut Device, buffer: Buffer) {
        if self.credit.window == LEAST_WINDOW {
            return self.add_receive(buffer);
        }
        self.credit.window -= 1;
        device.queues[self.queue].spare += 1;
        device.return_buffers([buffer].into_iter());
        self.post_receives();
    }

    /// Gives a receive buffer to the adapter, several at a time.
    #[inline(always)]
    pub(super) fn add_receive(&mut self, buffer: Buffer) {
        self.refill.push(self.id | Completion::RECEIVE, buffer.piece(0, LONGEST_PIECE));
        self.receives.push_back(buffer);
        if self.refill.is_full() || self.refill.len() >= self.credit.window as usize / 4 {
            self.post_receives();
        }
    }

    #[inline(never)]
    fn post_receives(&mut self) {
        // SAFETY: the buffers are kept until the queue pair is destroyed, and no reference covers them.
        if let Err(failure) = unsafe { self.queue_pair.post_receive_raw(&mut self.refill) } {
            self.fail(failure.into());
        }
        self.credit.count_posted(self.refill.len() as u32);
        self.refill.clear();
        self.tell_peer();
    }

    pub(super) fn counts(&self) -> LinkCounts {
        LinkCounts { work_requests: self.made, ..self.counts }
    }

    /// Called at each heartbeat, once both ends are connected. True if it is idle.
    pub(super) fn tidy(&mut self, device: &mut Device) -> bool {
        let traffic = self.counts.bytes_sent + self.counts.bytes_received;
        self.idle =
            (traffic, if self.idle.0 == traffic { self.idle.1.saturating_add(1) } else { 0 });
        if self.idle.1 < IDLE_BEATS {
            return false;
        }
        self.shortages = 0;
        self.wants_ping |= !self.log.is_empty() || self.made > self.signalled;
        let count = self.log.free.len().min(self.staging - 1);
        device.return_buffers(self.log.free.drain(..count));
        self.staging -= count;
        let least = u64::from(LEAST_SENDS).min(self.allowance);
        if self.credit.has_excess() {
            while self.credit.has_excess() && self.send_bare(Content::Returned) {}
        } else if self.made == self.done {
            device.queues[self.queue].spare += (self.allowance - least) as u32;
            self.allowance = least;
        }
        true
    }

    /// Destroys the queue pair, and gives back all that it held. `unread` are the buffers of its
    /// receives that had completed, and its log must be empty.
    pub(super) fn destroy(mut self, device: &mut Device, unread: Vec<Buffer>) {
        if let Err(error) = self.queue_pair.destroy() {
            // The adapter may still know the buffers, so they are not used again.
            return contain_panic(|| tracing::warn!("{error}"));
        }
        let least = u64::from(LEAST_SENDS).min(self.allowance);
        device.queues[self.queue].spare +=
            (self.allowance - least) as u32 + self.credit.window - LEAST_WINDOW;
        device.leave(self.queue);
        let mut buffers = take(&mut self.log.free);
        buffers.extend(self.receives.into_iter().chain(unread));
        let own = buffers.len().min(LEAST_WINDOW as usize + 1);
        device.pool.give_back(buffers.drain(..own));
        device.return_buffers(buffers.into_iter());
    }
}

#[cold]
fn malformed() -> Error {
    violation("a malformed send")
}
