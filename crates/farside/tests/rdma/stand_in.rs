//! On the devices of `tools/stand-in`.

use std::time::Duration;

use farside::{Access, ErrorKind, Path, Transport};

use crate::pair::*;
use crate::workout;

const PATIENCE: Duration = Duration::from_secs(10);

/// Runs everything on a device, and gives the path that was chosen.
fn work_out(device: &str) -> Path {
    let (client, server) = pair(&[("devices", device)]);
    workout::run(&client, &server);
    if device != "no_atomics0" {
        workout::atomics(&client, &server, true);
    }
    client.peer.close().unwrap();
    client.peer.paths()[0].clone()
}

#[test]
#[ignore = "needs tools/stand-in"]
fn roce_v2_is_chosen_over_v1() {
    assert_eq!(work_out("roce0").to_string(), "roce0:1, GID 5 (192.0.2.11), MTU 1024");
}

#[test]
#[ignore = "needs tools/stand-in"]
fn infiniband_works_on_whichever_port_is_active() {
    assert_eq!((work_out("infiniband0").port, work_out("second_port0").port), (1, 2));
}

#[test]
#[ignore = "needs tools/stand-in"]
fn a_device_without_shared_receives_or_windows_works() {
    work_out("no_srq0");
    work_out("no_windows0");
}

#[test]
#[ignore = "needs tools/stand-in"]
fn small_limits_are_kept() {
    work_out("small0");
}

#[test]
#[ignore = "needs tools/stand-in"]
fn a_registration_that_outlasts_the_peer_timeout_loses_no_peer() {
    const LEN: usize = 64 << 20;
    let settings = [("devices", "slow0"), ("peer_timeout", "2s"), ("transports", "verbs,tcp")];
    let (client, server) = pair(&settings);
    let over_tcp = context(&[("peer_timeout", "2s"), ("transports", "tcp")]).worker().unwrap();
    let listener = server.worker.listen("127.0.0.1:0").unwrap();
    let calling = over_tcp.start_connect(listener.local_addr(), &[]);
    let (_accepted, bystander) = (listener.accept().unwrap(), calling.wait().unwrap());

    let (region, remote) = share(&client, &server, LEN);
    let data = client.context.register(vec![7u8; LEN]);
    remote.put(0, &data).and_then(|()| remote.flush()).unwrap();
    assert_eq!(region.load(LEN - 8).unwrap(), 0x0707_0707_0707_0707);
    assert_eq!(client.peer.transport(), Transport::Verbs);
    client.peer.check().and(server.peer.check()).and(bystander.check()).unwrap();
}

#[test]
#[ignore = "needs tools/stand-in"]
fn work_that_runs_late_and_out_of_order_does_no_harm() {
    work_out("late0");
}

#[test]
#[ignore = "needs tools/stand-in"]
fn without_atomics_the_cpu_serves_them() {
    work_out("no_atomics0");
    let builder = context(&[("devices", "no_atomics0")]).region_builder(Access::ATOMIC);
    assert_eq!(builder.adapter_atomics(true).build(8).unwrap_err().kind(), ErrorKind::Unsupported);
}

#[test]
#[ignore = "needs tools/stand-in"]
fn unknown_codes_leave_a_device_usable() {
    work_out("future0");
    let (client, server) = pair(&[("devices", "future0")]);
    workout::failure(&client, &server);
    assert_eq!(client.peer.rails()[0].losses, 1);
}

#[test]
#[ignore = "needs tools/stand-in"]
fn reserved_numbers_are_used_where_demanded_or_the_setting_is_blamed() {
    let demanding = |device| context(&[("devices", device), ("rdma_cm_reserved_qpn", "yes")]);
    // The stand-in has 64 numbers, so these must be given back.
    let server = demanding("roce0");
    (0..40).for_each(|_| drop(connect(&demanding("roce0"), &server).unwrap()));
    let error = connect(&demanding("small0"), &context(&[("devices", "small0")])).err().unwrap();
    assert_has(error, &["FARSIDE_RDMA_CM_RESERVED_QPN=yes", "small0 cannot reserve"]);
}

#[test]
#[ignore = "needs tools/stand-in"]
fn a_partition_that_one_side_names_binds_both() {
    let open = context(&[("devices", "infiniband0")]);
    let member =
        |pkey| context(&[("devices", "infiniband0"), ("pkey", pkey), ("service_level", "3")]);
    let (client, server) = connect(&member("0x42"), &open).unwrap();
    workout::atomics(&client, &server, false);
    assert_has(
        connect(&member("0x43"), &open).err().unwrap(),
        &["not in partition 0x0043", "0x8042"],
    );
}

#[test]
#[ignore = "needs tools/stand-in"]
fn devices_that_cannot_be_driven_are_passed_over_with_the_reason() {
    for (device, reason) in [("iwarp0", "iWARP"), ("efa0", "EFA"), ("denied0", "/dev/infiniband")] {
        let (client, _server) = pair(&[("devices", device), ("transports", "verbs,tcp")]);
        assert_eq!(client.peer.transport(), Transport::Tcp);
        assert_has(client.peer.passed_over().last().unwrap(), &[device, reason]);
    }
}

/// Forty queue pairs could have more work outstanding than their completion queue holds, and a
/// failure turns all of it into completions.
#[test]
#[ignore = "needs tools/stand-in"]
fn many_busy_endpoints_that_fail_never_overrun_their_completion_queue() {
    let (client, server) = pair(&[("devices", "small0")]);
    let listener = server.worker.listen("127.0.0.1:0").unwrap();
    let region = server.context.region(555, Access::READ).unwrap();
    let open = || {
        let connecting = client.worker.start_connect(listener.local_addr(), &[]);
        (listener.accept().unwrap(), connecting.wait().unwrap().unpack(&region.key()).unwrap())
    };
    let links = Vec::from_iter((0..40).map(|_| open()));
    // Once it is registered, no get waits for that while another passes it.
    let sink = client.context.region(555, Access::NONE).unwrap();
    links[0].1.start_get(0, sink.range(..8).unwrap()).wait().unwrap();
    let flood = |remote: &farside::RemoteRegion| {
        let get = |len| remote.start_get(0, sink.range(..len).unwrap());
        // This device never answers the first, so the rest stay outstanding.
        Vec::from_iter([555].into_iter().chain([8; 150]).map(get))
    };
    let gets = Vec::from_iter(links.iter().flat_map(|(_, remote)| flood(remote)));
    links.iter().for_each(|(accepted, _)| accepted.abort());
    for get in gets {
        assert_eq!(get.wait().unwrap_err().error.kind(), ErrorKind::PeerLost);
    }
    workout::run(&client, &server);
}

#[test]
#[ignore = "needs tools/stand-in"]
fn error_completions_full_of_rubbish_still_name_the_cause() {
    let (client, server) = pair(&[("devices", "roce0")]);
    assert_eq!(workout::failure(&client, &server).kind(), ErrorKind::StaleKey);
}

/// A device's event reaches only one of the workers that share it.
#[test]
#[ignore = "needs tools/stand-in"]
fn every_worker_hears_that_its_device_has_failed() {
    let shared = context(&[("devices", "doomed0")]);
    let pairs = [(); 3].map(|()| connect(&shared, &shared).unwrap());
    for (client, server) in &pairs {
        workout::atomics(client, server, false);
    }
    let (client, server) = &pairs[0];
    // This device fails when it is given a write of 666 bytes.
    _ = share(client, server, 666).1.put(0, &[0u8; 666][..]);
    for (client, server) in &pairs {
        let ends =
            [client, server].map(|side| side.peer.closed().timeout(PATIENCE).wait().unwrap_err());
        assert_has(format!("{ends:?}"), &["doomed0 failed"]);
    }
}

#[test]
#[ignore = "needs tools/stand-in"]
fn aborted_endpoints_use_up_no_receive_buffers() {
    let (client, server) = pair(&[("devices", "late0")]);
    let listener = server.worker.listen("127.0.0.1:0").unwrap();
    for _ in 0..300 {
        let connecting = client.worker.start_connect(listener.local_addr(), &[]);
        let (accepted, connected) = (listener.accept().unwrap(), connecting.wait().unwrap());
        connected.start_send(1, vec![1u8]).timeout(PATIENCE).wait().unwrap();
        accepted.start_recv(1, vec![0u8]).timeout(PATIENCE).wait().unwrap();
        accepted.abort();
    }
}
