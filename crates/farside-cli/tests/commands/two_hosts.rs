//! Wrong paths between the lab's two guests. Both run each test: host 1 pings, and host 2 listens.

use std::panic::{UnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use serde_json::Value;

use crate::bench::{COLLECTIVES, PAIR_TESTS, assert_rows};
use crate::check::ReportFile;
use crate::program::{Outcome, assert_has, farside, listen, shell};

type Settings<'a> = &'a [(&'a str, &'a str)];

static CLIENT_FAILED: AtomicBool = AtomicBool::new(false);

fn host() -> u8 {
    assert_eq!(std::env::var("LAB_HOSTS").as_deref(), Ok("2"));
    std::env::var("LAB_HOST").unwrap().parse().unwrap()
}

/// Waits until the other host has come as far.
fn meet() {
    static MEETINGS: AtomicU32 = AtomicU32::new(0);
    let number = MEETINGS.fetch_add(1, Ordering::Relaxed);
    let outcome =
        Outcome::of(std::process::Command::new("bash").args(["-c", &format!("meet test{number}")]));
    outcome.expect(0, &[]);
}

/// Runs a command on one host, while the other waits.
fn on_host(number: u8, command: &str) {
    if host() == number {
        shell(command);
    }
    meet();
}

/// Runs `body` on both hosts while host 2 listens, and then `undo` on both.
fn with_listener(undo: &str, body: impl FnOnce()) {
    let listener = (host() == 2).then(|| listen(&mut farside(&["ping", "--listen", "[::]"])));
    meet();
    body();
    drop(listener);
    shell(&format!("({undo}) || true"));
    meet();
    assert!(!CLIENT_FAILED.swap(false, Ordering::Relaxed));
}

/// Runs `client` on host 1, while host 2 waits. A failure is put off, to keep the two in step.
fn on_client(client: impl FnOnce() + UnwindSafe) {
    CLIENT_FAILED.fetch_or(host() == 1 && catch_unwind(client).is_err(), Ordering::Relaxed);
    meet();
}

fn ping(address: &str, settings: Settings) -> Outcome {
    let mut command = farside(&["ping", address, "--json", "-c3"]);
    // Several tests make RDMA-CM wait in vain.
    Outcome::of(command.env("FARSIDE_RDMA_CM_TIMEOUT", "1s").envs(settings.iter().copied()))
}

#[track_caller]
fn verbs_path(address: &str, settings: Settings) -> Value {
    ping(address, settings).expect(0, &[]).row("transport", "verbs")["paths"][0].clone()
}

/// Makes nft apply `rules` to RoCE packets that arrive.
fn filter(rules: &[&str]) -> String {
    let rules = rules.iter().map(|rule| format!("udp dport 4791 {rule}; "));
    format!(
        "nft 'table inet lab {{ chain arriving {{ type filter hook input priority 0; {} }}; }}'",
        String::from_iter(rules)
    )
}

#[test]
#[ignore = "needs the lab, with two hosts"]
fn the_gid_that_routes_is_chosen_and_a_forced_bad_one_is_shown_a_better() {
    // The address that leads nowhere takes the lower slot.
    let reorder =
        "ip address delete 203.0.113.1/24 dev lab0; ip address add 192.0.2.1/24 dev lab0; sleep 0.5
                   ip address add 203.0.113.1/24 dev lab0; sleep 0.5";
    with_listener("nft flush ruleset; ip address delete 192.0.2.1/24 dev lab0", || {
        on_host(1, reorder);
        on_host(2, &filter(&["ip saddr 192.0.2.1 drop"]));
        on_client(|| {
            let path = verbs_path("203.0.113.2", &[]);
            assert_eq!(
                (&path["gid"], &path["gid_index"]),
                (&"::ffff:203.0.113.1".into(), &3.into())
            );
            ping("203.0.113.2", &[("FARSIDE_GID_INDEX", "9")])
                .expect(2, &["FARSIDE_GID_INDEX=9", "203.0.113.1", "use 3"]);
            let forced = [("FARSIDE_GID_INDEX", "1"), ("FARSIDE_DEVICES", "rxe0")];
            ping("203.0.113.2", &forced).expect(2, &["FARSIDE_GID_INDEX=1", "192.0.2.1", "use 3"]);
        });
    });
}

#[test]
#[ignore = "needs the lab, with two hosts"]
fn when_roce_is_dropped_the_pair_falls_back_and_says_why() {
    with_listener("nft flush ruleset", || {
        on_host(2, &filter(&["drop"]));
        on_client(|| {
            let fallen =
                ping("203.0.113.2", &[]).expect(0, &["RDMA is not used"]).row("transport", "tcp");
            assert_has(&fallen["passed_over"][1], &["verbs", "UDP port 4791"]);
            let forbidden = ping("203.0.113.2", &[("FARSIDE_TRANSPORTS", "verbs")]);
            forbidden.expect(1, &["(203.0.113.1, RoCE v2)", "(203.0.113.2, RoCE v2)", "4791"]);
        });
    });
}

#[test]
#[ignore = "needs the lab, with two hosts"]
fn when_only_long_packets_are_dropped_the_mtu_is_lowered() {
    with_listener("nft flush ruleset", || {
        on_host(2, &filter(&["meta length > 1500 drop"]));
        on_client(|| assert_eq!(verbs_path("203.0.113.2", &[])["mtu"], 1024));
    });
}

#[test]
#[ignore = "needs the lab, with two hosts"]
fn a_listener_whose_address_comes_back_in_another_slot_is_reached_again() {
    let moved = "ip address delete 203.0.113.2/24 dev lab0; sleep 0.5; ip address add 192.0.2.2/24 dev lab0; sleep 0.5
                 ip address add 203.0.113.2/24 dev lab0; sleep 0.5
                 grep -q cb00:7102 /sys/class/infiniband/rxe0/ports/1/gids/3";
    let reach = || assert_eq!(verbs_path("203.0.113.2", &[])["gid"], "::ffff:203.0.113.1");
    with_listener("ip address delete 192.0.2.2/24 dev lab0", || {
        on_client(reach);
        on_host(2, moved);
        on_client(reach);
    });
}

#[test]
#[ignore = "needs the lab, with two hosts"]
fn verbs_works_over_ipv6_and_between_a_dual_stack_host_and_an_ipv4_one() {
    with_listener("true", || {
        on_client(|| assert_eq!(verbs_path("2001:db8::2", &[])["gid"], "2001:db8::1"));
        on_host(2, "ip address delete 2001:db8::2/64 dev lab0");
        on_client(|| assert_eq!(verbs_path("203.0.113.2", &[])["gid"], "::ffff:203.0.113.1"));
        on_host(2, "ip address add 2001:db8::2/64 dev lab0 nodad");
    });
}

#[test]
#[ignore = "needs the lab, with two hosts"]
fn the_traffic_class_is_on_the_wire_in_both_directions() {
    // Management packets go to queue pair 1, and are left out.
    let rules = filter(&["@th,104,24 1 accept", "ip dscp 26 counter accept", "counter"]);
    for rdma_cm in ["on", "off"] {
        let mut table = String::new();
        with_listener("nft flush ruleset", || {
            shell(&rules);
            meet();
            on_client(|| {
                drop(verbs_path(
                    "203.0.113.2",
                    &[("FARSIDE_TRAFFIC_CLASS", "104"), ("FARSIDE_RDMA_CM", rdma_cm)],
                ))
            });
            table = shell("nft list ruleset");
        });
        let counts = table
            .split("packets ")
            .skip(1)
            .map(|rest| rest.split(' ').next().unwrap().parse().unwrap());
        let [marked, unmarked]: [u32; 2] = Vec::from_iter(counts).try_into().unwrap();
        assert!(marked > 100 && unmarked == 0, "{table}");
    }
}

#[test]
#[ignore = "needs the lab, with two hosts"]
fn rdma_cm_is_waited_for_as_set_and_a_route_without_it_says_what_it_lacks() {
    // Management packets go to queue pair 1.
    const MANAGEMENT: &str = "@th,104,24 1";
    with_listener("nft flush ruleset", || {
        on_host(2, &filter(&[&format!("{MANAGEMENT} drop")]));
        on_client(|| {
            let lacks = ["WARN", "default traffic class", "FARSIDE_TRAFFIC_CLASS"];
            ping("203.0.113.2", &[]).expect(0, &lacks).row("transport", "verbs");
            let marked = ping("203.0.113.2", &[("FARSIDE_TRAFFIC_CLASS", "104")]);
            assert_eq!(marked.expect(0, &[]).stderr, "");
        });
        // Only the first request is lost, and the kernel takes seconds to repeat it.
        let once = filter(&[&format!("{MANAGEMENT} numgen inc mod 1000 0 drop")]);
        on_host(2, &format!("nft flush ruleset; {once}"));
        on_client(|| {
            let patient = [("FARSIDE_RDMA_CM_TIMEOUT", "10s"), ("FARSIDE_LOG", "debug")];
            ping("203.0.113.2", &patient).expect(0, &["found by RDMA-CM"]);
        });
    });
}

/// Host 1 chooses the tests, and gets the results.
fn bench(args: &[&str]) -> Outcome {
    meet();
    let mut command = farside(&["bench", "--transport", "verbs"]);
    match host() {
        1 => command.args(["--connect", "203.0.113.2"]).args(args),
        _ => command.args(["--listen", "[::]", "--json"]),
    };
    Outcome::of(&mut command).expect(0, &[])
}

#[test]
#[ignore = "needs the lab's two hosts"]
fn bench_moves_checked_data_and_batches_small_puts() {
    // The longest is registered where it lies, and the one before is copied.
    let verify =
        ["--json", "--verify", "--sizes", "8,70001,300001", "--depth", "4", "--seconds", "0.01"];
    let checked = ["heap", "registered"]
        .map(|memory| bench(&[&verify[..], &["--memory", memory]].concat()).rows());
    let batched = bench(&["put_rate", "--depth", "128", "--seconds", "0.5", "--json"]).rows();
    if host() == 1 {
        for rows in &checked {
            assert_rows(rows, &[&PAIR_TESTS[..], &COLLECTIVES].concat(), "verbs", 2);
        }
        let count = |name: &str| batched[0]["counters"][name].as_u64().unwrap();
        // The flush at the end is the one request that is not an inline put.
        assert_eq!(count("inlined") + 1, count("work_requests"));
        assert!(count("work_requests") >= 8 * count("posts"), "{batched:?}");
        assert!(count("work_requests") >= 32 * count("signalled"), "{batched:?}");
    }
}

/// These need `LAB_CABLES=2`.
mod two_cables {
    use super::*;

    fn rails() -> Vec<String> {
        let row = ping("203.0.113.2", &[]).expect(0, &[]).row("transport", "verbs");
        let paths = row["paths"].as_array().unwrap().iter();
        paths.map(|path| path["device"].as_str().unwrap().to_owned()).collect()
    }

    #[test]
    #[ignore = "needs the lab, with two hosts and two cables"]
    fn each_cable_that_works_is_a_rail() {
        with_listener("lab-cable mend 1", || {
            on_client(|| assert_eq!(rails(), ["rxe0", "rxe1"]));
            for fault in ["cut", "drop"] {
                on_host(2, &format!("lab-cable {fault} 1"));
                on_client(|| assert_eq!(rails(), ["rxe0"]));
                on_host(2, "lab-cable mend 1");
                on_client(|| assert_eq!(rails(), ["rxe0", "rxe1"]));
            }
        });
    }

    #[test]
    #[ignore = "needs the lab, with two hosts and two cables"]
    fn check_tries_each_rail_beside_perftest_and_then_both() {
        let listener = (host() == 2).then(|| listen(&mut farside(&["check", "--listen", "[::]"])));
        meet();
        if let Some((mut listener, _)) = listener {
            listener.finish().expect(0, &[]);
            return;
        }
        let (report, mut client) = (ReportFile::new("lab"), farside(&[]));
        let status = report.client(&mut client, "203.0.113.2").arg("--timeout=200").status();
        let printed = report.text();
        assert!(status.unwrap().success(), "{printed}");
        let rails = ["rail rxe0:1 to rxe0:1", "rail rxe1:1 to rxe1:1", "2 rails together"];
        for rail in rails {
            assert_has(&printed, &[&format!("ok    {rail} (software): every byte")]);
        }
        assert_eq!(printed.matches(", ratio ").count(), 10, "{printed}");
    }

    #[test]
    #[ignore = "needs the lab, with two hosts and two cables"]
    fn bench_shows_the_bytes_of_each_rail() {
        let long =
            ["put_bandwidth", "--verify", "--sizes", "4M", "--depth", "1", "--seconds", "0.01"];
        let (text, json) = (bench(&long), bench(&[&long[..], &["--json"]].concat()));
        if host() == 1 {
            assert_has(text.stdout, &["\n  rails: rxe", "rxe0:1 ", "rxe1:1 ", " MB"]);
            let rails = json.rows()[0]["rails"].clone();
            let sent = [0, 1].map(|rail| rails[rail]["bytes_sent"].as_u64().unwrap());
            assert!(sent[0].min(sent[1]) > 0 && sent[0] + sent[1] >= 8 << 20, "{rails}");
        }
    }
}
