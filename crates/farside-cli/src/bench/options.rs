//! What to measure, and how.

use clap::ValueEnum;
use farside::Team;
use serde::{Deserialize, Serialize};

use crate::failure::{Failure, Result};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// The choices that all ranks must share.
#[derive(Debug, clap::Args, Serialize, Deserialize)]
pub struct Options {
    /// The tests to run. With none, a short tour of all but the application patterns
    #[arg(value_name = "TEST")]
    tests: Vec<Test>,
    /// Run the application patterns, which are the tests from halo on. Each writes its data before a call and reads it after
    #[arg(long, conflicts_with = "tests")]
    #[serde(default)]
    patterns: bool,
    /// Sizes in bytes, as in 8,4K,1M. By default a few that suit each test
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = size)]
    sizes: Vec<usize>,
    /// How long to measure each row
    #[arg(long, value_name = "S", default_value = "0.2", value_parser = seconds)]
    pub seconds: f64,
    /// Check every byte that is moved. The figures then include the checking
    #[arg(long)]
    pub verify: bool,
    /// The local side's memory in the tests between two ranks
    #[arg(long, default_value = "heap")]
    pub memory: Memory,
    /// Start this many operations of a stream together, and then wait for them. With 1, calls are blocking
    #[arg(long, value_name = "N", default_value = "1", value_parser = clap::value_parser!(u16).range(1..))]
    pub depth: u16,
    /// Start heap buffers this many elements past a page boundary
    #[arg(long, value_name = "N", default_value = "0")]
    pub misalign: u8,
    /// Keep this many idle endpoints beside the one that is measured
    #[arg(long, value_name = "N", default_value = "0")]
    pub idle_endpoints: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub enum Memory {
    /// Ordinary vectors
    Heap,
    /// Buffers from the pool
    Registered,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, ValueEnum, Serialize, Deserialize)]
#[value(rename_all = "snake_case")]
#[serde(rename_all = "snake_case")]
pub enum Test {
    /// Half a round trip of puts with a signal
    PutLatency,
    /// A stream of puts, until all have arrived
    PutRate,
    /// The same, in bytes
    PutBandwidth,
    /// One get
    GetLatency,
    /// A stream of gets
    GetBandwidth,
    /// One 64-bit fetch-and-add
    FetchAddLatency,
    /// Half a round trip of tagged messages
    Latency,
    /// A stream of tagged messages, until all have arrived
    Rate,
    /// The same, in bytes
    Bandwidth,
    /// The same, with each message written before it is sent and read when it has arrived
    TouchedBandwidth,
    /// A barrier, on the slowest rank
    Barrier,
    /// A sum of f32 into a separate output
    Allreduce,
    /// A broadcast from a rotating root
    Broadcast,
    /// An allgather of this many bytes from each rank
    Allgather,
    /// An alltoall of this many bytes to each rank
    Alltoall,
    /// Two receives and two sends to the neighbours in a ring, started and then awaited
    Halo,
    /// 32 receives and 32 sends around a ring, started and then awaited
    Window,
    /// 32 requests from each rank to rank 0, with 8 unanswered at a time
    RequestReply,
    /// An allreduce whose data is written before and read after, as in all patterns
    TouchedAllreduce,
    /// The same for a broadcast
    TouchedBroadcast,
    /// The same for an allgather
    TouchedAllgather,
    /// The same for an alltoall
    TouchedAlltoall,
    /// A sum of f32 to a rotating root
    Reduce,
    /// A gather of this many bytes from each rank to a rotating root
    Gather,
    /// A scatter of this many bytes to each rank from a rotating root
    Scatter,
    /// A sum of f32 of which each rank gets this many bytes
    ReduceScatter,
    /// An allgather of blocks from a half to one and a half times this size
    Allgatherv,
    /// An alltoall of such blocks
    Alltoallv,
    /// An allreduce that is started and then awaited
    StartedAllreduce,
    /// The same for an alltoall
    StartedAlltoall,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    Microseconds,
    MillionsPerSecond,
    GigabytesPerSecond,
}

impl Test {
    pub fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
    }

    /// Whether all ranks take part, and not only two.
    pub fn is_collective(self) -> bool {
        self >= Self::Barrier
    }

    pub fn is_pattern(self) -> bool {
        self >= Self::Halo
    }

    pub fn unit(self) -> Unit {
        match self {
            Self::PutRate | Self::Rate => Unit::MillionsPerSecond,
            Self::PutBandwidth | Self::GetBandwidth | Self::Bandwidth | Self::TouchedBandwidth => {
                Unit::GigabytesPerSecond
            }
            _ => Unit::Microseconds,
        }
    }

    /// The sizes that the test takes, out of those that were asked for.
    fn sizes(self, wanted: &[usize]) -> Vec<usize> {
        match (self, wanted) {
            (Self::Barrier, _) => vec![0],
            (Self::FetchAddLatency, _) => vec![8],
            (Self::Allreduce, []) => vec![8, 4 * KIB, MIB],
            (_, []) if self.is_pattern() => vec![24, 3000, 100_000],
            _ if self == Self::Allreduce || self.is_pattern() => {
                wanted.iter().map(|len| len.next_multiple_of(size_of::<f32>())).collect()
            }
            (_, [_, ..]) => wanted.to_vec(),
            _ if self.is_collective() => vec![8, MIB],
            _ => match self.unit() {
                Unit::Microseconds => vec![8, 4 * KIB],
                Unit::MillionsPerSecond => vec![8],
                Unit::GigabytesPerSecond => vec![64 * KIB, MIB],
            },
        }
    }
}

impl Unit {
    pub fn name(self) -> &'static str {
        match self {
            Self::Microseconds => "us",
            Self::MillionsPerSecond => "M/s",
            Self::GigabytesPerSecond => "GB/s",
        }
    }
}

impl Options {
    /// Each test with each of its sizes.
    pub fn rows(&self) -> Vec<(Test, usize)> {
        let mut tests = self.tests.clone();
        if tests.is_empty() {
            let all = Test::value_variants().iter();
            tests.extend(all.filter(|test| test.is_pattern() == self.patterns));
        }
        tests
            .into_iter()
            .flat_map(|test| test.sizes(&self.sizes).into_iter().map(move |len| (test, len)))
            .collect()
    }

    /// The options of the rank `leader`, on every rank.
    pub fn of_rank(&self, team: &Team, leader: usize) -> Result<Self> {
        let unreadable =
            |cause| Failure::cannot("share the options (run the same farside on all ranks)", cause);
        let mut text = serde_json::to_vec(self).map_err(unreadable)?;
        let mut len = [text.len() as u32];
        team.broadcast(&mut len, leader)?;
        text.resize(len[0] as usize, 0);
        team.broadcast(&mut text, leader)?;
        serde_json::from_slice(&text).map_err(unreadable)
    }
}

/// Reads a test and a size, as in `halo 3000`.
pub fn row(line: &str) -> Result<(Test, usize), String> {
    let (test, len) = line.split_once(' ').ok_or("give a test and a size")?;
    let test = Test::from_str(test, false)?;
    Ok((test, test.sizes(&[size(len)?])[0]))
}

fn size(text: &str) -> Result<usize, String> {
    match farside::parse_size(text).map_err(|error| error.to_string())? {
        size if size as u64 > 1 << 40 => Err("that is more than a terabyte".into()),
        size => Ok(size),
    }
}

/// A plain number, or a duration with its unit.
pub fn seconds(text: &str) -> Result<f64, String> {
    let seconds = text
        .trim()
        .parse()
        .or_else(|_| farside::parse_duration(text).map(|time| time.as_secs_f64()));
    seconds
        .ok()
        .filter(|seconds| *seconds > 0.0 && *seconds <= 86_400.0)
        .ok_or_else(|| "give a time above 0 and up to a day, as in 0.5 or 200ms".into())
}
