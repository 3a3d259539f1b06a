//! `farside bench`: measures through the public, safe API, with default settings.

mod application;
mod buffer;
mod collective;
mod messages;
mod one_sided;
mod options;
mod pair;
mod pattern;
mod plot;
mod report;
mod timing;

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use farside::{Buf, Context, ErrorKind, Team, Transport};

use crate::failure::{Failure, Result, note};
use crate::launch::Job;
use buffer::Heap;
pub use options::seconds;
use options::{Memory, Options, Test};
use pair::Pair;
use report::Report;
pub use report::{number, size_name};

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    options: Options,
    /// Use this transport alone: shm, verbs or tcp
    #[arg(long)]
    transport: Option<Transport>,
    /// Use this RDMA device, as in mlx5_0 or mlx5_0:1
    #[arg(long, value_name = "NAME")]
    device: Option<String>,
    /// How many processes to start, unless a launcher has started this one [default: 2]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(2..), conflicts_with_all = ["listen", "connect"])]
    ranks: Option<u16>,
    /// Do not pin those processes to cores
    #[arg(long)]
    no_pin: bool,
    /// Wait here for one client, which chooses the tests
    #[arg(long, value_name = "ADDR", conflicts_with_all = ["connect", "tests", "patterns", "plot"])]
    listen: Option<String>,
    /// Measure against a `farside bench --listen`
    #[arg(long, value_name = "ADDR")]
    connect: Option<String>,
    /// Draw the results
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
    /// Print one JSON object for each row
    #[arg(long)]
    json: bool,
    /// For bench/compare.py: each rank reads its rows from the pipe that has its number in this folder
    #[arg(long, hide = true, value_name = "FOLDER")]
    rows_from: Option<PathBuf>,
}

pub fn run(args: &Args) -> Result {
    let config = crate::settings(&[
        ("transports", args.transport.map(Transport::name)),
        ("devices", args.device.as_deref()),
    ])?;
    args.plot.as_deref().map(plot::check).transpose()?;
    // Made before any rank is started, so that a bad setting is reported once.
    let context = Context::with_config(config)?;
    let (team, leader) = match (&args.listen, &args.connect) {
        (Some(address), _) => (await_client(&context, address)?, 1),
        (_, Some(address)) => (Team::join(&context, 1, 2, address)?, 1),
        _ if Team::is_launched() => (Team::from_env_in(&context)?, 0),
        _ => {
            drop(context);
            return launch(args);
        }
    };
    if team.size() < 2 || args.ranks.is_some_and(|ranks| usize::from(ranks) != team.size()) {
        let (size, wanted) =
            (team.size(), args.ranks.map_or("2 or more".into(), |ranks| ranks.to_string()));
        return Err(Failure::Usage(format!(
            "the launcher started {size} ranks, and the benchmark needs {wanted}"
        )));
    }
    let options = args.options.of_rank(&team, leader)?;
    let mut report = (team.rank() == leader).then(|| Report::new(options.rows().len(), args.json));
    let rows: Box<dyn Iterator<Item = _>> = match &args.rows_from {
        Some(folder) => Box::new(rows_from(&folder.join(team.rank().to_string()))?),
        None => Box::new(options.rows().into_iter().map(Ok)),
    };
    measure_all(&team, leader, &options, rows, report.as_mut())
        .inspect_err(|_| team.abort("its benchmark failed"))?;
    match (report.map(Report::finish), &args.plot) {
        (Some(rows), Some(path)) => plot::draw(&rows, path),
        _ => Ok(()),
    }
}

fn launch(args: &Args) -> Result {
    let program =
        std::env::current_exe().map_err(|cause| Failure::cannot("find this program", cause))?;
    let job = Job::new(args.ranks.unwrap_or(2).into(), program, std::env::args_os().skip(1))
        .direct_output();
    if args.no_pin { job.unpinned() } else { job }.run()
}

fn await_client(context: &Context, address: &str) -> Result<Team> {
    note(format_args!("waiting for \"farside bench --connect\" at {address}"));
    loop {
        match Team::join(context, 0, 2, address) {
            Err(error) if error.kind() == ErrorKind::TimedOut => {}
            joined => return Ok(joined?),
        }
    }
}

/// A row for each line. Between rows the rank sleeps in a read, and leaves the CPUs to other jobs.
fn rows_from(path: &Path) -> Result<impl Iterator<Item = Result<(Test, usize)>> + use<>> {
    let file = File::open(path);
    let file = file.map_err(|cause| Failure::cannot(format_args!("open {path:?}"), cause))?;
    Ok(BufReader::new(file).lines().map(|line| {
        let line = line.map_err(|cause| Failure::cannot("read the next row", cause))?;
        options::row(&line).map_err(|why| Failure::Usage(format!("{line:?} is no row: {why}")))
    }))
}

fn measure_all(
    team: &Team,
    leader: usize,
    options: &Options,
    rows: impl Iterator<Item = Result<(Test, usize)>>,
    mut report: Option<&mut Report>,
) -> Result {
    // Launchers fill one host before the next, so the last rank is the farthest.
    let partner = if leader == 0 { team.size() - 1 } else { 0 };
    let transport = (team.rank() == leader)
        .then(|| team.endpoint(partner))
        .transpose()?
        .map(|endpoint| endpoint.transport());
    let wants_pair = options.rows().iter().any(|(test, _)| !test.is_collective());
    let pair =
        wants_pair.then(|| Pair::form(team, leader, partner, options)).transpose()?.flatten();
    // A hypervisor can take some tenths of a second to give busy virtual CPUs a core each.
    collective::time(team, options.seconds.min(0.25) * 2.0, |_| Ok(team.barrier()?))?;
    for row in rows {
        let (test, len) = row?;
        report.as_deref().inspect(|report| report.begin(test, len));
        let timing = match (&pair, options.memory) {
            _ if test.is_pattern() => application::measure(team, test, len, options)?,
            _ if test.is_collective() => collective::measure(team, test, len, options)?,
            (Some(pair), Memory::Heap) => pair.measure_test::<Heap<u8>>(test, len)?,
            (Some(pair), Memory::Registered) => pair.measure_test::<Buf>(test, len)?,
            (None, _) => timing::Timing::default(),
        };
        team.barrier()?;
        if let Some((report, transport)) = report.as_deref_mut().zip(transport) {
            let (transport, ranks) = match &pair {
                Some(pair) if !test.is_collective() => (pair.endpoint.transport(), 2),
                _ => (transport, team.size()),
            };
            report.add(report::Row { test, transport, ranks, len, timing })?;
        }
    }
    Ok(())
}

impl Pair<'_> {
    fn measure_test<B: buffer::Buffer>(&self, test: Test, len: usize) -> Result<timing::Timing> {
        match test {
            Test::PutLatency => one_sided::put_latency::<B>(self, len),
            Test::PutRate | Test::PutBandwidth => one_sided::put_stream::<B>(self, len),
            Test::GetLatency | Test::GetBandwidth => {
                one_sided::get::<B>(self, len, test == Test::GetLatency)
            }
            Test::FetchAddLatency => one_sided::fetch_add(self),
            Test::Latency => messages::latency::<B>(self, len),
            _ => messages::stream::<B>(self, len, test == Test::TouchedBandwidth),
        }
    }
}
