//! A worker's stations, and the events that polling them gives.

use std::collections::VecDeque;
use std::sync::Arc;

use farside_verbs::Status;
use farside_verbs::raw::WorkCompletion;

use super::route::{Adapter, from_verbs};
use super::station::{Chunk, RECEIVE, Station};
use crate::memory::shared::Span;
use crate::sys::Poller;
use crate::{Error, ErrorKind, Result};

const POLL_BATCH: usize = 32;

#[derive(Default)]
pub(crate) struct Fabric {
    /// A station lasts as long as the worker, so links know theirs by its place here.
    pub(super) stations: Vec<Station>,
    events: VecDeque<(u64, Event)>,
    unblocked: Vec<u64>,
    entries: Vec<WorkCompletion>,
}

/// Something that happened to a link.
pub(crate) enum Event {
    /// The buffer must be reposted, even if the link has gone.
    Received(Filled),
    /// Every request up to this number is done.
    Completed(u64),
    Failed(Error),
}

pub(crate) struct Filled {
    station: usize,
    chunk: Chunk,
    len: usize,
}

impl Fabric {
    #[inline(always)]
    pub(crate) fn is_open(&self) -> bool {
        !self.stations.is_empty()
    }

    /// The place of the adapter's station. A new one's descriptors get that place plus `first_token`.
    pub(super) fn station_for(
        &mut self,
        adapter: &Arc<Adapter>,
        poller: &Poller,
        first_token: u64,
    ) -> Result<usize> {
        adapter.check_health()?;
        if let Some(place) =
            self.stations.iter().position(|station| Arc::ptr_eq(&station.adapter, adapter))
        {
            return Ok(place);
        }
        self.entries.resize(POLL_BATCH, WorkCompletion::default());
        self.stations.push(Station::new(
            adapter,
            poller,
            first_token + self.stations.len() as u64,
        )?);
        Ok(self.stations.len() - 1)
    }

    /// Fetches events, unless some are left. So the adapter is never short of more than a batch of receives.
    #[inline]
    pub(crate) fn poll(&mut self) {
        if self.events.is_empty() {
            (0..self.stations.len()).for_each(|place| _ = self.poll_station(place));
        }
    }

    /// True if there may be more.
    pub(super) fn poll_station(&mut self, place: usize) -> bool {
        let count = match self.stations[place].completions.poll_raw(&mut self.entries) {
            Ok(count) => count.min(POLL_BATCH),
            Err(error) => {
                self.fail_station(place, from_verbs(error));
                return false;
            }
        };
        for index in 0..count {
            let entry = self.entries[index];
            let owner = self.stations[place].owners.get(&entry.qp_number()).copied();
            let filled = (entry.id() & RECEIVE != 0).then(|| Filled {
                station: place,
                chunk: entry.id() as Chunk,
                len: entry.byte_len() as usize,
            });
            match (owner, entry.check(), filled) {
                (Some(owner), Ok(()), Some(filled)) => {
                    self.events.push_back((owner, Event::Received(filled)))
                }
                (Some(owner), Ok(()), None) => {
                    self.events.push_back((owner, Event::Completed(entry.id())))
                }
                (owner, outcome, filled) => {
                    filled.into_iter().for_each(|filled| self.repost(filled));
                    if let (Some(owner), Err(cause)) = (owner, outcome) {
                        self.events
                            .push_back((owner, Event::Failed(failure(entry.status(), cause))));
                    }
                }
            }
        }
        count == POLL_BATCH
    }

    #[cold]
    fn fail_station(&mut self, place: usize, error: Error) {
        let owners = self.stations[place].owners.values();
        self.events.extend(owners.map(|&owner| (owner, Event::Failed(error.clone()))));
    }

    /// The next event, with the owner of its link.
    #[inline]
    pub(crate) fn next_event(&mut self) -> Option<(u64, Event)> {
        self.events.pop_front()
    }

    /// Undoes [`Self::next_event`].
    pub(crate) fn leave(&mut self, owner: u64, filled: Filled) {
        self.events.push_front((owner, Event::Received(filled)));
    }

    /// What `owner`'s link has received, if that is the next event.
    #[inline]
    pub(crate) fn peek(&self, owner: u64) -> Option<Span<'_>> {
        match self.events.front()? {
            (next, Event::Received(filled)) if *next == owner => Some(self.bytes(filled)),
            _ => None,
        }
    }

    /// Passes what [`Self::peek`] gave.
    #[inline]
    pub(crate) fn consume(&mut self) {
        if let Some((_, Event::Received(filled))) = self.next_event() {
            self.repost(filled);
        }
    }

    #[inline]
    pub(crate) fn bytes(&self, filled: &Filled) -> Span<'_> {
        self.stations[filled.station].span(filled.chunk).first(filled.len).readable()
    }

    #[inline]
    pub(crate) fn repost(&mut self, filled: Filled) {
        if let Err(error) = self.stations[filled.station].repost(filled.chunk) {
            self.fail_station(filled.station, error);
        }
    }

    /// Called when a station has got something back.
    #[inline]
    pub(super) fn unblock(&mut self, place: usize) {
        self.unblocked.append(&mut self.stations[place].blocked);
    }

    /// The owner of a link that was short of something shared, and may try again.
    #[inline]
    pub(crate) fn next_unblocked(&mut self) -> Option<u64> {
        self.unblocked.pop()
    }

    /// Makes the next completion ready a descriptor. False if there is work to do first.
    pub(crate) fn arm(&mut self) -> bool {
        for place in 0..self.stations.len() {
            let station = &mut self.stations[place];
            if !std::mem::replace(&mut station.is_armed, true)
                && let Err(error) = station.completions.arm()
            {
                self.fail_station(place, from_verbs(error));
            }
            while self.poll_station(place) && self.events.is_empty() {}
        }
        self.events.is_empty() && self.unblocked.is_empty()
    }

    /// Takes what a station's descriptors hold.
    pub(crate) fn acknowledge(&mut self, place: usize, poller: &Poller) {
        let Some(station) = self.stations.get_mut(place) else { return };
        station.is_armed = false;
        let drained = station.channel.drain().map_err(from_verbs);
        if let Err(error) = station.adapter.take_events().and(drained) {
            station.descriptors().for_each(|fd| poller.remove(fd));
            self.fail_station(place, error);
        }
    }
}

#[cold]
fn failure(status: Status, cause: farside_verbs::Error) -> Error {
    match status {
        // Bounds and rights are checked before posting, so only the key's end can have caused this.
        Status::REMOTE_ACCESS => Error::new(
            ErrorKind::StaleKey,
            "its adapter refused a key that had just been revoked (connect again)",
        ),
        _ => Error::new(ErrorKind::PeerLost, cause.to_string()),
    }
}
