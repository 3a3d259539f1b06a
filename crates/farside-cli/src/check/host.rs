//! What a report says of each host.

use std::fmt;

use farside::Config;
use serde::{Deserialize, Serialize};

use super::step::{Outcome, Program};
use crate::failure::Result;

/// What Soft-RoCE and Soft-iWARP give for a vendor. No adapter gives 0, as older Soft-RoCE does.
const SOFTWARE_VENDORS: [u64; 3] = [0xff_ffff, 0x62_6d74, 0];

#[derive(Debug, Serialize, Deserialize)]
pub struct Host {
    version: String,
    kernel: String,
    processor: String,
    /// The value of `FARSIDE_DEVICES`.
    devices: String,
    pub has_perftest: bool,
}

/// An RDMA port.
#[derive(Debug)]
pub struct Port {
    pub name: String,
    pub description: String,
    pub is_software: bool,
    /// Why the check leaves it out.
    pub unusable: Option<String>,
}

impl Host {
    pub fn this(config: &Config) -> Result<Self> {
        let read = |path| std::fs::read_to_string(path).unwrap_or_default();
        let processors = read("/proc/cpuinfo");
        let model = processors.lines().find_map(|line| line.strip_prefix("model name"));
        let path = std::env::var_os("PATH").unwrap_or_default();
        let is_installed = |program: &Program| {
            std::env::split_paths(&path).any(|folder| folder.join(program.name()).is_file())
        };
        Ok(Self {
            version: env!("CARGO_PKG_VERSION").into(),
            kernel: read("/proc/sys/kernel/osrelease").trim().into(),
            processor: format!(
                "{} CPUs of {}",
                std::thread::available_parallelism().map_or(1, usize::from),
                model.unwrap_or(std::env::consts::ARCH).trim_start_matches(['\t', ' ', ':'])
            ),
            devices: config.get("devices")?.value().into(),
            has_perftest: Program::ALL.iter().all(is_installed),
        })
    }

    /// The ports in the output of `farside devices --json`.
    pub fn ports(&self, devices: &Outcome) -> Vec<Port> {
        let mut ports = Vec::new();
        for device in devices.rows() {
            let text = |value: &serde_json::Value| value.as_str().unwrap_or_default().to_owned();
            let (device_name, vendor) = (text(&device["name"]), device["vendor_id"].as_u64());
            let is_software = vendor.is_some_and(|vendor| SOFTWARE_VENDORS.contains(&vendor));
            if let Some(why) = device["error"].as_str().or(device["unsupported"].as_str()) {
                let (description, unusable) = (String::new(), Some(why.into()));
                ports.push(Port { name: device_name, description, is_software, unusable });
                continue;
            }
            for port in device["ports"].as_array().into_iter().flatten() {
                let (name, state) =
                    (format!("{device_name}:{}", port["port"]), text(&port["state"]));
                let mut wanted = self.devices.split(',');
                let unusable = if !wanted.any(|it| it == "auto" || it == name || it == device_name)
                {
                    Some("FARSIDE_DEVICES leaves it out".into())
                } else {
                    (!state.starts_with("active")).then(|| format!("its state is {state}"))
                };
                let link = format!("{}, MTU {}", text(&port["link_layer"]), port["active_mtu"]);
                let description = match is_software {
                    true => format!("{link}. It is a software device, and no adapter"),
                    false => format!(
                        "{link}, {} Gb/s, vendor {:#x}, part {}, firmware {}",
                        port["rate_gbps"],
                        vendor.unwrap_or_default(),
                        device["vendor_part_id"],
                        text(&device["firmware"])
                    ),
                };
                ports.push(Port { name, description, is_software, unusable });
            }
        }
        ports
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "farside {}, Linux {}, {}", self.version, self.kernel, self.processor)
    }
}
