//! Starts the ranks of a job on this machine, and leaves no process behind.
//!
//! The launcher starts a supervisor, which starts the ranks. Both adopt orphans, so whichever of
//! the two is killed, the other finds and ends every process of the job. If both are killed at
//! once, the kernel still ends the ranks.

mod children;
mod pin;
mod relay;
mod signals;
pub mod supervisor;

use std::ffi::{OsStr, OsString};
use std::io::{self, IsTerminal, Read, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{ChildStdin, Command, Stdio};
use std::thread;
use std::time::Duration;

use rustix::process::Pid;

use crate::failure::{Failure, Result};
pub use children::tie;
use signals::Signals;

/// A program to run as several ranks.
#[derive(Debug)]
pub struct Job {
    supervisor: Command,
    program: Vec<OsString>,
}

impl Job {
    pub fn new(
        ranks: usize,
        program: impl AsRef<OsStr>,
        args: impl IntoIterator<Item = impl AsRef<OsStr>>,
    ) -> Self {
        let mut supervisor = Command::new("/proc/self/exe");
        supervisor.arg0("farside");
        supervisor.args(["supervise", &format!("--ranks={ranks}")]);
        let args = args.into_iter().map(|arg| arg.as_ref().to_owned());
        Self { supervisor, program: [program.as_ref().into()].into_iter().chain(args).collect() }
    }

    /// Gives every rank a variable.
    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.supervisor.env(name, value);
        self
    }

    /// Lets the ranks write straight to stdout and stderr, so that they can see a terminal.
    /// Their lines may then mix.
    pub fn direct_output(mut self) -> Self {
        self.supervisor.arg("--direct-output");
        self
    }

    pub fn unpinned(mut self) -> Self {
        self.supervisor.arg("--no-pin");
        self
    }

    /// Lets the other ranks go on when one fails.
    pub fn keep_going(mut self) -> Self {
        self.supervisor.arg("--keep-going");
        self
    }

    /// How long ranks have between being told to end and being killed.
    pub fn grace(mut self, time: Duration) -> Self {
        let option = format!("--grace={}ns", time.as_nanos());
        self.supervisor.arg(option);
        self
    }

    /// Runs the job to its end. Any other thread of this process must block signals.
    pub fn run(self) -> Result {
        let mut job = self.env("FARSIDE_JOB", random_hex::<16>()?);
        job = job.env("FARSIDE_SECRET", random_hex::<32>()?);
        let command = job.supervisor.arg("--").args(&job.program);
        command.envs(crate::config::piped_settings()?);
        // An enclosing job's meeting place is not this one's.
        command.env_remove("FARSIDE_ROOT");
        // Only the foreground process group may read a terminal, and the ranks are not in it.
        if io::stdin().is_terminal() {
            command.stdin(Stdio::piped());
        }
        let signals = Signals::block();
        let strangers = children::list();
        children::adopt_orphans();
        children::tie(command, signals::ORPHANED, || Ok(()));
        let spawned = command.spawn();
        let mut supervisor = spawned.map_err(|cause| Failure::cannot("start the job", cause))?;
        if let Some(input) = supervisor.stdin.take() {
            thread::spawn(|| pass_typing(input));
        }

        let mut interrupted = None;
        let status = loop {
            let waited = supervisor.try_wait();
            if let Some(status) = waited.map_err(|e| Failure::cannot("wait for the job", e))? {
                break status;
            }
            match signals.next(None) {
                None | Some(libc::SIGCHLD) => {}
                Some(signal) => {
                    signals::send(Pid::from_child(&supervisor), signal);
                    if signal == libc::SIGTSTP {
                        signals::send(rustix::process::getpid(), libc::SIGSTOP);
                    } else if signals::ENDING.contains(&signal) {
                        interrupted = Some(signal);
                    }
                }
            }
        };
        if status.success() {
            return Ok(());
        }
        children::kill_all(&strangers);
        if let Some(signal) = interrupted.filter(|&signal| signal != libc::SIGQUIT) {
            // A shell leaves a loop or a script only if its child really died of the signal.
            signals::die_of(signal);
        }
        Err(match status.signal() {
            None => Failure::Reported(if status.code() == Some(2) { 2 } else { 1 }),
            Some(signal) => Failure::Failed(format!(
                "the job's supervisor was killed by {}, so the ranks were ended",
                signals::name(signal)
            )),
        })
    }
}

fn pass_typing(mut rank: ChildStdin) {
    let mut typed = [0; 4096];
    loop {
        match io::stdin().read(&mut typed) {
            Ok(0) => return,
            Ok(count) if rank.write_all(&typed[..count]).is_ok() => {}
            // With SIGTTIN blocked, this is how a read fails while the job is in the background.
            Err(e) if e.raw_os_error() == Some(libc::EIO) => thread::sleep(Duration::from_secs(1)),
            _ => return,
        }
    }
}

pub fn random_hex<const BYTES: usize>() -> Result<String> {
    let mut bytes = [0; BYTES];
    getrandom::fill(&mut bytes).map_err(|cause| Failure::cannot("get random bytes", cause))?;
    Ok(bytes.iter().map(|byte| format!("{byte:02x}")).collect())
}
