//! Checks that concern every transport.

use std::os::unix::fs::MetadataExt;

use farside::{Config, Origin};
use rustix::process::{Resource, getrlimit};

use super::{Report, Status};
use crate::failure::Result;

pub(super) fn settings(report: &mut Report, config: &Config) -> Result {
    let set = config.settings().into_iter();
    let set = set.filter(|setting| *setting.origin() != Origin::Default);
    let set: Vec<_> = set.map(|s| format!("{}={}", s.name(), s.value())).collect();
    let summary = if set.is_empty() { "all at their defaults".into() } else { set.join(" ") };
    if config.unknown().is_empty() {
        report.add("settings", Status::Ok, summary)?;
    }
    let mut unknown = config.unknown().iter();
    unknown.try_for_each(|name| report.add("settings", Status::Warn, name))
}

pub(super) fn secret(report: &mut Report, config: &Config) -> Result {
    let outcome = match config.secret_file() {
        Err(error) => return report.add("secret", Status::Fail, error),
        Ok(None) if config.get("auth")?.value() == "off" => {
            Err("whoever reaches a listener can connect (unset FARSIDE_AUTH)".into())
        }
        Ok(None) => Ok("from FARSIDE_SECRET; peers need the same".into()),
        Ok(Some(file)) => match (file.metadata(), file.display()) {
            (Ok(about), name) if about.mode() & 0o007 != 0 => {
                Err(format!("every user has access to {name} (run \"chmod 600\" on it)"))
            }
            (_, name) => Ok(format!("in {name}; peers on other hosts need a copy")),
        },
    };
    report.add_outcome("secret", outcome)
}

pub(super) fn descriptors(report: &mut Report) -> Result {
    let outcome = match getrlimit(Resource::Nofile).current {
        Some(limit @ ..1024) => Err(format!(
            "the limit is {limit}, and each peer takes at least one (raise it with \"ulimit -n\")"
        )),
        Some(limit) => Ok(format!("the limit is {limit}")),
        None => Ok("unlimited".into()),
    };
    report.add_outcome("descriptors", outcome)
}
