//! Starts the program under test, and reads what it printed.

use std::io::{BufRead, BufReader, Read};
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal};
use serde_json::Value;

/// The program, with a secret of its own and none of the caller's settings.
pub fn farside(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_farside"));
    for (name, _) in std::env::vars_os() {
        if name.as_encoded_bytes().starts_with(b"FARSIDE_") {
            command.env_remove(name);
        }
    }
    command.args(args).env("FARSIDE_SECRET", "a test's secret");
    command
}

#[derive(Debug)]
pub struct Outcome {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        Self {
            status: output.status.code(),
            stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
            stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
        }
    }

    /// Checks the exit status, and that stderr has each of the words.
    #[track_caller]
    pub fn expect(self, status: i32, words: &[&str]) -> Self {
        assert_eq!(self.status, Some(status), "{self:#?}");
        for word in words {
            assert!(self.stderr.contains(word), "no {word:?} in {self:#?}");
        }
        self
    }

    /// Every line of stdout, each of which must be JSON.
    pub fn rows(&self) -> Vec<Value> {
        let rows = self.stdout.lines().map(serde_json::from_str);
        rows.collect::<Result<_, _>>().unwrap()
    }

    /// The first row in which `field` has this value.
    #[track_caller]
    pub fn row(&self, field: &str, value: &str) -> Value {
        let row = self.rows().into_iter().find(|row| row[field] == value);
        row.unwrap_or_else(|| panic!("no {field} {value:?} in {self:#?}"))
    }
}

/// A running program, which is killed if the test ends first.
pub struct Background {
    child: Child,
    stdout: BufReader<ChildStdout>,
}

impl Background {
    pub fn start(command: &mut Command) -> Self {
        let reset = || {
            // SAFETY: sets no handler. Some test runners are started with this signal ignored.
            unsafe { libc::signal(libc::SIGTSTP, libc::SIG_DFL) };
            Ok(())
        };
        // SAFETY: `reset` makes one system call.
        unsafe { command.stdin(Stdio::null()).pre_exec(reset) };
        let child = command.stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = child.spawn().unwrap();
        let stdout = BufReader::new(child.stdout.take().unwrap());
        Self { child, stdout }
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    pub fn signal(&self, signal: Signal) {
        rustix::process::kill_process(self.pid(), signal).unwrap();
    }

    /// The next line of stdout.
    #[track_caller]
    pub fn line(&mut self) -> String {
        let mut line = String::new();
        if self.stdout.read_line(&mut line).unwrap() == 0 {
            panic!("the program ended: {:#?}", self.finish());
        }
        line.trim_end().to_owned()
    }

    /// Waits for the end, and gives the output that was not read yet.
    pub fn finish(&mut self) -> Outcome {
        let (mut stdout, mut stderr) = (String::new(), String::new());
        self.stdout.read_to_string(&mut stdout).unwrap();
        let pipe = self.child.stderr.as_mut().unwrap();
        pipe.read_to_string(&mut stderr).unwrap();
        let status = self.child.wait().unwrap().code();
        Outcome { status, stdout, stderr }
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[track_caller]
pub fn eventually(mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !holds() {
        assert!(Instant::now() < deadline, "it never happened");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// The program, on these devices of `tools/stand-in`.
pub fn on_stand_in(devices: &str, args: &[&str]) -> Command {
    let folder = shell("../../tools/stand-in/run --folder");
    let mut command = farside(args);
    command.env("LD_LIBRARY_PATH", folder.trim());
    command.env("STAND_IN_DEVICES", devices);
    command
}

/// Runs a shell command, which must succeed, and gives its output.
#[track_caller]
pub fn shell(command: &str) -> String {
    let outcome = Outcome::of(Command::new("sh").args(["-ec", command]));
    outcome.expect(0, &[]).stdout
}

/// Starts `farside ping --listen`, and gives the address that it chose.
pub fn listen(command: &mut Command) -> (Background, String) {
    let mut listener = Background::start(command);
    let address = listener.line().strip_prefix("listening on ").unwrap().to_owned();
    (listener, address)
}

/// The program under a locked-memory limit, which binds root too.
pub fn with_memlock(bytes: usize, args: &[&str]) -> Command {
    let plain = farside(args);
    let mut command = Command::new("prlimit");
    command.arg(format!("--memlock={bytes}")).args(["setpriv", "--bounding-set=-ipc_lock"]);
    command.arg(plain.get_program()).args(args).env("FARSIDE_SECRET", "a test's secret");
    command
}

#[track_caller]
pub fn assert_has(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    for part in parts {
        assert!(text.contains(part), "no {part:?} in {text}");
    }
}
