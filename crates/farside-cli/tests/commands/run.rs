use std::collections::HashSet;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use rustix::fs::{Mode, OFlags};
use rustix::process::{Pid, Signal, kill_process};
use rustix::pty::{OpenptFlags, openpt, ptsname, unlockpt};

use crate::program::{Background, Outcome, eventually, farside};

fn job(ranks: &str, script: &str) -> Command {
    farside(&["run", "-n", ranks, "--grace=1s", "--", "bash", "-c", script])
}

fn sorted(text: &str) -> Vec<&str> {
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort_unstable();
    lines
}

fn state(pid: &str) -> Option<char> {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let state = stat.rsplit_once(") ")?.1.chars().next();
    state.filter(|&state| state != 'Z')
}

#[test]
fn ranks_get_their_numbers_and_each_job_its_own_id_and_secret() {
    let script = "echo $FARSIDE_RANK/$FARSIDE_SIZE; echo $FARSIDE_JOB $FARSIDE_SECRET >&2";
    let [first, second] = [(); 2].map(|()| Outcome::of(&mut job("3", script)).expect(0, &[]));
    assert_eq!(sorted(&first.stdout), ["0/3", "1/3", "2/3"]);
    let words = |outcome: &Outcome| -> HashSet<String> {
        outcome.stderr.split_whitespace().map(Into::into).collect()
    };
    assert_eq!(words(&first).len(), 2);
    assert!(words(&first).is_disjoint(&words(&second)));
}

#[test]
fn the_launchers_variables_are_not_taken_for_typing_mistakes() {
    let program = env!("CARGO_BIN_EXE_farside");
    let outcome = Outcome::of(&mut farside(&["run", "-n2", program, "config", "--json"]));
    assert_eq!(outcome.expect(0, &[]).stderr, "");
}

#[test]
fn lines_stay_whole_however_they_are_written() {
    let script = r#"r=$FARSIDE_RANK; printf $r; sleep 0.1; echo $r
        head -c 200000 /dev/zero | tr '\0' $r; echo; printf end"#;
    let outcome = Outcome::of(&mut job("3", script)).expect(0, &[]);
    let lines = |rank: &str| [rank.repeat(2), rank.repeat(200_000), "end".into()];
    let expected = ["0", "1", "2"].map(lines).concat().join("\n");
    assert!(sorted(&outcome.stdout) == sorted(&expected));
}

#[test]
fn only_rank_0_reads_the_input() {
    let (input, mut typed) = std::io::pipe().unwrap();
    typed.write_all(b"hello\n").unwrap();
    drop(typed);
    let outcome = Outcome::of(job("2", "echo $FARSIDE_RANK $(cat)").stdin(input));
    assert_eq!(sorted(&outcome.stdout), ["0 hello", "1"]);
}

#[test]
fn ranks_are_pinned_apart_only_when_cores_suffice() {
    let allowed = rustix::thread::sched_getaffinity(None).unwrap().count() as usize;
    let places = |ranks: usize, option: &str| {
        let mut command = farside(&["run", "-n", &ranks.to_string(), option]);
        let outcome = Outcome::of(command.args(["grep", "Cpus_allowed:", "/proc/self/status"]));
        let lines = outcome.expect(0, &[]).stdout;
        lines.lines().collect::<HashSet<_>>().len()
    };
    assert_eq!(places(allowed, "--"), allowed);
    assert_eq!(places(allowed + 1, "--"), 1);
    assert_eq!(places(allowed, "--no-pin"), 1);
}

#[test]
fn a_failed_rank_ends_the_job_and_is_named() {
    for (action, how) in [("exit 7", "status 7"), ("kill -KILL $$", "SIGKILL")] {
        let script = format!("[ $FARSIDE_RANK = 2 ] && {action}; sleep 1000");
        let outcome = Outcome::of(&mut job("4", &script)).expect(1, &["rank 2 ", how]);
        assert_eq!(outcome.stderr.matches("rank").count(), 1, "{outcome:?}");
    }
}

#[test]
fn a_rank_that_the_terminal_stops_ends_the_job_and_is_named() {
    let master = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
    unlockpt(&master).unwrap();
    let name = ptsname(&master, Vec::new()).unwrap();
    for action in ["read word", "stty -echo"] {
        let mut command =
            job("2", &format!("[ $FARSIDE_RANK = 1 ] && {action} < /dev/tty; sleep 1000"));
        let name = name.clone();
        // A session's leader takes the first terminal that it opens.
        let take_terminal = move || {
            rustix::process::setsid()?;
            std::mem::forget(rustix::fs::open(&*name, OFlags::RDWR, Mode::empty())?);
            for signal in [libc::SIGTTIN, libc::SIGTTOU] {
                // SAFETY: sets no handler. Some test runners are started with these signals ignored.
                unsafe { libc::signal(signal, libc::SIG_DFL) };
            }
            Ok(())
        };
        // SAFETY: `take_terminal` only makes system calls.
        unsafe { command.pre_exec(take_terminal) };
        Outcome::of(&mut command).expect(1, &["rank 1 ", "terminal"]);
    }
}

#[test]
fn a_program_that_cannot_start_or_a_bad_count_exits_with_2() {
    Outcome::of(&mut farside(&["run", "-n2", "/nonexistent"]))
        .expect(2, &["/nonexistent", "check the path"]);
    Outcome::of(&mut farside(&["run", "-n2", "no-such-program"])).expect(2, &["put it on PATH"]);
    Outcome::of(&mut farside(&["run", "-n2", "Cargo.toml"])).expect(2, &["write ./Cargo.toml"]);
    Outcome::of(&mut farside(&["run", "-n2", "./Cargo.toml"])).expect(2, &["chmod +x"]);
    Outcome::of(&mut job("0", "true")).expect(2, &["--ranks"]);
    Outcome::of(job("2", "true").env("FARSIDE_PKEY", "x")).expect(2, &["FARSIDE_PKEY"]);
}

#[test]
fn signals_reach_every_rank() {
    let script = "trap 'echo usr1' USR1; trap 'echo term; exit 0' TERM; echo $$
        while :; do sleep 0.05; done 2> /dev/null";
    let mut launcher = Background::start(&mut job("2", script));
    let ranks = [launcher.line(), launcher.line()];
    launcher.signal(Signal::TSTP);
    eventually(|| ranks.iter().all(|rank| state(rank) == Some('T')));
    eventually(|| state(&launcher.pid().to_string()) == Some('T'));
    launcher.signal(Signal::CONT);
    for (signal, answer) in [(Signal::USR1, "usr1"), (Signal::TERM, "term")] {
        launcher.signal(signal);
        assert_eq!([launcher.line(), launcher.line()], [answer; 2]);
    }
    launcher.finish().expect(0, &[]);
}

#[test]
fn a_rank_that_ignores_a_signal_is_killed_after_the_grace() {
    let mut launcher = Background::start(&mut job("1", "trap '' TERM; echo $$; sleep 1000"));
    let rank = launcher.line();
    launcher.signal(Signal::TERM);
    let outcome = launcher.finish();
    assert!(outcome.stderr.contains("rank 0 did not end"), "{outcome:?}");
    assert_eq!((outcome.status, state(&rank)), (None, None));
}

#[test]
fn nothing_outlives_a_killed_launcher_or_supervisor() {
    let script = "sleep 1000 & a=$!; setsid env -i sleep 1000 & echo $PPID $$ $a $!; wait";
    for kill_supervisor in [false, true] {
        let mut launcher = Background::start(&mut job("2", script));
        let pids = format!("{} {}", launcher.line(), launcher.line());
        let pids: Vec<_> = pids.split(' ').collect();
        assert!(pids.iter().all(|pid| state(pid).is_some()));
        let supervisor = Pid::from_raw(pids[0].parse().unwrap()).unwrap();
        let victim = if kill_supervisor { supervisor } else { launcher.pid() };
        kill_process(victim, Signal::KILL).unwrap();
        eventually(|| pids.iter().all(|pid| state(pid).is_none()));
        assert_ne!(launcher.finish().status, Some(0));
    }
}

#[test]
fn what_ranks_leave_running_ends_with_the_job() {
    let outcome = Outcome::of(&mut job("2", "setsid sleep 1000 & echo $!")).expect(0, &[]);
    assert_eq!(outcome.stdout.lines().map(state).collect::<Vec<_>>(), [None; 2]);
}

#[test]
fn a_closed_output_ends_ranks_that_keep_writing_and_a_full_one_fails_the_job() {
    let mut command = job("2", "exec yes");
    let child = command.stdout(Stdio::piped()).stderr(Stdio::null());
    let mut child = child.spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    assert_eq!(lines.next().unwrap().unwrap(), "y");
    drop(lines);
    assert_eq!(child.wait().unwrap().code(), Some(1));

    let full = std::fs::File::options().write(true).open("/dev/full");
    Outcome::of(job("2", "echo lost").stdout(full.unwrap())).expect(1, &["cannot write"]);
}

#[test]
fn with_keep_going_the_others_outlive_a_rank_and_one_success_is_enough() {
    let run = |first: &str, others: &str| {
        let script = format!("[ $FARSIDE_RANK != 0 ] || {first}; sleep 1; echo done; {others}");
        Outcome::of(&mut farside(&["run", "-n3", "--keep-going", "--", "bash", "-c", &script]))
    };
    let killed = run("kill -9 $$", "exit 0").expect(0, &[]);
    assert!(killed.stderr.contains("rank 0") && killed.stderr.contains("SIGKILL"));
    assert_eq!(killed.stdout, "done\ndone\n");
    assert_eq!(run("exit 3", "exit 0").expect(1, &[]).stdout, "done\ndone\n");
    assert_eq!(run("kill -9 $$", "kill -9 $$").expect(1, &[]).stdout, "done\ndone\n");
}
