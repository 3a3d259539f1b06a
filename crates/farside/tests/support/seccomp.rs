//! A sandbox that denies system calls.

use std::io::Error;

/// Makes system calls fail with EPERM, for every thread of this process.
pub fn deny(calls: &[libc::c_long]) {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W, sock_filter};
    let step = |code: u32, k, jf| sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = vec![step(BPF_LD | BPF_W | BPF_ABS, 0, 0)];
    for &call in calls {
        steps.push(step(BPF_JMP | BPF_JEQ, call as u32, 1));
        steps.push(step(BPF_RET, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, 0));
    }
    steps.push(step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0));
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    let (mode, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_TSYNC);
    // SAFETY: the kernel only reads the program, during the call.
    let status = unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &program) };
    assert_eq!(status, 0, "seccomp: {}", Error::last_os_error());
}
