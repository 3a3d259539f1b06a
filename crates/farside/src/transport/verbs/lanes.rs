//! A link's lanes: which of their queue pairs exist, which work, and why the others do not.

use std::time::Instant;

use farside_verbs::RemoteAddress;

use super::fabric::{Completion, Fabric};
use super::pair::Pair;
use crate::error::{Result, contain_panic};
use crate::protocol::rails::{Backoff, LaneEnd, Phase, Report};
use crate::protocol::striping::members;
use crate::route::Route;
use crate::sys::random;
use crate::transport::counts::{LinkCounts, RailCounters};

pub(super) struct Lanes {
    pub(super) rails: Vec<Rail>,
    /// Lane `i` is on rail `i % rails.len()`.
    pub(super) lanes: Vec<Lane>,
    pub(super) pairs: Vec<Option<Pair>>,
    /// A bit for each lane that may carry data.
    pub(super) usable: u64,
    pub(super) own: Report,
    pub(super) peer: Report,
}

pub(super) struct Rail {
    pub(super) route: Route,
    /// Why it last failed, until it works again.
    failure: Option<String>,
    /// Whether its loss has been logged, and its return has not.
    is_lost: bool,
    losses: u64,
}

#[derive(Default)]
pub(super) struct Lane {
    /// Whether anything has passed its queue pair.
    pub(super) is_proven: bool,
    pub(super) up_since: Option<Instant>,
    pub(super) down_since: Option<Instant>,
    pub(super) backoff: Backoff,
    /// Whether its port was down when last looked at.
    pub(super) had_no_port: bool,
    /// Whether its last queue pair could not be made for a limit.
    pub(super) is_over_limit: bool,
    /// The generation that is destroyed here, and perhaps not yet at the peer.
    pub(super) unconfirmed: Option<u32>,
    /// Of its earlier queue pairs.
    pub(super) counts: LinkCounts,
}

impl Lanes {
    pub(super) fn new(routes: Vec<Route>) -> Self {
        let count = routes.len() * routes.first().map_or(1, Route::queue_pairs);
        let rail = |route| Rail { route, failure: None, is_lost: false, losses: 0 };
        Self {
            rails: routes.into_iter().map(rail).collect(),
            lanes: std::iter::repeat_with(Lane::default).take(count).collect(),
            pairs: std::iter::repeat_with(|| None).take(count).collect(),
            usable: 0,
            own: Report::new(count),
            peer: Report::new(count),
        }
    }

    /// Whether queue pairs have been asked for, by either end.
    pub(super) fn is_open(&self) -> bool {
        self.own.lanes.iter().any(|end| end.generation.get() > 0)
    }

    pub(super) fn route(&self, lane: usize) -> &Route {
        &self.rails[lane % self.rails.len()].route
    }

    pub(super) fn generation(&self, lane: usize) -> u32 {
        self.own.lanes[lane].generation.get()
    }

    pub(super) fn has_port(&self, lane: usize) -> bool {
        self.route(lane).adapter.is_port_up(self.route(lane).port())
    }

    /// The lanes of a set of rails.
    pub(super) fn on_rails(&self, rails: u8) -> u64 {
        let rails = u64::from(rails) & ((1 << self.rails.len()) - 1);
        (0..self.lanes.len())
            .step_by(self.rails.len())
            .fold(0, |lanes, first| lanes | rails << first)
    }

    /// Whether requests may be posted: both ends have connected their queue pairs.
    pub(super) fn is_connected(&self, lane: usize) -> bool {
        let generation = self.generation(lane);
        self.own.lanes[lane].is_connected(generation)
            && (self.lanes[lane].is_proven || self.peer.lanes[lane].is_connected(generation))
    }

    /// The peer's word for a lane's probes.
    pub(super) fn probe(&self, lane: usize) -> RemoteAddress {
        let end = &self.peer.lanes[lane];
        RemoteAddress { address: end.probe.get(), key: end.probe_key.get() }
    }

    /// Makes a lane's queue pair of this generation.
    pub(super) fn make(
        &mut self,
        fabric: &mut Fabric,
        link: usize,
        lane: usize,
        generation: u32,
    ) -> Result<()> {
        self.own.lanes[lane] = LaneEnd::down(generation);
        let (route, psn) = (self.route(lane), u32::from_ne_bytes(random()?) >> 8);
        let place = fabric.open(&route.adapter)?;
        let device = &mut fabric.devices[place];
        let pair = Pair::new(
            device,
            place,
            route,
            lane % self.rails.len(),
            generation,
            Completion::id(link, lane),
        )?;
        let (probe, _) = device.probe();
        self.own.lanes[lane] = LaneEnd {
            generation: generation.into(),
            phase: Phase::Made as u8,
            number: pair.number.into(),
            psn: psn.into(),
            probe: probe.address.into(),
            probe_key: probe.key.into(),
        };
        (self.pairs[lane], self.lanes[lane].is_proven) = (Some(pair), false);
        Ok(())
    }

    pub(super) fn connect(&mut self, lane: usize) -> Result<()> {
        let (own, peer) = (self.own.lanes[lane], self.peer.lanes[lane]);
        if let Some(pair) = &self.pairs[lane] {
            self.route(lane).connect(
                &pair.queue_pair,
                own.psn.get(),
                peer.number.get(),
                peer.psn.get(),
            )?;
        }
        self.own.lanes[lane].phase = Phase::Connected as u8;
        Ok(())
    }

    /// Keeps the first reason of a rail's failure, which explains the later ones.
    pub(super) fn note_failure(&mut self, lane: usize, cause: String) {
        let rail = lane % self.rails.len();
        self.rails[rail].failure.get_or_insert(cause);
    }

    /// Logs a rail's loss. That waits for word from the peer, so a peer that ends is not taken for it.
    pub(super) fn log_loss(&mut self, lane: usize, peer: &str) {
        let rail = lane % self.rails.len();
        let Rail { route, failure: Some(cause), is_lost: is_lost @ false, losses } =
            &mut self.rails[rail]
        else {
            return;
        };
        (*is_lost, *losses) = (true, *losses + 1);
        route.forget_proof();
        contain_panic(|| tracing::warn!("lost the rail {} to {peer}: {cause}", route.path()));
    }

    /// Has a lane carry data, and logs its rail's return with its last lane.
    pub(super) fn use_lane(&mut self, lane: usize, now: Instant, peer: &str) {
        (self.usable, self.lanes[lane].up_since) = (self.usable | 1 << lane, Some(now));
        let rail = lane % self.rails.len();
        if self.on_rails(1 << rail) & !self.usable == 0 {
            let Rail { route, failure, is_lost, .. } = &mut self.rails[rail];
            *failure = None;
            if std::mem::take(is_lost) {
                contain_panic(|| tracing::warn!("the rail {} to {peer} works again", route.path()));
            }
        }
    }

    pub(super) fn counts(&self, lanes: u64) -> LinkCounts {
        let of = |lane: usize| {
            self.lanes[lane].counts
                + self.pairs[lane].as_ref().map(Pair::counts).unwrap_or_default()
        };
        members(lanes).map(of).fold(LinkCounts::default(), |sum, counts| sum + counts)
    }

    pub(super) fn rail_counters(&self) -> Vec<RailCounters> {
        let counters = |(index, rail): (usize, &Rail)| {
            let LinkCounts { bytes_sent, bytes_received, work_requests, .. } =
                self.counts(self.on_rails(1 << index));
            let (path, failure, losses) = (rail.route.path(), rail.failure.clone(), rail.losses);
            RailCounters { path, failure, losses, bytes_sent, bytes_received, work_requests }
        };
        self.rails.iter().enumerate().map(counters).collect()
    }

    /// Each rail, with what is wrong with it.
    pub(super) fn describe(&self) -> String {
        let describe = |Rail { route, failure, .. }: &Rail| {
            format!("rail {}: {}", route.path(), failure.as_deref().unwrap_or("no answer"))
        };
        self.rails.iter().map(describe).collect::<Vec<_>>().join("; ")
    }
}
