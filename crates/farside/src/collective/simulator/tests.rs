//! Every schedule against a serial reference and against its algorithm's known cost.

use super::{Rank, UNIT, run};
use crate::collective::algorithm::compile;
use crate::collective::recycle;
use crate::collective::schedule::{Area, Step};
use crate::collective::shape::Shape;
use crate::collective::topology::Topology;
use crate::collective::tuning::{IN_FLIGHT, MOST_MEMBERS};
use crate::config::algorithms::{Algorithm, Forced, Kind};

#[derive(Clone, Copy, Debug)]
struct Case {
    kind: Kind,
    algorithm: Option<Algorithm>,
    count: usize,
    root: usize,
    varied: bool,
    in_place: bool,
}

impl Case {
    fn new(kind: Kind, algorithm: Option<Algorithm>, count: usize) -> Self {
        let count = if kind == Kind::Barrier { 0 } else { count };
        Self { kind, algorithm, count, root: 0, varied: false, in_place: false }
    }

    /// The elements in the block that `from` has for `to`.
    fn block(&self, from: usize, to: usize) -> usize {
        match (self.varied, self.kind) {
            (false, _) => self.count,
            (true, Kind::Alltoall) => self.count * ((from + 2 * to) % 3),
            (true, Kind::Scatter) => self.count * (to % 3),
            (true, _) => self.count * (from % 3),
        }
    }

    fn shape(&self, rank: usize, size: usize) -> Shape {
        let each = |count: &dyn Fn(usize) -> usize| (0..size).map(count).collect::<Vec<_>>();
        let counts = self.varied.then(|| match self.kind {
            Kind::Alltoall => recycle::counts(
                &each(&|to| self.block(rank, to)),
                Some(&each(&|from| self.block(from, rank))),
            ),
            _ => recycle::counts(&each(&|rank| self.block(rank, rank)), None),
        });
        Shape {
            kind: self.kind,
            root: self.root,
            unit: UNIT,
            len: self.count * UNIT,
            counts,
            displacements: None,
            in_place: self.in_place,
            average: false,
        }
    }

    fn data(&self, from: usize, to: usize) -> impl Iterator<Item = u32> + use<> {
        let seed = (from as u32).wrapping_mul(0x9e37_79b1) ^ (to as u32).wrapping_mul(0x85eb_ca6b);
        (0..self.block(from, to) as u32)
            .map(move |at| (seed ^ at).wrapping_mul(0xc2b2_ae35).rotate_left(13))
    }

    fn input(&self, rank: usize, size: usize) -> Vec<u32> {
        match self.kind {
            Kind::Scatter | Kind::Broadcast if rank != self.root => Vec::new(),
            Kind::Scatter | Kind::ReduceScatter | Kind::Alltoall => {
                (0..size).flat_map(|to| self.data(rank, to)).collect()
            }
            _ => self.data(rank, 0).collect(),
        }
    }

    fn expected(&self, rank: usize, size: usize) -> Vec<u32> {
        let sum_of = |ranks: usize, to| {
            (0..ranks).fold(vec![0; self.count], |sums: Vec<u32>, from| {
                self.data(from, to).zip(sums).map(|(a, b)| a.wrapping_add(b)).collect()
            })
        };
        let sum = |to| sum_of(size, to);
        match self.kind {
            Kind::ExclusiveScan if rank == 0 => Vec::new(),
            Kind::ExclusiveScan => sum_of(rank, 0),
            Kind::Scan => sum_of(rank + 1, 0),
            Kind::Reduce | Kind::Gather if rank != self.root => Vec::new(),
            Kind::Barrier | Kind::Reduce | Kind::Allreduce => sum(0),
            Kind::ReduceScatter => sum(rank),
            Kind::Broadcast => self.data(self.root, 0).collect(),
            Kind::Scatter => self.data(self.root, rank).collect(),
            Kind::Gather | Kind::Allgather => {
                (0..size).flat_map(|from| self.data(from, 0)).collect()
            }
            Kind::Alltoall => (0..size).flat_map(|from| self.data(from, rank)).collect(),
        }
    }

    fn check(&self, topology: &Topology) -> Vec<Rank> {
        let size = topology.size();
        let forced =
            self.algorithm.map(|algorithm| format!("{}={}", self.kind.name(), algorithm.name()));
        let forced: Forced = forced.unwrap_or_default().parse().unwrap();
        let ranks = (0..size).map(|rank| {
            let shape = self.shape(rank, size);
            let (input, output) = shape.extents(rank, size);
            let mut buffers = (self.input(rank, size), vec![0xbad; output.len / UNIT]);
            if self.in_place {
                buffers.1.resize(input.len.max(output.len) / UNIT, 0xbad);
                buffers.1[input.offset / UNIT..][..buffers.0.len()].copy_from_slice(&buffers.0);
                buffers.0.clear();
            }
            Rank::new(compile(&shape, rank, topology, &forced), buffers.0, buffers.1)
        });
        let ranks = run(topology, ranks.collect(), (self.count + size) as u64);
        for (index, rank) in ranks.iter().enumerate() {
            let (_, output) = self.shape(index, size).extents(index, size);
            let result = &rank.output[output.offset / UNIT..][..output.len / UNIT];
            assert!(
                result == self.expected(index, size),
                "rank {index} is wrong: {self:?} on {:?}",
                topology.hosts
            );
            assert!(
                self.in_place || rank.input == self.input(index, size),
                "{self:?} changed its input"
            );
        }
        ranks
    }
}

fn algorithms(kind: Kind) -> impl Iterator<Item = Option<Algorithm>> {
    Algorithm::all_for(kind).iter().copied().map(Some).chain([None])
}

/// Each form of `case`: in place or not, with equal or varied counts.
fn forms(case: Case) -> impl Iterator<Item = Case> {
    let varies =
        matches!(case.kind, Kind::Gather | Kind::Scatter | Kind::Allgather | Kind::Alltoall);
    let forms = [(false, false), (false, true), (true, false), (true, true)];
    let forms = forms.into_iter().filter(move |(varied, _)| varies || !varied);
    forms.map(move |(varied, in_place)| Case { varied, in_place, ..case })
}

/// One host; a host each; hosts of three; ranks dealt in turn to two hosts.
fn placements(size: usize) -> [Topology; 4] {
    let labels: [fn(usize) -> usize; 4] = [|_| 0, |rank| rank, |rank| rank / 3, |rank| rank % 2];
    labels.map(|label| Topology::new((0..size).map(label)))
}

#[test]
fn every_algorithm_root_and_placement_equals_the_serial_reference() {
    for size in [1, 2, 3, 4, 5, 6, 7, 9] {
        for (kind, topology) in
            Kind::ALL.into_iter().flat_map(|kind| placements(size).map(|each| (kind, each)))
        {
            for algorithm in
                algorithms(kind).filter(|forced| forced.is_none() || topology.hosts.len() == 1)
            {
                for root in 0..if kind.has_root() { size } else { 1 } {
                    for count in [0, 1, size - 1, size + 1, 211] {
                        for case in forms(Case { root, ..Case::new(kind, algorithm, count) }) {
                            case.check(&topology);
                        }
                    }
                }
            }
        }
    }
}

#[test]
fn long_data_is_pipelined_through_reused_slots_and_staging() {
    for (size, kind) in [2, 3, 5].into_iter().flat_map(|size| Kind::ALL.map(|kind| (size, kind))) {
        let whole =
            matches!(kind, Kind::Broadcast | Kind::Reduce | Kind::Allreduce) || kind.is_scan();
        let count = if whole { 400_009 } else { 100_003 };
        let root = if kind.has_root() { size - 1 } else { 0 };
        let [one_host, _, mixed, _] = placements(size);
        for algorithm in algorithms(kind) {
            let case = Case { root, ..Case::new(kind, algorithm, count) };
            case.check(&one_host);
            Case { in_place: true, ..case }.check(if size > 3 { &mixed } else { &one_host });
        }
    }
}

#[test]
fn pipelines_and_rings_of_many_pieces_are_right_and_send_the_data_once() {
    for size in [2, 3, 4, 7, 8, 13] {
        let apart = Topology::new(0..size);
        for (kind, in_place) in
            [(Kind::Broadcast, true), (Kind::Reduce, false), (Kind::Reduce, true)]
        {
            let case = Case::new(kind, Some(Algorithm::Pipeline), 150_001);
            let ranks = Case { root: size / 2, in_place, ..case }.check(&apart);
            // One tree may have a piece more than the other.
            assert!(ranks.iter().all(|rank| rank.bytes_sent <= 150_001 * UNIT * 5 / 4));
        }
    }
    for in_place in [false, true] {
        let case = Case::new(Kind::ReduceScatter, Some(Algorithm::Ring), 270_001);
        Case { in_place, ..case }.check(&Topology::new(0..5));
    }
}

#[test]
fn longer_data_repeats_steps_and_adds_none() {
    let (size, one_host) = (16, Topology::new([0; 16].into_iter()));
    for kind in Kind::ALL.into_iter().filter(|kind| *kind != Kind::Barrier) {
        let count = match kind {
            Kind::Scatter | Kind::ReduceScatter | Kind::Alltoall => 36_007,
            _ => 560_007,
        };
        let case =
            Case { root: if kind.has_root() { 3 } else { 0 }, ..Case::new(kind, None, count) };
        // An allgather's output would be a gigabyte. Its steps are a gather's.
        if kind != Kind::Allgather {
            let ranks = Case { in_place: kind != Kind::Gather, ..case }.check(&one_host);
            assert!(ranks[3].schedule.steps.iter().any(|step| matches!(step, Step::Repeat { .. })));
        }
        let shape = Case { count: count << 10, ..case }.shape(3, size);
        let steps = compile(&shape, 3, &one_host, &Forced::default()).steps.len();
        assert!(steps < 3000, "{kind:?} has {steps} steps");
    }
}

#[test]
fn an_alltoall_sends_no_message_within_a_host() {
    for topology in placements(7) {
        for case in forms(Case::new(Kind::Alltoall, None, 9001)) {
            for (index, rank) in case.check(&topology).iter().enumerate() {
                let neighbours = topology.neighbours(index);
                assert!(!rank.schedule.peers.iter().any(|peer| neighbours.contains(peer)));
            }
        }
    }
}

#[test]
fn a_16_mib_allreduce_between_hosts_copies_nothing_and_sends_at_least_1_mib_at_a_time() {
    for (size, in_place) in (2..=16).flat_map(|size| [(size, false), (size, true)]) {
        let case = Case { in_place, ..Case::new(Kind::Allreduce, None, (16 << 20) / UNIT) };
        for rank in 0..size {
            let shape = case.shape(rank, size);
            for step in compile(&shape, rank, &Topology::new(0..size), &Forced::default()).steps {
                match step {
                    Step::Send { from, .. } => {
                        assert!(from.len >= 1 << 20 && from.area != Area::Scratch)
                    }
                    Step::Recv { to, .. } => assert!(to.len >= 1 << 20),
                    _ => assert!(!matches!(step, Step::Copy { .. }), "{step:?} on {size}"),
                }
            }
        }
    }
}

/// Whether the schedules have a step for every pair of ranks.
fn is_quadratic(kind: Kind, algorithm: Algorithm) -> bool {
    algorithm == Algorithm::Ring || kind == Kind::Alltoall
}

#[test]
fn up_to_1024_ranks_stay_within_each_algorithms_steps_and_bytes() {
    check_costs(&[33, 100], |_, _| true);
    check_costs(&[1024], |kind, algorithm| !is_quadratic(kind, algorithm));
}

#[test]
#[ignore = "takes a gigabyte: .ci/steps/40-collectives runs it"]
fn rings_alltoalls_and_full_segments_hold_on_1024_ranks() {
    check_costs(&[1024], is_quadratic);
    let segments = Topology::new((0..1024).map(|rank| rank / MOST_MEMBERS));
    for kind in Kind::ALL {
        Case::new(kind, None, 1).check(&segments);
    }
}

fn check_costs(sizes: &[usize], wanted: impl Fn(Kind, Algorithm) -> bool) {
    use Algorithm::*;
    for &size in sizes {
        let apart = Topology::new(0..size);
        let (log, odd) =
            (size.next_power_of_two().ilog2() as usize, usize::from(!size.is_power_of_two()));
        for kind in Kind::ALL {
            for &algorithm in Algorithm::all_for(kind).iter().filter(|each| wanted(kind, **each)) {
                let whole = matches!(kind, Kind::Broadcast | Kind::Reduce | Kind::Allreduce);
                let count = match algorithm {
                    Ring if whole => size,
                    Halving if whole => 1 << size.ilog2(),
                    _ => 1,
                };
                // The longest chain of messages, and the most that a rank sends, in units of `count`.
                let (steps, sent) = match (kind, algorithm) {
                    (Kind::ReduceScatter, Doubling) => (log + odd, log * size),
                    (Kind::ExclusiveScan, Doubling) => (log + 1, log + 1),
                    (Kind::ReduceScatter, Halving) => (2 * log, (3 + odd) * size),
                    (_, Pipeline) => (log, 2),
                    (_, Doubling) => (log + odd, log),
                    (_, Halving) => (2 * log, 2 + odd),
                    (Kind::Barrier | Kind::Allreduce, Tree) => (2 * log, log + 1),
                    (Kind::Broadcast, Tree) => (log, log),
                    (Kind::Reduce, Tree) => (log, 1),
                    (Kind::Allreduce, Ring) => (2 * (size - 1), 2),
                    (Kind::Broadcast | Kind::Reduce, Ring) => (size - 1 + log, 2),
                    (_, Tree) | (Kind::Allgather, Bruck) => (log, size - 1),
                    (_, Bruck) => (log, log * size / 2),
                    (_, Ring) => (size - 1, size - 1),
                    (_, Direct) => (size.div_ceil(IN_FLIGHT), size - 1),
                };

                for rank in Case::new(kind, Some(algorithm), count).check(&apart) {
                    let case = format!("{kind:?} by {algorithm:?} on {size}");
                    assert!(rank.depth <= steps, "{case} takes {} steps", rank.depth);
                    assert!(
                        rank.bytes_sent <= sent * count * UNIT,
                        "{case} sends {}",
                        rank.bytes_sent
                    );
                }
            }
        }
    }
}

#[test]
fn barrier_and_allreduce_connect_a_leader_to_log_n_others_and_the_rest_to_none() {
    let topology = Topology::new((0..1000).map(|rank| rank / 8));
    for (kind, count) in [(Kind::Barrier, 0), (Kind::Allreduce, 1), (Kind::Allreduce, 1 << 18)] {
        for rank in 0..topology.size() {
            let shape = Case::new(kind, None, count).shape(rank, topology.size());
            let peers = compile(&shape, rank, &topology, &Forced::default()).peers.len();
            assert!(peers <= if rank % 8 == 0 { 7 } else { 0 }, "rank {rank} has {peers} peers");
        }
    }
}

#[test]
fn short_calls_send_messages_only_between_leaders_however_ranks_are_placed() {
    let uneven = Topology::new((0..100usize).map(|rank| (rank * rank / 7) % 13));
    let grouped = Topology::new((0..1000).map(|rank| rank / 8));
    for topology in [uneven, grouped, Topology::new((0..64).map(|rank| rank % 16))] {
        for kind in Kind::ALL.into_iter().filter(|kind| !kind.is_scan()) {
            let root = if kind.has_root() { 37 } else { 0 };
            let leader = |rank: usize| match topology.neighbours(rank) {
                ranks if ranks.contains(&root) => root,
                ranks => ranks[0],
            };
            // Only its two ends know the size of an alltoallv block.
            let forms = forms(Case { root, ..Case::new(kind, None, 1) })
                .filter(|case| !(case.varied && kind == Kind::Alltoall))
                .take(if topology.size() > 100 { 1 } else { 4 });
            for case in forms {
                for (index, rank) in case.check(&topology).iter().enumerate() {
                    let peers = &rank.schedule.peers;
                    assert_eq!(peers.is_empty(), index != leader(index), "{case:?}: {peers:?}");
                }
            }
        }
    }
}
