//! Listening for peers.

use std::fmt;
use std::net::SocketAddr;

use crate::connect::Incoming;
use crate::endpoint::Endpoint;
use crate::engine::operations::Output;
use crate::error::Result;
use crate::request::{Request, outcome};
use crate::worker::{Handle, Local, Mode};

/// An address at which peers connect. Handshakes run in the background, and only callers that have
/// proved the secret come out. Dropping it turns down those that wait.
pub struct Listener<M: Mode = Local> {
    worker: Handle<M>,
    number: u64,
    address: SocketAddr,
}

impl<M: Mode> Listener<M> {
    pub(crate) fn new(worker: Handle<M>, number: u64, address: SocketAddr) -> Self {
        Self { worker, number, address }
    }

    /// The address, with the port that was chosen.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Waits for a caller, and accepts it on this worker.
    pub fn accept(&self) -> Result<Endpoint<M>> {
        self.start_accept().wait()
    }

    /// Starts an [`accept`](Self::accept). The caller is accepted when the request gives its outcome,
    /// so one that is dropped loses nobody.
    pub fn start_accept(&self) -> Request<Endpoint<M>, M> {
        Request::start(&self.worker, (), |engine, ()| Ok(Some(engine.await_caller(self.number))))
    }

    /// Waits for a caller, and leaves the decision open.
    pub fn incoming(&self) -> Result<Incoming> {
        self.start_incoming().wait()
    }

    /// Starts an [`incoming`](Self::incoming).
    pub fn start_incoming(&self) -> Request<Incoming, M> {
        Request::start(&self.worker, (), |engine, ()| Ok(Some(engine.await_caller(self.number))))
    }
}

outcome!(Incoming, |completion, _| match completion.into_output() {
    Output::Caller(_, incoming) => Ok(incoming),
    _ => unreachable!("a listener's operation brings a caller"),
});

impl<M: Mode> Drop for Listener<M> {
    fn drop(&mut self) {
        _ = self.worker.enter().map(|mut engine| engine.stop_listening(self.number));
    }
}

impl<M: Mode> fmt::Debug for Listener<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listener").field("local_addr", &self.address).finish_non_exhaustive()
    }
}
