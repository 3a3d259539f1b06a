//! What a process uses, and what it logs.

use std::fmt::Display;
use std::fs;
use std::io::{self, Write};
use std::sync::Mutex;

use crate::support::eventually;

/// A number from `/proc/PID/status`, where sizes are in KiB.
pub fn status(pid: impl Display, field: &str) -> usize {
    let text = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let value = text.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
    value.unwrap().split_whitespace().next().unwrap().parse().unwrap()
}

pub fn descriptors(pid: impl Display) -> usize {
    fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count()
}

/// The bytes of this process's heap that are in use, without what the allocator merely keeps.
pub fn allocated() -> usize {
    // SAFETY: the call only reads the allocator's counts.
    let heap = unsafe { libc::mallinfo2() };
    heap.uordblks + heap.hblkhd
}

/// What must return to where it began.
#[derive(Debug)]
pub struct Holdings {
    descriptors: usize,
    threads: usize,
    shared_mappings: usize,
    pinned: usize,
}

impl Holdings {
    pub fn now() -> Self {
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        let is_shared = |line: &&str| line.split(' ').nth(1).unwrap().ends_with('s');
        Self {
            descriptors: descriptors("self"),
            threads: status("self", "Threads"),
            shared_mappings: maps.lines().filter(is_shared).count(),
            pinned: status("self", "VmPin"),
        }
    }

    /// Threads end a moment after their work.
    #[track_caller]
    pub fn await_again(&self) {
        let what = format!("{:?} is {self:?} again", Self::now());
        let counts = |it: &Self| [it.descriptors, it.threads, it.shared_mappings, it.pinned];
        eventually(&what, || {
            counts(&Self::now()).iter().zip(counts(self)).all(|(&now, then)| now <= then)
        });
    }
}

static WARNINGS: Mutex<String> = Mutex::new(String::new());

/// Keeps this process's warnings for [`await_warning`].
pub fn keep_warnings() {
    struct Keeper;

    impl Write for Keeper {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            WARNINGS.lock().unwrap().push_str(&String::from_utf8_lossy(bytes));
            io::stderr().write_all(bytes).map(|()| bytes.len())
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    tracing_subscriber::fmt().with_max_level(tracing::Level::WARN).with_writer(|| Keeper).init();
}

#[track_caller]
pub fn await_warning(words: &str) {
    eventually(&format!("it warns of {words:?}"), || WARNINGS.lock().unwrap().contains(words));
}
