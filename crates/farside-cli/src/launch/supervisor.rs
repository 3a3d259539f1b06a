//! The process between the launcher and its ranks: the hidden `farside supervise`.

use std::collections::HashSet;
use std::ffi::{OsString, c_int};
use std::io::{self, Write};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Resource, Rlimit, WaitOptions, WaitStatus};
use rustix::process::{getpgid, getpid, getrlimit, setrlimit, wait};

use super::relay::{Relay, Sink};
use super::signals::{self, Signals};
use super::{children, pin};
use crate::failure::{Failure, Result, note};

/// Time for the others to say their last words when a rank has failed, or all have ended.
const LINGER: Duration = Duration::from_millis(250);

#[derive(Debug, clap::Args)]
pub struct Args {
    #[arg(long)]
    ranks: usize,
    #[arg(long)]
    no_pin: bool,
    #[arg(long)]
    direct_output: bool,
    #[arg(long)]
    keep_going: bool,
    #[arg(long, default_value = "5s", value_parser = farside::parse_duration)]
    grace: Duration,
    #[arg(required = true)]
    program: Vec<OsString>,
}

#[derive(Default)]
struct Supervisor {
    /// Each rank's process, which leads its group, until it has been waited for.
    ranks: Vec<Option<Pid>>,
    /// When to tell the remaining processes to end. They are killed after the grace.
    ending: Option<Instant>,
    /// The process groups that have been told to end.
    told: HashSet<Pid>,
    /// The signal that asked the job to end.
    interrupted: Option<c_int>,
    failures: Vec<String>,
    keep_going: bool,
    /// The ranks that were killed while the job kept going. They fail it only if no rank succeeds.
    losses: Vec<String>,
    has_success: bool,
}

pub fn run(args: &Args) -> Result {
    let signals = Signals::block();
    // With another name it outlives `killall -9 farside`, and clears up after that too.
    let _ = rustix::thread::set_name(c"rank-supervisor");
    children::adopt_orphans();
    let mut supervisor = Supervisor { keep_going: args.keep_going, ..Supervisor::default() };
    let relay = supervisor.start(args);
    let relay = relay.inspect_err(|_| children::kill_all(&[]))?;
    let (done, relayed) = mpsc::channel();
    thread::spawn(move || {
        let _ = done.send(relay.run());
        signals::send(getpid(), libc::SIGCHLD);
    });
    supervisor.watch(&signals, args.grace)?;

    // The reader of the output may be slow or stuck, so signals still have to be heard.
    let (lost_output, mid_line) = loop {
        if let Ok(outcome) = relayed.try_recv() {
            break outcome;
        }
        let limit = supervisor.interrupted.map(|_| Duration::from_secs(1));
        match signals.next(limit) {
            None if limit.is_some() => return Err(Failure::Reported(1)),
            Some(s) if s == signals::ORPHANED || signals::ENDING.contains(&s) => {
                return Err(Failure::Reported(1));
            }
            _ => {}
        }
    };
    let mut failures = supervisor.failures;
    failures.extend(lost_output.map(|cause| format!("cannot write the ranks' output: {cause}")));
    let is_success =
        failures.is_empty() && (supervisor.has_success || supervisor.losses.is_empty());
    failures.splice(..0, supervisor.losses);
    if failures.is_empty() {
        return Ok(());
    }
    let _ = io::stderr().write_all(if mid_line { b"\n" } else { b"" });
    if is_success {
        note(format!("{}, and the others went on", failures.join("; ")));
        return Ok(());
    }
    Err(Failure::Failed(failures.join("; ")))
}

impl Supervisor {
    fn start(&mut self, args: &Args) -> Result<Relay> {
        let places = if args.no_pin { Vec::new() } else { pin::places(args.ranks) };
        // Each rank takes two descriptors here. The ranks get the limit that the user had.
        let descriptors = getrlimit(Resource::Nofile);
        let raised = Rlimit { current: descriptors.maximum, ..descriptors };
        let _ = setrlimit(Resource::Nofile, raised);

        let mut relay = Relay::default();
        for rank in 0..args.ranks {
            let mut command = Command::new(&args.program[0]);
            command.args(&args.program[1..]);
            command.env("FARSIDE_RANK", rank.to_string());
            command.env("FARSIDE_SIZE", args.ranks.to_string());
            if rank > 0 {
                command.stdin(Stdio::null());
            }
            if !args.direct_output {
                command.stdout(Stdio::piped()).stderr(Stdio::piped());
            }
            let place = places.get(rank).copied();
            children::tie(&mut command, libc::SIGKILL, move || {
                signals::unblock_all();
                if let Some(place) = &place {
                    let _ = rustix::thread::sched_setaffinity(None, place);
                }
                Ok(setrlimit(Resource::Nofile, descriptors)?)
            });
            let mut child = command.spawn().map_err(|e| not_started(args, rank, &e))?;
            self.ranks.push(Some(Pid::from_child(&child)));
            relay.add(child.stdout.take(), Sink::Stdout);
            relay.add(child.stderr.take(), Sink::Stderr);
        }
        Ok(relay)
    }

    /// Returns when no process of the job is left.
    fn watch(&mut self, signals: &Signals, grace: Duration) -> Result {
        while self.reap() {
            let ending_for = self.ending.and_then(|t| Instant::now().checked_duration_since(t));
            match ending_for {
                Some(time) if time >= grace => {
                    self.kill(grace);
                    break;
                }
                Some(_) => self.tell_to_end(self.interrupted.unwrap_or(libc::SIGTERM)),
                None => {}
            }
            // No signal tells of a newly adopted orphan, so an ending job is polled.
            match signals.next(self.ending.map(|_| Duration::from_millis(50))) {
                None | Some(libc::SIGCHLD) => {}
                Some(signals::ORPHANED) => {
                    self.kill(grace);
                    return Err(Failure::Reported(1));
                }
                Some(signal) if signals::ENDING.contains(&signal) => {
                    self.interrupted = Some(signal);
                    self.ending.get_or_insert_with(Instant::now);
                    self.told.clear();
                    self.tell_to_end(signal);
                }
                Some(signal) => self.running().for_each(|r| signals::send_group(r, signal)),
            }
        }
        Ok(())
    }

    fn running(&self) -> impl Iterator<Item = Pid> {
        self.ranks.iter().flatten().copied()
    }

    /// Waits for the children that have ended, and tells whether any is left.
    fn reap(&mut self) -> bool {
        loop {
            match wait(WaitOptions::NOHANG | WaitOptions::UNTRACED) {
                Ok(Some((pid, status))) if status.stopped() => self.stopped(pid, status),
                Ok(Some((pid, status))) => self.ended(pid, status),
                Ok(None) => return true,
                Err(_) => return false,
            }
        }
    }

    /// Nobody would resume a rank that the terminal has stopped.
    fn stopped(&mut self, pid: Pid, status: WaitStatus) {
        if matches!(status.stopping_signal(), Some(libc::SIGTTIN | libc::SIGTTOU))
            && self.ending.is_none()
            && let Some(rank) = self.ranks.iter().position(|&rank| rank == Some(pid))
        {
            self.failures.push(format!(
                "rank {rank} (pid {pid}) tried to use the terminal itself, which ranks cannot \
                 (have rank 0 read its standard input instead)"
            ));
            self.ending.get_or_insert_with(Instant::now);
        }
    }

    fn ended(&mut self, pid: Pid, status: WaitStatus) {
        let Some(rank) = self.ranks.iter().position(|&rank| rank == Some(pid)) else {
            return;
        };
        self.ranks[rank] = None;
        self.has_success |= status.exit_status() == Some(0);
        let goes_on = self.keep_going && self.ending.is_none();
        let failure = match (status.exit_status(), status.terminating_signal()) {
            (Some(0), _) => None,
            (_, Some(signal)) if goes_on => {
                self.losses.push(format!(
                    "rank {rank} (pid {pid}) was killed by {}",
                    signals::name(signal)
                ));
                None
            }
            (Some(code), _) if self.failures.is_empty() => {
                Some(format!("exited with status {code}"))
            }
            // A crash may be the cause of an exit that was seen first, so it is named as well.
            (_, Some(signal)) if self.failures.is_empty() || !self.told.contains(&pid) => {
                Some(format!("was killed by {}", signals::name(signal)))
            }
            _ => None,
        };
        if let Some(how) = failure.filter(|_| self.failures.len() < 4) {
            self.failures.push(format!("rank {rank} (pid {pid}) {how}"));
        }
        if !self.failures.is_empty() && !goes_on || self.running().next().is_none() {
            self.ending.get_or_insert(Instant::now() + LINGER);
        }
    }

    fn tell_to_end(&mut self, signal: c_int) {
        let orphans = children::list().into_iter();
        let orphans = orphans.filter_map(|child| getpgid(Some(child)).ok());
        for group in self.running().chain(orphans).collect::<Vec<_>>() {
            if self.told.insert(group) {
                signals::send_group(group, signal);
                // A stopped process would not hear it.
                signals::send_group(group, libc::SIGCONT);
            }
        }
    }

    fn kill(&mut self, grace: Duration) {
        if let Some(rank) = self.ranks.iter().position(Option::is_some) {
            let text = format!("rank {rank} did not end within {grace:?}, and was killed");
            self.failures.push(text);
        }
        for rank in self.running() {
            signals::send_group(rank, libc::SIGKILL);
        }
        children::kill_all(&[]);
    }
}

fn not_started(args: &Args, rank: usize, cause: &io::Error) -> Failure {
    let program = &args.program[0];
    let path = std::path::Path::new(program);
    let is_path = program.as_encoded_bytes().contains(&b'/');
    let text =
        |remedy: &str| format!("cannot start {program:?} as rank {rank}: {cause} ({remedy})");
    match cause.raw_os_error() {
        Some(libc::ENOENT | libc::ENOTDIR) => {
            Failure::Usage(text(&match (is_path, path.is_file()) {
                (true, true) => {
                    "the file is there, but its interpreter is not: check its #! line".into()
                }
                (true, false) => {
                    "check the path, or build the program; a name with a / is not looked up on PATH"
                        .into()
                }
                (false, true) => format!("it is not on PATH: write ./{}", path.display()),
                (false, false) => "give its path, as in ./program, or put it on PATH".into(),
            }))
        }
        Some(libc::EACCES) if path.is_file() => {
            Failure::Usage(text("name an executable file, or make it one with \"chmod +x\""))
        }
        Some(libc::EACCES | libc::ENOEXEC) => Failure::Usage(text("name an executable file")),
        _ => Failure::Failed(text("start fewer ranks, or raise the limits in \"ulimit -a\"")),
    }
}
