//! Sandboxes, namespaces and signals.

use std::fs;
use std::time::Duration;

use farside::{Access, ErrorKind, Transport};
use libc::{CLONE_NEWIPC, CLONE_NEWNET, CLONE_NEWNS, CLONE_NEWPID, CLONE_NEWUSER};
use rustix::process::Resource;

use crate::gauges::Holdings;
use crate::on_every_transport;
use crate::routine::{connect_within, exercise, meet, receive_key};
use crate::sandbox::{Fork, isolate_network, limit, run, unshare};
use crate::seccomp::deny;
use crate::support::{Process, Test, assert_error};

on_every_transport!(ptrace_and_its_kin_are_not_needed, signals_interrupt_nothing);

/// Meets the other rank and works with it. Shared memory must be passed over for `reason`, if any.
fn work(process: &Process, expected: Transport, reason: Option<&str>) {
    let context = process.context();
    let endpoint = meet(process, &context);
    assert_eq!(endpoint.transport(), expected, "{:?}", endpoint.passed_over());
    if let Some(reason) = reason {
        assert!(endpoint.passed_over()[0].reason.contains(reason), "{:?}", endpoint.passed_over());
    }
    exercise(&context, &endpoint);
}

fn shm_or_tcp() -> Test {
    Test::on(Transport::Shm).set("transports", "shm,tcp")
}

fn ptrace_and_its_kin_are_not_needed(transport: Transport) {
    use libc::{SYS_membarrier, SYS_pidfd_getfd, SYS_process_vm_readv, SYS_process_vm_writev};
    Test::on(transport).run(2, |process| {
        deny(&[libc::SYS_ptrace, SYS_process_vm_readv, SYS_process_vm_writev, SYS_pidfd_getfd]);
        deny(&[SYS_membarrier]);
        work(process, transport, None);
    });
}

fn signals_interrupt_nothing(transport: Transport) {
    extern "C" fn ignore(_: libc::c_int) {}
    Test::on(transport).run(2, |process| {
        // SAFETY: the handler does nothing, and zeros are an action without SA_RESTART.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            action.sa_sigaction = ignore as *const () as usize;
            assert_eq!(libc::sigaction(libc::SIGPROF, &action, std::ptr::null_mut()), 0);
        }
        // As a profiler does, to every thread.
        std::thread::spawn(|| {
            loop {
                for task in fs::read_dir("/proc/self/task").unwrap().flatten() {
                    let thread: i32 = task.file_name().to_str().unwrap().parse().unwrap();
                    // SAFETY: it signals a thread of this process, or none.
                    unsafe {
                        libc::syscall(libc::SYS_tgkill, libc::getpid(), thread, libc::SIGPROF)
                    };
                }
                std::thread::sleep(Duration::from_millis(1));
            }
        });
        work(process, transport, None);
    });
}

#[test]
fn a_caller_without_shared_memory_uses_tcp() {
    shm_or_tcp().run(2, |process| {
        deny(&[libc::SYS_memfd_create][..process.rank]);
        work(process, Transport::Tcp, Some("not permitted"));
    });
}

#[test]
fn a_listener_without_shared_memory_uses_tcp() {
    shm_or_tcp().run(2, |process| {
        deny(&[libc::SYS_memfd_create][process.rank..]);
        work(process, Transport::Tcp, Some("not permitted"));
    });
}

#[test]
fn a_file_size_limit_kills_nobody() {
    shm_or_tcp().run(2, |process| {
        limit(Resource::Fsize, 64 << 10);
        work(process, Transport::Tcp, Some("ulimit -f"));
    });
    shm_or_tcp().run(2, |process| {
        // Rings fit under this limit, and a larger region is served.
        const LIMIT: usize = 5 << 20;
        limit(Resource::Fsize, LIMIT as u64);
        let context = process.context();
        let (endpoint, region) = (meet(process, &context), context.region(LIMIT + 8, Access::ALL));
        assert_eq!(endpoint.transport(), Transport::Shm);
        endpoint.send(0, &region.as_ref().unwrap().key().to_bytes()).unwrap();
        let remote = receive_key(&endpoint).unwrap();
        assert_eq!((remote.as_ptr(), remote.fetch_add(LIMIT, 1u64).unwrap()), (None, 0));
        exercise(&context, &endpoint);
    });
}

#[test]
#[ignore = "needs root"]
fn shared_memory_crosses_pid_ipc_mount_and_user_namespaces() {
    let all = CLONE_NEWPID | CLONE_NEWIPC | CLONE_NEWNS | CLONE_NEWUSER;
    for flags in [CLONE_NEWPID, CLONE_NEWIPC, CLONE_NEWNS, CLONE_NEWUSER, all] {
        shm_or_tcp().run(2, |process| {
            // A user namespace takes a single thread, and a pid namespace starts with a child.
            Fork::running(|| {
                unshare(flags);
                Fork::running(|| work(process, Transport::Shm, None)).join();
            })
            .join();
        });
    }
}

#[test]
#[ignore = "needs root"]
fn another_network_namespace_is_reached_over_tcp() {
    isolate_network();
    shm_or_tcp().run(2, |process| {
        let (other, host) = (process.peer(1 - process.rank), process.rank + 1);
        if process.rank == 0 {
            other.tell_text(std::process::id());
        } else {
            unshare(CLONE_NEWNET);
            run(&format!("ip link add cable type veth peer cable netns {}", other.hear_text()));
        }
        other.sync();
        run(&format!("ip address add 192.0.2.{host}/24 dev cable"));
        run("ip link set cable up");
        let context = process.context();
        let worker = context.worker().unwrap();
        let listener = worker.listen(format!("192.0.2.{host}:7000")).unwrap();
        other.sync();
        let endpoint = if host == 1 { listener.accept() } else { worker.connect("192.0.2.1:7000") };
        let endpoint = endpoint.unwrap();
        assert_eq!(endpoint.transport(), Transport::Tcp);
        assert!(endpoint.passed_over()[0].reason.contains("network namespace"));
        exercise(&context, &endpoint);
    });
}

#[test]
#[ignore = "needs root"]
fn a_call_that_the_kernel_joins_to_itself_counts_as_refused() {
    Test::on(Transport::Tcp).run(1, |process| {
        unshare(CLONE_NEWNET);
        run("ip link set lo up");
        fs::write("/proc/sys/net/ipv4/ip_local_port_range", "40000 40000").unwrap();
        let outcome = process.context().worker().unwrap().connect("127.0.0.1:40000");
        assert_error(outcome, ErrorKind::Unreachable, &["refused"]);
    });
}

#[test]
#[ignore = "needs root"]
fn callers_killed_during_set_up_leave_nothing_behind() {
    const FOLDERS: [&str; 4] = ["/dev/shm", "/run", "/tmp", "/var/tmp"];
    shm_or_tcp().run(2, |process| {
        unshare(CLONE_NEWNS);
        run("mount --make-rprivate /");
        FOLDERS.iter().for_each(|folder| run(&format!("mount -n -t tmpfs none {folder}")));
        std::env::set_current_dir("/tmp").unwrap();
        let other = process.peer(1 - process.rank);
        if process.rank == 0 {
            let worker = process.context().worker().unwrap();
            // A worker keeps its doorbell from the first peer on.
            connect_within(process, &worker, &worker).unwrap().0.close().unwrap();
            let (before, listener) = (Holdings::now(), process.listen(&worker));
            let last = loop {
                match listener.incoming().unwrap() {
                    caller if caller.data().is_empty() => drop(worker.accept(caller).unwrap()),
                    last => break last,
                }
            };
            drop((last, listener));
            before.await_again();
        } else {
            let (address, mut random) = (other.hear_text(), fastrand::Rng::with_seed(1));
            let call = |data: &[u8]| {
                let context = process.context();
                let _region = context.region(1 << 20, Access::ALL).unwrap();
                context.worker().unwrap().connect_with(&address, data).map(drop)
            };
            for _ in 0..100 {
                let caller = Fork::running(|| while call(&[]).is_ok() {});
                std::thread::sleep(Duration::from_micros(random.u64(..5000)));
                caller.kill();
            }
            assert_error(call(b"last"), ErrorKind::Rejected, &[]);
        }
        for folder in FOLDERS {
            assert_eq!(fs::read_dir(folder).unwrap().count(), 0, "something is left in {folder}");
        }
    });
}
