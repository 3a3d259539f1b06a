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
    const AMPLE: usize = 1 << 30;
    let size = |bytes: usize| match bytes {
        ..0x20_0000 => format!("{} KiB", bytes >> 10),
        _ => format!("{} MiB", bytes >> 20),
    };
    let Some([limit, worker, queue_pair]) = farside::locked_memory_budget(context.attributes())
    else {
        return Ok(match getrlimit(Resource::Memlock).current {
            Some(limit) => {
                format!("the limit of {} does not bind this process", size(limit as usize))
            }
            None => "unlimited".into(),
        });
    };
    let room = limit.saturating_sub(worker) / queue_pair;
    let [limit_text, worker, queue_pair] = [limit, worker, queue_pair].map(size);
    let budget = format!(
        "the limit is {limit_text}. With the adapter's own queues, a worker locks up to {worker} on each \
         adapter and a peer {queue_pair} on each rail, so at most {room} peers fit on one rail"
    );
    if limit >= AMPLE {
        return Ok(budget);
    }
    Err(format!(
        "{budget}, and every region that verbs peers use counts too (raise it with \"ulimit -l\", \
         LimitMEMLOCK in systemd, \"srun --propagate=NONE\" under Slurm, \
         or \"--ulimit memlock=-1\" in Docker)"
    ))
}
