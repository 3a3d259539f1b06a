//! Signals, taken one at a time by a thread that waits for them, with no handler.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr;
use std::time::Duration;

use libc::*;
use rustix::process::Pid;

/// These ask the job to end.
pub const ENDING: [c_int; 4] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM];
/// These are only passed on.
const PASSED: [c_int; 4] = [SIGUSR1, SIGUSR2, SIGTSTP, SIGCONT];
/// Tells the supervisor that the launcher has died. Nothing else sends this one.
pub const ORPHANED: c_int = SIGSTKFLT;

/// The signals that this thread, and the threads and processes that it starts, hold back.
pub struct Signals(sigset_t);

impl Signals {
    pub fn block() -> Self {
        // A signal that is ignored, as under `nohup`, stays so.
        let wanted = ENDING.into_iter().chain(PASSED).filter(|&s| !ignored(s));
        let waited = set(wanted.chain([SIGCHLD, ORPHANED]));
        // SAFETY: the default action is no handler. Ignoring SIGCHLD would discard exit statuses.
        unsafe { signal(SIGCHLD, SIG_DFL) };
        mask(SIG_BLOCK, &waited);
        // Using a terminal from the background must not stop this process.
        mask(SIG_BLOCK, &set([SIGTTIN, SIGTTOU]));
        Self(waited)
    }

    /// `None` if the time ran out, or the wait was interrupted.
    pub fn next(&self, limit: Option<Duration>) -> Option<c_int> {
        let limit = limit.map(|limit| timespec {
            tv_sec: limit.as_secs().min(3600) as _,
            tv_nsec: limit.subsec_nanos().into(),
        });
        let limit = limit.as_ref().map_or(ptr::null(), ptr::from_ref);
        // SAFETY: the set is initialised, and each of the other two may be null.
        let signal = unsafe { sigtimedwait(&self.0, ptr::null_mut(), limit) };
        (signal > 0).then_some(signal)
    }
}

/// Safe between `fork` and `exec`.
pub fn unblock_all() {
    mask(SIG_SETMASK, &set([]));
}

pub fn send(process: Pid, signal: c_int) {
    // SAFETY: takes no pointer.
    unsafe { kill(process.as_raw_pid(), signal) };
}

pub fn send_group(group: Pid, signal: c_int) {
    // SAFETY: takes no pointer.
    unsafe { killpg(group.as_raw_pid(), signal) };
}

/// Returns only in a container's first process, which such a signal cannot kill.
pub fn die_of(signal: c_int) {
    send(rustix::process::getpid(), signal);
    mask(SIG_UNBLOCK, &set([signal]));
}

pub fn name(signal: c_int) -> String {
    macro_rules! names {
        ($($name:ident)+) => {
            match signal {
                $($name => format!("signal {signal} ({})", stringify!($name)),)+
                _ => format!("signal {signal}"),
            }
        };
    }
    names!(SIGHUP SIGINT SIGQUIT SIGILL SIGTRAP SIGABRT SIGBUS SIGFPE SIGKILL SIGUSR1 SIGSEGV
        SIGUSR2 SIGPIPE SIGALRM SIGTERM SIGXCPU SIGXFSZ SIGSYS)
}

fn set(signals: impl IntoIterator<Item = c_int>) -> sigset_t {
    let mut set = MaybeUninit::zeroed();
    // SAFETY: all zeroes are a valid `sigset_t`, and both calls only change bits of it.
    unsafe {
        sigemptyset(set.as_mut_ptr());
        for signal in signals {
            sigaddset(set.as_mut_ptr(), signal);
        }
        set.assume_init()
    }
}

fn mask(how: c_int, set: &sigset_t) {
    // SAFETY: the set is initialised, and the old mask is not asked for.
    unsafe { pthread_sigmask(how, set, ptr::null_mut()) };
}

fn ignored(signal: c_int) -> bool {
    let mut action = MaybeUninit::<sigaction>::zeroed();
    // SAFETY: with no new action the call only fills `action`, for which all zeroes are valid too.
    unsafe {
        sigaction(signal, ptr::null(), action.as_mut_ptr());
        action.assume_init().sa_sigaction == SIG_IGN
    }
}
