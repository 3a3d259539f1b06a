//! How ranks find each other, and who is kept out.

use std::io::Write;
use std::net::TcpStream;
use std::sync::{Barrier, Mutex};
use std::time::Duration;

use farside::{Access, Config, Context, ErrorKind, Key, Op, Team};

use crate::job::{Job, Layout, Process, Ranks, free_address, job, report, team_job, variable};
use crate::reference::check_all;

pub fn join_and_report() {
    match Team::from_env().and_then(|team| team.barrier()) {
        Ok(()) => report("joined"),
        Err(error) => report(format_args!("{error:?}")),
    }
}

fn reports(ranks: Ranks) -> Vec<String> {
    ranks.finish().concat()
}

pub fn context() -> Context {
    let mut config = Config::default();
    config.set("secret", "a secret for these tests").unwrap();
    Context::with_config(config).unwrap()
}

#[test]
fn two_jobs_on_one_host_never_mix_and_a_job_can_form_twice() {
    let job = team_job(|first| {
        let mark: u32 = variable("FARSIDE_TEST_MARK");
        for team in [first, Team::from_env().unwrap()] {
            let mut sum = [mark];
            team.allreduce(&mut sum, Op::Sum).unwrap();
            assert_eq!(sum, [3 * mark]);
        }
    });
    for ranks in [1, 100].map(|mark| job.env("FARSIDE_TEST_MARK", mark).start(3, 0..3)) {
        ranks.finish();
    }
}

#[test]
fn a_job_on_one_host_listens_on_no_outside_address() {
    let job = team_job(|team| {
        let links = std::fs::read_dir("/proc/self/fd")
            .unwrap()
            .filter_map(|fd| std::fs::read_link(fd.ok()?.path()).ok());
        let own: Vec<_> = links.map(|link| link.display().to_string()).collect();
        let tables = ["tcp", "tcp6"]
            .map(|table| std::fs::read_to_string(format!("/proc/net/{table}")).unwrap_or_default());
        for line in tables.concat().lines() {
            let fields: Vec<_> = line.split_whitespace().collect();
            if fields[3] == "0A" && own.contains(&format!("socket:[{}]", fields[9])) {
                report(fields[1].split_once(':').unwrap().0);
            }
        }
        team.barrier().unwrap();
    });
    // The table can miss or repeat a row while other tests open sockets.
    let listening: Vec<_> = (0..3).flat_map(|_| job.on(Layout::Tcp).run(2).concat()).collect();
    assert!(
        !listening.is_empty() && listening.iter().all(|address| address == "0100007F"),
        "{listening:?}"
    );
}

#[test]
fn a_rank_that_never_joins_is_named_by_the_others() {
    let job = job(|| join_and_report()).env("FARSIDE_CONNECT_TIMEOUT", "2s");
    for (missing, ranks) in
        [0, 2].map(|missing| (missing, job.start(4, (0..4).filter(|rank| *rank != missing))))
    {
        for error in reports(ranks) {
            assert!(
                error.starts_with("TimedOut")
                    && error.contains(&format!("rank {missing} did not join")),
                "{error}"
            );
        }
    }
}

#[test]
fn wrong_ranks_sizes_and_secrets_are_refused_by_name_and_the_job_goes_on() {
    let root = free_address();
    let job = job(|| join_and_report()).env("FARSIDE_ROOT", &root);
    let same = |job: &Job, rank| job.env_of(rank, "FARSIDE_JOB", "one");
    let refused = |ranks: Ranks, words: &str| {
        let error = &reports(ranks)[0];
        assert!(error.contains(words), "{error}");
    };
    let first = same(&job, 0).start(3, [0]);
    let mut twins = same(&job, 1).start(3, [1, 1]);
    // One of the twins is turned away, and the other stays for the job.
    let error = loop {
        match twins.0.iter_mut().position(Process::has_ended) {
            Some(index) => break twins.0.remove(index).finish().concat(),
            None => std::thread::sleep(Duration::from_millis(5)),
        }
    };
    assert!(error.contains("rank 1 is taken"), "{error}");
    refused(same(&job, 0).start(3, [0]), "rank 0 is taken");
    refused(same(&job, 3).start(3, [3]), "no rank 3 in a team of 3");
    refused(same(&job, 2).start(4, [2]), "rank 2 expects 4 ranks");
    refused(job.start(3, [2]), "called job");
    refused(
        same(&job, 2).env("FARSIDE_SECRET", "another secret entirely").start(3, [2]),
        "Authentication",
    );

    let _silent = TcpStream::connect(&root).unwrap();
    drop(TcpStream::connect(&root).unwrap());
    let mut browser = TcpStream::connect(&root).unwrap();
    browser.write_all(&b"GET / HTTP/1.1\r\n".repeat(20)).unwrap();

    for ranks in [same(&job, 2).start(3, [2]), first, twins] {
        assert_eq!(reports(ranks), ["joined"]);
    }
}

#[test]
fn ranks_with_different_algorithms_say_so() {
    let job = job(|| join_and_report());
    for error in reports(job.env_of(1, "FARSIDE_ALGORITHMS", "allreduce=ring").start(2, 0..2)) {
        assert!(error.starts_with("InvalidSetting: FARSIDE_ALGORITHMS differs"), "{error}");
    }
}

#[test]
fn threads_form_a_team_at_an_explicit_address() {
    let (context, root) = (&context(), &free_address());
    std::thread::scope(|scope| {
        for rank in 0..3 {
            scope.spawn(move || check_all(&Team::join(context, rank, 3, root).unwrap(), 9, 0..3));
        }
    });
    assert_eq!(Team::join(context, 0, 0, root).unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[test]
fn a_team_forms_through_the_callers_own_exchange() {
    let (store, turn) = (&Mutex::new(vec![Vec::new(); 3]), &Barrier::new(3));
    std::thread::scope(|scope| {
        for rank in 0..3 {
            scope.spawn(move || {
                let team = Team::from_exchange(&context(), rank, 3, |own| {
                    store.lock().unwrap()[rank] = own.to_vec();
                    turn.wait();
                    let all = store.lock().unwrap().clone();
                    turn.wait();
                    Ok(all)
                });
                check_all(&team.unwrap(), 9, 0..3);
            });
        }
    });
    let error =
        Team::from_exchange(&context(), 0, 2, |_| Err("the store is down".into())).unwrap_err();
    assert!(error.to_string().contains("the store is down"), "{error}");
    let error =
        Team::from_exchange(&context(), 0, 2, |own| Ok(vec![own.to_vec(), b"junk".to_vec()]))
            .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Protocol);
}

#[test]
fn an_exchange_that_swaps_the_key_of_the_shared_slots_causes_no_crash() {
    for (start, access) in [(0, Access::READ), (4, Access::READ_WRITE)] {
        let (store, turn, context) = (Mutex::new(vec![Vec::new(); 2]), Barrier::new(2), context());
        let region = context.region(4 << 20, access).unwrap();
        let (forged, swaps) = (region.grant(start.., access).unwrap().to_bytes(), Mutex::new(0));
        let join = |rank: usize| {
            let team = Team::from_exchange(&context, rank, 2, |own| {
                let is_key = Key::from_bytes(own).is_ok();
                *swaps.lock().unwrap() += usize::from(is_key);
                store.lock().unwrap()[rank] = if is_key { &forged[..] } else { own }.to_vec();
                turn.wait();
                let all = store.lock().unwrap().clone();
                turn.wait();
                Ok(all)
            });
            check_all(&team.unwrap(), 9, 0..2);
        };
        std::thread::scope(|scope| {
            scope.spawn(|| join(1));
            join(0);
        });
        assert_eq!(swaps.into_inner().unwrap(), 1);
    }
}

#[test]
fn teams_that_come_and_go_leave_no_thread_descriptor_or_mapping() {
    let job = job(|| {
        let cycle = || {
            let team = Team::from_env().unwrap();
            let part = team.split(0, 0).unwrap();
            part.start_in_place(&farside::Collective::barrier(), ()).wait().unwrap();
        };
        let count = |folder| std::fs::read_dir(folder).unwrap().count();
        let mapped =
            || std::fs::read_to_string("/proc/self/maps").unwrap().matches("memfd:").count();
        let held = || (count("/proc/self/fd"), count("/proc/self/task"), mapped());
        let before = held();
        (0..20).for_each(|_| cycle());
        // A thread that has been joined stays listed for a moment.
        let settled = (0..500).any(|_| {
            held() == before || {
                std::thread::sleep(Duration::from_millis(10));
                false
            }
        });
        assert!(settled, "{before:?} became {:?}", held());
    });
    job.run(2);
}
