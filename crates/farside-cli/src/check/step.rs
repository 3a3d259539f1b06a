//! The programs that a check runs. A client can ask a listener for these and for no others.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::net::SocketAddr;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::fs::{MemfdFlags, memfd_create};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// How often a child is looked at.
pub const POLL: Duration = Duration::from_millis(10);
/// The most bytes that are kept of each of a child's two outputs.
pub const MOST_OUTPUT: u64 = 256 << 10;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Step {
    Doctor,
    Devices,
    Ping(Route),
    Bench(Route),
    Perftest(Perftest),
}

/// What one end may use.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Route {
    Tcp,
    /// Verbs on these ports, named as in `mlx5_0:1`, with up to a rail for each.
    Verbs(Vec<String>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Perftest {
    pub program: Program,
    pub port: Port,
    pub bytes: u32,
    pub depth: u16,
    pub iterations: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Program {
    WriteLatency,
    WriteBandwidth,
    ReadBandwidth,
}

/// One end of a rail, as `farside ping --json` gives it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Port {
    pub device: String,
    pub port: u8,
    pub gid_index: u8,
    pub mtu: u32,
}

/// Which end of a step a host plays.
#[derive(Clone, Copy, Debug)]
pub enum Role {
    Alone,
    Listen(SocketAddr),
    Connect(SocketAddr),
}

/// What a child did.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Outcome {
    pub command: String,
    /// Why it did not succeed.
    pub failure: Option<String>,
    pub stdout: String,
    pub stderr: String,
}

/// A child, which ends when this is dropped or this process ends.
pub struct Running {
    command: String,
    child: io::Result<(Child, [File; 2])>,
}

impl Program {
    pub const ALL: [Self; 3] = [Self::WriteLatency, Self::WriteBandwidth, Self::ReadBandwidth];

    pub fn name(self) -> &'static str {
        match self {
            Self::WriteLatency => "ib_write_lat",
            Self::WriteBandwidth => "ib_write_bw",
            Self::ReadBandwidth => "ib_read_bw",
        }
    }
}

impl Port {
    pub fn name(&self) -> String {
        format!("{}:{}", self.device, self.port)
    }
}

impl Step {
    /// `more` are further arguments, which never come from the other host.
    pub fn start(&self, role: Role, more: &[String]) -> Running {
        let (mut command, program) = match self {
            Self::Perftest(perftest) => (perftest.command(role), perftest.program.name()),
            _ => (self.own_command(role), "farside"),
        };
        command.args(more);
        let settings = command.get_envs().map(|(name, value)| {
            format!("{}={} ", name.display(), value.unwrap_or_default().display())
        });
        let args = command.get_args().map(|arg| format!(" {}", arg.display()));
        let text = settings.chain([program.into()]).chain(args).collect();
        Running { command: text, child: spawn(&mut command) }
    }

    fn own_command(&self, role: Role) -> Command {
        let mut command = Command::new("/proc/self/exe");
        std::os::unix::process::CommandExt::arg0(&mut command, "farside");
        match self {
            Self::Doctor => command.arg("doctor"),
            Self::Ping(_) => command.args(["ping", "--json"]),
            Self::Bench(_) => command.args(["bench", "--json"]),
            _ => command.args(["devices", "--json"]),
        };
        match (self, role) {
            (_, Role::Alone) => &mut command,
            (_, Role::Listen(address)) => command.arg("--listen").arg(address.to_string()),
            (Self::Bench(_), Role::Connect(address)) => {
                command.arg("--connect").arg(address.to_string())
            }
            (_, Role::Connect(address)) => command.arg(address.to_string()),
        };
        if let Self::Ping(route) | Self::Bench(route) = self {
            match route {
                Route::Tcp => command.env("FARSIDE_TRANSPORTS", "tcp"),
                Route::Verbs(ports) => command
                    .env("FARSIDE_TRANSPORTS", "verbs")
                    .env("FARSIDE_DEVICES", ports.join(","))
                    .env("FARSIDE_RAILS", ports.len().min(8).to_string()),
            };
        }
        command
    }
}

impl Perftest {
    /// It runs without RDMA-CM, with which its client can outrun its server and leave it waiting.
    fn command(&self, role: Role) -> Command {
        let Self { program, port, bytes, depth, iterations } = self;
        let mut command = Command::new(program.name());
        command.arg("-F").arg(format!("--ib-dev={}", port.device));
        let Port { port, gid_index, mtu, .. } = port;
        let options = format!("-i {port} -x {gid_index} -m {mtu} -s {bytes} -n {iterations}");
        command.args(options.split(' '));
        if *program != Program::WriteLatency {
            command.arg("-t").arg(depth.to_string());
        }
        if let Role::Listen(address) | Role::Connect(address) = role {
            command.arg("-p").arg(address.port().to_string());
        }
        if let Role::Connect(address) = role {
            command.arg(address.ip().to_string());
        }
        command
    }
}

/// Output goes to files in memory, so that nobody has to read it while the child runs.
fn spawn(command: &mut Command) -> io::Result<(Child, [File; 2])> {
    let file = || memfd_create("output", MemfdFlags::CLOEXEC).map(File::from);
    let files = [file()?, file()?];
    command.stdin(Stdio::null()).stdout(files[0].try_clone()?).stderr(files[1].try_clone()?);
    crate::launch::tie(command, libc::SIGKILL, || Ok(()));
    Ok((command.spawn()?, files))
}

impl Running {
    pub fn has_ended(&mut self) -> bool {
        self.child.as_mut().map_or(true, |(child, _)| !matches!(child.try_wait(), Ok(None)))
    }

    fn ends_within(&mut self, limit: Duration) -> bool {
        let start = Instant::now();
        while !self.has_ended() && start.elapsed() < limit {
            std::thread::sleep(POLL);
        }
        self.has_ended()
    }

    /// A process that is stuck in a driver ignores even this, and is then left behind.
    fn kill(&mut self) {
        if let Ok((child, _)) = &mut self.child {
            _ = child.kill();
        }
        self.ends_within(Duration::from_secs(2));
    }

    /// Waits for the child to end, and ends it after `limit`.
    pub fn finish(mut self, limit: Duration) -> Outcome {
        let is_late = !self.ends_within(limit);
        self.kill();
        let mut outcome = Outcome { command: self.command.clone(), ..Outcome::default() };
        outcome.failure = match &mut self.child {
            Err(cause) => Some(format!("it could not be started: {cause}")),
            Ok((child, files)) => {
                [outcome.stdout, outcome.stderr] = files.each_mut().map(contents);
                match child.try_wait() {
                    Ok(Some(status)) if status.success() => None,
                    Ok(Some(status)) if !is_late => Some(format!("it ended with {status}")),
                    _ => Some(format!("it was stopped after {limit:?}")),
                }
            }
        };
        outcome
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.kill();
    }
}

fn contents(file: &mut File) -> String {
    let mut bytes = Vec::new();
    _ = file.rewind().and_then(|()| file.take(MOST_OUTPUT).read_to_end(&mut bytes));
    String::from_utf8_lossy(&bytes).into_owned()
}

impl Outcome {
    /// The lines of its output that are JSON.
    pub fn rows(&self) -> impl Iterator<Item = Value> {
        self.stdout.lines().filter_map(|line| serde_json::from_str(line).ok())
    }

    /// Why it failed, with its own last words.
    pub fn complaint(&self) -> Option<String> {
        let failure = self.failure.as_ref()?;
        Some(match self.stderr.lines().map(str::trim).rfind(|line| !line.is_empty()) {
            Some(line) => format!("{} ({failure})", line.trim_start_matches("farside: ")),
            None => failure.clone(),
        })
    }
}
