//! Eight processes check each other's bytes, while they are killed, stopped and restarted.
//!
//! ```text
//! FARSIDE_TEST_SECONDS=600 cargo test -p farside --test field -- --ignored --nocapture soak::over_shm
//! LAB_HOSTS=2 LAB_ENV=FARSIDE_TEST_SECONDS=180 tools/lab-test -p farside --test field -- --nocapture soak::over_verbs
//! ```
//!
//! With `FARSIDE_TEST_VERBOSE=1` the nodes print each failure that they survive.

mod node;

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use fastrand::Rng;
use rustix::process::{self as os, Pid, Signal};

use crate::gauges::{descriptors, status};
use crate::sandbox::{isolate_network, run};
use crate::support::{in_lab, on_two_hosts};

const NODES: usize = 8;
/// The nodes below this are never killed, so that a leak in them shows.
const STEADY: usize = 3;
/// What is watched in them, and by how much it may differ with the connections that are open.
const GAUGES: [(&str, usize); 4] = [
    ("descriptors", 16),
    ("private KiB", 4 << 10),
    ("shared KiB", 4 << 10),
    ("allocated KiB", 2 << 10),
];
const NODE: &str = "FARSIDE_TEST_NODE";

/// The peer timeout. Everything else is measured in it.
fn pace() -> Duration {
    Duration::from_secs(if in_lab() { 8 } else { 1 })
}

#[test]
#[ignore = "needs root"]
fn over_shm_and_tcp() {
    node::play_if_asked();
    isolate_network();
    supervise((0..NODES).collect());
}

#[test]
#[ignore = "needs both hosts of the lab"]
fn over_verbs_with_packet_loss() {
    node::play_if_asked();
    assert!(on_two_hosts(), "set LAB_HOSTS=2: on one host RDMA packets cross no cable");
    let host: usize = env::var("LAB_HOST").unwrap().parse().unwrap();
    run("tc qdisc add dev lab0 root netem loss 1%");
    supervise((host - 1..NODES).step_by(2).collect());
    run("tc -s qdisc show dev lab0");
    run("tc qdisc del dev lab0 root");
}

struct Node {
    rank: usize,
    child: Child,
    /// Where it writes its counts, and then what it has allocated.
    report: PathBuf,
    /// The [`GAUGES`] over time.
    samples: Vec<[usize; GAUGES.len()]>,
}

impl Node {
    fn start(rank: usize, folder: &Path) -> Self {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(["--exact", thread::current().name().unwrap(), "--ignored", "--nocapture"]);
        command.env(NODE, format!("{rank} {}", folder.display())).stdout(Stdio::null());
        let die_with_parent = || Ok(os::set_parent_process_death_signal(Some(Signal::KILL))?);
        // SAFETY: the closure makes one system call, and allocates nothing.
        let child = unsafe { command.pre_exec(die_with_parent) }.spawn().unwrap();
        Self { rank, report: folder.join(child.id().to_string()), child, samples: Vec::new() }
    }

    fn signal(&self, signal: Signal) {
        os::kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    fn sample(&mut self) {
        assert_eq!(self.child.try_wait().unwrap(), None, "node {} has failed", self.rank);
        let pid = self.child.id();
        // The report is empty while it is being rewritten.
        let report = fs::read_to_string(&self.report).unwrap_or_default();
        if let Some(allocated) = report.split_whitespace().nth(node::COUNTED.len()) {
            let (private, shared) = (status(pid, "RssAnon"), status(pid, "RssShmem"));
            self.samples.push([descriptors(pid), private, shared, allocated.parse().unwrap()]);
        }
    }

    /// Prints the median of each quarter of the run, and compares the last with the second.
    fn assert_flat(&self) {
        let median = |quarter: usize, gauge: usize| {
            let part = &self.samples[quarter * self.samples.len() / 4..][..self.samples.len() / 4];
            let mut values: Vec<_> = part.iter().map(|sample| sample[gauge]).collect();
            values.sort();
            values[values.len() / 2]
        };
        for (gauge, (name, slack)) in GAUGES.iter().enumerate() {
            let medians @ [_, early, _, late] = [0, 1, 2, 3].map(|quarter| median(quarter, gauge));
            println!("node {}: {medians:?} {name}", self.rank);
            assert!(late <= early + slack, "it grows");
        }
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

fn supervise(ranks: Vec<usize>) {
    let seconds = env::var("FARSIDE_TEST_SECONDS").map_or(8, |text| text.parse().unwrap());
    let (folder, mut random) = (tempfile::tempdir().unwrap(), Rng::with_seed(ranks[0] as u64));
    let mut nodes: Vec<_> = ranks.iter().map(|&rank| Node::start(rank, folder.path())).collect();
    let watch = |nodes: &mut [Node], eighths: u32| {
        for _ in 0..eighths {
            thread::sleep(pace() / 8);
            nodes.iter_mut().for_each(Node::sample);
        }
    };
    let (end, mut kills, mut stops) = (Instant::now() + Duration::from_secs(seconds), 0, 0);
    while Instant::now() < end {
        watch(&mut nodes, 6);
        let victim = random.usize(..nodes.len());
        if nodes[victim].rank >= STEADY && random.u8(..4) != 0 {
            let rank = nodes.remove(victim).rank;
            watch(&mut nodes, random.u32(..3));
            nodes.push(Node::start(rank, folder.path()));
            kills += 1;
        } else {
            // Some stops outlast the peer timeout.
            nodes[victim].signal(Signal::STOP);
            watch(&mut nodes, [1, 3, 14][random.usize(..3)]);
            nodes[victim].signal(Signal::CONT);
            stops += 1;
        }
    }
    nodes.iter().filter(|node| node.rank < STEADY).for_each(Node::assert_flat);
    drop(nodes);
    let mut totals = [0; node::COUNTED.len()];
    for file in fs::read_dir(folder.path()).unwrap() {
        let counts = fs::read_to_string(file.unwrap().path()).unwrap();
        for (total, count) in totals.iter_mut().zip(counts.split_whitespace()) {
            *total += count.parse::<u64>().unwrap();
        }
    }
    println!("{seconds} s, {kills} kills, {stops} stops");
    node::COUNTED.iter().zip(totals).for_each(|(name, total)| println!("{total} {name}"));
    assert!(totals[..3].iter().all(|&total| total > 0), "some kind of operation never ran");
}
