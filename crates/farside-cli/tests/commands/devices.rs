use std::net::Ipv6Addr;

use serde_json::{Value, json};

use crate::program::{Outcome, assert_has, farside, on_stand_in, shell};

#[test]
fn a_list_is_empty_only_with_a_reason_and_a_wrong_name_exits_with_2() {
    let outcome = Outcome::of(&mut farside(&["devices", "--json"])).expect(0, &[]);
    assert_eq!(outcome.rows().is_empty(), outcome.stderr.contains("no RDMA devices: "));
    assert_eq!(Outcome::of(&mut farside(&["devices", "none0"])).status, Some(2));
}

/// What `ibv_devinfo -v` says of a device with one port, in the form of `farside devices --json`.
fn devinfo(name: &str) -> Value {
    let report = shell(&format!("ibv_devinfo -v -d {name}"));
    let fields = || report.lines().filter_map(|line| line.trim().split_once(":\t"));
    let text = |key| fields().find(|field| field.0 == key).unwrap().1.trim();
    let word = |key| text(key).split([' ', 'X']).next().unwrap();
    let number = |key| match word(key).strip_prefix("0x") {
        Some(hex) => u64::from_str_radix(hex, 16).unwrap(),
        None => word(key).parse().unwrap(),
    };
    let code = |key| text(key).rsplit(['(', ')']).nth(1).unwrap().parse::<u32>().unwrap();
    let float = |key| word(key).parse::<f64>().unwrap();
    let sysfs = |file: &str| shell(&format!("cat /sys/class/infiniband/{name}/{file}"));
    let gids = fields().filter_map(|(key, value)| {
        let index = key.strip_prefix("GID[")?.trim_matches([' ', ']']);
        let (gid, kind) = value.trim().split_once(", ").unwrap();
        let gid: Ipv6Addr = gid.parse().unwrap();
        Some(json!({
            "index": index.parse::<u32>().unwrap(),
            "gid": gid.to_string(),
            "type": kind,
            "netdev": sysfs(&format!("ports/1/gid_attrs/ndevs/{index}")).trim(),
            "address": gid.to_canonical().to_string(),
        }))
    });
    assert_eq!((number("phys_port_cnt"), sysfs("node_type").trim()), (1, "1: CA"));
    json!({
        "name": text("hca_id"),
        "guid": text("node_guid"),
        "node_type": "channel adapter",
        "transport": word("transport"),
        "firmware": text("fw_ver"),
        "vendor_id": number("vendor_id"),
        "vendor_part_id": number("vendor_part_id"),
        "numa_node": null,
        "max_qp": number("max_qp"),
        "max_qp_wr": number("max_qp_wr"),
        "max_cq": number("max_cq"),
        "max_cqe": number("max_cqe"),
        "max_mr": number("max_mr"),
        "max_mr_size": number("max_mr_size"),
        "atomics": (["none", "device", "global"][code("atomic_cap") as usize]),
        "unsupported": null,
        "ports": [{
            "port": number("port"),
            "state": word("state").trim_start_matches("PORT_").to_lowercase(),
            "link_layer": text("link_layer"),
            "lid": number("port_lid"),
            "active_mtu": number("active_mtu"),
            "max_mtu": number("max_mtu"),
            "rate_gbps": float("active_width") * float("active_speed"),
            "width_code": code("active_width"),
            "speed_code": code("active_speed"),
            "max_msg_size": number("max_msg_sz"),
            "gid_table_len": number("gid_tbl_len"),
            "gids": Value::from_iter(gids),
        }],
    })
}

#[test]
#[ignore = "needs the lab"]
fn json_agrees_with_ibv_devinfo_in_every_field() {
    let outcome = Outcome::of(&mut farside(&["devices", "--json"])).expect(0, &[]);
    assert_eq!(outcome.rows(), ["rxe0", "rxe1"].map(devinfo));
}

#[test]
#[ignore = "needs tools/stand-in"]
fn stand_in_devices_that_are_closed_or_strange_hide_no_other() {
    let devices = "denied0,future0,iwarp0,roce0";
    let outcome = Outcome::of(&mut on_stand_in(devices, &["devices", "--json"])).expect(0, &[]);
    let text = |name, field| outcome.row("name", name)[field].to_string();
    assert!(text("denied0", "error").contains("/dev/infiniband"));
    assert!(text("iwarp0", "unsupported").contains("iWARP"));
    assert_eq!(outcome.row("name", "roce0")["ports"][0]["rate_gbps"], 100.0);
    assert_eq!(outcome.row("name", "future0")["ports"][0]["rate_gbps"], Value::Null);

    let table = Outcome::of(&mut on_stand_in(devices, &["devices"])).expect(0, &[]).stdout;
    assert_has(
        table,
        &[
            "future0: unknown (42)",
            "active, unknown (9), LID 263, rate unknown (width 64, speed 3)",
            "GID 4   RoCE v1     192.0.2.11\n    GID 5   RoCE v2     192.0.2.11\n",
        ],
    );
}

#[test]
#[ignore = "needs the lab"]
fn a_lack_of_descriptors_is_not_blamed_on_the_kernel() {
    let report =
        shell(&format!("prlimit --nofile=4 {} devices 2>&1", env!("CARGO_BIN_EXE_farside")));
    assert_has(report, &["ulimit -n"]);
}
