//! Proves a route by sending random bytes both ways on temporary queue pairs.
//!
//! A short message goes first, then one that fills a packet. If only the short one arrives, a link
//! on the way has a smaller MTU than the ports have.

use std::thread;
use std::time::Duration;

use farside_verbs::{self as verbs, CompletionQueue, Mtu, QueuePair, Work};

use super::Route;
use super::conversation::{Reader, Setback, Step, Talk, agree, confirm, malformed, random};
use super::negotiate::Attempt;

type Seed = [u8; 16];

/// The id of a send. Receives have their place in the order.
const SEND: u64 = u64::MAX;

/// Returns the route, with the MTU that both sides will use.
pub(super) fn prove(
    talk: &mut dyn Talk,
    attempt: &Attempt,
    path: verbs::Result<verbs::Path>,
) -> Step<Route> {
    let path = path.and_then(|path| attempt.marks.apply(attempt.adapter, path));
    let announced = path.map(|path| (path, path.mtu.code().to_le_bytes().to_vec()));
    let (mut path, mtu) = agree(talk, announced.map_err(Setback::from))?;
    let mtu = Reader(&mtu).take().ok_or_else(malformed)?;
    path.mtu = path.mtu.min(Mtu::from_code(u32::from_le_bytes(mtu)));

    let mut route = Route::new(attempt.adapter, attempt.ends, path, attempt.config);
    let mut arrived = transfer(talk, attempt, &route)?;
    // Every Ethernet carries 1024.
    if arrived == 1 && path.mtu > Mtu::BYTES_1024 {
        route.path.mtu = Mtu::BYTES_1024;
        arrived = transfer(talk, attempt, &route)?;
        if arrived == 2 {
            let ([local, remote], mtu) = (attempt.ends, path.mtu);
            tracing::warn!(
                "packets of {mtu} bytes are lost between {local} and {remote}, so the MTU is 1024 \
                 (give every switch on the way the hosts' MTU)"
            );
        }
    }
    match arrived {
        0 => Err(Setback::Failed(
            "RDMA packets do not arrive (check firewalls for UDP port 4791, VLANs and partitions)"
                .into(),
        )),
        1 => Err(Setback::Failed(
            "only short RDMA packets arrive (check the MTU of every link on the way)".into(),
        )),
        _ => Ok(route),
    }
}

/// How many of the two messages arrived in both directions.
fn transfer(talk: &mut dyn Talk, attempt: &Attempt, route: &Route) -> Step<u8> {
    let opened = Probe::open(route).map(|probe| {
        let words = [&probe.pair.number().to_le_bytes()[..], &probe.seed].concat();
        (probe, words)
    });
    let (probe, words) = agree(talk, opened)?;
    let mut from = Reader(&words);
    let (number, seed): (_, Seed) = from.take().zip(from.take()).ok_or_else(malformed)?;

    // Short waits, so that a few lost packets fit in the time that the proof has.
    let mut path = route.path;
    (path.ack_timeout, path.retries) = (15, 7);
    let number = u32::from_le_bytes(number);
    let connected = probe.pair.connect(&path, psn(&probe.seed), number, psn(&seed));
    confirm(talk, connected.map_err(Setback::from))?;
    // The wait starts once both have posted, so a peer that is slow to get there does no harm.
    confirm(talk, probe.send())?;
    let here = probe.receive(&seed, attempt.patience);
    let (here, there) = agree(talk, here.map(|count| (count, vec![count])))?;
    Ok(here.min(*there.first().ok_or_else(malformed)?))
}

struct Probe {
    pair: QueuePair,
    completions: CompletionQueue,
    seed: Seed,
    lengths: [usize; 2],
}

impl Probe {
    fn open(route: &Route) -> Step<Self> {
        let domain = &route.adapter.domain;
        let completions = route.adapter.device.completion_queue(4)?;
        let builder = domain.queue_pair(&completions).sends(2).receives(2);
        let pair = builder.inline(0).port(route.port()).build()?;
        let lengths = [16, 4096].map(|len| route.max_message.min(len));
        for (id, len) in (0..).zip(lengths) {
            pair.post_receive(id, domain.buffer(len)?).map_err(verbs::Error::from)?;
        }
        Ok(Self { pair, completions, seed: random()?, lengths })
    }

    fn send(&self) -> Step<()> {
        for len in self.lengths {
            let mut buffer = self.pair.domain().buffer(len)?;
            buffer.copy_from_slice(&pattern(&self.seed, len));
            self.pair.post(Work::send(buffer).id(SEND)).map_err(verbs::Error::from)?;
        }
        Ok(())
    }

    fn receive(&self, seed: &Seed, patience: Duration) -> Step<u8> {
        // Only the pauses are counted, so time in which the whole host stalled is not held
        // against the route.
        let (mut arrived, mut paused) = (0, Duration::ZERO);
        while let Some(&len) = self.lengths.get(usize::from(arrived)) {
            match self.completions.poll()? {
                Some(done) if done.check().is_err() => {
                    tracing::debug!(status = %done.status(), "a test message failed");
                    break;
                }
                Some(done) if done.id() == SEND => {}
                Some(done) if done.bytes() == pattern(seed, len) => arrived += 1,
                // Two hosts with one address would each hear themselves, or a stranger.
                Some(_) => return Err(Setback::Failed("a test message arrived changed".into())),
                None if paused >= patience => break,
                None => {
                    let pause =
                        (paused / 4).clamp(Duration::from_micros(50), Duration::from_millis(20));
                    thread::sleep(pause);
                    paused += pause;
                }
            }
        }
        Ok(arrived)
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
