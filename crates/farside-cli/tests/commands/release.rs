//! This program against that of release d32e9a8, which speaks only protocol version 1.
//!
//! `.ci/steps/15-release` builds that one, and names it in `FARSIDE_TEST_RELEASE`.

use std::net::TcpListener;
use std::process::Command;

use rustix::process::Signal;

use crate::program::{Background, Outcome, farside};

struct Build {
    command: fn(&[&str]) -> Command,
    /// What it says of the other.
    refusal: &'static str,
}

const TODAY: Build = Build {
    command: farside,
    refusal: "the peer speaks protocol version 1, and this side version 2 \
              (upgrade farside at the peer)",
};
const RELEASE: Build = Build {
    command: release,
    refusal: "the peer speaks protocol versions 2 to 2, and this side 1 to 1 \
              (upgrade the older farside)",
};

fn release(args: &[&str]) -> Command {
    let mut command = Command::new(std::env::var_os("FARSIDE_TEST_RELEASE").unwrap());
    for (name, value) in farside(&[]).get_envs() {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
    command.args(args);
    command
}

#[test]
#[ignore = "needs the release's program: run .ci/steps/15-release"]
fn both_ends_of_a_connection_name_the_versions() {
    for (server, client) in [(&TODAY, &RELEASE), (&RELEASE, &TODAY)] {
        let mut listener =
            Background::start(&mut (server.command)(&["ping", "--listen", "127.0.0.1:0"]));
        let address = listener.line().replace("listening on ", "");
        Outcome::of(&mut (client.command)(&["ping", &address])).expect(1, &[client.refusal]);
        // The listener goes on, and has long logged the refusal when a whole ping is through.
        Outcome::of(&mut (server.command)(&["ping", &address])).expect(0, &[]);
        listener.signal(Signal::KILL);
        let log = listener.finish().stderr;
        assert!(log.contains(server.refusal), "{log}");
    }
}

#[test]
#[ignore = "needs the release's program: run .ci/steps/15-release"]
fn both_ranks_of_a_team_name_the_versions() {
    let mut jobs = Vec::new();
    for builds in [[&TODAY, &RELEASE], [&RELEASE, &TODAY]] {
        let free = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        // Without an address, ranks meet on a Unix socket.
        for root in [free.to_string(), String::new()] {
            let job = format!("release-{}-{}", std::process::id(), jobs.len());
            jobs.push([0, 1].map(|rank| {
                let mut command = (builds[rank].command)(&["bench", "allreduce"]);
                command.env("FARSIDE_RANK", rank.to_string()).env("FARSIDE_SIZE", "2");
                command.env("FARSIDE_JOB", &job).env("FARSIDE_ROOT", &root);
                command.env("FARSIDE_CONNECT_TIMEOUT", "4s");
                (Background::start(&mut command), builds[rank].refusal)
            }));
        }
    }
    for (mut rank, refusal) in jobs.into_iter().flatten() {
        rank.finish().expect(1, &[refusal]);
    }
}
