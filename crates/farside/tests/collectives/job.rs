//! Runs a test's closure in several processes, by starting the test program again for each rank.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant, SystemTime};

use farside::Team;
use rustix::process::{Pid, Signal, kill_process};

const PATIENCE: Duration = Duration::from_secs(200);

/// In a rank, runs `body` and exits. In the test itself, describes a job of such ranks.
/// The closure must be written directly in the test function, whose name it carries.
pub fn job<F: FnOnce()>(body: F) -> Job {
    if std::env::var_os("FARSIDE_TEST_RANK").is_some() {
        println!();
        body();
        std::process::exit(0);
    }
    named::<F>()
}

/// The same, for ranks that join with `Team::from_env`.
pub fn team_job<F: FnOnce(Team)>(body: F) -> Job {
    job(|| body(Team::from_env().unwrap()));
    named::<F>()
}

fn named<F>() -> Job {
    let path = std::any::type_name::<F>()
        .trim_start_matches("collectives::")
        .trim_end_matches("::{{closure}}");
    Job { test: path.into(), variables: Vec::new(), wrappers: Vec::new() }
}

#[derive(Clone)]
pub struct Job {
    test: String,
    /// For one rank, or for all.
    variables: Vec<(Option<usize>, String, String)>,
    wrappers: Vec<(usize, Vec<String>)>,
}

/// How ranks reach each other.
#[derive(Clone, Copy, Debug)]
pub enum Layout {
    Shm,
    Tcp,
    /// Ranks 0 and 1 use only TCP, so the others form a host of their own.
    Mixed,
    Verbs,
}

/// Those that need no device.
pub const LAYOUTS: [Layout; 3] = [Layout::Shm, Layout::Tcp, Layout::Mixed];

impl Job {
    pub fn env(&self, name: &str, value: impl ToString) -> Self {
        self.with(None, name, value)
    }

    pub fn env_of(&self, rank: usize, name: &str, value: impl ToString) -> Self {
        self.with(Some(rank), name, value)
    }

    fn with(&self, rank: Option<usize>, name: &str, value: impl ToString) -> Self {
        let mut job = self.clone();
        job.variables.push((rank, name.into(), value.to_string()));
        job
    }

    /// Starts `rank` through a command that ends by executing its arguments.
    pub fn wrap(&self, rank: usize, wrapper: &[impl ToString]) -> Self {
        let mut job = self.clone();
        job.wrappers.push((rank, wrapper.iter().map(ToString::to_string).collect()));
        job
    }

    pub fn on(&self, layout: Layout) -> Self {
        let name = "FARSIDE_TRANSPORTS";
        match layout {
            Layout::Shm => self.env(name, "shm"),
            Layout::Tcp => self.env(name, "tcp"),
            Layout::Mixed => {
                self.env(name, "shm,tcp").env_of(0, name, "tcp").env_of(1, name, "tcp")
            }
            Layout::Verbs => self.env(name, "verbs"),
        }
    }

    /// The command of a rank, to be run by `launcher`, which sets the rank's number.
    pub fn command(&self, launcher: &[impl AsRef<str>]) -> Command {
        let mut command = Command::new("env");
        command.args(launcher.iter().map(AsRef::as_ref)).arg(std::env::current_exe().unwrap());
        command.args(["--exact", &self.test, "--nocapture", "--include-ignored"]);
        command.env("FARSIDE_TEST_RANK", "1").env("FARSIDE_SECRET", "a secret for these tests");
        command.envs(
            self.variables
                .iter()
                .filter(|each| each.0.is_none())
                .map(|(_, name, value)| (name, value)),
        );
        command
    }

    /// Starts some ranks of a job of `size`.
    pub fn start(&self, size: usize, ranks: impl IntoIterator<Item = usize>) -> Ranks {
        let id = format!("{} {} {:?}", self.test, std::process::id(), SystemTime::now());
        let start = |rank: usize| {
            let wrapper =
                self.wrappers.iter().find(|each| each.0 == rank).map_or(&[][..], |each| &each.1);
            let mut command = self.command(wrapper);
            command
                .env("FARSIDE_RANK", rank.to_string())
                .env("FARSIDE_SIZE", size.to_string())
                .env("FARSIDE_JOB", &id);
            command.envs(
                self.variables
                    .iter()
                    .filter(|each| each.0 == Some(rank))
                    .map(|(_, name, value)| (name, value)),
            );
            Process::start(command)
        };
        Ranks(ranks.into_iter().map(start).collect())
    }

    /// Runs `size` ranks, which must all succeed. Returns what each reported.
    pub fn run(&self, size: usize) -> Vec<Vec<String>> {
        self.start(size, 0..size).finish()
    }
}

pub struct Ranks(pub Vec<Process>);

impl Ranks {
    pub fn finish(self) -> Vec<Vec<String>> {
        self.0.into_iter().map(Process::finish).collect()
    }
}

/// It is killed when dropped.
pub struct Process {
    child: Child,
    reports: Receiver<String>,
}

/// Says something to the test that started this rank.
pub fn report(text: impl std::fmt::Display) {
    // One write, so that a launcher cannot mix it with the line of another rank.
    _ = std::io::stdout().write_all(format!("report: {text}\n").as_bytes());
}

impl Process {
    pub fn start(mut command: Command) -> Self {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines().map_while(Result::ok);
        let (sender, reports) = channel();
        let mut texts = lines.filter_map(|line| Some(line.split_once("report: ")?.1.to_owned()));
        std::thread::spawn(move || texts.try_for_each(|text| sender.send(text)));
        Self { child, reports }
    }

    pub fn next_report(&self) -> String {
        self.reports.recv_timeout(PATIENCE).expect("a rank ended or hung without its report")
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Lets a rank get past [`hold`].
    pub fn release(&mut self) {
        self.child.stdin.take();
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    pub fn finish(mut self) -> Vec<String> {
        self.release();
        let start = Instant::now();
        while !self.has_ended() {
            assert!(start.elapsed() < PATIENCE, "a rank hangs");
            std::thread::sleep(Duration::from_millis(5));
        }
        let status = self.child.wait().unwrap();
        assert!(status.success(), "a rank ended with {status}");
        self.reports.iter().collect()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

/// Waits, outside the library, until the test releases this rank.
pub fn hold() {
    _ = std::io::stdin().read_line(&mut String::new());
}

pub fn variable<T: std::str::FromStr>(name: &str) -> T {
    std::env::var(name).ok().and_then(|text| text.parse().ok()).expect(name)
}

/// A free address on loopback. The host part is this process's own, so no other test takes the port.
pub fn free_address() -> String {
    let [_, high, middle, low] = std::process::id().to_be_bytes();
    let host = std::net::Ipv4Addr::new(127, 64 | high, middle, low);
    TcpListener::bind((host, 0)).unwrap().local_addr().unwrap().to_string()
}
