//! A verbs link: its life from first use to its end, and frames as sends.

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use zerocopy::IntoBytes;

use super::queue::{Fetched, Queue, Record};
use super::route::{Adapter, Route};
use super::side::{Address, Note, Side};
use super::station::{CHUNK, Station};
use super::{Fabric, Remote};
use crate::engine::operations::OperationId;
use crate::memory::shared::Span;
use crate::protocol::frame::{HEADER, Header, Kind, WHOLE};
use crate::protocol::violation;
use crate::sys::{Fd, Poller, random};
use crate::transport::{Sent, Tally};
use crate::{Error, ErrorKind, Result};

pub(crate) struct VerbsLink {
    /// Made on first use by either side.
    queue: Option<Queue>,
    /// The station's place in the fabric, once there is a queue.
    station: usize,
    psn: u32,
    /// The word that a flush reads, once the peer's queue pair is known.
    pub(super) probe: Option<Remote>,
    /// Whether both queue pairs are connected.
    is_ready: bool,
    pub(super) has_unflushed_writes: bool,
    pub(super) route: Route,
    side: Side,
}

impl VerbsLink {
    pub(crate) fn new(socket: Fd, mut routes: Vec<Route>, _allows_tcp: bool) -> Self {
        let route = routes.swap_remove(0);
        Self {
            queue: None,
            station: 0,
            psn: 0,
            probe: None,
            is_ready: false,
            has_unflushed_writes: false,
            route,
            side: Side::new(socket),
        }
    }

    pub(crate) fn socket(&self) -> BorrowedFd<'_> {
        self.side.socket()
    }

    pub(crate) fn adapter(&self) -> &Arc<Adapter> {
        &self.route.adapter
    }

    pub(crate) fn peer_has_atomics(&self) -> bool {
        self.route.peer_has_atomics
    }

    /// Makes the queue pair, if there is none yet, and has the peer make its own.
    pub(crate) fn open(
        &mut self,
        fabric: &mut Fabric,
        owner: u64,
        poller: &Poller,
        first_token: u64,
    ) -> Result<()> {
        if self.queue.is_some() {
            return Ok(());
        }
        let mut make = || {
            self.psn = u32::from_ne_bytes(random()?) >> 8;
            self.station = fabric.station_for(&self.route.adapter, poller, first_token)?;
            let station = &mut fabric.stations[self.station];
            let (number, probe) = (
                self.queue.insert(Queue::new(station, &self.route, owner)?).pair.number(),
                station.probe(),
            );
            Ok(Address {
                number: number.into(),
                psn: self.psn.into(),
                probe: probe.address.into(),
                probe_key: probe.rkey.into(),
            })
        };
        let made: Result<_> = make();
        self.tell(made.map(Note::Open))
    }

    fn tell(&mut self, outcome: Result<Note>) -> Result<()> {
        let failure = outcome.as_ref().err().cloned();
        self.side.send(outcome.unwrap_or_else(|error| Note::Failed(error.to_string())));
        failure.map_or(Ok(()), Err)
    }

    /// Reads what the socket holds. True if the peer has said goodbye.
    pub(crate) fn read_socket(
        &mut self,
        fabric: &mut Fabric,
        owner: u64,
        poller: &Poller,
        first_token: u64,
    ) -> Result<bool> {
        // The socket's readiness does not cover notes that are buffered, so none may be left.
        while let Some(note) = self.side.receive()? {
            match note {
                Note::Open(address) if self.probe.is_none() => {
                    self.open(fabric, owner, poller, first_token)?;
                    self.probe = Some(Remote {
                        address: address.probe.get(),
                        rkey: address.probe_key.get(),
                    });
                    let connect = |queue: &Queue| {
                        self.route.connect(
                            &queue.pair,
                            self.psn,
                            address.number.get(),
                            address.psn.get(),
                        )
                    };
                    let connected = self.queue.iter().try_for_each(connect);
                    self.tell(connected.map(|()| Note::Ready))?;
                }
                Note::Ready if self.probe.is_some() => self.is_ready = true,
                Note::Open(_) | Note::Ready => {
                    return Err(violation("a queue pair set up out of order"));
                }
                Note::Ping => {}
                Note::Goodbye => return Ok(true),
                Note::Failed(why) => {
                    return Err(Error::new(
                        ErrorKind::PeerLost,
                        format!("it could not set up its queues: {why}"),
                    ));
                }
            }
        }
        Ok(false)
    }

    pub(crate) fn ping(&mut self) {
        self.side.send(Note::Ping);
    }

    /// Closes without making a queue pair for it, if there is none.
    pub(crate) fn say_goodbye_if_unused(&mut self) -> bool {
        self.queue.is_none() && self.tell(Ok(Note::Goodbye)).is_ok()
    }

    /// The queue and its station, once requests may be posted.
    #[inline(always)]
    pub(super) fn ready<'a>(
        &'a mut self,
        fabric: &'a mut Fabric,
    ) -> Option<(&'a mut Queue, &'a mut Station)> {
        Some((
            self.queue.as_mut().filter(|_| self.is_ready)?,
            fabric.stations.get_mut(self.station)?,
        ))
    }

    fn longest_piece(&self) -> usize {
        self.route.max_message.clamp(HEADER + WHOLE, CHUNK)
    }

    #[inline(never)]
    pub(crate) fn send_whole(
        &mut self,
        fabric: &mut Fabric,
        header: Header,
        payload: Span<'_>,
    ) -> bool {
        HEADER + payload.len() <= self.longest_piece()
            && self.send(fabric, header, payload, &mut None)
    }

    pub(crate) fn send(
        &mut self,
        fabric: &mut Fabric,
        header: Header,
        payload: Span<'_>,
        sent: &mut Sent,
    ) -> bool {
        let (longest, words) = (self.longest_piece(), header.to_words());
        let Some((queue, station)) = self.ready(fabric) else { return false };
        while *sent != Some(payload.len()) {
            let (head, done) =
                (if sent.is_none() { words.as_bytes() } else { &[] }, sent.unwrap_or(0));
            let bytes = payload.skip(done).first(longest - head.len());
            let len = head.len() + bytes.len();
            let (piece, record) = if len <= queue.inline {
                if !queue.reserve(station) {
                    return false;
                }
                (queue.copy(head, bytes), None)
            } else {
                let Some(chunk) = queue.reserve_chunk(station) else { return false };
                station.span(chunk).copy_from(Span::of(head));
                station.span(chunk).skip(head.len()).copy_from(bytes);
                (
                    station.piece(chunk, len),
                    Some(Record::new(OperationId::NONE, Some(chunk), Fetched::Nothing)),
                )
            };
            let (chain, id, flags) = queue.next(station, record);
            chain.send(id, piece, flags);
            *sent = Some(done + bytes.len());
        }
        // The queue pair must not be destroyed before its last frame has arrived.
        queue.wants_signal |= header.is(Kind::Close);
        self.has_unflushed_writes &= !header.is(Kind::Flush);
        true
    }

    /// Gives the adapter the requests that have gathered.
    #[inline(always)]
    pub(crate) fn post(&mut self) -> Result<()> {
        self.queue.as_mut().map_or(Ok(()), Queue::post)
    }

    pub(crate) fn tally(&self) -> Tally {
        self.queue.as_ref().map(|queue| queue.tally).unwrap_or_default()
    }

    /// Ends the requests up to `number`, and reports each one's operation, with the word that it fetched.
    pub(crate) fn complete(
        &mut self,
        fabric: &mut Fabric,
        number: u64,
        report: impl FnMut(OperationId, Option<u64>),
    ) {
        if let Some((queue, station)) = self.ready(fabric) {
            queue.complete(station, number, report);
            fabric.unblock(self.station);
        }
    }

    /// Whether a read or an atomic is outstanding, which later requests could overtake.
    pub(crate) fn is_reading(&self) -> bool {
        self.queue.as_ref().is_some_and(|queue| queue.reads > 0)
    }

    pub(crate) fn is_sending(&self) -> bool {
        self.queue.as_ref().is_some_and(Queue::awaits_completion)
    }

    pub(crate) fn has_unflushed_writes(&self) -> bool {
        self.has_unflushed_writes
    }

    pub(crate) fn stop(self, fabric: &mut Fabric) {
        let Some(queue) = self.queue else { return };
        let number = queue.pair.number();
        fabric.stations[self.station].owners.remove(&number);
        // Some adapters erase a queue pair's completions with it, and their receive buffers would be lost.
        if queue.pair.move_to_error().is_ok() {
            self.route.adapter.await_drained(number);
        }
        while fabric.poll_station(self.station) {}
        queue.stop(&mut fabric.stations[self.station]);
        // Others keep them, and the number may be given out again.
        while fabric.poll_station(self.station) {}
        fabric.unblock(self.station);
    }
}
