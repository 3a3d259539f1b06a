use serde_json::{Value, json};

use crate::program::{Outcome, assert_has, farside, listen, with_memlock};

const LISTEN: &[&str] = &["ping", "--listen", "127.0.0.1:0"];

fn ping(address: &str, options: &[&str]) -> Outcome {
    Outcome::of(farside(&["ping", address, "--json", "-c3"]).args(options))
}

fn only_row(outcome: Outcome) -> Value {
    let [row] = outcome.expect(0, &[]).rows().try_into().unwrap();
    row
}

#[test]
fn one_listener_serves_each_transport_and_the_client_explains_its_choice() {
    let (mut listener, address) = listen(&mut farside(LISTEN));
    let shm = only_row(ping(&address, &[]));
    assert_eq!(
        [&shm["transport"], &shm["paths"], &shm["passed_over"]],
        [&json!("shm"), &json!([]), &json!([])]
    );
    assert!(shm["rtt_us"].as_f64().unwrap() > 0.0);
    assert_has(listener.line(), &["ping from 127.0.0.1:", "over shm"]);

    let tcp = Outcome::of(&mut farside(&["ping", &address, "--transport", "TCP"])).expect(0, &[]);
    assert_has(
        tcp.stdout,
        &["over tcp: data checked", "\n  not shm: FARSIDE_TRANSPORTS", "\n  not verbs: "],
    );
}

#[test]
fn failures_name_their_cause_and_leave_the_listener_serving() {
    let (listener, address) = listen(farside(LISTEN).args(["--transport", "tcp"]));
    Outcome::of(farside(&["ping", &address]).env("FARSIDE_SECRET", "another"))
        .expect(1, &["another secret"]);
    ping(&address, &["--transport", "shm"]).expect(
        1,
        &[
            "shm: the peer's FARSIDE_TRANSPORTS",
            "tcp: --transport leaves it out",
            "without --transport",
        ],
    );
    assert_eq!(only_row(ping(&address, &[]))["transport"], "tcp");
    drop(listener);
    ping(&address, &[]).expect(1, &["refused", "start the listener"]);
    ping("127.0.0.1:port", &[]).expect(2, &["not an address"]);
    ping(&address, &["--transport", "udp"]).expect(2, &["udp", "verbs"]);
}

#[test]
#[ignore = "needs the lab"]
fn over_verbs_the_path_is_shown_and_a_device_can_be_chosen() {
    let (_listener, address) = listen(&mut farside(&["ping", "--listen", "203.0.113.1:0"]));
    let path = |options: &[&str]| only_row(ping(&address, options))["paths"].clone();
    let rail =
        |device, gid| json!({"device": device, "port": 1, "gid_index": 1, "gid": gid, "mtu": 4096});
    let both = json!([rail("rxe0", "::ffff:203.0.113.1"), rail("rxe1", "::ffff:198.51.100.1")]);
    let row = only_row(ping(&address, &["--transport", "verbs"]));
    assert_eq!(row["paths"], both);
    let rails = row["rails"].as_array().unwrap();
    assert_eq!(Vec::from_iter(rails.iter().map(|rail| &rail["device"])), ["rxe0", "rxe1"]);
    assert!(rails.iter().all(|rail| rail["failure"].is_null()), "{rails:?}");
    assert!(rails.iter().map(|rail| rail["bytes_sent"].as_u64().unwrap()).sum::<u64>() >= 200_000);
    assert_eq!(path(&["--transport", "verbs", "--device", "rxe1"])[0]["device"], "rxe1");
    ping(&address, &["--device", "rxe"]).expect(2, &["no RDMA device is named rxe;", "rxe0, rxe1"]);
}

#[test]
#[ignore = "needs the lab"]
fn the_rdma_cm_settings_take_effect() {
    let (_listener, address) = listen(&mut farside(&["ping", "--listen", "203.0.113.1:0"]));
    let with = |name: &str, value: &str| {
        let mut command = farside(&["ping", &address, "--transport", "verbs", "-c1"]);
        Outcome::of(
            command.env("FARSIDE_LOG", "debug").env(format!("FARSIDE_RDMA_CM{name}"), value),
        )
    };
    with("_RESERVED_QPN", "yes").expect(2, &["FARSIDE_RDMA_CM_RESERVED_QPN=yes", "cannot reserve"]);
    with("_RESERVED_QPN", "try").expect(0, &["reserved=false", "found by RDMA-CM"]);
    with("_RESERVED_QPN", "no").expect(0, &["reserved=false", "found by RDMA-CM"]);
    with("", "off").expect(0, &["found by direct exchange"]);
    assert_has(
        with("_SOURCE_ADDRESS", "2001:db8::1").expect(0, &["found by RDMA-CM"]).stdout,
        &["(2001:db8::1)"],
    );
    with("_SOURCE_ADDRESS", "203.0.113.77")
        .expect(2, &["no usable RDMA port has it", "203.0.113.1"]);
}

#[test]
#[ignore = "needs the lab"]
fn a_tiny_locked_memory_limit_is_explained_and_the_usual_one_is_enough() {
    let (_listener, address) = listen(&mut farside(&["ping", "--listen", "203.0.113.1:0"]));
    let limited = |bytes, transports| {
        Outcome::of(&mut with_memlock(
            bytes,
            &["ping", &address, "--json", "-c1", "--transport", transports],
        ))
    };
    let words = ["limit is 64 KiB", "own queues", "ulimit -l"];
    limited(64 << 10, "verbs").expect(1, &words);
    assert_eq!(only_row(limited(64 << 10, "verbs,tcp").expect(0, &words))["transport"], "tcp");
    assert_eq!(only_row(limited(8 << 20, "verbs,tcp"))["transport"], "verbs");
}
