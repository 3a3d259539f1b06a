//! The course of a negotiation: offers, attempts, and a verdict that both sides share.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use farside_verbs as verbs;

use super::candidate::{Candidate, Marks, Offer};
use super::conversation::{Setback, Step, Talk, agree, confirm, malformed};
use super::rank::{self, Pair};
use super::{Adapter, Adapters, Route, Unusable, cm, proof};
use crate::{Config, Result};

/// How long test messages may take.
const PATIENCE: Duration = Duration::from_millis(1500);
/// After two attempts, no further one starts later than this.
const SEARCH_TIME: Duration = Duration::from_secs(4);
const MOST_ATTEMPTS: usize = 8;

/// The client's orders. Each is followed by a pair, which after `STOP` is advice and optional.
const TRY: u8 = 0;
const STOP: u8 = 1;

/// One pair of candidates under test.
pub(super) struct Attempt<'a> {
    pub(super) config: &'a Config,
    pub(super) adapter: &'a Arc<Adapter>,
    /// This side's, then the peer's.
    pub(super) ends: [&'a Candidate; 2],
    pub(super) marks: Marks,
    pub(super) patience: Duration,
    deadline: Instant,
}

struct Negotiation<'a> {
    config: &'a Config,
    adapters: Vec<Arc<Adapter>>,
    is_client: bool,
    mine: Offer,
    theirs: Offer,
    deadline: Instant,
}

/// Both sides call this at the same point of the handshake, and reach the same verdict. The outer
/// error means that the conversation broke, or that a setting of either side is wrong.
pub(crate) fn negotiate(
    adapters: &Adapters,
    config: &Config,
    is_client: bool,
    talk: &mut dyn Talk,
    local: SocketAddr,
    peer: SocketAddr,
    deadline: Instant,
) -> Result<Result<Vec<Route>, Unusable>> {
    let _span = tracing::debug_span!("route", %peer).entered();
    let offered = offer(adapters, config, is_client, local);
    let had_active_port = offered.as_ref().is_ok_and(|o| o.1.has_active_port);
    let encoded = offered.map(|(adapters, mine)| {
        let bytes = mine.encode();
        ((adapters, mine), bytes)
    });
    let outcome = agree(talk, encoded).and_then(|((adapters, mine), theirs)| {
        let theirs = Offer::decode(&theirs).ok_or_else(malformed)?;
        Negotiation { config, adapters, is_client, mine, theirs, deadline }.run(talk)
    });
    match outcome {
        Ok(route) => Ok(Ok(vec![route])),
        Err(Setback::Failed(reason)) => Ok(Err(Unusable { reason, had_active_port })),
        Err(Setback::Fatal(error)) => Err(error),
    }
}

fn offer(
    adapters: &Adapters,
    config: &Config,
    is_client: bool,
    local: SocketAddr,
) -> Step<(Vec<Arc<Adapter>>, Offer)> {
    let survey = adapters.survey(config)?;
    let mut offer = Offer::gather(&survey.adapters, config, Some(local.ip().to_canonical()));
    offer.lacks.extend(survey.faults);
    offer.has_active_port |= survey.idle_port;
    if let Some(source) = config.rdma_cm_source_address
        && is_client
        && config.rdma_cm
        && !offer.candidates.is_empty()
    {
        let mut all: Vec<_> = offer.candidates.iter().filter_map(|c| c.ip).collect();
        all.dedup();
        let source = Some(source.to_canonical());
        offer.candidates.retain(|c| c.ip.map(|ip| ip.0) == source);
        if offer.candidates.is_empty() {
            let all: Vec<_> = all.iter().map(|ip| ip.0.to_string()).collect();
            let why = format!("no usable RDMA port has it (they have [{}])", all.join(", "));
            return Err(config.refuse("rdma_cm_source_address", why).into());
        }
    }
    Ok((survey.adapters, offer))
}

impl Negotiation<'_> {
    fn run(&self, talk: &mut dyn Talk) -> Step<Route> {
        for (offer, place) in [(&self.mine, ""), (&self.theirs, "at the peer, ")] {
            if offer.candidates.is_empty() {
                return Err(Setback::Failed(format!("{place}{}", offer.lacks.join("; "))));
            }
        }
        let ranked = match self.is_client {
            true => rank::pairs(&self.mine.candidates, &self.theirs.candidates, rank::source_for),
            false => Vec::new(),
        };
        let is_allowed = |pair: &Pair| self.ends(*pair).is_ok_and(|e| e[0].allowed && e[1].allowed);
        let mut untried = ranked.iter().copied().filter(is_allowed);
        let started = Instant::now();
        let mut failures = Vec::new();
        loop {
            let in_time = failures.len() < 2 || started.elapsed() < SEARCH_TIME;
            let next = untried.next().filter(|_| in_time && failures.len() < MOST_ATTEMPTS);
            let (order, pair) = match next {
                Some(pair) => (TRY, Some(pair)),
                None => (STOP, ranked.first().copied()),
            };
            match self.order(talk, order, pair)? {
                (TRY, Some(pair)) if is_allowed(&pair) && failures.len() < MOST_ATTEMPTS => {
                    let ends @ [local, remote] = self.ends(pair)?;
                    match self.attempt(talk, ends) {
                        Err(Setback::Failed(why)) => {
                            tracing::debug!("no route from {local} to {remote}: {why}");
                            failures.push(format!("from {local} to {remote}: {why}"));
                        }
                        outcome => return outcome,
                    }
                }
                (STOP, best) => return self.give_up(talk, &failures, best),
                _ => return Err(malformed().into()),
            }
        }
    }

    /// The client's order, as both sides then know it.
    fn order(
        &self,
        talk: &mut dyn Talk,
        order: u8,
        pair: Option<Pair>,
    ) -> Step<(u8, Option<Pair>)> {
        let mut words = vec![order];
        words.extend(pair.into_iter().flatten().map(|place| place as u8));
        match agree(talk, Ok(((), words)))?.1[..] {
            _ if self.is_client => Ok((order, pair)),
            [order] => Ok((order, None)),
            [order, client, server] => Ok((order, Some([client.into(), server.into()]))),
            _ => Err(malformed().into()),
        }
    }

    /// This side's candidate, then the peer's.
    fn ends(&self, [client, server]: Pair) -> Result<[&Candidate; 2]> {
        let (mine, theirs) = if self.is_client { (client, server) } else { (server, client) };
        let ends = self.mine.candidates.get(mine).zip(self.theirs.candidates.get(theirs));
        ends.map(Into::into).ok_or_else(malformed)
    }

    fn attempt(&self, talk: &mut dyn Talk, ends: [&Candidate; 2]) -> Step<Route> {
        let [local, remote] = ends;
        let adapter = self.adapters.iter().find(|a| a.index == usize::from(local.adapter));
        let mut attempt = Attempt {
            config: self.config,
            adapter: adapter.ok_or_else(malformed)?,
            ends,
            marks: self.mine.marks.or(self.theirs.marks),
            patience: PATIENCE,
            deadline: self.deadline,
        };
        // A short connect timeout has to leave time for the next transport.
        attempt.patience = PATIENCE.min(attempt.time_left() / 5);
        let (path, way) = match cm::find_path(talk, &attempt, self.is_client) {
            Ok(path) => (Ok(path), "RDMA-CM"),
            Err(Setback::Failed(why)) => {
                tracing::debug!("RDMA-CM found no path: {why}");
                (verbs::Path::between(&local.address, &remote.address), "direct exchange")
            }
            Err(fatal) => return Err(fatal),
        };
        let mut route = proof::prove(talk, &attempt, path)?;
        route.queue_pairs = route.queue_pairs.max(self.theirs.queue_pairs);
        tracing::debug!("proved the route from {local} to {remote}, found by {way}");
        Ok(route)
    }

    /// Nothing worked. If a forced GID index kept the `best` pair from being tried, it is to blame.
    fn give_up(&self, talk: &mut dyn Talk, failures: &[String], best: Option<Pair>) -> Step<Route> {
        let reason = match failures {
            [] => {
                let (mine, theirs) = (summary(&self.mine), summary(&self.theirs));
                format!("no GID here can reach one of the peer's (here: {mine}; there: {theirs})")
            }
            [first] => first.clone(),
            [first, rest @ ..] => format!("{first}; {} less likely way(s) failed too", rest.len()),
        };
        let blame = match best.map(|pair| self.ends(pair)).transpose()? {
            Some([better, _]) if !better.allowed => {
                let index = better.address.gid_index;
                let why = format!("{reason}; {better} is better (use {index}, or unset it)");
                Err(self.config.refuse("gid_index", why).into())
            }
            _ => Ok(()),
        };
        confirm(talk, blame)?;
        Err(Setback::Failed(reason))
    }
}

impl Attempt<'_> {
    pub(super) fn time_left(&self) -> Duration {
        self.deadline.saturating_duration_since(Instant::now())
    }
}

fn summary(offer: &Offer) -> String {
    let allowed = offer.candidates.iter().filter(|c| c.allowed);
    let shown: Vec<_> = allowed.take(3).map(Candidate::to_string).collect();
    if shown.is_empty() {
        return "none at the forced GID index".into();
    }
    shown.join(", ")
}
