//! A rank that ends its program right after a call still delivers what that sent.

use std::time::Duration;

use rustix::process::Signal;

use crate::job::{Layout, hold, report, team_job};

#[test]
fn a_last_broadcast_reaches_a_rank_that_is_paused() {
    let job = team_job(|team| {
        let expected: Vec<u32> = (0..60_000).collect();
        let mut values = if team.rank() == 0 { expected.clone() } else { vec![0; expected.len()] };
        team.barrier().unwrap();
        report("ready");
        hold();
        team.broadcast(&mut values, 0).unwrap();
        assert!(values == expected);
    });
    let mut ranks = job.on(Layout::Tcp).start(2, 0..2);
    ranks.0.iter().for_each(|rank| assert_eq!(rank.next_report(), "ready"));
    ranks.0[1].signal(Signal::STOP);
    ranks.0[0].release();
    std::thread::sleep(Duration::from_millis(3500));
    assert!(!ranks.0[0].has_ended(), "the root left before its data had arrived");
    ranks.0[1].signal(Signal::CONT);
    ranks.0[1].release();
    ranks.finish();
}
