//! Ranks on two hosts, however their names and networks are set up.

use std::time::Duration;

use farside::{Team, Transport};

use crate::failures::reduce_until_failure;
use crate::job::{Job, Process, Ranks, job, report, team_job};
use crate::joining::join_and_report;
use crate::namespaces::{Host, two_hosts};
use crate::reference::check_all;

/// Puts ranks 0 and 1 on the first host, and 2 and 3 on the second.
fn spread(job: &Job, hosts: &[Host; 2]) -> Job {
    (0..4).fold(job.env("FARSIDE_ROOT", "first:7000"), |job, rank| {
        job.wrap(rank, &hosts[rank / 2].entry())
    })
}

/// Checks every collective, and that each other rank is reached over shm or else over `network`.
pub fn check_two_hosts(team: &Team, network: Transport) {
    // The lab's network is slow.
    let large = if network == Transport::Verbs { 17_011 } else { 70_001 };
    for (count, roots) in [(0, 0..1), (3, 0..4), (large, 3..4)] {
        check_all(team, count, roots);
    }
    for rank in (0..4).filter(|rank| *rank != team.rank()) {
        let expected = if rank / 2 == team.rank() / 2 { Transport::Shm } else { network };
        assert_eq!(team.endpoint(rank).unwrap().transport(), expected);
    }
    team.barrier().unwrap();
}

#[test]
#[ignore = "needs root, for namespaces"]
fn ranks_connect_though_the_host_name_means_loopback_and_bridges_lead_nowhere() {
    let job = team_job(|team| {
        // Rank 1 met rank 0 over loopback, so nothing shows which of its addresses is good.
        if team.rank() == 3 {
            team.endpoint(1).unwrap();
        }
        check_two_hosts(&team, Transport::Tcp);
    });
    // One bridge has the same address on both hosts. The other seems to be a network that they
    // share, and swallows what is sent to it.
    let bridges = "for name in docker0 virbr0; do
            ip link add $name type bridge
            ip link add $name-a master $name up type veth peer name $name-b
            ip link set $name-b up; ip link set $name up
        done
        ip address add 192.0.2.1/24 dev docker0
        ip address add 198.51.100.$n/24 dev virbr0
        ip neighbour add 198.51.100.$((3 - n)) lladdr 02:00:00:00:00:01 dev virbr0";
    let hosts = two_hosts(["127.0.1.1", "203.0.113.1"], bridges);
    spread(&job, &hosts).env("FARSIDE_TRANSPORTS", "shm,tcp").run(4);
}

#[test]
#[ignore = "needs root, for namespaces"]
fn dual_stack_ranks_connect_to_ranks_with_only_ipv4() {
    let job = team_job(|team| check_two_hosts(&team, Transport::Tcp));
    for dual in [0, 1] {
        let hosts = two_hosts(["2001:db8::1 203.0.113.1"; 2], "");
        hosts[dual].run(&format!("ip address add 2001:db8::{}/64 dev cable nodad", dual + 1));
        hosts[1 - dual].run("echo 1 > /proc/sys/net/ipv6/conf/all/disable_ipv6");
        spread(&job, &hosts).env("FARSIDE_TRANSPORTS", "shm,tcp").run(4);
    }
}

#[test]
#[ignore = "needs root, for namespaces"]
fn ranks_connect_over_ipv6_alone() {
    let job = team_job(|team| check_two_hosts(&team, Transport::Tcp));
    let hosts = two_hosts(["2001:db8::1"; 2], "");
    for (n, host) in (1..).zip(&hosts) {
        host.run(&format!(
            "ip -4 address flush cable; ip address add 2001:db8::{n}/64 dev cable nodad"
        ));
    }
    spread(&job, &hosts).env("FARSIDE_TRANSPORTS", "shm,tcp").run(4);
}

#[test]
#[ignore = "needs root, for namespaces"]
fn ranks_connect_over_link_local_addresses_alone() {
    let job = team_job(|team| check_two_hosts(&team, Transport::Tcp));
    let hosts = two_hosts(["203.0.113.1"; 2], "");
    for (n, host) in (1..).zip(&hosts) {
        host.run(&format!("ip address flush cable; ip address add fe80::{n}/64 dev cable nodad"));
    }
    let job = spread(&job, &hosts).env("FARSIDE_ROOT", "[fe80::1%cable]:7000");
    job.env("FARSIDE_TRANSPORTS", "shm,tcp").run(4);
}

#[test]
#[ignore = "needs root, for namespaces"]
fn torchrun_hosts_meet_although_their_restart_counts_and_master_addresses_differ() {
    let job = job(|| join_and_report()).env("WORLD_SIZE", 2).env("LOCAL_WORLD_SIZE", 1);
    let hosts = two_hosts(["203.0.113.1"; 2], "");
    // Rank 0 is given its host's loopback address, and then one that its host does not have.
    for addresses in [["127.0.0.1", "first"], ["198.51.100.7", "203.0.113.1"]] {
        let ranks = [0, 1].map(|rank| {
            let job = job.env("RANK", rank).env("TORCHELASTIC_RESTART_COUNT", rank);
            let job = job.env("MASTER_ADDR", addresses[rank]).env("MASTER_PORT", 29500);
            Process::start(job.command(&hosts[rank].entry()))
        });
        assert_eq!(Ranks(ranks.into()).finish().concat(), ["joined"; 2]);
    }
}

#[test]
#[ignore = "needs root, for namespaces"]
fn a_cut_cable_ends_every_wait_and_names_a_rank_beyond_it() {
    let job = team_job(|team| reduce_until_failure(team));
    let hosts = two_hosts(["203.0.113.1"; 2], "");
    let job = spread(&job, &hosts).env("FARSIDE_TEST_COUNT", 1).env("FARSIDE_PEER_TIMEOUT", "1s");
    let ranks = job.start(4, 0..4);
    ranks.0.iter().for_each(|rank| assert_eq!(rank.next_report(), "running"));
    let start = std::time::Instant::now();
    hosts[0].run("ip link set cable down");
    for (rank, reports) in ranks.finish().into_iter().enumerate() {
        let beyond = if rank < 2 { 2 } else { 0 };
        assert!(reports[0].starts_with(&format!("PeerLost: rank {beyond} is lost")), "{reports:?}");
    }
    assert!(start.elapsed() < Duration::from_secs(10));
}

#[test]
#[ignore = "needs root, for namespaces"]
fn a_rank_whose_interface_has_no_address_fails_all_ranks_at_once() {
    let job = job(|| join_and_report());
    let hosts = two_hosts(["203.0.113.1"; 2], "ip link add bare type bridge");
    for error in spread(&job, &hosts).env_of(3, "FARSIDE_INTERFACES", "bare").run(4).concat() {
        assert!(error.starts_with("InvalidSetting") && error.contains("cable"), "{error}");
    }
}

#[test]
#[ignore = "needs root, for namespaces"]
fn ranks_in_their_own_pid_ipc_mount_and_user_namespaces_share_memory() {
    let job = team_job(|team| {
        check_all(&team, 5, 0..3);
        report(team.endpoint((team.rank() + 1) % 3).unwrap().transport());
        team.barrier().unwrap();
    });
    let own = ["unshare", "--map-root-user", "--pid", "--ipc", "--mount-proc", "--kill-child"];
    assert_eq!((0..3).fold(job, |job, rank| job.wrap(rank, &own)).run(3).concat(), ["shm"; 3]);
}
