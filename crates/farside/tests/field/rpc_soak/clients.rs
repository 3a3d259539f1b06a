//! Clients that misbehave, each with a worker and an endpoint of its own. They check every reply that they take.

use std::time::Duration;

use farside::ErrorKind::{Rejected, TimedOut};
use farside::{Context, Endpoint, Result, Shared, Worker};
use fastrand::Rng;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::CLIENTS_PER_GROUP;
use super::rpc::{LONGEST, SHOUT};

/// The server's address, and a seed.
pub const PART: &str = "FARSIDE_TEST_CLIENTS";

const PATIENCE: Duration = Duration::from_secs(5);

/// In a group's process, this never returns.
pub fn play_if_asked() {
    let Ok(part) = std::env::var(PART) else { return };
    let (address, seed) = part.split_once(' ').unwrap();
    let (context, mut random) = (Context::new().unwrap(), Rng::with_seed(seed.parse().unwrap()));
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        let start = |_| live(context.tokio_worker().unwrap(), address.to_owned(), random.fork());
        let mut clients: JoinSet<_> = (0..CLIENTS_PER_GROUP).map(start).collect();
        panic!("a client has ended: {:?}", clients.join_next().await);
    })
}

async fn live(worker: Worker<Shared>, address: String, mut random: Rng) {
    loop {
        // The server drops a client that was stopped for too long.
        if let Ok(server) = worker.start_connect(&address, &[]).await {
            while act(&server, &mut random).await.is_ok() {}
        }
    }
}

/// Does one thing, after a pause. It fails once the endpoint has ended.
async fn act(server: &Endpoint<Shared>, random: &mut Rng) -> Result<()> {
    sleep(Duration::from_millis(random.u64(..1000))).await;
    let len = if random.u8(..20) == 0 { random.usize(..=LONGEST) } else { random.usize(..4096) };
    match random.u8(..100) {
        // Calls whose replies come too late.
        ..15 => {
            for _ in 0..5 {
                _ = server
                    .start_call(SHOUT, &[20], vec![b'a'; len], Duration::from_millis(5))
                    .await;
            }
        }
        // A flood of calls, of which it waits for the last.
        15..18 => {
            for _ in 0..2000 {
                drop(server.start_call(SHOUT, &[], vec![b'a'; 64], PATIENCE));
            }
            call(server, 64, random).await?;
        }
        // A flood of messages that the server never receives.
        18..21 => {
            let (count, len) = [(5000, 8), (100, 32 << 10)][random.usize(..2)];
            (0..count).for_each(|tag| drop(server.start_send(tag, vec![0u8; len])));
        }
        // A long reply that it leaves with the server.
        21..24 => {
            let answered = server.start_call(SHOUT, &[], vec![b'a'; LONGEST], PATIENCE).await;
            sleep(Duration::from_millis(random.u64(..15_000))).await;
            drop(answered);
        }
        24..26 => server.abort(),
        26..28 => server.start_close().timeout(PATIENCE).await?,
        _ => call(server, len, random).await?,
    }
    server.check()
}

async fn call(server: &Endpoint<Shared>, len: usize, random: &mut Rng) -> Result<()> {
    let word: Vec<_> = (0..random.usize(1..50)).map(|_| random.lowercase() as u8).collect();
    let fill = |word: &[u8]| word.repeat(len / word.len() + 1)[..len].to_vec();
    match server.start_call(SHOUT, &[], fill(&word), PATIENCE).await {
        Ok(answered) => {
            let reply = answered.reply.start_recv(answered.buffer).timeout(PATIENCE).await?;
            assert!(reply.envelope.len == len && reply.buffer == fill(&word.to_ascii_uppercase()));
            Ok(())
        }
        Err(failed) if matches!(failed.error.kind(), Rejected | TimedOut) => Ok(()),
        Err(failed) => Err(failed.error),
    }
}
