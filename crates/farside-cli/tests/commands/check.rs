//! `farside check`, with both ends on this host.

use std::process::Command;

use rustix::process::Signal;

use crate::program::{Background, Outcome, assert_has, farside, listen, on_stand_in};

const LISTEN: [&str; 3] = ["check", "--listen", "127.0.0.1:0"];

/// Where a test's report goes. It is removed at the end.
pub struct ReportFile(String);

impl ReportFile {
    pub fn new(name: &str) -> Self {
        Self(format!("{}/check-{name}-{}.txt", env!("CARGO_TARGET_TMPDIR"), std::process::id()))
    }

    /// Makes `command` a quick check of `address`.
    pub fn client<'a>(&self, command: &'a mut Command, address: &str) -> &'a mut Command {
        command.args(["check", address, "--seconds", "0.002", "--report", &self.0])
    }

    pub fn text(&self) -> String {
        std::fs::read_to_string(&self.0).unwrap()
    }
}

impl Drop for ReportFile {
    fn drop(&mut self) {
        _ = std::fs::remove_file(&self.0);
    }
}

/// The program, on a host without RDMA devices.
fn plain(args: &[&str]) -> Command {
    on_stand_in("none", args)
}

#[test]
fn without_adapters_it_checks_tcp_and_says_what_it_skipped() {
    let (report, (mut listener, address)) = (ReportFile::new("tcp"), listen(&mut plain(&LISTEN)));
    let printed = Outcome::of(report.client(&mut plain(&[]), &address)).expect(0, &[]).stdout;
    listener.finish().expect(0, &[]);
    let findings = [
        "ok    listener: farside ",
        "ok    tcp: every byte",
        "ok    tcp: put_bandwidth of 64 KiB: ",
        "skip  rails: the client has no usable RDMA port",
        "2 skipped, 0 failed",
    ];
    assert_has(printed, &findings);
    assert_has(report.text(), &findings);
    assert_has(report.text(), &["client$ farside doctor", "listener$ farside doctor", "--verify"]);
    assert!(!report.text().contains("a test's secret"));
}

/// The stand-in's devices reach no other process.
#[test]
fn software_devices_are_named_and_ports_that_reach_nothing_fail() {
    let report = ReportFile::new("software");
    let (mut listener, address) = listen(&mut on_stand_in("infiniband0", &LISTEN));
    Outcome::of(report.client(&mut on_stand_in("infiniband0", &[]), &address)).expect(1, &[]);
    listener.finish().expect(0, &[]);
    assert_has(
        report.text(),
        &[
            "It is a software device",
            "warn  client: infiniband0:1 reaches no port",
            "warn  listener: infiniband0:1 reaches no port",
            "fail  rails: ",
        ],
    );
}

#[test]
fn a_step_that_takes_too_long_is_stopped_and_the_check_goes_on() {
    let (report, (mut listener, address)) = (ReportFile::new("slow"), listen(&mut plain(&LISTEN)));
    let args = ["check", &address, "--seconds", "1000", "--timeout", "1", "--report", &report.0];
    Outcome::of(&mut plain(&args)).expect(1, &["a check failed"]);
    listener.finish().expect(0, &[]);
    assert_has(
        report.text(),
        &["fail  tcp: ", "stopped after 1s", "skip  tcp: speed", "skip  rails"],
    );
}

#[test]
fn either_end_leaves_when_the_other_dies() {
    for kills_client in [false, true] {
        let (report, (listener, address)) = (ReportFile::new("dies"), listen(&mut plain(&LISTEN)));
        let args = ["check", &address, "--seconds", "1000", "--report", &report.0];
        let mut client = Background::start(plain(&args).env("FARSIDE_CONNECT_TIMEOUT", "5s"));
        while !client.line().contains("listener: farside ") {}
        let (victim, mut survivor) =
            if kills_client { (client, listener) } else { (listener, client) };
        victim.signal(Signal::KILL);
        survivor.finish().expect(1, &[]);
        assert_has(report.text(), &[if kills_client { "has not finished" } else { "ended early" }]);
    }
}

#[test]
fn a_wrong_secret_leaves_a_report_of_this_host_without_either_secret() {
    let (report, (_listener, address)) = (ReportFile::new("secret"), listen(&mut plain(&LISTEN)));
    let mut client = plain(&[]);
    report.client(&mut client, &address).env("FARSIDE_SECRET", "hunter2");
    Outcome::of(client.env("FARSIDE_LOG", "trace")).expect(1, &[]);
    let text = report.text();
    assert_has(&text, &["client$ farside doctor", "fail  the check ended early"]);
    assert!(!text.contains("hunter2") && !text.contains("a test's secret"), "{text}");
}

#[test]
fn a_report_that_cannot_be_written_is_refused_at_once() {
    let (_listener, address) = listen(&mut farside(&LISTEN));
    let outcome = Outcome::of(&mut farside(&["check", &address, "--report", "no/such/report"]));
    assert_eq!(outcome.expect(1, &["cannot write the report"]).stdout, "");
}
