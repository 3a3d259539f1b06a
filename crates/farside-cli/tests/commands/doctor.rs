use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::program::{Outcome, assert_has, farside, on_stand_in, shell, with_memlock};

const DOCTOR: &[&str] = &["doctor", "--json"];

#[track_caller]
fn assert_finding(outcome: &Outcome, check: &str, status: &str, words: &[&str]) {
    let row = outcome.row("check", check);
    assert_eq!(row["status"], status, "{outcome:#?}");
    assert_has(&row["message"], words);
}

#[test]
fn data_moves_on_shm_and_tcp_and_a_misspelt_setting_is_only_a_warning() {
    let outcome = Outcome::of(farside(DOCTOR).env("FARSIDE_PEER_TIMOUT", "1s")).expect(0, &[]);
    assert_finding(&outcome, "shm", "ok", &["checked data"]);
    assert_finding(&outcome, "tcp", "ok", &["checked data"]);
    assert_finding(&outcome, "settings", "warn", &["FARSIDE_PEER_TIMEOUT"]);
    assert!(!outcome.stdout.contains("a test's secret"));
    assert_eq!(outcome.stderr, "");
}

#[test]
fn a_bad_setting_or_a_required_transport_that_is_forbidden_fails() {
    let outcome =
        Outcome::of(farside(DOCTOR).env("FARSIDE_INTERFACES", "none0")).expect(2, &["none0"]);
    assert_finding(&outcome, "settings", "fail", &["none0", "lo"]);
    let outcome =
        Outcome::of(farside(DOCTOR).args(["--require", "shm"]).env("FARSIDE_TRANSPORTS", "tcp"));
    assert_finding(&outcome.expect(1, &[]), "shm", "fail", &["FARSIDE_TRANSPORTS"]);
}

#[test]
fn a_secret_that_is_missing_exposed_or_off_is_reported() {
    let file =
        Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("secret-{}", std::process::id()));
    let doctor = || {
        Outcome::of(farside(DOCTOR).env_remove("FARSIDE_SECRET").env("FARSIDE_SECRET_FILE", &file))
    };
    assert_finding(&doctor().expect(1, &[]), "secret", "fail", &["FARSIDE_SECRET_FILE"]);
    std::fs::write(&file, "words").unwrap();
    std::fs::set_permissions(&file, PermissionsExt::from_mode(0o644)).unwrap();
    assert_finding(&doctor().expect(0, &[]), "secret", "warn", &["chmod 600"]);
    std::fs::remove_file(&file).unwrap();
    assert_finding(
        &Outcome::of(farside(DOCTOR).env("FARSIDE_AUTH", "off")),
        "secret",
        "warn",
        &["FARSIDE_AUTH"],
    );
}

#[test]
#[ignore = "needs tools/stand-in"]
fn stand_in_without_devices_is_a_warning_unless_verbs_is_needed() {
    let outcome = Outcome::of(&mut on_stand_in("", DOCTOR)).expect(0, &[]);
    assert_finding(&outcome, "verbs", "warn", &["no RDMA device"]);
    assert_eq!(outcome.stderr, "");
    assert!(!outcome.stdout.contains("FARSIDE_TRANSPORTS"), "{outcome:#?}");
    let required = Outcome::of(on_stand_in("", DOCTOR).args(["--require", "verbs"])).expect(1, &[]);
    assert_finding(&required, "verbs", "fail", &["no RDMA device"]);
    Outcome::of(on_stand_in("", DOCTOR).env("FARSIDE_TRANSPORTS", "verbs")).expect(1, &[]);
}

#[test]
#[ignore = "needs tools/stand-in"]
fn stand_in_faults_each_come_with_their_fix() {
    let mut command = on_stand_in("denied0,efa0,infiniband0,roce0,second_port0", DOCTOR);
    let outcome = Outcome::of(command.args(["--require", "verbs"])).expect(0, &[]);
    assert_finding(&outcome, "denied0", "warn", &["read and write access to /dev/infiniband/"]);
    assert_finding(&outcome, "efa0", "warn", &["EFA"]);
    assert_finding(&outcome, "infiniband0:2", "warn", &["subnet manager"]);
    assert_finding(&outcome, "second_port0:1", "warn", &["cable"]);
    assert_finding(&outcome, "roce0:1 mtu", "warn", &["1024", "4200"]);
    assert_finding(&outcome, "rdma_cm", "warn", &["directly"]);
    assert_has(
        outcome.stdout,
        &["through infiniband0:1", "through second_port0:2", "through roce0:1, GID 5"],
    );
}

#[test]
#[ignore = "needs the lab"]
fn a_sound_host_has_no_warning() {
    let outcome = Outcome::of(farside(DOCTOR).args(["--require", "shm,verbs,tcp"])).expect(0, &[]);
    assert!(outcome.rows().iter().all(|row| row["status"] == "ok"), "{outcome:#?}");
    assert_has(outcome.stdout, &["through rxe0:1", "through rxe1:1"]);
}

#[test]
#[ignore = "needs the lab"]
fn a_small_locked_memory_limit_is_found() {
    let outcome = Outcome::of(&mut with_memlock(64 << 10, DOCTOR)).expect(0, &[]);
    assert_finding(&outcome, "locked_memory", "warn", &["64 KiB", "0 peers", "ulimit -l"]);
    assert_finding(&outcome, "verbs", "warn", &["64 KiB", "ulimit -l"]);
}

#[test]
#[ignore = "needs the lab"]
fn a_container_without_device_nodes_or_providers_is_told_so() {
    for (hidden, words) in
        [("/dev/infiniband", "pass /dev/infiniband"), ("/etc/libibverbs.d", "provider")]
    {
        let program = env!("CARGO_BIN_EXE_farside");
        let report = shell(&format!(
            "unshare --mount sh -c 'mount -t tmpfs none {hidden} && {program} doctor'"
        ));
        assert_has(
            report.lines().find(|line| line.starts_with("warn  rxe0")).unwrap_or(&report),
            &["warn  rxe0", words],
        );
    }
}

#[test]
#[ignore = "needs tools/stand-in"]
fn stand_in_adapters_are_mapped_to_numa_nodes_and_pcie_links() {
    let outcome = Outcome::of(&mut on_stand_in("rail0,rail1,rail2,rail7,roce0", DOCTOR));
    let first = "rail0 and rail1 at PCIe 0000:00:01.0, rail2 at PCIe 0000:00:03.0; ";
    assert_finding(&outcome, "numa node 0", "ok", &[first]);
    assert_finding(&outcome, "numa node 1", "ok", &["rail7 at PCIe 0000:40:07.0; "]);
    assert_finding(&outcome, "numa", "ok", &["roce0; the kernel names no node"]);
}

#[test]
#[ignore = "needs the lab"]
fn huge_pages_under_an_old_kernels_fork_protection_are_told_what_to_set() {
    let mut command = on_stand_in("old_kernel0", DOCTOR);
    shell("echo 1 > /proc/sys/vm/nr_hugepages");
    let (unset, set) =
        (Outcome::of(&mut command), Outcome::of(command.env("RDMAV_HUGEPAGES_SAFE", "1")));
    shell("echo 0 > /proc/sys/vm/nr_hugepages");
    assert_finding(&unset, "fork", "warn", &["set RDMAV_HUGEPAGES_SAFE=1"]);
    assert!(set.rows().iter().all(|row| row["check"] != "fork"));
}

#[test]
#[ignore = "needs tools/stand-in"]
fn stand_in_rings_count_towards_locked_memory() {
    let doctor = |bytes| {
        let plain = on_stand_in("rings0", DOCTOR);
        let variables = plain.get_envs().filter_map(|(name, value)| Some((name, value?)));
        Outcome::of(with_memlock(bytes, DOCTOR).envs(variables)).expect(0, &[])
    };
    let usual = doctor(8 << 20);
    assert_finding(&usual, "locked_memory", "warn", &["8 MiB", "a peer 78 KiB", "90 peers"]);
    assert_finding(&usual, "verbs", "ok", &["rings0"]);
    // The buffers alone would fit.
    assert_finding(&doctor(160 << 10), "verbs", "warn", &["160 KiB", "own queues", "ulimit -l"]);
}
