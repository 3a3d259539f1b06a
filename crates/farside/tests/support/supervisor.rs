//! Starts a test's ranks, and sees to it that they end.

use std::cell::Cell;
use std::fs::{self, File};
use std::io::{Read, Seek};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use farside::Transport;
use rustix::process::{self as os, Pid, Signal, WaitId, WaitIdOptions};

use super::{Process, Side, place};

/// Tells a copy of the test binary which run, rank and folder are its own.
const PART: &str = "FARSIDE_TEST_PART";

thread_local! {
    /// A test may run several sets of ranks, one after another.
    static RUNS: Cell<usize> = const { Cell::new(0) };
}

/// The conditions that a test's ranks run under.
#[must_use]
pub struct Test {
    transport: Transport,
    variables: Vec<(String, String)>,
    limit: Duration,
}

impl Test {
    /// The ranks get a fresh secret, and may use only `transport`.
    pub fn on(transport: Transport) -> Self {
        Self { transport, variables: Vec::new(), limit: Duration::from_secs(60) }
            .set("transports", transport.name())
            .set("single_copy", &env::var("FARSIDE_TEST_SINGLE_COPY").unwrap_or("auto".into()))
    }

    /// Gives every rank a setting, through its environment.
    pub fn set(mut self, name: &str, value: &str) -> Self {
        self.variables.push((format!("FARSIDE_{}", name.to_uppercase()), value.into()));
        self
    }

    /// When the ranks are killed and the test fails, if not after a minute.
    pub fn limit(self, limit: Duration) -> Self {
        Self { limit, ..self }
    }

    /// Runs two connected ranks. The first one listened.
    pub fn pair(self, first: impl FnOnce(&Side), second: impl FnOnce(&Side)) {
        self.run(2, |process| match process.rank {
            0 => Side::play(process, first),
            _ => Side::play(process, second),
        });
    }

    /// Runs `part` in each of `ranks` processes, and fails if one of them does.
    pub fn run(self, ranks: usize, part: impl FnOnce(&Process)) {
        let run = RUNS.replace(RUNS.get() + 1).to_string();
        let Ok(given) = env::var(PART) else { return self.supervise(&run, ranks) };
        if let [given_run, rank, folder] = given.splitn(3, ' ').collect::<Vec<_>>()[..]
            && given_run == run
        {
            part(&Process::join(rank.parse().unwrap(), ranks, self.transport, folder.into()));
            std::process::exit(PLAYED);
        }
    }

    fn supervise(&self, run: &str, ranks: usize) {
        let name = thread::current().name().expect("a test's thread has its name").to_owned();
        let temporary = tempfile::tempdir().unwrap();
        let folder = match place::on_two_hosts() {
            true => PathBuf::from(format!("/lab/{name}-{run}")),
            false => temporary.path().to_owned(),
        };
        fs::create_dir_all(&folder).unwrap();
        if place::runs_here(0) {
            place::publish(&folder.join("secret"), &temporary.path().to_string_lossy());
        }
        // The other host may still be busy with an earlier test.
        let start = Instant::now();
        while !folder.join("secret").exists() && start.elapsed() < 3 * self.limit {
            thread::sleep(Duration::from_millis(100));
        }
        let secret = place::await_published(&folder.join("secret"));
        let start = |rank| {
            let mut command = Command::new(env::current_exe().unwrap());
            command.args(["--exact", &name, "--include-ignored", "--nocapture", "--quiet"]);
            for (name, _) in env::vars().filter(|(name, _)| name.starts_with("FARSIDE_")) {
                if !name.starts_with("FARSIDE_TEST_") {
                    command.env_remove(name);
                }
            }
            command.env("FARSIDE_SECRET", &secret).envs(self.variables.iter().cloned());
            Rank::start(rank, command.env(PART, format!("{run} {rank} {}", folder.display())))
        };
        let mut ranks: Vec<_> = (0..ranks).filter(|&r| place::runs_here(r)).map(start).collect();
        let verdict = self.watch(&mut ranks, &folder);
        ranks.iter_mut().for_each(Rank::print_output);
        verdict.unwrap_or_else(|why| panic!("{why}"));
    }

    fn watch(&self, ranks: &mut [Rank], folder: &Path) -> Result<(), String> {
        let (start, pause) = (Instant::now(), if place::in_lab() { 40 } else { 5 });
        loop {
            let mut running = Vec::new();
            for rank in ranks.iter_mut() {
                rank.obey(folder);
                match rank.child.try_wait().unwrap() {
                    Some(status) if status.code() == Some(PLAYED) => {}
                    _ if rank.last_signal == Some(Signal::KILL) => {}
                    Some(status) => return Err(format!("rank {} failed ({status})", rank.number)),
                    // The rank that will resume it may be on the other host.
                    None if rank.last_signal == Some(Signal::STOP) && !place::on_two_hosts() => {}
                    None => running.push(rank.number),
                }
            }
            if running.is_empty() {
                return Ok(());
            } else if start.elapsed() > self.limit {
                return Err(format!("ranks {running:?} were still running after {:?}", self.limit));
            }
            thread::sleep(Duration::from_millis(pause));
        }
    }
}

/// Not 0, which a binary that found no such test would give too.
pub(super) const PLAYED: i32 = 77;

struct Rank {
    number: usize,
    child: Child,
    output: File,
    last_signal: Option<Signal>,
}

impl Rank {
    fn start(number: usize, command: &mut Command) -> Self {
        let output = tempfile::tempfile().unwrap();
        command.stdin(Stdio::null());
        command.stdout(output.try_clone().unwrap()).stderr(output.try_clone().unwrap());
        let die_with_parent = || Ok(os::set_parent_process_death_signal(Some(Signal::KILL))?);
        // SAFETY: the closure makes one system call, and allocates nothing.
        let child = unsafe { command.pre_exec(die_with_parent) }.spawn().unwrap();
        Self { number, child, output, last_signal: None }
    }

    /// Sends the signal that another rank has asked for, if any.
    fn obey(&mut self, folder: &Path) {
        let order = folder.join(format!("signal-{}", self.number));
        let Ok(number) = fs::read_to_string(&order) else { return };
        let signal = Signal::from_named_raw(number.parse().unwrap()).unwrap();
        assert!(self.child.try_wait().unwrap().is_none(), "rank {} has ended", self.number);
        let pid = Pid::from_child(&self.child);
        os::kill_process(pid, signal).unwrap();
        let await_change = |change| os::waitid(WaitId::Pid(pid), change | WaitIdOptions::NOWAIT);
        match signal {
            Signal::KILL => drop(await_change(WaitIdOptions::EXITED)),
            Signal::STOP => {
                _ = await_change(WaitIdOptions::STOPPED | WaitIdOptions::EXITED);
                place::publish(&folder.join("stopped"), "");
            }
            _ => _ = fs::remove_file(folder.join("stopped")),
        }
        self.last_signal = Some(signal);
        fs::remove_file(order).unwrap();
    }

    fn print_output(&mut self) {
        let mut bytes = Vec::new();
        self.output.rewind().and_then(|()| self.output.read_to_end(&mut bytes)).unwrap();
        let text = String::from_utf8_lossy(&bytes);
        for line in text.lines().filter(|line| !["", "running 1 test"].contains(line)) {
            println!("rank {}: {line}", self.number);
        }
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}
