//! `farside bench`. Its figures are checked for sense, never for speed.

use serde_json::Value;

use crate::program::{Background, Outcome, assert_has, farside};

const QUICK: [&str; 4] = ["bench", "--json", "--seconds", "0.002"];
pub const PAIR_TESTS: [&str; 10] = [
    "put_latency",
    "put_rate",
    "put_bandwidth",
    "get_latency",
    "get_bandwidth",
    "fetch_add_latency",
    "latency",
    "rate",
    "bandwidth",
    "touched_bandwidth",
];
pub const COLLECTIVES: [&str; 5] = ["barrier", "allreduce", "broadcast", "allgather", "alltoall"];
const PATTERNS: [&str; 15] = [
    "halo",
    "window",
    "request_reply",
    "touched_allreduce",
    "touched_broadcast",
    "touched_allgather",
    "touched_alltoall",
    "reduce",
    "gather",
    "scatter",
    "reduce_scatter",
    "allgatherv",
    "alltoallv",
    "started_allreduce",
    "started_alltoall",
];

fn bench(args: &[&str]) -> Outcome {
    Outcome::of(farside(&QUICK).args(args))
}

/// Checks that each of `tests` has rows, and nothing else has.
#[track_caller]
pub fn assert_rows(rows: &[Value], tests: &[&str], transport: &str, ranks: u64) {
    let mut names: Vec<_> = rows.iter().map(|row| row["test"].as_str().unwrap()).collect();
    names.dedup();
    assert_eq!(names, tests);
    for row in rows {
        let test = row["test"].as_str().unwrap();
        let unit = [("rate", "M/s"), ("bandwidth", "GB/s"), ("", "us")]
            .into_iter()
            .find(|(end, _)| test.ends_with(end));
        assert_eq!(row["unit"], unit.unwrap().1);
        assert_eq!((&row["transport"], &row["ranks"]), (&transport.into(), &ranks.into()));
        assert!(row["value"].as_f64().unwrap() > 0.0 && row["bytes"].is_u64(), "{row}");
        if test.ends_with("latency") {
            assert!(row["p50"].as_f64().unwrap() <= row["p99"].as_f64().unwrap(), "{row}");
        }
    }
}

#[test]
fn with_no_test_named_it_tours_all_on_the_best_transport() {
    let rows = bench(&[]).expect(0, &[]).rows();
    assert_rows(&rows, &[&PAIR_TESTS[..], &COLLECTIVES].concat(), "shm", 2);
}

#[test]
fn every_byte_is_right_with_each_transport_memory_and_depth() {
    for transport in ["shm", "tcp"] {
        for more in [
            ["--misalign", "3", "--idle-endpoints", "2"],
            ["--depth", "5", "--memory", "registered"],
        ] {
            let args = ["--verify", "--sizes", "1,300k", "--transport", transport];
            let rows = bench(&[&args[..], &more, &PAIR_TESTS].concat()).expect(0, &[]).rows();
            assert_rows(&rows, &PAIR_TESTS, transport, 2);
            assert_eq!((&rows[0]["bytes"], &rows[1]["bytes"]), (&1.into(), &(300 << 10).into()));
        }
    }
}

#[test]
fn collectives_are_checked_on_any_number_of_ranks() {
    let rows =
        bench(&[&["--verify", "--ranks", "3", "--sizes", "6,70001"][..], &COLLECTIVES].concat())
            .expect(0, &[])
            .rows();
    assert_rows(&rows, &COLLECTIVES, "shm", 3);
}

#[test]
fn the_patterns_move_the_right_data_on_each_transport() {
    for (transport, ranks, sizes) in
        [("shm", 2, "0,22,70001"), ("shm", 5, "22,3000"), ("tcp", 3, "22,70001")]
    {
        let count = ranks.to_string();
        let args = ["--transport", transport, "--ranks", &count, "--sizes", sizes];
        let rows = bench(&[&["--patterns", "--verify"], &args[..]].concat()).expect(0, &[]).rows();
        assert_rows(&rows, &PATTERNS, transport, ranks);
        assert!(rows.iter().any(|row| row["bytes"] == 24), "sizes are whole elements");
    }
}

#[test]
fn the_patterns_run_unchecked_too() {
    let rows = bench(&["--patterns", "--sizes", "100"]).expect(0, &[]).rows();
    assert_rows(&rows, &PATTERNS, "shm", 2);
}

#[test]
fn each_rank_can_read_its_rows_from_a_file() {
    let folder = format!("{}/rows-{}", env!("CARGO_TARGET_TMPDIR"), std::process::id());
    std::fs::create_dir_all(&folder).unwrap();
    let run = |rows: &str| {
        (0..2).for_each(|rank| std::fs::write(format!("{folder}/{rank}"), rows).unwrap());
        bench(&["--rows-from", &folder])
    };
    let rows = run("halo 100\nlatency 8\n").expect(0, &[]).rows();
    assert_rows(&rows, &["halo", "latency"], "shm", 2);
    assert_has(run("halo\n").stderr, &["a test and a size"]);
    std::fs::remove_dir_all(&folder).unwrap();
}

#[test]
fn it_joins_the_job_of_a_launcher() {
    let program = env!("CARGO_BIN_EXE_farside");
    let outcome = Outcome::of(
        farside(&["run", "-n", "3", "--", program]).args(QUICK).args(["rate", "barrier"]),
    );
    let outcome = outcome.expect(0, &[]);
    assert_eq!(
        (&outcome.row("test", "rate")["ranks"], &outcome.row("test", "barrier")["ranks"]),
        (&2.into(), &3.into())
    );
}

#[test]
fn a_client_chooses_the_tests_of_a_listener() {
    let address =
        std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let mut server = Background::start(&mut farside(&["bench", "--listen", &address]));
    let rows = bench(&[
        "--connect",
        &address,
        "--transport",
        "tcp",
        "--verify",
        "get_latency",
        "allreduce",
    ])
    .expect(0, &[])
    .rows();
    assert_rows(&rows, &["get_latency", "allreduce"], "tcp", 2);
    assert_eq!(server.finish().expect(0, &[]).stdout, "");
}

#[test]
fn the_table_and_the_plot_show_each_row() {
    let folder = std::path::Path::new(env!("CARGO_TARGET_TMPDIR"));
    let plot = folder.join(format!("plot-{}.svg", std::process::id()));
    let mut command = farside(&[
        "bench",
        "--seconds",
        "2ms",
        "latency",
        "bandwidth",
        "--sizes",
        "0,4KiB",
        "--plot",
    ]);
    let table = Outcome::of(command.arg(&plot)).expect(0, &[]).stdout;
    assert_has(&table, &["p99", "4 KiB", "GB/s"]);
    assert_eq!(table.lines().count(), 5);
    assert_has(
        std::fs::read_to_string(&plot).unwrap(),
        &["<svg", "latency (shm)", "bandwidth (shm)"],
    );
    std::fs::remove_file(plot).unwrap();
}

#[test]
fn bad_options_are_refused_with_the_valid_ones() {
    bench(&["latncy"]).expect(2, &["latency"]);
    bench(&["--sizes", "8,lots"]).expect(2, &["lots"]);
    bench(&["--transport", "ib"]).expect(2, &["shm, verbs or tcp"]);
    bench(&["--plot", "results.png"]).expect(2, &[".svg"]);
    bench(&["--ranks", "1"]).expect(2, &["--ranks"]);
    Outcome::of(&mut farside(&["bench", "--seconds", "0"])).expect(2, &["above 0"]);
}

#[test]
#[ignore = "needs an RDMA device"]
fn it_starts_its_own_ranks_on_verbs() {
    let rows = bench(&["--transport", "verbs", "--verify", "put_latency", "barrier"])
        .expect(0, &[])
        .rows();
    assert_rows(&rows, &["put_latency", "barrier"], "verbs", 2);
}

#[test]
fn ranks_that_all_finish_leave_without_a_warning() {
    for ranks in ["2", "8"] {
        let outcome = bench(&["barrier", "--ranks", ranks]);
        assert_rows(&outcome.rows(), &["barrier"], "shm", ranks.parse().unwrap());
        assert!(!outcome.stderr.contains("gave up"), "{}", outcome.stderr);
    }
}
