//! One side's puts, gets and atomics on the other's region.
//!
//! The region is a row of cells, each with a signal word, and a counter. A cell is put to only while
//! nothing else uses it, so the model is the number of its last put.

use fastrand::Rng;

use super::{World, contents, outcome};
use crate::error::ErrorKind;
use crate::memory::access::Access;
use crate::memory::atomic::{Atomic, Signal};
use crate::region::Region;
use crate::remote::RemoteRegion;
use crate::request::Request;

/// From a few bytes to more than a ring holds.
const CELLS: [usize; 6] = [8, 40, 1500, 20_000, 70_000, 300_000];
const COUNTER: usize = 8 * CELLS.len();

#[derive(Default)]
struct Cell {
    version: usize,
    /// The last version that a flush has vouched for.
    flushed: usize,
    get: Option<Request<Vec<u8>>>,
}

pub(super) struct Memory {
    region: Region,
    remote: RemoteRegion,
    cells: [Cell; CELLS.len()],
    puts: Vec<Request<Vec<u8>>>,
    adds: Vec<Request<u64>>,
    /// With each cell's version when it started.
    flush: Option<(Request<()>, [usize; CELLS.len()])>,
}

fn offset(cell: usize) -> usize {
    COUNTER + 8 + CELLS[..cell].iter().sum::<usize>()
}

fn expected(cell: usize, version: usize) -> Vec<u8> {
    if version == 0 { vec![0; CELLS[cell]] } else { contents(version, CELLS[cell]) }
}

impl Memory {
    pub(super) fn new(user: usize, world: &mut World) -> Self {
        let builder = world.nodes[1 - user].worker.context().region_builder(Access::ALL);
        let region = builder.revocable(world.random.bool()).build(offset(CELLS.len())).unwrap();
        let unpacking = world.nodes[user].endpoint.start_unpack(&region.key());
        world.settle();
        let (cells, puts, adds, flush) = Default::default();
        Self { region, remote: outcome(unpacking).unwrap(), cells, puts, adds, flush }
    }

    pub(super) fn act(&mut self, random: &mut Rng) {
        let index = random.usize(..CELLS.len());
        self.check_signal(index);
        let cell = &mut self.cells[index];
        let is_idle = cell.flushed == cell.version && cell.get.is_none();
        match random.u8(..10) {
            0..3 if is_idle => {
                cell.version += 1;
                let (data, signal) = (expected(index, cell.version), Signal::add(8 * index, 1));
                self.puts.push(self.remote.start_put_signal(offset(index), data, signal));
            }
            3 if is_idle => {
                cell.get = Some(self.remote.start_get(offset(index), vec![0; CELLS[index]]));
            }
            4 => self.adds.push(self.remote.start_fetch(COUNTER, Atomic::Add(1u64))),
            5 => cell.get.iter().for_each(Request::cancel),
            6 => self.flush.iter().for_each(|(flush, _)| flush.cancel()),
            _ if self.flush.is_none() => {
                let versions = self.cells.each_ref().map(|cell| cell.version);
                self.flush = Some((self.remote.endpoint().start_flush(), versions));
                self.collect(index, &[ErrorKind::Cancelled]);
            }
            _ => self.collect(index, &[ErrorKind::Cancelled]),
        }
    }

    /// Whoever sees a signal sees its data.
    fn check_signal(&self, index: usize) {
        let version = self.cells[index].version;
        if self.region.load(8 * index).unwrap() == version as u64 {
            let mut bytes = vec![0; CELLS[index]];
            self.region.read(offset(index), &mut bytes).unwrap();
            assert!(bytes == expected(index, version), "a signal came before its data");
        }
    }

    /// Checks the flush and a cell's get, if they are done.
    fn collect(&mut self, index: usize, excused: &[ErrorKind]) {
        let excuse =
            |error: crate::error::Error| assert!(excused.contains(&error.kind()), "{error}");
        if let Some((flush, versions)) = self.flush.take_if(|(flush, _)| flush.is_done())
            && outcome(flush).map_err(excuse).is_ok()
        {
            for (index, (cell, version)) in self.cells.iter_mut().zip(versions).enumerate() {
                let landed = self.region.load(8 * index).unwrap();
                assert!(landed >= version as u64, "a flush ended before a put had landed");
                cell.flushed = version;
            }
        }
        let cell = &mut self.cells[index];
        if let Some(get) = cell.get.take_if(|get| get.is_done())
            && let Ok(bytes) = outcome(get).map_err(excuse)
        {
            assert!(bytes == expected(index, cell.version), "a get brought the wrong bytes");
        }
    }

    /// With `has_delivered`, every put that succeeded must have landed.
    pub(super) fn check(mut self, has_delivered: bool) {
        for index in 0..CELLS.len() {
            self.collect(index, &[ErrorKind::Cancelled, ErrorKind::Closed, ErrorKind::PeerLost]);
            self.check_signal(index);
            assert!(self.flush.is_none() && self.cells[index].get.is_none(), "a request hangs");
        }
        let landed: u64 = (0..CELLS.len()).map(|index| self.region.load(8 * index).unwrap()).sum();
        let put = self.puts.into_iter().filter_map(|put| outcome(put).ok()).count();
        assert!(!has_delivered || landed >= put as u64, "a close lost a put");
        let (started, counter) = (self.adds.len() as u64, self.region.load(COUNTER).unwrap());
        let mut olds: Vec<_> = self.adds.into_iter().filter_map(|add| outcome(add).ok()).collect();
        olds.sort();
        assert!(olds.is_sorted_by(|a, b| a < b), "two adds saw the same value");
        assert!(counter <= started && olds.last().is_none_or(|&old| old < counter));
    }
}
