//! The course of a negotiation: offers, rounds of attempts, and a verdict that both sides share.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::attempt::{Attempt, Round};
use super::candidate::{Candidate, Offer};
use super::conversation::{Setback, Step, Talk, agree, confirm, malformed};
use super::history::Verdict;
use super::rank::{self, MOST_RAILS, Pair, Ranked, Wishes};
use super::{Adapter, Adapters, Route, Unusable, proof};
use crate::config::Config;
use crate::error::Result;

/// After two rounds, no further one starts later than this.
const SEARCH_TIME: Duration = Duration::from_secs(4);
const MOST_ROUNDS: usize = 8;
/// How many more may look for further rails once one is proven.
const ROUNDS_AFTER_A_RAIL: usize = 2;

/// The client's orders, each with a list of pairs: to try them, to use them as the rails, or to give
/// up. After `STOP` there is at most one, as advice.
const TRY: u8 = 0;
const USE: u8 = 1;
const STOP: u8 = 2;

struct Negotiation<'a> {
    config: &'a Config,
    adapters: Vec<Arc<Adapter>>,
    is_client: bool,
    mine: Offer,
    theirs: Offer,
    deadline: Instant,
    /// In the order in which they were tried.
    tried: Vec<Tried>,
    asks_cm: bool,
}

struct Tried {
    pair: Pair,
    tier: u8,
    verdict: Verdict,
}

/// Both sides call this at the same point of the handshake, and get the same rails in the same order,
/// best first. The outer error means that the conversation broke, or that a setting of either side is wrong.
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
    let outcome = agree(talk, encoded).and_then(|((usable, mine), theirs)| {
        let theirs = Offer::decode(&theirs).ok_or_else(malformed)?;
        for (offer, place) in [(&mine, ""), (&theirs, "at the peer, ")] {
            if offer.candidates.is_empty() {
                return Err(Setback::Failed(format!("{place}{}", offer.lacks.join("; "))));
            }
        }
        let (tried, asks_cm) = (Vec::new(), true);
        let mut negotiation = Negotiation {
            config,
            adapters: usable,
            is_client,
            mine,
            theirs,
            deadline,
            tried,
            asks_cm,
        };
        match is_client {
            true => negotiation.lead(talk, adapters),
            false => negotiation.follow(talk),
        }
    });
    match outcome {
        Ok(routes) => Ok(Ok(routes)),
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
    let (usable, mut offer) = adapters.offer(config)?;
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
    offer.shortlist(Some(local.ip().to_canonical()));
    Ok((usable, offer))
}

impl Negotiation<'_> {
    /// The client's part, which is to choose.
    fn lead(&mut self, talk: &mut dyn Talk, adapters: &Adapters) -> Step<Vec<Route>> {
        let ranked = rank::pairs(&self.mine.candidates, &self.theirs.candidates, rank::source_for);
        let limits = [self.mine.rails, self.theirs.rails];
        let wishes = Wishes {
            most: limits.into_iter().flatten().map(usize::from).fold(MOST_RAILS, usize::min),
            only_useful: limits.contains(&None),
            turn: adapters.place.next_turn(&self.mine.candidates),
        };
        let (started, mut last_round) = (Instant::now(), MOST_ROUNDS);
        for round in 0.. {
            let in_time = round < 2 || started.elapsed() < SEARCH_TIME;
            let untried = |wishes| {
                let rails = rank::choose(&ranked, wishes, |pair| self.works(pair));
                Vec::from_iter(rails.into_iter().filter(|it| self.works(it.pair).is_none()))
            };
            if untried(wishes).is_empty() || round >= last_round || !in_time {
                break;
            }
            // Spares are tried too. They cost no time, and their success cuts short a hopeless wait.
            let pairs = untried(Wishes { most: MOST_RAILS, ..wishes });
            self.order(talk, TRY, &pairs)?;
            self.run_round(talk, pairs.iter().map(|it| (it.pair, it.tier)).collect())?;
            if self.proven_tier().is_some() {
                last_round = last_round.min(round + 1 + ROUNDS_AFTER_A_RAIL);
            }
        }
        let rails = rank::choose(&ranked, wishes, |pair| self.works(pair).or(Some(false)));
        if rails.is_empty() {
            self.order(talk, STOP, &ranked[..ranked.len().min(1)])?;
            return self.give_up(talk, ranked.first().map(|best| best.pair));
        }
        self.order(talk, USE, &rails)?;
        self.routes(rails.iter().map(|it| it.pair))
    }

    fn order(&self, talk: &mut dyn Talk, order: u8, pairs: &[Ranked]) -> Step<()> {
        let pairs = pairs.iter().flat_map(|it| [it.pair[0] as u8, it.pair[1] as u8, it.tier]);
        agree(talk, Ok(((), [order].into_iter().chain(pairs).collect()))).map(drop)
    }

    /// The server's part, which is to do as the client says.
    fn follow(&mut self, talk: &mut dyn Talk) -> Step<Vec<Route>> {
        for round in 0..=MOST_ROUNDS {
            let ((), words) = agree(talk, Ok(((), Vec::new())))?;
            let (&order, pairs) = words.split_first().ok_or_else(malformed)?;
            let (pairs, []) = pairs.as_chunks() else { break };
            let pairs =
                pairs.iter().map(|&[client, server, tier]| ([client.into(), server.into()], tier));
            let pairs: Vec<(Pair, u8)> = pairs.collect();
            match (order, pairs.len()) {
                (TRY, 1..=MOST_RAILS) if round < MOST_ROUNDS => self.run_round(talk, pairs)?,
                (USE, 1..=MOST_RAILS) => return self.routes(pairs.iter().map(|it| it.0)),
                (STOP, 0..=1) => return self.give_up(talk, pairs.first().map(|it| it.0)),
                _ => break,
            }
        }
        Err(malformed().into())
    }

    fn works(&self, pair: Pair) -> Option<bool> {
        self.tried.iter().find(|it| it.pair == pair).map(|it| it.verdict.is_ok())
    }

    fn proven_tier(&self) -> Option<u8> {
        self.tried.iter().filter(|it| it.verdict.is_ok()).map(|it| it.tier).min()
    }

    /// This side's candidate, then the peer's.
    fn ends(&self, [client, server]: Pair) -> Result<[&Candidate; 2]> {
        let (mine, theirs) = if self.is_client { (client, server) } else { (server, client) };
        let ends = self.mine.candidates.get(mine).zip(self.theirs.candidates.get(theirs));
        ends.map(Into::into).ok_or_else(malformed)
    }

    fn attempt(&self, pair: Pair, tier: u8) -> Result<Attempt<'_>> {
        let ends @ [local, remote] = self.ends(pair)?;
        let adapter = self.adapters.iter().find(|a| a.index == usize::from(local.adapter));
        let adapter = adapter.filter(|_| local.allowed && remote.allowed).ok_or_else(malformed)?;
        Ok(Attempt { adapter, ends, tier, is_doubtful: false })
    }

    /// Tries those of the pairs on which the two sides' histories do not agree.
    fn run_round(&mut self, talk: &mut dyn Talk, pairs: Vec<(Pair, u8)>) -> Step<()> {
        let (marks, started) = (self.mine.marks.or(self.theirs.marks), Instant::now());
        let attempts = pairs.iter().map(|&(pair, tier)| self.attempt(pair, tier));
        let attempts = attempts.collect::<Result<Vec<_>>>()?;
        let known = attempts.iter().map(|it| it.adapter.history.get(it.ends, marks, started));
        let mut known = Vec::from_iter(known);
        let here = Vec::from_iter(known.iter().map(|verdict| match verdict {
            None => 0,
            Some(Ok(path)) => path.mtu.code() as u8,
            Some(Err(_)) => u8::MAX,
        }));
        let ((), there) = agree(talk, Ok(((), here.clone())))?;
        for (index, verdict) in known.iter_mut().enumerate() {
            verdict.take_if(|_| there.get(index) != here.get(index));
        }

        let recalled = known.iter().zip(&pairs).filter(|(it, _)| matches!(it, Some(Ok(_))));
        let unknown = attempts.into_iter().zip(&known).filter(|(_, it)| it.is_none());
        let mut round = Round {
            config: self.config,
            is_client: self.is_client,
            marks,
            deadline: self.deadline,
            attempts: unknown.map(|(attempt, _)| attempt).collect(),
            proven_tier: recalled.map(|(_, pair)| pair.1).chain(self.proven_tier()).min(),
        };
        let mut asks_cm = self.asks_cm;
        let verdicts = proof::prove(talk, &mut round, &mut asks_cm)?;
        for (Attempt { adapter, ends, .. }, verdict) in round.attempts.iter().zip(&verdicts) {
            adapter.history.add(*ends, marks, verdict, started);
            if let ([local, remote], Err(why)) = (ends, verdict) {
                tracing::debug!("no route from {local} to {remote}: {why}");
            }
        }
        self.asks_cm = asks_cm;
        let mut verdicts = verdicts.into_iter();
        let all = known.into_iter().filter_map(|known| known.or_else(|| verdicts.next()));
        let all = pairs.into_iter().zip(all);
        self.tried.extend(all.map(|((pair, tier), verdict)| Tried { pair, tier, verdict }));
        Ok(())
    }

    fn routes(&self, rails: impl Iterator<Item = Pair>) -> Step<Vec<Route>> {
        let mut routes: Vec<Route> = Vec::new();
        for pair in rails {
            let tried = self.tried.iter().find(|it| it.pair == pair);
            let path = tried.and_then(|it| it.verdict.clone().ok()).ok_or_else(malformed)?;
            let Attempt { adapter, ends, .. } = self.attempt(pair, 0)?;
            let is_taken =
                |other: &Route| other.adapter.index == adapter.index && other.port() == path.port;
            if routes.iter().any(is_taken)
                || self.mine.rails.is_some_and(|most| routes.len() >= most.into())
            {
                return Err(malformed().into());
            }
            let mut route = Route::new(adapter, ends, path, self.config);
            route.queue_pairs = route.queue_pairs.max(self.theirs.queue_pairs);
            routes.push(route);
        }
        Ok(routes)
    }

    /// Nothing worked. If a forced GID index kept the `best` pair from being tried, it is to blame.
    fn give_up(&self, talk: &mut dyn Talk, best: Option<Pair>) -> Step<Vec<Route>> {
        let failures = Vec::from_iter(self.tried.iter().filter_map(|it| {
            let [local, remote] = self.ends(it.pair).ok()?;
            Some(format!("from {local} to {remote}: {}", it.verdict.as_ref().err()?))
        }));
        let reason = match &failures[..] {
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

fn summary(offer: &Offer) -> String {
    let allowed = offer.candidates.iter().filter(|c| c.allowed);
    let shown: Vec<_> = allowed.take(3).map(Candidate::to_string).collect();
    if shown.is_empty() {
        return "none at the forced GID index".into();
    }
    shown.join(", ")
}
