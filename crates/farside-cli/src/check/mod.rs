//! `farside check`: checks a pair of hosts, and writes a report.
//!
//! The client leads. Each `step` is a child process on one host or on both, with a time limit, so a
//! stuck driver cannot hang the check. The two ends agree on steps through `link`, `plan` says which
//! to take, and `report` records them.

mod host;
mod link;
mod plan;
mod report;
mod speed;
mod step;

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use farside::Context;

use crate::failure::Result;
use report::Report;

#[derive(Debug, clap::Args)]
pub struct Args {
    #[arg(
        value_name = "ADDR",
        help = "The listener's address: host:port, [IPv6]:port, or a bare host or IP"
    )]
    address: String,
    /// Listen at ADDR for up to 10 minutes, and serve one check
    #[arg(long)]
    listen: bool,
    /// Where to write the report [default: farside-check-TIME.txt]
    #[arg(long, value_name = "FILE", conflicts_with = "listen")]
    report: Option<PathBuf>,
    /// How long to measure each speed
    #[arg(long, value_name = "S", default_value = "1", conflicts_with = "listen")]
    #[arg(value_parser = crate::bench::seconds)]
    seconds: f64,
    /// How long one step may take before it is ended and counts as failed
    #[arg(long, value_name = "S", default_value = "60", conflicts_with = "listen")]
    #[arg(value_parser = crate::bench::seconds)]
    timeout: f64,
}

pub fn run(args: &Args) -> Result {
    // The two ends talk over TCP, so that they still can when RDMA is broken.
    let context = Context::with_config(crate::settings(&[("transports", Some("tcp"))])?)?;
    if args.listen {
        return link::serve(&context, &args.address);
    }
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    let path = args.report.clone().unwrap_or_else(|| format!("farside-check-{now}.txt").into());
    let mut report = Report::create(path)?;
    let limit = Duration::from_secs_f64(args.timeout);
    let outcome = plan::check(&context, &args.address, args.seconds, limit, &mut report);
    report.finish(outcome)
}
