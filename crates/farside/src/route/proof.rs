//! Proves a route by sending random bytes both ways on temporary queue pairs.
//!
//! A short message goes first, then one that fills a packet. If only the short one arrives, a link
//! on the way has a smaller MTU than the ports have.

use std::time::Duration;

use farside_verbs::{self as verbs, CompletionQueue, Mtu, Path, QueuePair, Work};

use super::attempt::{Attempt, Progress, Round};
use super::cm::{self, Miss};
use super::conversation::{Batch, Reader, Setback, Step, Talk, malformed, random};
use super::history::Verdict;
use crate::error::Result;

type Seed = [u8; 16];

/// How long test messages may take.
const TIMEOUT: Duration = Duration::from_millis(1500);
/// The id of a send. Receives have their place in the order.
const SEND: u64 = u64::MAX;

/// Finds and proves the path of each attempt, with the MTU that both sides will use. RDMA-CM is
/// asked while `asks_cm` holds, which ends if it fails for a whole round.
pub(super) fn prove(
    talk: &mut dyn Talk,
    round: &mut Round,
    asks_cm: &mut bool,
) -> Result<Vec<Verdict>> {
    let skipped = |_| Err(Miss::Failed("it failed on another route to this peer".into()));
    let found = match asks_cm {
        true => cm::find_paths(talk, round)?,
        false => round.attempts.iter().map(skipped).collect(),
    };
    let has_other_way = round.proven_tier.is_some() || found.iter().any(Result::is_ok);
    *asks_cm &= has_other_way || found.iter().all(|it| matches!(it, Err(Miss::NotTried(_))));

    let any_found = found.iter().any(Result::is_ok);
    for (attempt, found) in round.attempts.iter_mut().zip(&found) {
        attempt.is_doubtful = any_found && matches!(found, Err(Miss::Failed(_)));
    }

    let announced = round.step(talk, found.iter().map(Ok).collect(), |attempt, found| {
        let [local, remote] = attempt.ends;
        let path = match found {
            Ok(path) => *path,
            // Connecting would block while the kernel asks for the same address again.
            Err(Miss::Unresolved(why)) if has_other_way && !local.is_infiniband() => {
                return Err(Setback::Failed(why.clone()));
            }
            Err(_) => Path::between(&local.address, &remote.address)?,
        };
        let path = round.marks.apply(attempt.adapter, path)?;
        Ok((path, path.mtu.code().to_le_bytes().to_vec()))
    })?;
    let mut paths = Vec::new();
    for announced in announced {
        paths.push(match announced {
            Ok((mut path, mtu)) => {
                let mtu = Reader(&mtu).take().ok_or_else(malformed)?;
                path.mtu = path.mtu.min(Mtu::from_code(u32::from_le_bytes(mtu)));
                Ok(path)
            }
            Err(why) => Err(why),
        });
    }

    let first = transfer(talk, round, paths)?;
    // Every Ethernet carries 1024.
    let lowered = first.iter().map(|outcome| match outcome {
        &Ok((mut path, 1)) if path.mtu > Mtu::BYTES_1024 => {
            path.mtu = Mtu::BYTES_1024;
            Ok(path)
        }
        _ => Err(String::new()),
    });
    let second = transfer(talk, round, lowered.collect())?;
    let outcomes = first.into_iter().zip(second).zip(found).zip(&round.attempts);
    let verdicts = outcomes.map(|(((first, second), found), attempt)| {
        let path = judge(attempt, first?, second.ok())?;
        report(round, attempt, found.err());
        Ok(path)
    });
    Ok(verdicts.collect())
}

fn judge(attempt: &Attempt, first: (Path, u8), second: Option<(Path, u8)>) -> Verdict {
    match (first, second) {
        ((_, 0), _) => Err(
            "RDMA packets do not arrive (check firewalls for UDP port 4791, VLANs and partitions)"
                .into(),
        ),
        ((wide, 1), Some((narrow, 2))) => {
            let ([local, remote], mtu) = (attempt.ends, wide.mtu);
            tracing::warn!(
                "packets of {mtu} bytes are lost between {local} and {remote}, so the MTU is 1024 \
                 (give every switch on the way the hosts' MTU)"
            );
            Ok(narrow)
        }
        ((_, 1), _) => {
            Err("only short RDMA packets arrive (check the MTU of every link on the way)".into())
        }
        ((path, _), _) => Ok(path),
    }
}

/// Logs a proven route, and what it lacks if RDMA-CM did not find it.
fn report(round: &Round, attempt: &Attempt, miss: Option<Miss>) {
    let [local, remote] = attempt.ends;
    let way = if miss.is_some() { "direct exchange" } else { "RDMA-CM" };
    tracing::debug!("proved the route from {local} to {remote}, found by {way}");
    let Some(miss) = miss else { return };
    let (Miss::NotTried(why) | Miss::Unresolved(why) | Miss::Failed(why)) = &miss;
    let Some((lost, remedy)) = round.marks.left_to_fabric(local).filter(|_| round.config.rdma_cm)
    else {
        return tracing::debug!("RDMA-CM found no path: {why}");
    };
    let text = format!(
        "the route from {local} to {remote} has the default {lost}, not the fabric's, because \
         RDMA-CM found no path: {why} (set {remedy}, or FARSIDE_RDMA_CM=off)"
    );
    if !matches!(miss, Miss::NotTried(_)) && attempt.adapter.is_first_fallback() {
        tracing::warn!("{text}");
    } else {
        tracing::info!("{text}");
    }
}

/// Gives each path with how many of the two messages arrived in both directions.
fn transfer(
    talk: &mut dyn Talk,
    round: &mut Round,
    paths: Batch<Path>,
) -> Result<Batch<(Path, u8)>> {
    let opened = round.step(talk, paths, |attempt, path| {
        let probe = Probe::open(attempt, path)?;
        let words = [&probe.pair.number().to_le_bytes()[..], &probe.seed].concat();
        Ok((probe, words))
    })?;
    let connected = round.step(talk, opened, |_, (mut probe, words)| {
        probe.connect(&words).map(|()| (probe, Vec::new()))
    })?;
    // The wait starts once both have posted, so a peer that is slow to get there does no harm.
    let sent =
        round.step(talk, connected, |_, (probe, _)| probe.send().map(|()| (probe, Vec::new())))?;
    // A short connect timeout has to leave time for the next transport.
    let timeout = TIMEOUT.min(round.time_left() / 5);
    let ended = round.wait(talk, sent, timeout, |(probe, _)| probe.receive())?;
    let counted = round.step(talk, ended, |_, ((probe, _), _)| {
        let arrived = vec![probe.arrived];
        Ok((probe, arrived))
    })?;
    let both_ways = |(probe, there): (Probe, Vec<u8>)| {
        (probe.path, probe.arrived.min(there.first().copied().unwrap_or(0)))
    };
    let counted = Vec::from_iter(counted.into_iter().map(|it| it.map(both_ways)));
    let proven = round.attempts.iter().zip(&counted).filter(|(_, it)| matches!(it, Ok((_, 2))));
    round.proven_tier = proven.map(|(attempt, _)| attempt.tier).chain(round.proven_tier).min();
    Ok(counted)
}

struct Probe {
    pair: QueuePair,
    completions: CompletionQueue,
    path: Path,
    seed: Seed,
    peer_seed: Seed,
    lengths: [usize; 2],
    arrived: u8,
}

impl Probe {
    fn open(attempt: &Attempt, path: Path) -> Step<Self> {
        let domain = &attempt.adapter.domain;
        let completions = attempt.adapter.device.completion_queue(4)?;
        let builder = domain.queue_pair(&completions).sends(2).receives(2);
        let pair = builder.inline(0).port(path.port).build()?;
        let [local, remote] = attempt.ends.map(|end| end.max_message as usize);
        let lengths = [16, 4096].map(|len| local.min(remote).min(len));
        for (id, len) in (0..).zip(lengths) {
            pair.post_receive(id, domain.buffer(len)?).map_err(verbs::Error::from)?;
        }
        Ok(Self {
            pair,
            completions,
            path,
            seed: random()?,
            peer_seed: [0; 16],
            lengths,
            arrived: 0,
        })
    }

    fn connect(&mut self, words: &[u8]) -> Step<()> {
        let mut from = Reader(words);
        let (number, seed) = from.take().zip(from.take()).ok_or_else(malformed)?;
        self.peer_seed = seed;
        // Short waits, so that a few lost packets fit in the time that the proof has.
        let mut path = self.path;
        (path.ack_timeout, path.retries) = (15, 7);
        Ok(self.pair.connect(&path, psn(&self.seed), u32::from_le_bytes(number), psn(&seed))?)
    }

    fn send(&self) -> Step<()> {
        for len in self.lengths {
            let mut buffer = self.pair.domain().buffer(len)?;
            buffer.copy_from_slice(&pattern(&self.seed, len));
            self.pair.post(Work::send(buffer).id(SEND)).map_err(verbs::Error::from)?;
        }
        Ok(())
    }

    fn receive(&mut self) -> Step<Progress> {
        while let Some(&len) = self.lengths.get(usize::from(self.arrived)) {
            match self.completions.poll()? {
                Some(done) if done.check().is_err() => {
                    tracing::debug!(status = %done.status(), "a test message failed");
                    return Ok(Progress::GaveUp);
                }
                Some(done) if done.id() == SEND => {}
                Some(done) if done.bytes() == pattern(&self.peer_seed, len) => self.arrived += 1,
                // Two hosts with one address would each hear themselves, or a stranger.
                Some(_) => return Err(Setback::Failed("a test message arrived changed".into())),
                None if self.arrived == 0 => return Ok(Progress::Nothing),
                None => return Ok(Progress::Some),
            }
        }
        Ok(Progress::Finished)
    }
}

fn psn(seed: &Seed) -> u32 {
    u32::from_le_bytes([seed[0], seed[1], seed[2], 0])
}

fn pattern(seed: &Seed, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    blake3::Hasher::new().update(seed).finalize_xof().fill(&mut bytes);
    bytes
}
