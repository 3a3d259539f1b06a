//! `farside devices`

use anstyle::Style;
use farside_verbs::{self as verbs, Device, DeviceAttributes, GidEntry, Port};
use serde_json::{Value, json};

use crate::failure::{Failure, Result, note};
use crate::output;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Show only these devices
    #[arg(value_name = "NAME")]
    names: Vec<String>,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
}

/// All that opening a device tells.
struct Details {
    limits: DeviceAttributes,
    ports: Vec<(Port, Vec<GidEntry>)>,
}

pub fn run(args: &Args) -> Result {
    let devices = if args.names.is_empty() {
        verbs::devices()
    } else {
        let named = args.names.iter().map(|name| Device::named(name));
        let named: verbs::Result<_> = named.collect();
        named.map_err(|missing| Failure::Usage(missing.to_string()))?
    };
    if devices.is_empty()
        && let Err(why) = verbs::availability()
    {
        note(format!("no RDMA devices: {why}"));
    }
    for device in &devices {
        let name = device.name();
        match (Details::of(device), args.json) {
            (Ok(details), true) => output::json(&device_json(device, &details))?,
            (Ok(details), false) => print_device(device, &details)?,
            (Err(why), true) => output::json(&json!({"name": name, "error": why.to_string()}))?,
            (Err(why), false) => output::line(format!("{}\n  {why}", heading(device)))?,
        }
    }
    Ok(())
}

impl Details {
    fn of(device: &Device) -> verbs::Result<Self> {
        let context = device.open()?;
        let with_gids = |port: Port| context.gids(port.number).map(|gids| (port, gids));
        let ports = context.ports()?.into_iter().map(with_gids);
        Ok(Self {
            limits: context.attributes().clone(),
            ports: ports.collect::<verbs::Result<_>>()?,
        })
    }
}

fn device_json(device: &Device, Details { limits, ports }: &Details) -> Value {
    json!({
        "name": device.name(),
        "guid": device.guid().to_string(),
        "node_type": device.node_type().to_string(),
        "transport": device.transport().to_string(),
        "firmware": limits.firmware,
        "vendor_id": limits.vendor_id,
        "vendor_part_id": limits.vendor_part_id,
        "numa_node": device.numa_node(),
        "max_qp": limits.max_qp,
        "max_qp_wr": limits.max_qp_wr,
        "max_cq": limits.max_cq,
        "max_cqe": limits.max_cqe,
        "max_mr": limits.max_mr,
        "max_mr_size": limits.max_mr_size,
        "atomics": limits.atomicity.to_string(),
        "unsupported": device.check_supported().err().map(|why| why.to_string()),
        "ports": Value::from_iter(ports.iter().map(port_json)),
    })
}

fn port_json((port, gids): &(Port, Vec<GidEntry>)) -> Value {
    let gid_json = |entry: &GidEntry| {
        json!({
            "index": entry.index,
            "gid": entry.gid.to_string(),
            "type": entry.kind.to_string(),
            "netdev": entry.interface,
            "address": entry.address().map(|ip| ip.to_string()),
        })
    };
    json!({
        "port": port.number,
        "state": port.state.to_string(),
        "link_layer": port.link_layer.to_string(),
        "lid": port.lid,
        "active_mtu": port.active_mtu.bytes(),
        "max_mtu": port.max_mtu.bytes(),
        "rate_gbps": port.rate_gbps(),
        "width_code": port.width_code,
        "speed_code": port.speed_code,
        "max_msg_size": port.max_msg_size,
        "gid_table_len": port.gid_table_len,
        "gids": Value::from_iter(gids.iter().map(gid_json)),
    })
}

fn heading(device: &Device) -> String {
    let (bold, name) = (Style::new().bold(), device.name().escape_debug());
    let (kind, guid) = (device.node_type(), device.guid());
    format!("{bold}{name}{bold:#}: {kind}, GUID {guid}")
}

fn print_device(device: &Device, Details { limits, ports }: &Details) -> Result {
    let mut text = heading(device);
    if !limits.firmware.is_empty() {
        text += &format!(", firmware {}", limits.firmware.escape_debug());
    }
    if let Some(node) = device.numa_node() {
        text += &format!(", NUMA node {node}");
    }
    text += &format!(
        "\n  up to {} QPs, {} CQs and {} MRs; atomics: {}",
        limits.max_qp, limits.max_cq, limits.max_mr, limits.atomicity
    );
    if let Err(why) = device.check_supported() {
        text += &format!("\n  {why}");
    }
    output::line(text)?;
    ports.iter().try_for_each(print_port)
}

fn print_port((port, gids): &(Port, Vec<GidEntry>)) -> Result {
    let rate = match port.rate_gbps() {
        Some(rate) => format!("{rate} Gb/s"),
        None => format!("rate unknown (width {}, speed {})", port.width_code, port.speed_code),
    };
    let lid = match port.lid {
        0 => String::new(),
        lid => format!(", LID {lid}"),
    };
    output::line(format!(
        "  port {}: {}, {}{lid}, {rate}, MTU {} of {}, messages up to {} bytes",
        port.number, port.state, port.link_layer, port.active_mtu, port.max_mtu, port.max_msg_size
    ))?;
    gids.iter().try_for_each(|entry| {
        let (index, kind, address) = (entry.index, entry.kind, entry.gid.ip());
        let interface = entry.interface.as_deref().unwrap_or("").escape_debug();
        output::line(format!("    GID {index:<3} {kind:10}  {address:26} {interface}").trim_end())
    })
}
