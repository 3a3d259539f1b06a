//! Where memory lies, how large its pages are, and how much of it is locked.

use std::fs;

use farside::{Access, ErrorKind, Region};

use crate::lab::shell;
use crate::pair::*;

const LEN: usize = 16 << 20;

/// The lines of a file in /proc/self that describe the mapping at `address`.
fn about(address: usize, file: &str) -> String {
    let text = fs::read_to_string(format!("/proc/self/{file}")).unwrap();
    let rest = &text[text.find(&format!("\n{address:x}")).unwrap() + 1..];
    rest[..rest.find(if file == "smaps" { "VmFlags" } else { "\n" }).unwrap()].to_owned()
}

fn kib(region: &Region, field: &str) -> usize {
    let about = about(region.as_ptr().unwrap().addr().get(), "smaps");
    about.split(field).nth(1).unwrap().split_whitespace().nth(1).unwrap().parse().unwrap()
}

fn filled(transports: &str) -> Region {
    let region = context(&[("transports", transports)]).region(LEN, Access::READ_WRITE).unwrap();
    region.write(0, &vec![1u8; LEN]).unwrap();
    region
}

/// Undoes a change of the guest when it is dropped.
struct Undo(&'static str);

impl Drop for Undo {
    fn drop(&mut self) {
        shell(self.0);
    }
}

fn assert_is_guest() {
    let why = "this test changes the kernel's settings (run it with tools/lab-test)";
    assert!(std::env::var_os("LAB_HOST").is_some(), "{why}");
}

fn reserve_huge_pages() -> Undo {
    assert_is_guest();
    shell("echo 24 > /proc/sys/vm/nr_hugepages");
    Undo("echo 0 > /proc/sys/vm/nr_hugepages")
}

#[test]
fn regions_and_the_pool_go_on_the_node_that_is_asked_for() {
    if !fs::exists("/proc/self/numa_maps").unwrap() {
        // Without NUMA there is one node, and no policy to see.
        return drop(context(&[("numa_node", "0")]).region(LEN, Access::READ).unwrap());
    }
    let policy = |address: *const u8| about(address.addr(), "numa_maps");
    let of_region = |region: Region| policy(region.as_ptr().unwrap().as_ptr());
    for transports in ["shm", "tcp"] {
        let plain = context(&[("transports", transports)]);
        let builder = || plain.region_builder(Access::READ);
        assert!(!of_region(builder().build(LEN).unwrap()).contains("prefer"));
        assert_has(of_region(builder().numa_node(0).build(LEN).unwrap()), &["prefer:0"]);
        let missing = builder().numa_node(999).build(LEN).unwrap_err();
        assert_eq!(missing.kind(), ErrorKind::InvalidInput);
        assert_has(missing, &["NUMA node 999"]);

        let placed = context(&[("transports", transports), ("numa_node", "0")]);
        assert_has(of_region(placed.region(LEN, Access::READ).unwrap()), &["prefer:0"]);
    }
    let buf = context(&[("numa_node", "0")]).buf(LEN).unwrap();
    assert_has(policy(buf.as_ptr()), &["prefer:0"]);

    let mut config = farside::Config::default();
    config.set("numa_node", "999").unwrap();
    assert_has(farside::Context::with_config(config).unwrap_err(), &["FARSIDE_NUMA_NODE=999"]);
}

#[test]
#[ignore = "needs the lab"]
fn large_regions_get_transparent_huge_pages_shared_or_not() {
    assert_is_guest();
    let _undo = Undo("echo never > /sys/kernel/mm/transparent_hugepage/shmem_enabled");
    shell("echo advise > /sys/kernel/mm/transparent_hugepage/shmem_enabled");
    assert_eq!(kib(&filled("tcp"), "AnonHugePages"), LEN >> 10);
    assert_eq!(kib(&filled("shm"), "ShmemPmdMapped"), LEN >> 10);
}

#[test]
#[ignore = "needs the lab"]
fn explicit_huge_pages_are_taken_only_if_the_cgroup_allows_them() {
    if is_rerun() {
        let limit = "/tmp/cgroups/limited";
        for (bytes, page) in [("max", 2048), ("4194304", 4)] {
            fs::write(format!("{limit}/hugetlb.2MB.max"), bytes).unwrap();
            fs::write(format!("{limit}/cgroup.procs"), "0").unwrap();
            assert_eq!(["tcp", "shm"].map(|it| kib(&filled(it), "KernelPageSize")), [page; 2]);
        }
        return;
    }
    let _undo = reserve_huge_pages();
    shell(
        "mkdir -p /tmp/cgroups; mount -t cgroup2 none /tmp/cgroups
         echo +hugetlb > /tmp/cgroups/cgroup.subtree_control; mkdir /tmp/cgroups/limited",
    );
    rerun_with("");
}

#[test]
#[ignore = "needs the lab"]
fn huge_pages_do_not_break_the_fork_protection_of_an_old_kernel() {
    if is_rerun() {
        let (client, server) = pair(&[("devices", "old_kernel0")]);
        let region = server.context.region(LEN, Access::READ_WRITE).unwrap();
        let key = region.grant(4096..8192, Access::READ_WRITE).unwrap();
        let remote = client.peer.unpack(&key).unwrap();
        remote.put(0, &[7u64][..]).and_then(|()| remote.flush()).unwrap();
        assert_eq!(region.load(4096).unwrap(), 7);
        let is_safe = std::env::var_os("RDMAV_HUGEPAGES_SAFE").is_some();
        return assert_eq!(kib(&region, "KernelPageSize") == 2048, is_safe);
    }
    let _undo = reserve_huge_pages();
    rerun_with("../../tools/stand-in/run");
    rerun_with("RDMAV_HUGEPAGES_SAFE=1 ../../tools/stand-in/run");
}

#[test]
#[ignore = "needs the lab"]
fn a_shared_region_gets_huge_pages_when_it_is_registered() {
    let owner = context(&[("transports", "shm,verbs"), ("devices", "rxe0")]);
    let (client, server) = connect(&context(&[]), &owner).unwrap();
    let region = server.context.region(LEN, Access::READ).unwrap();
    region.write(LEN / 2, &[7u64]).unwrap();
    assert_eq!(kib(&region, "ShmemPmdMapped"), 0);
    let mut word = [0u64];
    client.peer.unpack(&region.key()).unwrap().get(LEN / 2, &mut word).unwrap();
    assert_eq!((word, kib(&region, "ShmemPmdMapped")), ([7], LEN >> 10));
}

/// Both ends are in this process, so each endpoint takes two queue pairs.
#[test]
#[ignore = "needs tools/stand-in"]
fn stand_in_queues_shrink_to_fit_a_low_limit_and_the_error_names_them() {
    if rerun_with("prlimit --memlock=8388608 setpriv --bounding-set=-ipc_lock") {
        return;
    }
    let (client, server) = pair(&[("devices", "rings0")]);
    let listener = server.worker.listen("127.0.0.1:0").unwrap();
    let mut kept = Vec::new();
    let error = loop {
        let connecting = client.worker.start_connect(listener.local_addr(), &[]);
        let (accepted, connected) = (listener.accept().unwrap(), connecting.wait().unwrap());
        let sending = connected.start_send(1, vec![1u8]);
        if let Err(error) = accepted.recv(1, &mut [0u8]) {
            break sending.wait().map_or_else(|failed| failed.error, |_| error);
        }
        kept.push((accepted, connected));
        assert!(kept.len() < 100, "the limit does not bind");
    };
    assert!(kept.len() >= 45, "{} endpoints", kept.len());
    assert_has(error, &["limit is 8 MiB", "own queues", "ulimit -l"]);
    kept[0].0.send(2, &[2u8]).and_then(|()| kept[0].1.recv(2, &mut [0u8])).unwrap();
}
