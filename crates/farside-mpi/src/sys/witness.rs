//! Names a rank that dies under MPICH's launcher, which does not.
//!
//! That launcher kills all ranks as soon as the PMI socket of one closes, before any of them can
//! speak. So a shell holds each rank's socket too, until it has said that the rank is gone. It is in
//! the rank's process group, so that the launcher ends it silently with a rank that it kills.

use std::ffi::c_int;
use std::io::{self, PipeReader, PipeWriter, Write};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::OnceLock;

const SCRIPT: &str =
    r#"read -r line || echo "farside: $0 on $(uname -n) ended before MPI_Finalize" >&2"#;

/// With the reader kept, a write raises no signal if the shell has gone.
static PIPE: OnceLock<(PipeReader, PipeWriter)> = OnceLock::new();

pub fn start() {
    let number = |name| std::env::var(name).ok()?.parse::<c_int>().ok();
    if let (Some(rank), Some(socket), None) = (number("PMI_RANK"), number("PMI_FD"), PIPE.get())
        && let Err(cause) = spawn(rank, socket)
    {
        tracing::warn!("rank {rank} will not be named if it dies: cannot start /bin/sh: {cause}");
    }
}

pub fn dismiss() {
    if let Some((_, writer)) = PIPE.get() {
        _ = (&*writer).write_all(b"\n");
    }
}

fn spawn(rank: c_int, socket: c_int) -> io::Result<()> {
    let (reader, writer) = io::pipe()?;
    let mut shell = Command::new("/bin/sh");
    shell.args(["-c", SCRIPT, &format!("rank {rank} (process {})", std::process::id())]);
    shell.env_clear().stdin(reader.try_clone()?);
    // SAFETY: these are system calls that take no pointers.
    let detach = move || unsafe {
        // It must not keep the program's own descriptors open, nor be a child for it to wait for.
        libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC);
        libc::fcntl(socket, libc::F_SETFD, 0);
        match libc::fork() {
            0 => Ok(()),
            -1 => Err(io::Error::last_os_error()),
            _ => libc::_exit(0),
        }
    };
    // SAFETY: `detach` neither allocates nor locks.
    let mut child = unsafe { shell.pre_exec(detach) }.spawn()?;
    _ = PIPE.set((reader, writer));
    // It fails if the program has the kernel reap its children.
    _ = child.wait();
    Ok(())
}
