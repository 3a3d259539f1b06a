//! Ranks that make different calls learn what differed, and ranks that do not are left alone.

use std::time::Duration;

use farside::{Collective, ErrorKind, Op, Result, Team};

use crate::job::{LAYOUTS, Layout, hold, report, team_job};

/// A call in which the odd rank differs from the rest, and words that the error must have.
type Disagreement = (fn(&Team, bool) -> Result<()>, [&'static str; 2]);

const DISAGREEMENTS: [Disagreement; 12] = [
    (
        |team, odd| if odd { team.barrier() } else { team.allreduce(&mut [0u8], Op::Sum) },
        ["operation", "barrier"],
    ),
    (
        |team, odd| team.allreduce(&mut vec![0u32; 5 + usize::from(odd)], Op::Sum),
        ["count", " 6 on rank 2"],
    ),
    (
        |team, odd| team.allreduce(&mut vec![0u32; if odd { 0 } else { 1 << 18 }], Op::Sum),
        ["count", "262144"],
    ),
    (
        |team, odd| team.allreduce(&mut [0u8], if odd { Op::Min } else { Op::Sum }),
        ["operator", "Min on rank 2"],
    ),
    (
        |team, odd| {
            if odd { team.broadcast(&mut [0f32], 0) } else { team.broadcast(&mut [0i32], 0) }
        },
        ["type", "f32 on rank 2"],
    ),
    (|team, odd| team.broadcast(&mut [0u8], if odd { 2 } else { 0 }), ["root", "2 on rank 2"]),
    (|team, odd| team.broadcast(&mut [0u8], if odd { 0 } else { 2 }), ["root", "0 on rank 2"]),
    (
        |team, odd| {
            let counts = if odd { [1, 3, 1, 1] } else { [1, 1, 3, 1] };
            team.run_in_place(&Collective::allgatherv(&counts), &mut [0u8; 6])
        },
        ["(allgatherv): the count for rank 1 is", " 3 on rank 2"],
    ),
    (
        |team, odd| {
            // The odd rank only sends, and has given later lists by the time that the root waits.
            (0..3).try_for_each(|call| {
                let counts = [1, 1, 1, if odd && call == 0 { 9 } else { call }];
                let mut all = vec![0u8; counts.iter().sum()];
                team.run(&Collective::gatherv(&counts, 0), &vec![0; counts[team.rank()]], &mut all)
            })
        },
        ["(gatherv): the count for rank 3 is", " 9 on rank 2"],
    ),
    (
        // A split begins with just such an allgather.
        |team, odd| match odd {
            true => team.split(0, 0).map(drop),
            false => team.allgather(&[[0i64; 3]], &mut [[0; 3]; 4]),
        },
        ["the operation is", "split on rank 2"],
    ),
    (
        |team, odd| {
            let sent = [if odd { 0 } else { 1 }, 1, 1, 1];
            team.run(
                &Collective::alltoallv(&sent, &[1; 4]),
                &vec![0u8; sent.iter().sum()],
                &mut [0; 4],
            )
        },
        ["rank 2 sends 0", "rank 0 expects 1"],
    ),
    (
        |team, odd| {
            let sent = [1, 1, 1, if odd { 2 << 20 } else { 1 }];
            team.run(
                &Collective::alltoallv(&sent, &[1; 4]),
                &vec![0u8; sent.iter().sum()],
                &mut [0; 4],
            )
        },
        ["rank 2 sends more than 1", "rank 3 expects 1"],
    ),
];

#[test]
fn ranks_that_disagree_all_learn_what_differed() {
    let job = team_job(|whole| {
        // Each case has a team and a thread of its own, since each stalls for a second.
        let teams = DISAGREEMENTS.map(|_| whole.split(0, 0).unwrap());
        std::thread::scope(|scope| {
            for (team, (call, words)) in teams.iter().zip(DISAGREEMENTS) {
                scope.spawn(move || {
                    // A rank that only sends learns at its next call.
                    let error =
                        call(team, team.rank() == 2).and_then(|()| team.barrier()).unwrap_err();
                    assert_eq!(error.kind(), ErrorKind::Mismatch, "{error}");
                    assert!(
                        words.iter().all(|words| error.to_string().contains(words)),
                        "{words:?}: {error}"
                    );
                });
            }
        });
        whole.barrier().unwrap();
    });
    for ranks in LAYOUTS.map(|layout| job.on(layout).start(4, 0..4)) {
        ranks.finish();
    }
}

#[test]
fn ranks_that_disagree_and_only_send_learn_of_it_without_another_call() {
    let job = team_job(|whole| {
        let teams = [(); 3].map(|()| whole.split(0, 0).unwrap());
        let (me, other) = (whole.rank(), 1 - whole.rank());
        // Rank 1 asks before rank 0 has made the calls.
        std::thread::sleep(Duration::from_millis(if me == 0 { 2500 } else { 0 }));
        teams[0].broadcast(&mut [me], me).unwrap();
        teams[1].reduce(&mut [1u8; 100], Op::Sum, other).unwrap();
        teams[2].broadcast(&mut [me], 1).unwrap();
        teams[..2].iter().for_each(|team| assert_roots_differ(|| team.check()));
        teams[2].barrier().unwrap();
    });
    for ranks in [Layout::Shm, Layout::Tcp].map(|layout| job.on(layout).start(2, 0..2)) {
        ranks.finish();
    }
}

#[test]
fn two_ranks_learn_of_a_disagreement_between_short_and_long_broadcasts() {
    // Each rank's length and root, and what differs.
    const CASES: [([(usize, usize); 2], &str); 5] = [
        ([(100, 0), (1 << 20, 0)], "the count is"),
        ([(1 << 20, 0), (100, 0)], "the count is"),
        ([(32 << 10, 0), ((32 << 10) - 1, 0)], "the count is"),
        ([(1 << 20, 0), (1 << 20, 1)], "the root is"),
        ([(1 << 20, 1), (1 << 20, 0)], "the root is"),
    ];
    let job = team_job(|whole| {
        let teams = CASES.map(|_| whole.split(0, 0).unwrap());
        std::thread::scope(|scope| {
            for (team, (calls, words)) in teams.iter().zip(CASES) {
                let (len, root) = calls[team.rank()];
                scope.spawn(move || {
                    let outcome = team.broadcast(&mut vec![0u8; len], root);
                    assert!(outcome.is_err() || team.rank() == root);
                    let error = outcome.and_then(|()| team.barrier()).unwrap_err();
                    assert_eq!(error.kind(), ErrorKind::Mismatch, "{error}");
                    assert!(error.to_string().contains(words), "{words}: {error}");
                });
            }
        });
        whole.barrier().unwrap();
    });
    job.on(Layout::Shm).run(2);
}

/// Repeats `call` until it fails.
fn assert_roots_differ(mut call: impl FnMut() -> Result<()>) {
    let error = loop {
        match call() {
            Ok(()) => std::thread::sleep(Duration::from_millis(20)),
            Err(error) => break error,
        }
    };
    assert!(error.kind() == ErrorKind::Mismatch, "{error}");
    assert!(error.to_string().contains("the root is"), "{error}");
}

#[test]
fn ranks_that_only_send_learn_of_a_disagreement_while_they_keep_calling() {
    team_job(|team| assert_roots_differ(|| team.broadcast(&mut [0u8], team.rank()))).run(2);
}

#[test]
fn a_rank_that_lags_learns_of_a_disagreement_with_one_that_rests_or_has_left() {
    let job = team_job(|whole| {
        let me = whole.rank();
        let mut teams: Vec<_> = (0..2).map(|_| whole.split(0, 0).unwrap()).collect();
        teams.iter().for_each(|team| team.broadcast(&mut [me], 0).unwrap());
        // Rank 1 compares its first call while rank 0 has made two.
        std::thread::sleep(Duration::from_millis(2500) * me as u32);
        teams.iter().for_each(|team| team.broadcast(&mut [me], me).unwrap());
        if me == 0 {
            teams[1].broadcast(&mut [me], me).unwrap();
            teams.pop();
        }
        teams.iter().for_each(|team| assert_roots_differ(|| team.check()));
        whole.barrier().unwrap();
    });
    job.run(2);
}

#[test]
fn a_rank_that_rests_still_gets_a_broadcast_whose_root_has_forgotten_the_team() {
    let job = team_job(|whole| {
        let me = whole.rank();
        whole.endpoint((me + 1) % 3).unwrap();
        let team = whole.split(0, 0).unwrap();
        team.broadcast(&mut [me], 0).unwrap();
        if me != 1 {
            team.broadcast(&mut [7], 0).unwrap();
            std::thread::sleep(Duration::from_millis(50) * me as u32);
        }
        let kept = (me == 1).then_some(team);
        (0..70).for_each(|_| drop(whole.split(0, 0).unwrap()));
        if let Some(team) = kept {
            std::thread::sleep(Duration::from_millis(2500));
            let mut data = [0];
            team.broadcast(&mut data, 0).unwrap();
            assert_eq!(data, [7]);
        }
        whole.barrier().unwrap();
    });
    job.on(Layout::Shm).run(3);
}

#[test]
fn a_sender_that_disagrees_and_runs_far_ahead_hangs_nobody() {
    let job = team_job(|team| {
        if team.rank() == 0 {
            _ = (0..300).try_for_each(|_| team.broadcast(&mut [0u8], 0));
            hold();
        } else {
            report(format_args!("{:?}", team.broadcast(&mut [0u16], 0).unwrap_err().kind()));
        }
    });
    for ranks in [Layout::Shm, Layout::Tcp]
        .map(|layout| job.on(layout).env("FARSIDE_PEER_TIMEOUT", "2s").start(2, 0..2))
    {
        assert_eq!(ranks.0[1].next_report(), "Mismatch");
        ranks.finish();
    }
}
