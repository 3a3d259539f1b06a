//! The two ranks of a point-to-point test. The leader says how many rounds to run, and holds the clock.

use std::net::SocketAddr;

use farside::{
    Access, Context, Endpoint, Failed, Key, Outcome, Region, RemoteRegion, Request, Team, Worker,
};

use super::buffer::Buffer;
use super::options::Options;
use super::timing::{Timing, timed};
use crate::failure::Result;

pub const DATA: u64 = 0;
const CONTROL: u64 = 1;

pub struct Pair<'a> {
    pub worker: Worker,
    pub endpoint: Endpoint,
    pub is_leader: bool,
    pub options: &'a Options,
    _idle: Vec<Endpoint>,
}

impl<'a> Pair<'a> {
    /// All ranks call this. Those that are neither `leader` nor `partner` get `None`.
    pub fn form(
        team: &Team,
        leader: usize,
        partner: usize,
        options: &'a Options,
    ) -> Result<Option<Self>> {
        let is_leader = team.rank() == leader;
        if !is_leader && team.rank() != partner {
            return Ok(None);
        }
        let (worker, between) =
            (team.context().worker()?, team.endpoint(if is_leader { partner } else { leader })?);
        let count = 0..options.idle_endpoints;
        let (endpoint, idle) = if is_leader {
            let mut port = [0u16];
            between.recv(CONTROL, &mut port)?;
            let address = with_port(between.peer_addr(), port[0]);
            (
                worker.connect(address)?,
                count.map(|_| worker.connect(address)).collect::<Result<_, _>>()?,
            )
        } else {
            let listener = worker.listen(with_port(between.local_addr(), 0))?;
            between.send(CONTROL, &[listener.local_addr().port()])?;
            let accept =
                || listener.start_accept().timeout(std::time::Duration::from_secs(60)).wait();
            (accept()?, count.map(|_| accept()).collect::<Result<_, _>>()?)
        };
        Ok(Some(Self { worker, endpoint, is_leader, options, _idle: idle }))
    }

    pub fn context(&self) -> &Context {
        self.worker.context()
    }

    pub fn buffer<B: Buffer>(&self, len: usize) -> Result<B> {
        B::new(self.context(), len, self.options.misalign)
    }

    /// A region of `len` bytes on each side, which starts with `contents`: this side's, and the other's.
    pub fn regions(&self, len: usize, contents: &[u8]) -> Result<(Region, RemoteRegion)> {
        let region = self.context().region(len, Access::ALL)?;
        region.write(0, contents)?;
        let sending = self.endpoint.start_send(CONTROL, region.key().to_bytes());
        let mut key = [0u8; 256];
        let len = self.endpoint.recv(CONTROL, &mut key)?.len;
        sending.wait().map_err(farside::Error::from)?;
        let remote = self.endpoint.unpack(&Key::from_bytes(&key[..len])?)?;
        self.meet().map(|()| (region, remote))
    }

    /// Returns once both sides have come here.
    pub fn meet(&self) -> Result {
        self.tell(0)?;
        self.hear().map(drop)
    }

    pub fn tell(&self, number: u64) -> Result {
        Ok(self.endpoint.send(CONTROL, &[number])?)
    }

    pub fn hear(&self) -> Result<u64> {
        let mut number = [0u64];
        self.endpoint.recv(CONTROL, &mut number)?;
        Ok(number[0])
    }

    /// Times batches. Both sides call `batch` with the same counts of rounds.
    pub fn measure(&self, mut batch: impl FnMut(u64) -> Result) -> Result<Timing> {
        if !self.is_leader {
            while let rounds @ 1.. = self.hear()? {
                self.tell(0)?;
                batch(rounds)?;
            }
            return Ok(Timing::default());
        }
        let (mut counters, mut rails) = Default::default();
        let timing = Timing::of(self.options.seconds, |rounds| {
            self.tell(rounds)?;
            self.hear()?;
            let before = (self.endpoint.counters(), self.endpoint.rails());
            timed(|| batch(rounds)).inspect(|_| {
                counters = Some([before.0, self.endpoint.counters()]);
                rails = [before.1, self.endpoint.rails()];
            })
        })?;
        self.tell(0).map(|()| Timing { counters, rails, ..timing })
    }

    /// Times rounds of which each ends before the next starts, first in batches and then one by one.
    #[inline(always)]
    pub fn measure_each(&self, mut round: impl FnMut() -> Result) -> Result<Timing> {
        let mut timing = self.measure(|rounds| (0..rounds).try_for_each(|_| round()))?;
        let count = if self.is_leader {
            let count = timing.sample_count(self.options.seconds);
            self.tell(count).map(|()| count)?
        } else {
            self.hear()?
        };
        timing.sample(count, round)?;
        // The leader's operations may need this side's worker.
        self.meet().map(|()| timing)
    }
}

fn with_port(mut address: SocketAddr, port: u16) -> SocketAddr {
    address.set_port(port);
    address
}

/// Buffers for operations that are started together, and then waited for.
pub struct Window<B, T: Outcome<farside::Local>> {
    buffers: Vec<B>,
    requests: Vec<Request<T>>,
}

impl<B, T: Outcome<farside::Local, Error = Failed<B>>> Window<B, T> {
    /// It is empty if the calls are to be blocking.
    pub fn new(pair: &Pair<'_>, make: impl Fn() -> Result<B>) -> Result<Self> {
        let depth = if pair.options.depth > 1 { pair.options.depth } else { 0 };
        Ok(Self {
            buffers: (0..depth).map(|_| make()).collect::<Result<_>>()?,
            requests: Vec::new(),
        })
    }

    pub fn is_empty(&self) -> bool {
        self.buffers.is_empty()
    }

    /// Runs an operation for each of `rounds`. `end` takes the buffer out of its outcome.
    pub fn run(
        &mut self,
        worker: &Worker,
        mut rounds: std::ops::Range<u64>,
        mut start: impl FnMut(u64, B) -> Request<T>,
        mut end: impl FnMut(u64, T) -> Result<B>,
    ) -> Result {
        while !rounds.is_empty() {
            let first = rounds.start;
            let kept = self.buffers.len().saturating_sub((rounds.end - first) as usize);
            let started = self
                .buffers
                .drain(kept..)
                .zip(&mut rounds)
                .map(|(buffer, round)| start(round, buffer));
            worker.gather(|| self.requests.extend(started));
            for (request, round) in self.requests.drain(..).zip(first..) {
                self.buffers.push(end(round, request.wait().map_err(farside::Error::from)?)?);
            }
        }
        Ok(())
    }
}
