//! Explains a failure by the locked-memory limit.

use std::fmt;

use crate::{Error, ErrorKind};

/// The error for a call that locks memory, if the limit can be its cause. `attempt` completes the
/// words "cannot ...".
#[cold]
pub(crate) fn blame_limit(attempt: impl fmt::Display, errno: i32) -> Option<Error> {
    let limit = locked_memory_limit().filter(|_| matches!(errno, libc::ENOMEM | libc::EPERM))?;
    let in_use = match pinned_bytes() {
        Some(pinned @ 1..) => format!(", of which {} is in use", Size(pinned)),
        _ => String::new(),
    };
    let text = format!(
        "cannot {attempt}: the locked-memory limit is {}{in_use}, and an adapter's own queues count \
         too (raise it with \"ulimit -l\", or \"--ulimit memlock=-1\" in Docker; under Slurm, \
         \"srun --propagate=NONE\" keeps the login node's limit from the job)",
        Size(limit)
    );
    Some(Error::explained(ErrorKind::LimitExceeded, errno, text))
}

fn locked_memory_limit() -> Option<u64> {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
    // SAFETY: `limit` is writable.
    unsafe { libc::getrlimit(libc::RLIMIT_MEMLOCK, &raw mut limit) };
    (limit.rlim_cur != libc::RLIM_INFINITY).then_some(limit.rlim_cur)
}

/// How much of this process's memory is pinned, by the kernel's count. That is what the locked-memory
/// limit applies to.
pub fn pinned_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmPin:"))?;
    Some(line.split_whitespace().next()?.parse::<u64>().ok()? << 10)
}

/// A byte count in the largest unit that gives it exactly.
pub(crate) struct Size(pub(crate) u64);

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (shift, unit) in [(30, "GiB"), (20, "MiB"), (10, "KiB")] {
            if self.0 != 0 && self.0.trailing_zeros() >= shift {
                return write!(f, "{} {unit}", self.0 >> shift);
            }
        }
        write!(f, "{} bytes", self.0)
    }
}
