//! Slices of transfers, which the adapters move between the two users' own buffers.
//!
//! A slice gets a lane, has its memory registered if it is not yet, is posted, and gives up what was
//! registered for it alone. Only then does the engine hear that it has ended.

mod post;
mod start;

use std::collections::VecDeque;

use farside_verbs::RemoteAddress;
use farside_verbs::raw::{Registration, Window};

use super::buffers::Buffer;
use super::control::Control;
use super::lanes::Lanes;
use super::pair::Pair;
use crate::error::{Result, contain_panic};
use crate::memory::allocator::Tracked;
use crate::memory::registrar::Job;
use crate::memory::registry::deregister;
use crate::memory::shared::{Span, SpanMut};
use crate::protocol::striping::Striping;
use crate::transport::io::{Io, LinkId};
use crate::transport::slice::SliceEvent;

pub(super) struct Slices {
    pub(super) striping: Striping,
    /// By the engine's ids.
    flights: Vec<Option<Flight>>,
    /// By lane.
    queues: Vec<LaneQueues>,
    /// The flights that wait for the registrar.
    with_jobs: Vec<u32>,
    pub(super) events: VecDeque<(u32, SliceEvent)>,
    /// Moves addresses that are registered for the peer to a random place, so a guessed key is of no use.
    shift: u64,
    /// Counts early slices, which take the lanes in turn.
    early: usize,
}

#[derive(Default)]
struct LaneQueues {
    /// Flights that wait for room in the queue pair.
    ready: VecDeque<u32>,
    /// Flights with the number of the request whose completion they wait for, oldest first.
    posted: VecDeque<(u64, u32)>,
    /// Writes that wait for a probe to be posted behind them.
    unprobed: Vec<u32>,
}

struct Flight {
    lane: usize,
    kind: Kind,
    /// With the registry that keeps it registered, if there is one.
    local: Span<'static>,
    /// Whether it counts towards its lane's load.
    is_counted: bool,
    // Fields are dropped in this order, so a window goes before the registration under it.
    stage: Stage,
    /// With the key that it is bound under.
    window: Option<(Window, u32)>,
    /// A registration for this slice alone.
    registration: Option<Registration>,
    /// Where a short read lands.
    buffer: Option<Buffer>,
    /// Stands in for the registry of `local`, if that lies in a tracked allocation.
    tracked: Option<Tracked>,
}

#[derive(Clone, Copy)]
enum Kind {
    Write(RemoteAddress),
    Read(RemoteAddress, SpanMut<'static>),
    Atomic(RemoteAddress, u64, Option<u64>),
    Probe,
    Expose,
    /// The end of an exposure.
    Invalidate,
    /// It turned out to have no registration or window.
    GivenUp,
}

enum Stage {
    /// The job gives a registration if that is this slice's own.
    Registering(Job<Result<Option<Registration>>>),
    Ready,
    Posted,
    Exposed,
    /// Its queue pair is destroyed here. This is its outcome, once the peer's is too.
    Stranded(SliceEvent),
    Deregistering(Job<Result<()>>, SliceEvent),
}

impl Slices {
    pub(super) fn new(lanes: &Lanes) -> Self {
        let all = 0..lanes.lanes.len();
        let random = crate::sys::random().map_or(0, u64::from_ne_bytes);
        Self {
            striping: Striping::new(all.clone().map(|lane| lanes.route(lane).speed())),
            flights: Vec::new(),
            queues: all.map(|_| LaneQueues::default()).collect(),
            with_jobs: Vec::new(),
            events: VecDeque::new(),
            shift: random >> 34 << 30,
            early: 0,
        }
    }

    fn flight(&mut self, id: u32) -> Option<&mut Flight> {
        self.flights.get_mut(id as usize)?.as_mut()
    }

    /// Takes the registrar's results.
    pub(super) fn collect(&mut self, io: &mut Io, link: &LinkId) -> Result<()> {
        for id in std::mem::take(&mut self.with_jobs) {
            let Some(flight) = self.flight(id) else { continue };
            match &flight.stage {
                Stage::Registering(job) => match job.take() {
                    None => self.with_jobs.push(id),
                    Some(Ok(registration)) => {
                        (flight.registration, flight.stage) = (registration, Stage::Ready);
                        let lane = flight.lane;
                        self.queues[lane].ready.push_back(id);
                    }
                    Some(Err(error)) => {
                        contain_panic(|| tracing::debug!("a slice will be copied: {error}"));
                        self.finish(io, link, id, SliceEvent::Unregistered);
                    }
                },
                Stage::Deregistering(job, event) => match (job.take(), *event) {
                    (None, _) => self.with_jobs.push(id),
                    // Only ending the link takes the peer's right away now.
                    (Some(Err(error)), _) if matches!(flight.kind, Kind::Invalidate) => {
                        return Err(error);
                    }
                    (Some(_), event) => self.end(id, event),
                },
                _ => {}
            }
        }
        Ok(())
    }

    /// Ends the flights whose requests a queue pair has completed.
    #[inline]
    pub(super) fn complete(&mut self, io: &mut Io, link: &LinkId, lane: usize, pair: &mut Pair) {
        let done = pair.done;
        while let Some((_, id)) =
            self.queues[lane].posted.pop_front_if(|(number, _)| *number <= done)
        {
            let Some(flight) = self.flight(id) else { continue };
            let staged =
                flight.buffer.as_ref().map_or(Span::EMPTY, |buffer| buffer.span().readable());
            let mut event = SliceEvent::Done(0);
            match flight.kind {
                Kind::Expose => {
                    self.announce(id, pair);
                    continue;
                }
                Kind::Invalidate => {
                    io.fabric.devices[pair.device]
                        .windows
                        .extend(flight.window.take().map(|(it, _)| it));
                }
                Kind::Read(_, sink) => {
                    sink.copy_from(staged);
                    pair.counts.bytes_received += sink.len() as u64;
                }
                Kind::Atomic(..) => event = SliceEvent::Done(staged.read().unwrap_or_default()),
                Kind::GivenUp => event = SliceEvent::Unregistered,
                Kind::Write(_) | Kind::Probe => {}
            }
            pair.log.free.extend(flight.buffer.take());
            self.finish(io, link, id, event);
        }
    }

    pub(super) fn end_exposure(&mut self, io: &mut Io, link: &LinkId, id: u32) {
        let Some(flight) = self.flight(id).filter(|it| matches!(it.stage, Stage::Exposed)) else {
            return;
        };
        flight.kind = Kind::Invalidate;
        if flight.window.is_none() {
            return self.finish(io, link, id, SliceEvent::Done(0));
        }
        flight.stage = Stage::Ready;
        let lane = flight.lane;
        self.queues[lane].ready.push_back(id);
    }

    /// Takes from a lane's flights what belongs to its queue pair, which is stopped and about to be destroyed.
    pub(super) fn leave_lane(&mut self, io: &mut Io, link: &LinkId, lane: usize, pair: &mut Pair) {
        self.complete(io, link, lane, pair);
        self.queues[lane] = LaneQueues::default();
        for flight in self.flights.iter_mut().flatten().filter(|flight| flight.lane == lane) {
            flight.window = None;
            pair.log.free.extend(flight.buffer.take());
            flight.stage = Stage::Stranded(match (&flight.stage, flight.kind) {
                // The peer will say whether it has read such a slice.
                (Stage::Exposed | Stage::Stranded(_) | Stage::Deregistering(..), _) => continue,
                (_, Kind::Invalidate) => SliceEvent::Done(0),
                (Stage::Posted, Kind::Atomic(..)) => SliceEvent::Uncertain,
                _ => SliceEvent::Lost,
            });
        }
    }

    /// Notes that the peer has destroyed its end of a lane too.
    pub(super) fn release_lost(&mut self, io: &mut Io, link: &LinkId, lane: usize) {
        for id in 0..self.flights.len() as u32 {
            if let Some(&mut Flight { lane: its, stage: Stage::Stranded(event), .. }) =
                self.flight(id)
                && its == lane
            {
                self.finish(io, link, id, event);
            }
        }
    }

    /// Ends a flight that no adapter uses any longer, once its own registration has ended.
    fn finish(&mut self, io: &mut Io, link: &LinkId, id: u32, event: SliceEvent) {
        let Some(flight) = self.flights[id as usize].as_mut() else { return };
        if std::mem::take(&mut flight.is_counted) {
            self.striping.finish(flight.lane, flight.local.len(), || io.now());
        }
        let Some(registration) = flight.registration.take() else { return self.end(id, event) };
        let job = io.registrar.start(link.waker.clone(), || deregister(registration));
        flight.stage = Stage::Deregistering(job, event);
        self.with_jobs.push(id);
    }

    fn end(&mut self, id: u32, event: SliceEvent) {
        self.flights[id as usize] = None;
        self.events.push_back((id, event));
    }

    /// Whether a flight waits for something that a turn of the link may bring.
    #[inline(always)]
    pub(super) fn wants_turn(&self, lane: usize) -> bool {
        let LaneQueues { ready, unprobed, .. } = &self.queues[lane];
        !(self.events.is_empty() && ready.is_empty() && unprobed.is_empty())
    }

    /// Posts what is ready on a lane, as far as there is room.
    pub(super) fn post_ready(
        &mut self,
        io: &mut Io,
        lanes: &mut Lanes,
        control: &mut Control,
        lane: usize,
    ) {
        while let Some(&id) = self.queues[lane].ready.front() {
            if !self.post(io, lanes, control, id) {
                break;
            }
            self.queues[lane].ready.pop_front();
        }
    }

    /// Ends all flights, whose queue pairs must be destroyed.
    pub(super) fn stop(&mut self) {
        for registration in
            self.flights.drain(..).flatten().filter_map(|flight| flight.registration)
        {
            _ = deregister(registration);
        }
    }
}
