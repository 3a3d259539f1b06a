//! The `rpc` example serves 200 clients that time out, flood, stall and are killed, and one that behaves.
//!
//! ```text
//! FARSIDE_TEST_SECONDS=600 cargo test --release -p farside --test field -- --nocapture rpc_soak
//! ```
//!
//! `FARSIDE_TEST_SEED` chooses what the clients do. Times are printed, and not judged.

mod clients;
#[expect(dead_code, reason = "its main is not used")]
#[path = "../../../examples/rpc.rs"]
mod rpc;

use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{env, thread};

use farside::{Endpoint, Transport};
use fastrand::Rng;
use rustix::process::{self as os, Pid, Signal};

use crate::gauges::{Holdings, allocated, status};
use crate::support::{PATIENCE, Process, Test, eventually};

const GROUPS: usize = 20;
const CLIENTS_PER_GROUP: usize = 10;
const TRANSPORTS: [&str; 2] = ["shm", "tcp"];
/// The server's. The longest stops outlast it.
const PEER_TIMEOUT: Duration = Duration::from_secs(5);
/// The room that emptied tables may keep.
const KEPT_BYTES: usize = 4 << 20;

fn setting(name: &str, otherwise: u64) -> u64 {
    env::var(name).map_or(otherwise, |text| text.parse().unwrap())
}

#[test]
fn a_server_outlasts_clients_that_misbehave() {
    clients::play_if_asked();
    let length = Duration::from_secs(setting("FARSIDE_TEST_SECONDS", 8));
    let test = Test::on(Transport::Shm).set("transports", &TRANSPORTS.join(","));
    test.limit(2 * length + 6 * PATIENCE).run(2, |process| match process.rank {
        0 => serve(process),
        _ => behave_and_supervise(process, length),
    });
}

fn serve(process: &Process) {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let context =
        process.context_with(&[("peer_timeout", &format!("{}s", PEER_TIMEOUT.as_secs()))]);
    let worker = runtime.block_on(async { context.tokio_worker().unwrap() });
    let (listener, served) = (process.listen(&worker), worker.clone());
    runtime.spawn(async move { rpc::serve(&served, &listener).await.unwrap() });
    let report = |when| {
        let (heap, resident) = (allocated() >> 10, status("self", "VmRSS"));
        println!(
            "server {when}: {heap} KiB allocated, {resident} KiB resident, {:?}",
            Holdings::now()
        );
    };

    process.barrier();
    let (holdings, heap) = (Holdings::now(), allocated());
    report("before");
    process.barrier();
    process.barrier();
    report("at the end of the load");
    process.barrier();
    eventually("only the client that behaves is left", || {
        let metrics = worker.metrics().unwrap();
        metrics.endpoints.len() == TRANSPORTS.len() && metrics.unexpected_messages == 0
    });
    holdings.await_again();
    // Heartbeats free what a flood has left.
    thread::sleep(PEER_TIMEOUT / 2);
    report("after");
    println!("it has received {} messages", worker.metrics().unwrap().counters.messages_received);
    eventually("its memory is free again", || allocated() < heap + KEPT_BYTES);
    process.barrier();
}

/// Calls on each endpoint in turn, with a millisecond's pause between. Returns the times for each.
fn behave(servers: &[Endpoint; 2], mut goes_on: impl FnMut() -> bool) -> [Vec<Duration>; 2] {
    let (mut times, mut reply) = ([Vec::new(), Vec::new()], [0u8; 8]);
    while goes_on() {
        for (server, times) in servers.iter().zip(&mut times) {
            thread::sleep(Duration::from_millis(1));
            let start = Instant::now();
            server.call(rpc::SHOUT, &[], "farside!", PATIENCE).unwrap().recv(&mut reply).unwrap();
            times.push(start.elapsed());
            assert_eq!(&std::mem::take(&mut reply), b"FARSIDE!");
        }
    }
    times
}

fn behave_and_supervise(process: &Process, length: Duration) {
    let (address, name) =
        (process.peer(0).hear_text(), thread::current().name().unwrap().to_owned());
    let servers = TRANSPORTS.map(|transport| {
        let context = process.context_with(&[("transports", transport)]);
        context.worker().unwrap().connect(&address).unwrap()
    });
    let (start, is_over) = (Instant::now(), AtomicBool::new(false));
    let quiet = behave(&servers, || start.elapsed() < (length / 4).min(Duration::from_secs(20)));
    process.barrier();
    process.barrier();
    let loaded = thread::scope(|scope| {
        let supervisor = scope.spawn(|| {
            let groups = supervise(&name, &address, length);
            is_over.store(true, Relaxed);
            process.barrier();
            drop(groups);
        });
        behave(&servers, || !is_over.load(Relaxed) && !supervisor.is_finished())
    });
    for ((transport, quiet), loaded) in TRANSPORTS.into_iter().zip(quiet).zip(loaded) {
        let [quiet, loaded] = [("quiet", quiet), ("loaded", loaded)].map(|(when, mut times)| {
            times.sort();
            let [median, p99, most] = [50, 99, 100].map(|at| times[(times.len() - 1) * at / 100]);
            println!("{transport}, {when}: {} calls, median {median:.0?}, p99 {p99:.0?}, longest {most:.0?}", times.len());
            p99
        });
        println!(
            "{transport}: p99 is {:.1} times its quiet figure",
            loaded.div_duration_f64(quiet)
        );
    }
    process.barrier();
    process.barrier();
}

/// A process with several clients.
struct Group {
    child: Child,
    /// When to let it go on, if it is stopped.
    resume: Option<Instant>,
}

impl Group {
    fn start(test: &str, address: &str, number: usize, seed: u64) -> Self {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(["--exact", test, "--nocapture"]).stdout(Stdio::null());
        command.env(clients::PART, format!("{address} {seed}"));
        command.env("FARSIDE_TRANSPORTS", TRANSPORTS[number % TRANSPORTS.len()]);
        // Clients on other hosts would not take the CPU from the server, or from the client that behaves.
        let prepare = || {
            os::setpriority_process(None, 19)?;
            Ok(os::set_parent_process_death_signal(Some(Signal::KILL))?)
        };
        // SAFETY: the closure makes two system calls, and allocates nothing.
        Self { child: unsafe { command.pre_exec(prepare) }.spawn().unwrap(), resume: None }
    }

    fn signal(&self, signal: Signal) {
        os::kill_process(Pid::from_child(&self.child), signal).unwrap();
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

fn supervise(test: &str, address: &str, length: Duration) -> Vec<Group> {
    let (mut random, end) =
        (Rng::with_seed(setting("FARSIDE_TEST_SEED", 1)), Instant::now() + length);
    let mut groups: Vec<_> =
        (0..GROUPS).map(|number| Group::start(test, address, number, random.u64(..))).collect();
    let (mut kills, mut stops) = (0, 0);
    while Instant::now() < end {
        thread::sleep(Duration::from_millis(500));
        for group in &mut groups {
            assert_eq!(group.child.try_wait().unwrap(), None, "a client has failed");
            if group.resume.take_if(|when| *when <= Instant::now()).is_some() {
                group.signal(Signal::CONT);
            }
        }
        let number = random.usize(..GROUPS);
        if random.bool() {
            groups[number] = Group::start(test, address, number, random.u64(..));
            kills += 1;
        } else {
            groups[number].signal(Signal::STOP);
            groups[number].resume = Some(Instant::now() + PEER_TIMEOUT * random.u32(1..=6) / 4);
            stops += 1;
        }
    }
    println!(
        "{} clients; groups of {CLIENTS_PER_GROUP} were killed {kills} times and stopped {stops} times",
        GROUPS * CLIENTS_PER_GROUP
    );
    groups
}
