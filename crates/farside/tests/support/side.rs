//! One end of a connected pair, which is all that most tests need.

use std::cell::RefCell;
use std::ops::Deref;

use farside::{Access, Context, Endpoint, Region, RemoteRegion, Worker};

use super::{Peer, Process};

/// Derefs to the line to the other end. Its handles live until both ends have finished.
pub struct Side<'a> {
    pub process: &'a Process,
    pub context: Context,
    pub worker: Worker,
    pub endpoint: Endpoint,
    offered: RefCell<Vec<Region>>,
}

impl<'a> Side<'a> {
    pub(super) fn play(process: &'a Process, part: impl FnOnce(&Self)) {
        let context = process.context();
        let worker = context.worker().unwrap();
        let endpoint = match process.rank {
            0 => process.listen(&worker).accept().unwrap(),
            _ => process.connect(&worker),
        };
        assert_eq!(endpoint.transport(), process.transport);
        let side = Self { process, context, worker, endpoint, offered: RefCell::default() };
        part(&side);
        if !process.folder().join("stopped").exists() {
            side.tell_text("finished");
            _ = side.try_hear();
        }
    }

    /// Makes a region with all rights, for the other end to [`unpack`](Self::unpack).
    pub fn offer(&self, len: usize) -> Region {
        self.offer_region(self.context.region(len, Access::ALL).unwrap())
    }

    pub fn offer_region(&self, region: Region) -> Region {
        self.tell_key(&region.key());
        self.offered.borrow_mut().push(region.clone());
        region
    }

    /// Unpacks the next key that the other end tells.
    #[track_caller]
    pub fn unpack(&self) -> RemoteRegion {
        self.endpoint.unpack(&self.hear_key()).unwrap()
    }
}

impl Deref for Side<'_> {
    type Target = Peer;

    fn deref(&self) -> &Peer {
        self.process.peer(1 - self.process.rank)
    }
}
