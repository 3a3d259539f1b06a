//! Checks of the RDMA stack, from its libraries to each port's GIDs. They only warn: whether
//! verbs works is for a transfer to say.

use farside_verbs::{self as verbs, Context, Device, ForkSafety, GidType, LinkLayer, Port};
use rustix::process::{Resource, getrlimit};

use super::{Report, Status, topology};
use crate::failure::Result;

/// Gives the active ports that can be driven, named as in `mlx5_0:1`.
pub(super) fn check(report: &mut Report) -> Result<Vec<String>> {
    let devices = verbs::devices();
    let names: Vec<_> = devices.iter().map(Device::name).collect();
    let found = verbs::availability().map(|()| format!("found {}", names.join(", ")));
    report.add_outcome("libibverbs", found)?;

    let (mut active, mut opened) = (Vec::new(), None);
    for device in &devices {
        let context = device.check_supported().and_then(|()| device.open());
        match context.and_then(|context| Ok((context.ports()?, context))) {
            Ok((ports, context)) => {
                for port in &ports {
                    active.extend(check_port(report, &context, port)?);
                }
                opened = Some(context);
            }
            Err(why) => report.add(device.name(), Status::Warn, why)?,
        }
    }
    topology::map(report, &devices)?;
    if let Some(context) = opened {
        let cm = verbs::cm::availability().map(|()| "available");
        let direct = |why| format!("{why}; until then peers exchange LIDs or GIDs directly");
        report.add_outcome("rdma_cm", cm.map_err(direct))?;
        report.add_outcome("locked_memory", locked_memory(&context))?;
        if let Some(text) = verbs::fork_safety().ok().and_then(fork_warning) {
            report.add("fork", Status::Warn, text)?;
        }
    }
    Ok(active)
}

fn fork_warning(safety: ForkSafety) -> Option<&'static str> {
    let has_huge_pages = || {
        let count = std::fs::read_to_string("/proc/sys/vm/nr_hugepages");
        count.is_ok_and(|count| count.trim() != "0")
    };
    match safety {
        ForkSafety::Unprotected => {
            Some("a fork can take pages from under the adapter (set RDMAV_FORK_SAFE=1)")
        }
        _ if safety.refuses_huge_pages() && has_huge_pages() => Some(
            "this kernel needs fork protection, with which the host's explicit huge pages cannot be \
             registered, so regions do not use them (set RDMAV_HUGEPAGES_SAFE=1)",
        ),
        _ => None,
    }
}

/// Gives the port's name if it is active.
fn check_port(report: &mut Report, context: &Context, port: &Port) -> Result<Option<String>> {
    let name = format!("{}:{}", context.name(), port.number);
    if let Err(why) = context.address(port.number, None) {
        return report.add(name, Status::Warn, why).map(|()| None);
    }
    report.add(&name, Status::Ok, format!("{}, {}", port.state, port.link_layer))?;
    report.add_outcome(format!("{name} gid"), gid(context, port))?;
    let (mtu, most) = (port.active_mtu, port.max_mtu);
    let mtu = match port.link_layer {
        _ if mtu >= most => Ok(format!("{mtu} bytes")),
        LinkLayer::ETHERNET => Err(format!(
            "{mtu} of a possible {most} bytes, which costs bandwidth (give the interface and \
             every switch an MTU of 4200 or more)"
        )),
        _ => Err(format!("{mtu} of a possible {most} bytes (raise it in the subnet manager)")),
    };
    report.add_outcome(format!("{name} mtu"), mtu)?;
    Ok(Some(name))
}

fn gid(context: &Context, port: &Port) -> Result<String, String> {
    let best = context.best_gid(port.number, None).map_err(|e| e.to_string())?;
    let interface = best.interface.as_deref().unwrap_or("its interface");
    match best.kind {
        GidType::INFINIBAND => Ok(format!("GID {best}, LID {}", port.lid)),
        _ if best.gid.is_link_local() => Err(format!(
            "the best is GID {best}, which is link-local (give {} an IP address)",
            interface.escape_debug()
        )),
        GidType::ROCE_V1 => Err(format!(
            "the best is GID {best}, which passes no router (enable RoCE v2 on the adapter)"
        )),
        _ => Ok(format!("the best is GID {best}")),
    }
}

fn locked_memory(context: &Context) -> Result<String, String> {
    const AMPLE: u64 = 1 << 30;
    const QUICK_TO_TRY: u64 = 64 << 20;
    let Some(limit) = getrlimit(Resource::Memlock).current else {
        return Ok("unlimited".into());
    };
    let size = match limit {
        ..0x10_0000 => format!("{} KiB", limit >> 10),
        _ => format!("{} MiB", limit >> 20),
    };
    // CAP_IPC_LOCK lifts the limit, but not in every namespace, so only trying tells.
    let exceed = |domain: verbs::ProtectionDomain| domain.buffer(limit as usize + 1);
    if limit >= AMPLE {
        Ok(format!("the limit is {size}"))
    } else if limit <= QUICK_TO_TRY && context.protection_domain().and_then(exceed).is_ok() {
        Ok(format!("the limit of {size} does not bind this process"))
    } else {
        Err(format!(
            "the limit is {size}; a worker locks 2 MiB, and every region that verbs peers use counts \
             (raise it with \"ulimit -l\", LimitMEMLOCK in systemd, or \"--ulimit memlock=-1\" in Docker)"
        ))
    }
}
