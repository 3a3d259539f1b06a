//! What `timing` predicts, against lower bounds and against the algorithms that were not chosen.
//!
//! `cargo test -p farside --lib predictions -- --nocapture` prints the tables.

use super::timing::{Network, RDMA, TCP, predict};
use crate::collective::algorithm::compile;
use crate::collective::shape::Shape;
use crate::collective::topology::Topology;
use crate::config::algorithms::{Algorithm, Forced, Kind};

const NETWORKS: [Network; 2] = [RDMA, TCP];
const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// Microseconds on each network, for blocks of `len` bytes.
fn times(kind: Kind, len: usize, topology: &Topology, algorithm: Option<Algorithm>) -> [f64; 2] {
    let forced = algorithm.map(|algorithm| format!("{}={}", kind.name(), algorithm.name()));
    let forced: Forced = forced.unwrap_or_default().parse().unwrap();
    let (counts, displacements) = (None, None);
    let shape = Shape {
        kind,
        root: 0,
        unit: 8,
        len,
        counts,
        displacements,
        in_place: true,
        average: false,
    };
    let schedules: Vec<_> =
        (0..topology.size()).map(|rank| compile(&shape, rank, topology, &forced)).collect();
    NETWORKS.map(|network| predict(network, topology, &schedules) as f64 / 1e3)
}

#[test]
fn two_ranks_take_one_latency_and_the_time_of_their_bytes() {
    for (len, round_trips) in [(8, 0.0), (32 * KIB, 0.0), (4 * MIB, 1.5)] {
        let times = times(Kind::Broadcast, len, &Topology::new(0..2), None);
        for (Network { latency, rate, .. }, time) in NETWORKS.into_iter().zip(times) {
            let expected = (latency as f64 * (1.0 + 2.0 * round_trips) + len as f64 / rate) / 1e3;
            assert!((time / expected - 1.0).abs() < 0.01, "{len} bytes take {time} us");
        }
    }
}

#[test]
fn an_allreduce_of_1024_ranks_stays_near_its_latency_and_bandwidth_bounds() {
    println!(
        "| Network | Ranks a host | Bytes | Predicted, us | Latency bound | Bandwidth bound | Over their sum |"
    );
    let mut rows = Vec::new();
    for (each, most) in [(1, 2.2), (8, 2.7)] {
        let topology = Topology::new((0..1024).map(|rank| rank / each));
        let hosts = topology.hosts.len() as f64;
        for len in [8, 8 * KIB, 64 * KIB, MIB, 16 * MIB] {
            for (network, time) in
                NETWORKS.into_iter().zip(times(Kind::Allreduce, len, &topology, None))
            {
                let steps = hosts.log2() * network.latency as f64 / 1e3;
                let bytes = 2.0 * (hosts - 1.0) / hosts * len as f64 / network.rate / 1e3;
                let (name, ratio) = (network.name, time / (steps + bytes));
                let row = format!(
                    "| {name} | {each} | {len} | {time:.0} | {steps:.0} | {bytes:.0} | {ratio:.2} |"
                );
                rows.push((name, row, time >= steps.max(bytes) && ratio <= most));
            }
        }
    }
    rows.sort_by_key(|(name, ..)| *name);
    rows.iter().for_each(|(_, row, _)| println!("{row}"));
    rows.iter().for_each(|(_, row, is_sane)| assert!(is_sane, "{row}"));
}

#[test]
fn the_chosen_algorithm_is_near_the_best_on_8_to_24_hosts() {
    let lens = (0..=11).map(|step| 8 << (2 * step));
    check_choices(&[8, 12, 16, 24], &Vec::from_iter(lens), |_, _| true);
}

#[test]
#[ignore = "takes a gigabyte: .ci/steps/40-collectives runs it"]
fn the_chosen_algorithm_is_near_the_best_on_1024_hosts() {
    // No algorithm with a step for every pair of ranks can beat one that is done within so many.
    let is_rival = |algorithm, best: [f64; 2]| {
        let could_win =
            |(network, best): (Network, f64)| best * 1e3 > 1023.0 * network.latency as f64;
        algorithm != Algorithm::Ring || NETWORKS.into_iter().zip(best).any(could_win)
    };
    check_choices(&[1024], &[8, 2 * KIB, 32 * KIB, MIB, 16 * MIB], is_rival);
}

/// `is_rival` is given an algorithm, and the chosen one's times.
fn check_choices(sizes: &[usize], lens: &[usize], is_rival: impl Fn(Algorithm, [f64; 2]) -> bool) {
    /// The most that the choice may cost over the best.
    const MOST: f64 = 1.6;
    let mut faults = Vec::new();
    for (&size, kind) in sizes.iter().flat_map(|size| Kind::ALL.map(|kind| (size, kind))) {
        let is_whole =
            kind.is_scan() || matches!(kind, Kind::Broadcast | Kind::Reduce | Kind::Allreduce);
        let most = match kind {
            Kind::Barrier => 0,
            _ if is_whole => usize::MAX,
            _ => 64 * MIB / size,
        };
        let lens = std::iter::once(0).chain(lens.iter().copied()).filter(|len| *len <= most);
        let (topology, mut worst) = (Topology::new(0..size), (0.0, String::new()));
        for len in lens.skip(usize::from(most > 0)) {
            let chosen = times(kind, len, &topology, None);
            for &rival in Algorithm::all_for(kind).iter().filter(|rival| is_rival(**rival, chosen))
            {
                let times = times(kind, len, &topology, Some(rival));
                let ratio = (chosen[0] / times[0]).max(chosen[1] / times[1]);
                if ratio > worst.0 {
                    worst = (ratio, format!("{len} bytes by {}", rival.name()));
                }
            }
        }
        let line = format!("{} on {size}: at most {:.2} times {}", kind.name(), worst.0, worst.1);
        println!("{line}");
        faults.extend((worst.0 > MOST).then_some(line));
    }
    assert!(faults.is_empty(), "{faults:#?}");
}
