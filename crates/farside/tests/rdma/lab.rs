//! On the lab's Soft-RoCE.

use std::process::Command;

use farside::{Access, ErrorKind};

use crate::pair::*;
use crate::workout;

pub fn shell(command: &str) -> String {
    let output = Command::new("sh").args(["-ec", command]).output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{command}: {text}");
    text
}

/// Runs the calling test again under the usual locked-memory limit of 8 MiB, and returns true.
/// In that process it returns false.
fn rerun_with_8_mib() -> bool {
    rerun_with("prlimit --memlock=8388608 setpriv --bounding-set=-ipc_lock")
}

#[test]
#[ignore = "needs the lab"]
fn everything_works_on_soft_roce() {
    let (client, server) = pair(&[]);
    workout::run(&client, &server);
    workout::atomics(&client, &server, true);
    assert_eq!(workout::failure(&client, &server).kind(), ErrorKind::StaleKey);
}

#[test]
#[ignore = "needs the lab"]
fn at_8_mib_long_transfers_work_and_idle_buffers_make_room() {
    if rerun_with_8_mib() {
        return;
    }
    let (client, server) = pair(&[]);
    let (mut message, long) = (vec![0u8; 12 << 20], pattern(12 << 20, 1));
    let sending = client.peer.start_send(1, long.clone());
    server.peer.recv(1, &mut message).unwrap();
    sending.wait().unwrap();
    assert!(message == long);

    // Two workers lock 4 MiB. The pool keeps this buffer's 2 MiB registered after it is dropped.
    let (_small, remote) = share(&client, &server, 8192);
    remote.put(0, &client.context.buf(8192).unwrap()).unwrap();
    let mut large = client.context.buf(2 << 20).unwrap();
    large.truncate(8192);
    remote.put(0, &large).unwrap();
    drop(large);
    let (region, remote) = share(&client, &server, 3 << 20);
    remote.put(0, &long[..3 << 20]).unwrap();
    remote.flush().unwrap();
    assert!(contents(&region, 3 << 20) == long[..3 << 20]);
}

#[test]
#[ignore = "needs the lab"]
fn a_region_over_the_locked_memory_limit_is_refused_with_the_remedy() {
    if rerun_with_8_mib() {
        return;
    }
    let (client, server) = pair(&[]);
    let region = server.context.region(64 << 20, Access::READ_WRITE).unwrap();
    let error = client.peer.unpack(&region.key()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::LimitExceeded, "{error}");
    assert_has(error, &["64 MiB", "limit is 8 MiB", "ulimit -l"]);
    workout::atomics(&client, &server, false);
}

/// Queue pairs are made on first use, which may be long after the route was chosen.
#[test]
#[ignore = "needs the lab"]
fn an_unused_endpoint_follows_its_address_to_another_gid_slot() {
    let (client, server) = pair(&[("devices", "rxe1")]);
    assert_eq!(client.peer.paths()[0].to_string(), "rxe1:1, GID 1 (198.51.100.1), MTU 4096");
    let change = |steps: &[&str]| {
        steps
            .iter()
            .for_each(|step| drop(shell(&format!("ip address {step}/24 dev lab1; sleep 0.5"))))
    };
    change(&["delete 198.51.100.1", "add 192.0.2.1", "add 198.51.100.1"]);
    workout::atomics(&client, &server, false);
    drop((client, server));
    change(&["delete 198.51.100.1", "delete 192.0.2.1", "add 198.51.100.1"]);
}
