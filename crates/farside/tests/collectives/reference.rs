//! Checks every collective of a team against what one process would compute.

use farside::{Collective, Op::Sum, Team};

/// The block that rank `from` has for rank `to`.
fn block(from: usize, to: usize, count: usize) -> Vec<u32> {
    let seed = (from * 1009 + to * 31 + count) as u32;
    (0..count as u32).map(|at| (seed ^ at << 7).wrapping_mul(0x9e37_79b1)).collect()
}

struct Checker<'a> {
    team: &'a Team,
    calls: usize,
}

impl Checker<'_> {
    /// Runs `collective` apart and in place. `offsets` are those of input and output in the one buffer.
    /// Ranks take turns at the blocking, started and planned forms, so that forms meet each other.
    fn check(
        &mut self,
        collective: Collective<u32>,
        input: &[u32],
        expected: &[u32],
        offsets: (usize, usize),
    ) {
        let team = self.team;
        self.calls += 1;
        let form = (self.calls + team.rank() * (self.calls / 4 % 2)) % 4;
        let mut output = vec![0xbad; expected.len()];
        let mut data = vec![0xbad; input.len().max(expected.len())];
        data[offsets.0..][..input.len()].copy_from_slice(input);
        match form {
            0 => {
                let apart = team.start(&collective, input.to_vec(), output);
                data = team.start_in_place(&collective, data).wait().unwrap();
                output = apart.wait().unwrap().1;
            }
            1 => {
                let mut plan = team.plan(&collective, input.to_vec(), output).unwrap();
                plan.start().unwrap();
                team.run_in_place(&collective, &mut data).unwrap();
                plan.wait().unwrap();
                output = plan.into_buffers().1;
            }
            _ => {
                team.run(&collective, input, &mut output).unwrap();
                team.run_in_place(&collective, &mut data).unwrap();
            }
        }
        let case =
            || format!("{collective:?} of {} elements on {team:?} in form {form}", input.len());
        assert!(output == expected, "wrong: {}", case());
        assert!(data[offsets.1..][..expected.len()] == *expected, "wrong in place: {}", case());
    }
}

/// Runs each collective with blocks of `count` elements, from each of `roots`.
pub fn check_all(team: &Team, count: usize, roots: impl Iterator<Item = usize>) {
    let (me, size) = (team.rank(), team.size());
    let mut checker = Checker { team, calls: count };
    let each = |part: &dyn Fn(usize) -> Vec<u32>| (0..size).flat_map(part).collect::<Vec<_>>();
    let sum_of = |ranks: usize, to| {
        let add = |sums: Vec<u32>, from| {
            block(from, to, count).iter().zip(sums).map(|(a, b)| a.wrapping_add(b)).collect()
        };
        (0..ranks).fold(vec![0; count], add)
    };
    let sum = |to| sum_of(size, to);
    let (own, all) = (block(me, 0, count), each(&|from| block(from, 0, count)));
    let outgoing = each(&|to| block(me, to, count));
    let counts: Vec<_> = (0..size).map(|rank| (rank + count) % 3 * count / 2).collect();
    let (own_v, all_v) = (block(me, 0, counts[me]), each(&|from| block(from, 0, counts[from])));
    let (at, at_v) = (me * count, counts[..me].iter().sum());

    team.barrier().unwrap();
    checker.check(Collective::allreduce(Sum), &own, &sum(0), (0, 0));
    checker.check(Collective::reduce_scatter(Sum), &outgoing, &sum(me), (0, at));
    checker.check(Collective::scan(Sum), &own, &sum_of(me + 1, 0), (0, 0));
    let before = if me == 0 { Vec::new() } else { sum_of(me, 0) };
    checker.check(Collective::exclusive_scan(Sum), &own, &before, (0, 0));
    checker.check(Collective::allgather(), &own, &all, (at, 0));
    checker.check(Collective::allgatherv(&counts), &own_v, &all_v, (at_v, 0));
    checker.check(Collective::alltoall(), &outgoing, &each(&|from| block(from, me, count)), (0, 0));

    // Rank 1 sends and receives nothing at all.
    let between =
        |from, to| if from == 1 || to == 1 { 0 } else { (from + 2 * to + 1) % 3 * count / 2 };
    let (sent, received): (Vec<_>, Vec<_>) =
        (0..size).map(|rank| (between(me, rank), between(rank, me))).unzip();
    let (outgoing, incoming) =
        (each(&|to| block(me, to, sent[to])), each(&|from| block(from, me, received[from])));
    checker.check(Collective::alltoallv(&sent, &received), &outgoing, &incoming, (0, 0));

    for root in roots {
        let rooted = |data: &[u32]| if me == root { data.to_vec() } else { Vec::new() };
        let (at, at_v) = if me == root { (at, at_v) } else { (0, 0) };
        checker.check(Collective::broadcast(root), &rooted(&own), &block(root, 0, count), (0, 0));
        checker.check(Collective::reduce(Sum, root), &own, &rooted(&sum(0)), (0, 0));
        checker.check(Collective::gather(root), &own, &rooted(&all), (at, 0));
        checker.check(Collective::gatherv(&counts, root), &own_v, &rooted(&all_v), (at_v, 0));
        checker.check(Collective::scatter(root), &rooted(&all), &own, (0, at));
        checker.check(Collective::scatterv(&counts, root), &rooted(&all_v), &own_v, (0, at_v));
    }
}

/// Every root with small counts, and one with a prime count that takes several fragments.
pub fn check_edges(team: &Team) {
    let size = team.size();
    for count in [0, 1, size - 1, size + 1] {
        check_all(team, count, 0..size);
    }
    check_all(team, 1021, size / 2..=size / 2);
    check_all(team, 70_001, size - 1..size);
}
