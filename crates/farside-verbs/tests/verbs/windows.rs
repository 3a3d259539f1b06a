//! Binding and invalidating memory windows, for tests on any device.

use farside_verbs::raw::{Registration, SendChain, SendFlags, Window, WorkCompletion};
use farside_verbs::*;

use crate::link::*;

/// Registered bytes that are never freed, and that no key of their own lends.
pub struct Lender {
    pub registration: Registration,
    pub window: Window,
    pub address: u64,
}

impl Lender {
    pub fn new(side: &Side, bytes: Vec<u8>, access: Access) -> Self {
        let (len, start) = (bytes.len(), bytes.leak().as_mut_ptr());
        // SAFETY: the bytes have been leaked, and no reference to them is kept.
        let registration = unsafe { side.domain.register(start, len, access) }.unwrap();
        Self { registration, window: side.domain.window().unwrap(), address: start as u64 }
    }

    /// Lets the peer read `len` bytes from `offset`.
    pub fn lend(&mut self, side: &Side, offset: u64, len: u64) -> Result<RemoteAddress, Status> {
        let (address, mut chain) = (self.address + offset, SendChain::with_capacity(1));
        let Self { window, registration, .. } = self;
        let (access, flags) = (Access::REMOTE_READ, SendFlags::SIGNALED);
        let key = chain.bind(1, window, registration, address, len, access, flags);
        run_raw(side, &mut chain).map(|()| RemoteAddress { address, key })
    }
}

pub fn invalidate(side: &Side, key: u32) -> Result<(), Status> {
    let mut chain = SendChain::with_capacity(1);
    chain.invalidate(2, key, SendFlags::SIGNALED);
    run_raw(side, &mut chain)
}

fn run_raw(side: &Side, chain: &mut SendChain) -> Result<(), Status> {
    // SAFETY: the requests name only leaked memory, and a lender posts no buffer.
    unsafe { side.pair.post_raw(chain) }.unwrap();
    let mut done = [WorkCompletion::default()];
    eventually(|| (side.completions.poll_raw(&mut done).unwrap() == 1).then_some(()));
    done[0].check().map_err(|_| done[0].status())
}

/// What a read gives, or why it failed.
pub fn read(side: &Side, from: RemoteAddress, len: usize) -> Result<Vec<u8>, Status> {
    side.pair.post(Work::read(side.empty(len), from)).unwrap();
    let done = side.next();
    done.check().map(|()| done.bytes().to_vec()).map_err(|_| done.status())
}
