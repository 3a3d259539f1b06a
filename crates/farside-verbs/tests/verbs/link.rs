//! Two connected queue pairs on one device, each in a context of its own.

use std::time::Duration;

use farside_verbs::*;

pub const PATIENCE: Duration = Duration::from_secs(30);

/// Soft-RoCE's `rxe0` in the lab, and the stand-in's device under that.
pub fn first_device() -> Context {
    availability().unwrap();
    devices()[0].open().unwrap()
}

pub struct Side {
    pub pair: QueuePair,
    pub completions: CompletionQueue,
    pub domain: ProtectionDomain,
}

impl Side {
    pub fn new(context: &Context) -> Self {
        Self::with(context, |builder| builder)
    }

    pub fn with(
        context: &Context,
        choose: impl FnOnce(QueuePairBuilder) -> QueuePairBuilder,
    ) -> Self {
        let domain = context.protection_domain().unwrap();
        let channel = context.completion_channel().unwrap();
        let completions = channel.completion_queue(256).unwrap();
        let pair = choose(domain.queue_pair(&completions)).build().unwrap();
        Self { pair, completions, domain }
    }

    pub fn filled(&self, bytes: &[u8]) -> Buffer {
        let mut buffer = self.empty(bytes.len());
        buffer.copy_from_slice(bytes);
        buffer
    }

    pub fn empty(&self, len: usize) -> Buffer {
        self.domain.buffer(len).unwrap()
    }

    pub fn next(&self) -> Completion {
        self.completions.wait(PATIENCE).unwrap()
    }

    pub fn next_success(&self) -> Completion {
        let completion = self.next();
        completion.check().unwrap();
        completion
    }

    pub fn run(&self, work: Work) -> Completion {
        self.pair.post(work).unwrap();
        self.next_success()
    }
}

pub fn path(from: &QueuePair, to: &QueuePair) -> Path {
    let address = |pair: &QueuePair| pair.domain().context().address(1, None).unwrap();
    Path::between(&address(from), &PortAddress::from_bytes(&address(to).to_bytes())).unwrap()
}

pub fn join(a: &QueuePair, b: &QueuePair) {
    a.connect(&path(a, b), 7, b.number(), 0xff_fffe).unwrap();
    b.connect(&path(b, a), 0xff_fffe, a.number(), 7).unwrap();
}

pub fn linked() -> (Side, Side) {
    let (a, b) = (Side::new(&first_device()), Side::new(&first_device()));
    join(&a.pair, &b.pair);
    (a, b)
}

pub fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|index| (index % 251) as u8 + 1).collect()
}

#[track_caller]
pub fn assert_error(error: impl Into<Error>, kind: ErrorKind, words: &[&str]) {
    let error = error.into();
    assert_eq!(error.kind(), kind, "{error}");
    for word in words {
        assert!(error.to_string().contains(word), "{word:?} is not in: {error}");
    }
}

/// Runs a shell command in the lab's guest, and gives its output.
pub fn shell(command: &str) -> String {
    let output = std::process::Command::new("sh").args(["-ec", command]).output().unwrap();
    assert!(
        output.status.success(),
        "{command}: {}",
        String::from_utf8_lossy(&[output.stdout, output.stderr].concat())
    );
    String::from_utf8(output.stdout).unwrap()
}

/// What a leak would show up in.
#[derive(Debug, PartialEq)]
pub struct Resources {
    descriptors: usize,
    pinned: String,
    kernel_objects: String,
}

impl Resources {
    pub fn now() -> Self {
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        Self {
            descriptors: std::fs::read_dir("/proc/self/fd").unwrap().count(),
            pinned: status.lines().find(|line| line.starts_with("VmPin")).unwrap().into(),
            kernel_objects: shell("rdma resource show"),
        }
    }
}

/// Tries until there is an answer.
#[track_caller]
pub fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = std::time::Instant::now();
    loop {
        if let Some(answer) = attempt() {
            return answer;
        }
        assert!(start.elapsed() < PATIENCE, "it never happened");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Runs the calling test again in a process of its own, with these variables, and returns true.
/// In that process it returns false.
pub fn rerun_with(variables: &str) -> bool {
    if std::env::var_os("RERUN").is_some() {
        return false;
    }
    let (program, test) = (std::env::current_exe().unwrap(), std::thread::current());
    let test = test.name().unwrap();
    let output = shell(&format!("RERUN=1 {variables} {program:?} --ignored --exact {test}"));
    assert!(output.contains("1 passed"), "{output}");
    true
}
