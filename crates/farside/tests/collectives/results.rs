//! Collectives give the serial result, whatever the ranks, transport and algorithm.

use std::time::Duration;

use farside::{Access, Collective, ErrorKind, Op, Team};
use fastrand::Rng;

use crate::job::{LAYOUTS, Layout, report, team_job};
use crate::reference::{check_all, check_edges};

#[test]
fn every_collective_and_root_equals_the_serial_reference() {
    let job = team_job(|team| check_edges(&team));
    for size in [1, 2, 3, 5, 6, 7, 9] {
        for layout in LAYOUTS.into_iter().take(if size > 3 { 3 } else { 2 }) {
            job.on(layout).run(size);
        }
    }
}

#[test]
fn every_algorithm_can_be_forced() {
    let job = team_job(|team| check_edges(&team));
    for algorithms in [
        "barrier=tree,allreduce=tree,broadcast=tree,reduce=tree,gather=tree,scatter=tree,allgather=bruck,alltoall=bruck",
        "allreduce=ring,broadcast=ring,reduce=ring,reduce_scatter=ring,gather=direct,scatter=direct,allgather=ring,scan=ring,exclusive_scan=ring",
        "barrier=doubling,allreduce=doubling,reduce_scatter=doubling,alltoall=direct",
        "allreduce=halving,broadcast=pipeline,reduce=pipeline,reduce_scatter=halving,scan=doubling,exclusive_scan=doubling",
    ] {
        job.on(Layout::Shm).env("FARSIDE_ALGORITHMS", algorithms).run(5);
    }
}

#[test]
fn ranks_on_a_network_and_in_shared_memory_form_one_team() {
    team_job(|team| [0, 3, 70_001].into_iter().for_each(|count| check_all(&team, count, 1..3)))
        .on(Layout::Mixed)
        .run(4);
}

#[test]
fn results_larger_than_the_caches_are_whole_at_any_alignment() {
    let job = team_job(|team| {
        let (count, me) = (4_300_003, team.rank() as u32);
        let input: Vec<_> = (0..=count).map(|at| at ^ me).collect();
        let mut output = vec![0; input.len() + 2];
        team.allreduce_into(&input[1..], &mut output[3..], Op::Sum).unwrap();
        let sum = |at| (0..team.size() as u32).map(|rank| at ^ rank).sum::<u32>();
        assert!(output[3..].iter().copied().eq((1..=count).map(sum)) && output[..3] == [0; 3]);
        let mut bytes: Vec<_> = (0..4 * count).map(|at| (at % 251 * me) as u8).collect();
        team.broadcast(&mut bytes[5..], 1).unwrap();
        assert!((0..).zip(bytes).skip(5).all(|(at, byte)| byte == (at % 251) as u8));
    });
    job.on(Layout::Shm).run(2);
    job.on(Layout::Shm).run(3);
    job.on(Layout::Tcp).run(2);
}

#[test]
fn a_root_that_runs_ahead_overwrites_nothing_unread() {
    let job = team_job(|team| {
        for count in [1, 500] {
            for value in 0..200u64 {
                if team.rank() == 1 && value % 70 == 0 {
                    std::thread::sleep(Duration::from_millis(20));
                }
                let mut data = vec![if team.rank() == 0 { value } else { 0 }; count];
                team.broadcast(&mut data, 0).unwrap();
                assert_eq!(data, vec![value; count]);
            }
        }
    });
    job.on(Layout::Shm).run(2);
    job.on(Layout::Shm).run(3);
}

#[test]
fn two_ranks_mix_short_and_long_calls_in_any_order_form_and_pace() {
    let job = team_job(|team| {
        let me = team.rank();
        // Both ranks draw the same calls, and each its own forms and delays.
        let (mut shared, mut own) = (Rng::with_seed(7), Rng::with_seed(me as u64));
        let mut started = Vec::new();
        for call in 0..30_000 {
            let (len, root) = match shared.usize(..150) {
                0 => ((64 << 10) * shared.usize(1..5) + [0, 20, 9000][call % 3], shared.usize(..2)),
                _ => ([0, 1, 5, 8, 8, 9, 57, 300, 1100][shared.usize(..9)], shared.usize(..2)),
            };
            let block =
                |rank: usize| (0..len).map(|at| (call * 3 + at % 251 + 100 * rank) as u8).collect();
            let [first, second]: [Vec<u8>; 2] = [block(0), block(1)];
            let both = [&first[..], &second].concat();
            let sum: Vec<_> = first.iter().zip(&second).map(|(a, b)| a.wrapping_add(*b)).collect();
            let at_root = |data: Vec<u8>| if me == root { data } else { Vec::new() };
            let (collective, input, expected) = match shared.usize(..8) {
                0 => (Collective::allreduce(Op::Sum), block(me), sum),
                1 => (Collective::allgather(), block(me), both),
                2 => (Collective::alltoall(), both, block(me).repeat(2)),
                3 => (Collective::reduce(Op::Sum, root), block(me), at_root(sum)),
                4 => (Collective::gather(root), block(me), at_root(both)),
                5 => (Collective::scatter(root), at_root(both), block(me)),
                _ => (Collective::broadcast(root), at_root(block(root)), block(root)),
            };
            if own.usize(..300) == 0 {
                std::thread::sleep(Duration::from_micros(200));
            }
            let mut output = vec![0; expected.len()];
            if own.usize(..4) == 0 {
                started.push((team.start(&collective, input, output), expected, call));
            } else {
                team.run(&collective, &input, &mut output).unwrap();
                assert!(output == expected, "call {call}, {collective:?} of {len} bytes");
            }
        }
        for (pending, expected, call) in started {
            assert!(pending.wait().unwrap().1 == expected, "call {call}");
        }
    });
    job.on(Layout::Shm).run(2);
}

#[test]
fn no_rank_leaves_a_barrier_before_all_have_entered() {
    let job = team_job(|team| {
        let region = team.context().region(8, Access::READ_WRITE).unwrap();
        let first = &team.share(&region).unwrap()[0];
        for late in 0..team.size() {
            if team.rank() == late {
                std::thread::sleep(Duration::from_millis(20));
                first.put(0, &[late as u64 + 1]).unwrap();
                first.flush().unwrap();
            }
            team.barrier().unwrap();
            let mut seen = [0u64];
            first.get(0, &mut seen).unwrap();
            assert_eq!(seen, [late as u64 + 1]);
            team.barrier().unwrap();
        }
    });
    LAYOUTS.into_iter().for_each(|layout| drop(job.on(layout).run(5)));
}

#[test]
fn sub_teams_are_ordered_by_key_and_run_side_by_side() {
    let job = team_job(|team| {
        let half = team.split(team.rank() as u32 % 2, -(team.rank() as i64)).unwrap();
        let mut members = vec![0; half.size()];
        let meanwhile = team.start_in_place(&Collective::allreduce(Op::Sum), vec![1u32; 100_000]);
        half.allgather(&[team.rank()], &mut members).unwrap();
        assert_eq!(members, if team.rank() % 2 == 0 { vec![4, 2, 0] } else { vec![3, 1] });
        assert!(meanwhile.wait().unwrap().iter().all(|sum| *sum == 5));
        drop(team);
        check_all(&half, 3, 0..half.size());
        let alone = half.split(half.rank() as u32, 0).unwrap();
        check_all(&alone, 3, 0..1);

        let (next, previous) =
            ((half.rank() + 1) % half.size(), (half.rank() + half.size() - 1) % half.size());
        let mut heard = [0];
        half.endpoint(next).unwrap().send(7, &[members[half.rank()]]).unwrap();
        half.endpoint(previous).unwrap().recv(7, &mut heard).unwrap();
        assert_eq!(heard, [members[previous]]);
        half.barrier().unwrap();
    });
    LAYOUTS.into_iter().for_each(|layout| drop(job.on(layout).run(5)));
}

#[test]
fn bad_arguments_fail_one_call_and_leave_the_team_whole() {
    let job = team_job(|team: Team| {
        let refused = |outcome: farside::Result<()>, words: &str| {
            let error = outcome.unwrap_err();
            assert!(
                error.kind() == ErrorKind::InvalidInput && error.to_string().contains(words),
                "{error}"
            );
        };
        if team.rank() == 1 {
            refused(team.broadcast(&mut [0u8], 2), "the root is 2");
            refused(team.allreduce_into(&[0u8; 3], &mut [0; 2], Op::Sum), "has 2 elements");
            refused(team.allreduce(&mut [0f32], Op::BitOr), "not f32");
            refused(team.alltoall(&[0u8; 3], &mut [0; 3]), "equal blocks");
            refused(team.allgather(&[0u8], &mut []), "must have 2");
            refused(team.run(&Collective::allgatherv(&[1]), &[0u8], &mut [0]), "1 counts");
            refused(
                team.run(&Collective::gatherv(&[usize::MAX, 1], 0), &[0u8], &mut []),
                "more than any memory",
            );
            refused(
                team.run(&Collective::alltoallv(&[0, 1], &[1, 0]), &[0u8], &mut [0]),
                "sends itself",
            );
            refused(team.broadcast(&mut [[0u8; 0]], 0), "no bytes");
            refused(team.endpoint(2).map(drop), "no rank 2");
            let odd = Collective::allreduce(Op::Sum).elements(farside::ElementType::F32);
            let failed = team.start_in_place(&odd, vec![7; 5]).wait().unwrap_err();
            assert_eq!(failed.buffer, [7; 5]);
            refused(Err(failed.error), "4-byte elements");
        }
        check_all(&team, 2, 0..2);
    });
    job.run(2);
}

#[test]
fn barrier_and_allreduce_across_16_hosts_take_4_connections_a_rank() {
    let job = team_job(|team| {
        team.barrier().unwrap();
        for count in [1, 300_000] {
            team.allreduce(&mut vec![1u32; count], Op::Sum).unwrap();
        }
        let files = std::fs::read_dir("/proc/self/fd").unwrap();
        let names = files.filter_map(|file| std::fs::read_link(file.ok()?.path()).ok());
        report(names.filter(|name| name.to_string_lossy().starts_with("socket:")).count());
        team.barrier().unwrap();
    });
    for reports in job.on(Layout::Tcp).run(16) {
        // One is the listener, and two calls that crossed may both be open still.
        assert!((5..=7).contains(&reports[0].parse::<usize>().unwrap()), "{reports:?} sockets");
    }
}

#[test]
fn a_rank_sends_to_itself_through_its_worker() {
    let team = Team::from_exchange(&crate::joining::context(), 0, 1, |own| Ok(vec![own.to_vec()]));
    let (team, mut heard) = (team.unwrap(), [0u8; 2]);
    team.endpoint(0).unwrap().send(3, "me").unwrap();
    team.worker().recv(3, &mut heard).unwrap();
    assert_eq!(&heard, b"me");
}

#[test]
fn sixty_four_ranks_pass_a_barrier_in_16_mib_each() {
    let job = team_job(|team| {
        team.barrier().unwrap();
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        report(status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap());
        for count in [1, 100_003] {
            let mut data = vec![team.rank() as u32; count];
            team.allreduce(&mut data, Op::Sum).unwrap();
            assert!(data.iter().all(|sum| *sum == 63 * 32));
        }
    });
    for reports in job.run(64) {
        assert!(
            reports[0].parse::<usize>().unwrap() <= 16 << 10,
            "{} KiB are resident",
            reports[0]
        );
    }
}
