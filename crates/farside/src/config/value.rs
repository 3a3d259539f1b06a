//! The kinds of value that settings take: how each is read and shown.

use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use super::units::{parse_duration, parse_size, show_duration, show_size};
use crate::address;
use crate::config::algorithms::Forced;
use crate::protocol::transport::Transport;

pub(super) struct Kind<T> {
    /// Completes the word "use" in an error.
    pub(super) forms: &'static str,
    /// Takes trimmed text.
    pub(super) parse: fn(&str) -> Option<T>,
    /// Gives text that `parse` reads as the same value.
    pub(super) show: fn(&T) -> String,
}

/// An RDMA device, or one port of it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct DeviceName {
    pub(crate) name: String,
    pub(crate) port: Option<u8>,
}

impl fmt::Display for DeviceName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)?;
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}

/// Whether an RDMA-CM handshake runs under a reserved QP number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ReservedQpn {
    Yes,
    No,
    Try,
}

pub(super) const SWITCH: Kind<bool> = Kind {
    forms: "on, yes, true or 1; off, no, false or 0",
    parse: switch,
    show: |&on| if on { "on" } else { "off" }.into(),
};

pub(super) const AUTO_SWITCH: Kind<Option<bool>> = Kind {
    forms: "auto, on or off",
    parse: |text| optional(text, switch),
    show: |value| value.as_ref().map_or("auto".into(), SWITCH.show),
};

pub(super) const RESERVED_QPN: Kind<ReservedQpn> = Kind {
    forms: "yes, no or try",
    parse: |text| match switch(text) {
        Some(true) => Some(ReservedQpn::Yes),
        Some(false) => Some(ReservedQpn::No),
        None => is_any(text, &["try", "auto"]).then_some(ReservedQpn::Try),
    },
    show: |choice| format!("{choice:?}").to_lowercase(),
};

pub(super) const ALGORITHMS: Kind<Forced> = Kind {
    forms: "auto, or pairs separated by commas, as in allreduce=ring,broadcast=tree. barrier: \
            doubling, tree; allreduce: doubling, halving, ring, tree; broadcast and reduce: tree, \
            ring, pipeline; reduce_scatter: doubling, halving, ring; scan and exclusive_scan: \
            doubling, ring; gather and scatter: tree, direct; allgather: bruck, ring; alltoall: bruck, direct",
    parse: |text| text.parse().ok(),
    show: Forced::to_string,
};

pub(super) const TRANSPORTS: Kind<Vec<Transport>> = Kind {
    forms: "some of shm, verbs and tcp, separated by commas",
    parse: |text| list(text, |item| item.parse().ok()),
    show: |items| join(items),
};

pub(super) const DEVICES: Kind<Vec<DeviceName>> = Kind {
    forms: "auto, or names with an optional port, separated by commas, as in mlx5_0:1,mlx5_1",
    parse: |text| {
        names(text, |item| {
            let (name, port) = match item.split_once(':') {
                Some((name, port)) => (name, Some(port.trim().parse().ok().filter(|&p| p > 0)?)),
                None => (item, None),
            };
            kernel_name(name.trim()).map(|name| DeviceName { name, port })
        })
    },
    show: |items| join(items),
};

pub(super) const INTERFACES: Kind<Vec<String>> = Kind {
    forms: "auto, or names separated by commas, as in eth1,eth2",
    parse: |text| names(text, kernel_name),
    show: |items| join(items),
};

pub(super) const BYTE: Kind<Option<u8>> = Kind {
    forms: "auto, or a number from 0 to 255",
    parse: |text| optional(text, integer),
    show: |value| value.map_or("auto".into(), |value| value.to_string()),
};

pub(super) const SERVICE_LEVEL: Kind<Option<u8>> = Kind {
    forms: "auto, or a number from 0 to 15",
    parse: |text| optional(text, |text| integer(text).filter(|&level| level < 16)),
    show: BYTE.show,
};

pub(super) const UP_TO_EIGHT: Kind<u8> = Kind {
    forms: "a number from 1 to 8",
    parse: |text| integer(text).filter(|count| (1..=8).contains(count)),
    show: u8::to_string,
};

/// The ring takes a shorter message in one piece, and cannot hold a longer one.
pub(super) const SHM_EAGER_LIMIT: Kind<usize> = Kind {
    forms: "a size from 16KiB to 256KiB",
    parse: |text| (SIZE.parse)(text).filter(|size| (16 << 10..=256 << 10).contains(size)),
    show: SIZE.show,
};

pub(super) const RAILS: Kind<Option<u8>> = Kind {
    forms: "auto, or a number from 1 to 8",
    parse: |text| optional(text, UP_TO_EIGHT.parse),
    show: BYTE.show,
};

pub(super) const NUMA_NODE: Kind<Option<u32>> = Kind {
    forms: "auto, or a node's number",
    parse: |text| optional(text, integer),
    show: |node| node.map_or("auto".into(), |node| node.to_string()),
};

pub(super) const PKEY: Kind<Option<u16>> = Kind {
    forms: "auto, or a key from 0x0001 to 0xffff other than 0x8000",
    // The top bit is the kind of membership, and partition 0 does not exist.
    parse: |text| optional(text, |text| integer(text).filter(|key| key & 0x7fff != 0)),
    show: |key| key.map_or("auto".into(), |key| format!("{key:#06x}")),
};

/// The bounds keep `Instant + Duration` and RDMA-CM's 31 bits of milliseconds from overflowing.
pub(super) const TIMEOUT: Kind<Duration> = Kind {
    forms: "a time from 1ms to 168h with its unit, as in 500ms, 10s or 1.5m",
    parse: |text| {
        let allowed = Duration::from_millis(1)..=Duration::from_hours(168);
        parse_duration(text).ok().filter(|t| allowed.contains(t))
    },
    show: |&time| show_duration(time),
};

pub(super) const SIZE: Kind<usize> = Kind {
    forms: "a size in bytes, as in 4096, 4K, 64MiB or 1.5g",
    parse: |text| parse_size(text).ok(),
    show: |&size| show_size(size),
};

pub(super) const IP_ADDRESS: Kind<Option<IpAddr>> = Kind {
    forms: "none, or an IPv4 or IPv6 address without a port",
    parse: |text| {
        let bare = text.strip_prefix('[').and_then(|t| t.strip_suffix(']'));
        optional(bare.unwrap_or(text), |text| text.parse().ok())
    },
    show: |ip| ip.map_or("none".into(), |ip| ip.to_string()),
};

pub(super) const ADDRESS: Kind<Option<String>> = Kind {
    forms: "none, host:port, [IPv6]:port, or a bare host or IP",
    parse: |text| optional(text, |text| Some(address::parse(text).ok()?.to_string())),
    show: |address| address.clone().unwrap_or_else(|| "none".into()),
};

pub(super) const SECRET: Kind<Option<String>> = Kind {
    forms: "any text that is hard to guess",
    parse: |text| Some((!text.is_empty()).then(|| text.to_owned())),
    show: |secret| if secret.is_some() { "(hidden)" } else { "" }.into(),
};

pub(super) const PATH: Kind<Option<PathBuf>> = Kind {
    forms: "a file's path",
    parse: |text| match text.strip_prefix("~/") {
        _ if text.is_empty() => Some(None),
        // A shell expands this, but a configuration file or a unit file does not.
        Some(rest) => Some(Some(std::env::home_dir()?.join(rest))),
        None => Some(Some(text.into())),
    },
    show: |path| path.iter().map(|path| path.display().to_string()).collect(),
};

pub(super) const LOG_FILTER: Kind<String> = Kind {
    forms: "off, error, warn, info, debug or trace, or a list such as warn,farside::transport=debug",
    parse: |text| Some(join(&list(&text.to_lowercase(), log_directive)?)),
    show: String::clone,
};

fn is_any(text: &str, words: &[&str]) -> bool {
    words.iter().any(|word| word.eq_ignore_ascii_case(text))
}

fn switch(text: &str) -> Option<bool> {
    let on = is_any(text, &["on", "yes", "true", "1", "y"]);
    (on || is_any(text, &["off", "no", "false", "0", "n"])).then_some(on)
}

fn integer<T: TryFrom<u32>>(text: &str) -> Option<T> {
    let value = match text.strip_prefix("0x").or_else(|| text.strip_prefix("0X")) {
        Some(digits) => u32::from_str_radix(digits, 16),
        None => text.parse(),
    };
    value.ok()?.try_into().ok()
}

fn optional<T>(text: &str, parse: impl Fn(&str) -> Option<T>) -> Option<Option<T>> {
    if is_any(text, &["auto", "automatic", "none"]) {
        return Some(None);
    }
    parse(text).map(Some)
}

/// At least one item. A repeated item keeps its first place, and a stray comma does no harm.
fn list<T: PartialEq>(text: &str, parse: impl Fn(&str) -> Option<T>) -> Option<Vec<T>> {
    let mut items = Vec::new();
    for item in text.split(',').map(str::trim).filter(|i| !i.is_empty()) {
        let item = parse(item)?;
        if !items.contains(&item) {
            items.push(item);
        }
    }
    (!items.is_empty()).then_some(items)
}

/// A list in which no item at all means that the library chooses.
fn names<T: PartialEq>(text: &str, parse: impl Fn(&str) -> Option<T>) -> Option<Vec<T>> {
    if is_any(text, &["auto", "automatic", "all"]) {
        return Some(Vec::new());
    }
    list(text, parse)
}

fn join(items: &[impl fmt::Display]) -> String {
    if items.is_empty() {
        return "auto".into();
    }
    let items: Vec<_> = items.iter().map(ToString::to_string).collect();
    items.join(",")
}

/// Refuses the patterns and exclusions that other libraries take, as in `^docker0` and `mlx5_*`.
fn kernel_name(text: &str) -> Option<String> {
    let odd = |c: char| c.is_whitespace() || c.is_control() || "/^=*;\"'".contains(c);
    (!text.is_empty() && !text.contains(odd)).then(|| text.to_owned())
}

fn log_directive(text: &str) -> Option<String> {
    let level = |text: &str| match text.trim() {
        "warning" => Some("warn".to_owned()),
        level @ ("off" | "error" | "warn" | "info" | "debug" | "trace") => Some(level.to_owned()),
        _ => None,
    };
    let is_target = |text: &str| {
        let allowed = |b: u8| b.is_ascii_alphanumeric() || b"_:".contains(&b);
        !text.is_empty() && text.bytes().all(allowed)
    };
    match text.split_once('=') {
        Some((target, rest)) if is_target(target.trim()) => {
            Some(format!("{}={}", target.trim(), level(rest)?))
        }
        Some(_) => None,
        // Any other bare word is a misspelt level, which would silence the log.
        None if text.starts_with("farside") && is_target(text) => Some(text.to_owned()),
        None => level(text),
    }
}
