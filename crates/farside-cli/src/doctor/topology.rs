//! The map of adapters and NUMA nodes.

use std::collections::BTreeMap;

use farside_verbs::Device;
use rustix::thread::{CpuSet, sched_getaffinity};

use super::{Report, Status};
use crate::failure::Result;

/// One finding for each node that has adapters. Those that share a PCIe link stand together.
pub(super) fn map(report: &mut Report, devices: &[Device]) -> Result {
    let mut nodes = BTreeMap::<_, Vec<&Device>>::new();
    devices.iter().for_each(|device| nodes.entry(device.numa_node()).or_default().push(device));
    let allowed = sched_getaffinity(None).unwrap_or_default();
    for (node, devices) in nodes {
        let mut links = BTreeMap::<_, Vec<_>>::new();
        for device in &devices {
            let root_port = device.pci_path().into_iter().nth(1);
            links.entry(root_port).or_default().push(device.name().escape_debug().to_string());
        }
        let links = Vec::from_iter(links.into_iter().map(|(root_port, names)| match root_port {
            Some(port) => format!("{} at PCIe {}", names.join(" and "), port.escape_debug()),
            None => names.join(", "),
        }));
        let local = devices[0].local_cpus();
        let own = local.iter().filter(|&&cpu| cpu < CpuSet::MAX_CPU && allowed.is_set(cpu)).count();
        let (check, nearness) = match node {
            Some(node) => {
                (format!("numa node {node}"), format!("this process may use {own} of its CPUs"))
            }
            None => ("numa".into(), "the kernel names no node".into()),
        };
        report.add(check, Status::Ok, format!("{}; {nearness}", links.join(", ")))?;
    }
    Ok(())
}
