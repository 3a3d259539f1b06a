//! One process of the soak: a server with a slot of its region for each node, and a client of all.
//!
//! A slot has a version, a counter and two buffers, which puts use in turn. So a put that is cut
//! short never spoils the last one that was acknowledged.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::{env, fs, thread};

use farside::{
    Access, Config, Context, Endpoint, ErrorKind, Key, Message, Received, RemoteRegion, Result,
    Signal, Worker,
};
use fastrand::Rng;

use super::{NODE, NODES, pace};
use crate::gauges::allocated;
use crate::support::{assert_same, in_lab, pattern};

pub const COUNTED: [&str; 5] =
    ["puts checked", "adds checked", "echoes checked", "connections made", "failures survived"];
static COUNTS: [AtomicU64; COUNTED.len()] = [const { AtomicU64::new(0) }; COUNTED.len()];
/// How often the server and the client have come round.
static TURNS: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];

const BUFFER: usize = 300 << 10;
const SLOT: usize = 16 + 2 * BUFFER;
const ECHO: u16 = 1;

pub fn play_if_asked() {
    let Ok(given) = env::var(NODE) else { return };
    let (rank, folder) = given.split_once(' ').unwrap();
    let rank: usize = rank.parse().unwrap();
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::exit(1);
    }));
    let transports = if in_lab() { "verbs" } else { ["shm,tcp", "shm,tcp", "tcp"][rank % 3] };
    let (timeout, mut config) = (format!("{:?}", pace()), Config::default());
    config.set("transports", transports).and_then(|()| config.set("secret", "soak")).unwrap();
    config
        .set("peer_timeout", &timeout)
        .and_then(|()| config.set("connect_timeout", &timeout))
        .unwrap();
    let context = Context::with_config(config).unwrap();
    let own = context.clone();
    thread::spawn(move || serve(&own, rank));
    thread::spawn(move || call(&context, rank));

    // Looks are counted, not timed, since this process may be stopped.
    let mut seen = [(0, 0); 2];
    loop {
        thread::sleep(pace() / 4);
        for ((last, looks), turns) in seen.iter_mut().zip(&TURNS) {
            *looks =
                if std::mem::replace(last, turns.load(Relaxed)) == *last { *looks + 1 } else { 0 };
            assert!(*looks < 4 * 10, "node {rank} hangs");
        }
        let counts = COUNTS.each_ref().map(|count| count.load(Relaxed).to_string());
        let report = format!("{} {}", counts.join(" "), allocated() >> 10);
        fs::write(format!("{folder}/{}", std::process::id()), report).unwrap();
    }
}

fn address(rank: usize) -> SocketAddr {
    let cable = Ipv4Addr::new(203, 0, 113, 1 + rank as u8 % 2);
    (if in_lab() { cable } else { Ipv4Addr::LOCALHOST }, 7000 + rank as u16).into()
}

/// The bytes that a number stands for.
fn contents(number: u64) -> Vec<u8> {
    let mut random = Rng::with_seed(number);
    let most = BUFFER >> random.u32(..14);
    pattern(number as usize, random.usize(1..=most))
}

fn serve(context: &Context, rank: usize) {
    let worker = context.worker().unwrap();
    let region = context.region_builder(Access::ALL).revocable(rank % 2 == 1).build(NODES * SLOT);
    let (region, listener) = (region.unwrap(), worker.listen(address(rank)).unwrap());
    // Or its pages would appear one by one, and look like growth.
    for start in (0..region.len()).step_by(4096) {
        region.write(start, &[0u8]).unwrap();
    }
    worker.on_message(ECHO, echo).unwrap();
    let (mut clients, mut next) = ([const { None::<Endpoint> }; NODES], listener.start_incoming());
    loop {
        TURNS[0].fetch_add(1, Relaxed);
        if next.done_within(pace() / 4) {
            let caller = std::mem::replace(&mut next, listener.start_incoming()).wait().unwrap();
            let client = &mut clients[usize::from(caller.data()[0])];
            // What its old endpoint still holds must not land on top of its new puts.
            client.iter().for_each(Endpoint::abort);
            drop(
                client
                    .insert(worker.accept(caller).unwrap())
                    .start_send(0, region.key().to_bytes()),
            );
        }
    }
}

fn echo(message: Message) {
    let Ok(endpoint) = message.endpoint() else { return };
    let (number, len) = (u64::from_le_bytes(message.header().try_into().unwrap()), message.len());
    message.start_recv(vec![0u8; len]).on_complete(move |outcome| {
        if let Ok(Received { buffer, .. }) = outcome {
            assert_same(&buffer, &contents(number));
            drop(endpoint.start_send(number, buffer));
        }
    });
}

/// What a client knows of one server.
#[derive(Default)]
struct Account {
    /// It tells the server's lives apart.
    key: Option<Key>,
    remote: Option<RemoteRegion>,
    /// The slot's version and counter, as last acknowledged.
    words: [u64; 2],
}

fn call(context: &Context, rank: usize) {
    let (worker, mut random) =
        (context.worker().unwrap(), Rng::with_seed(std::process::id().into()));
    let mut accounts: [Account; NODES] = Default::default();
    let mut server = rank;
    loop {
        TURNS[1].fetch_add(1, Relaxed);
        // It stays a while, or it would spend most of its time on servers that are stopped.
        if accounts[server].remote.is_none() || random.u8(..32) == 0 {
            server = (rank + random.usize(1..NODES)) % NODES;
        }
        let account = &mut accounts[server];
        let outcome = match account.remote.take() {
            Some(remote) => account.work(remote, rank, &mut random),
            None => account.open(&worker, rank, server),
        };
        let counted = outcome.unwrap_or_else(|error| {
            if env::var_os("FARSIDE_TEST_VERBOSE").is_some() {
                eprintln!("node {rank}, with {server}: {error}");
            }
            use ErrorKind::{Closed, PeerLost, Rejected, TimedOut, Unreachable};
            assert!(
                matches!(error.kind(), Closed | PeerLost | Rejected | TimedOut | Unreachable),
                "{error:?}"
            );
            4
        });
        COUNTS[counted].fetch_add(1, Relaxed);
        thread::sleep(pace() / 1000);
    }
}

/// Each step returns its place in [`COUNTED`], and keeps the connection only if it succeeds.
impl Account {
    fn open(&mut self, worker: &Worker, rank: usize, server: usize) -> Result<usize> {
        let (endpoint, mut bytes) =
            (worker.connect_with(address(server), &[rank as u8])?, [0; 256]);
        let len = endpoint.recv(0, &mut bytes)?.len;
        let (key, mut words) = (Key::from_bytes(&bytes[..len])?, [0u64; 2]);
        let remote = endpoint.unpack(&key)?;
        remote.get(rank * SLOT, &mut words)?;
        let is_same_life = self.key.replace(key.clone()) == Some(key);
        let known = std::mem::replace(&mut self.words, words);
        for (known, found) in known.into_iter().zip(words).filter(|_| is_same_life) {
            assert!(
                (known..=known + 1).contains(&found),
                "{known} was acknowledged, and {found} is there"
            );
        }
        self.check_last_put(&remote, rank)?;
        self.remote = Some(remote);
        Ok(3)
    }

    fn work(&mut self, remote: RemoteRegion, rank: usize, random: &mut Rng) -> Result<usize> {
        let (kind, endpoint) = (random.usize(..3), remote.endpoint());
        if kind == 0 {
            let version = self.words[0] + 1;
            let (offset, data) = put(rank, version);
            remote.put_signal(offset, &data, Signal::set(rank * SLOT, version))?;
            remote.flush()?;
            self.words[0] = version;
            self.check_last_put(&remote, rank)?;
        } else if kind == 1 {
            assert_eq!(remote.fetch_add(rank * SLOT + 8, 1)?, self.words[1]);
            self.words[1] += 1;
        } else {
            let (number, mut buffer) = (random.u64(1..1 << 32), vec![0u8; BUFFER]);
            let data = contents(number);
            endpoint.send_active(ECHO, &number.to_le_bytes(), &data)?;
            let len = endpoint.recv(number, &mut buffer)?.len;
            assert_same(&buffer[..len], &data);
        }
        match random.u16(..400) {
            0 => endpoint.close()?,
            1 => endpoint.abort(),
            _ => self.remote = Some(remote),
        }
        Ok(kind)
    }

    fn check_last_put(&self, remote: &RemoteRegion, rank: usize) -> Result<()> {
        let (offset, expected) = put(rank, self.words[0]);
        let mut found = vec![0u8; expected.len()];
        remote.get(offset, &mut found).map(|()| assert_same(&found, &expected))
    }
}

/// The place and the bytes of a slot's version.
fn put(rank: usize, version: u64) -> (usize, Vec<u8>) {
    let data =
        if version == 0 { Vec::new() } else { contents(version * NODES as u64 + rank as u64) };
    (rank * SLOT + 16 + version as usize % 2 * BUFFER, data)
}
