//! Two rails between real verbs devices, one of which is cut again and again:
//! `LAB_HOSTS=2 LAB_CABLES=2 tools/lab-test -p farside --test collectives -- two_cables::`.

use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use farside::{Access, Endpoint, Op, Shared, Signal, Team, Until};

use crate::job::{Layout, team_job};
use crate::lab::start;

const MIB: usize = 1 << 20;

fn pattern(seed: u64, len: usize) -> Vec<u64> {
    Vec::from_iter((0..len as u64 / 8).map(|index| index ^ seed << 32))
}

/// The bytes that the kernel has sent and received on each cable.
fn kernel_bytes() -> [f64; 2] {
    let count = |cable, way| {
        let text =
            std::fs::read_to_string(format!("/sys/class/net/lab{cable}/statistics/{way}_bytes"));
        text.unwrap().trim().parse::<f64>().unwrap()
    };
    [0, 1].map(|cable| count(cable, "tx") + count(cable, "rx"))
}

#[test]
#[ignore = "needs the lab's two cables"]
fn long_transfers_share_two_equal_cables_evenly() {
    const LEN: usize = 16 * MIB;
    let job = team_job(|team| {
        let (region, other) =
            (team.context().region(LEN, Access::READ_WRITE).unwrap(), 1 - team.rank());
        let remote = team.share(&region).unwrap().remove(other);
        let (endpoint, data, mut buffer) =
            (remote.endpoint(), pattern(1, LEN), vec![0u64; LEN / 8]);
        let mut first_cables_share = |kind| {
            team.barrier().unwrap();
            let before = kernel_bytes();
            for _ in 0..2 {
                buffer.fill(0);
                match (kind, team.rank()) {
                    ("message", 0) => endpoint.send(1, &data).unwrap(),
                    ("message", _) => {
                        assert!(endpoint.recv(1, &mut buffer).is_ok() && buffer == data)
                    }
                    ("put", 0) => remote.put(0, &data).and_then(|()| remote.flush()).unwrap(),
                    ("get", 0) => assert!(remote.get(0, &mut buffer).is_ok() && buffer == data),
                    _ => {}
                }
            }
            team.barrier().unwrap();
            let [first, second] = [0, 1].map(|cable| kernel_bytes()[cable] - before[cable]);
            let mut share = [first / (first + second)];
            team.broadcast(&mut share, 0).unwrap();
            eprintln!("{kind}: {:.2} of the bytes on the first cable", share[0]);
            share[0]
        };
        // Shares follow measured rates, and a busy machine can slow one emulated cable for a while.
        for kind in ["message", "put", "get"] {
            let is_even = (0..5).any(|_| (0.4..=0.6).contains(&first_cables_share(kind)));
            assert!(is_even, "{kind}: {:?}", endpoint.rails());
        }
    });
    start(&job.on(Layout::Verbs), 2, 7100).finish();
}

fn cable(action: &str, number: usize) {
    assert!(
        Command::new("lab-cable").args([action, &number.to_string()]).status().unwrap().success()
    );
}

/// Cuts a cable until its rail is lost, or only for a moment, and mends it, `count` times.
fn cut_and_mend(endpoint: &Endpoint<Shared>, count: usize) {
    let wait = |holds: &dyn Fn() -> bool| {
        let start = Instant::now();
        while !holds() {
            assert!(start.elapsed() < Duration::from_secs(60), "{:?}", endpoint.rails());
            std::thread::sleep(Duration::from_millis(20));
        }
    };
    let mut random = fastrand::Rng::with_seed(count as u64);
    for _ in 0..count {
        let (number, action) = (random.usize(..2), ["cut", "drop"][random.usize(..2)]);
        let losses = || endpoint.rails().iter().map(|rail| rail.losses).sum::<u64>();
        let before = losses();
        cable(action, number);
        if random.u8(..5) > 0 {
            wait(&|| losses() > before);
        }
        std::thread::sleep(Duration::from_millis(random.u64(..300)));
        cable("mend", number);
        wait(&|| endpoint.rails().iter().all(|rail| rail.failure.is_none()));
    }
}

/// Exchanges one of everything, until rank 0 says that it is enough. Returns how many rounds that were.
fn exchange(team: &Team, is_enough: &AtomicBool) -> u64 {
    const LENS: [usize; 4] = [8, 3000, 40_000, 300_000];
    let (region, other) =
        (team.context().region(16 + LENS[3], Access::ALL).unwrap(), 1 - team.rank());
    let remote = team.share(&region).unwrap().remove(other);
    let endpoint = remote.endpoint();
    for round in 1.. {
        let len = |number: u64| LENS[number as usize % LENS.len()];
        let numbers = 4 * round..4 * round + 4;
        let sends =
            Vec::from_iter(numbers.clone().map(|it| endpoint.start_send(1, pattern(it, len(it)))));
        remote.put_signal(16, &pattern(round, len(round)), Signal::add(0, 1)).unwrap();
        assert_eq!(remote.fetch_add(8, 1).unwrap(), round - 1);
        for number in numbers {
            let mut message = vec![0; len(number) / 8];
            assert_eq!(endpoint.recv(1, &mut message).unwrap().len, len(number));
            assert!(message == pattern(number, len(number)), "message {number}");
        }
        assert_eq!(endpoint.wait_until(&region, 0, Until::AtLeast(round)).unwrap(), round);
        let mut landed = vec![0; len(round) / 8];
        region.read(16, &mut landed).unwrap();
        assert!(landed == pattern(round, len(round)), "put {round}");
        sends.into_iter().for_each(|send| drop(send.wait().unwrap()));

        let mut sums = vec![round; len(round + 1) / 8 + 1];
        sums[0] = is_enough.load(SeqCst).into();
        team.allreduce(&mut sums, Op::Sum).unwrap();
        assert!(sums[1..].iter().all(|&sum| sum == 2 * round), "allreduce {round}");
        if sums[0] > 0 {
            assert_eq!([0, 8].map(|offset| region.load(offset).unwrap()), [round; 2]);
            assert_eq!(endpoint.probe(1).unwrap(), None);
            return round;
        }
    }
    unreachable!()
}

#[test]
#[ignore = "needs the lab's two cables"]
fn nothing_is_lost_doubled_or_reordered_while_either_cable_is_cut_and_mended() {
    let job = team_job(|team| {
        let cuts = std::env::var("FARSIDE_TEST_CUTS").map_or(8, |count| count.parse().unwrap());
        let (endpoint, is_enough) =
            (team.endpoint(1 - team.rank()).unwrap(), AtomicBool::new(false));
        let rounds = std::thread::scope(|scope| {
            if team.rank() == 0 {
                scope.spawn(|| {
                    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                        cut_and_mend(&endpoint, cuts)
                    }));
                    is_enough.store(true, SeqCst);
                    outcome.unwrap();
                });
            }
            exchange(&team, &is_enough)
        });
        let losses = Vec::from_iter(endpoint.rails().iter().map(|rail| rail.losses));
        println!("{rounds} rounds, {cuts} cuts, and rails lost {losses:?} times");
        assert!(losses.len() == 2 && !losses.contains(&0));
        team.barrier().unwrap();
    });
    start(&job.on(Layout::Verbs).env("FARSIDE_RDMA_TIMEOUT", "500ms"), 2, 7101).finish();
}
