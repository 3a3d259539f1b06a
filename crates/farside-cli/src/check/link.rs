//! How the client has the listener take its end of each step.

use std::net::{SocketAddr, TcpListener};
use std::time::{Duration, Instant};

use farside::{Context, Endpoint, Error, ErrorKind};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::host::Host;
use super::step::{MOST_OUTPUT, Outcome, POLL, Role, Running, Step};
use crate::failure::{Failure, Result};
use crate::output;

const GREETING: &[u8] = b"farside check 1";
/// How long a listener waits for its client.
const ARRIVAL: Duration = Duration::from_secs(600);
/// How long a listener's end of a step may go on after the client's has succeeded.
const LINGER: Duration = Duration::from_secs(10);
/// What an answer may take beyond the limit of its step.
const MARGIN: Duration = Duration::from_secs(30);
/// JSON takes up to six bytes for one of a child's two outputs.
const LONGEST: usize = 16 * MOST_OUTPUT as usize;
const TAG: u64 = 0;

#[derive(Serialize, Deserialize)]
enum Request {
    /// Brings the time limit of a step. The answer is a `Host`.
    Begin(Duration),
    /// The answer is an `Outcome`.
    Run(Step),
    /// The answer is the port at which the step listens.
    Listen(Step),
    /// Ends that step after this long. The answer is an `Outcome`.
    Finish(Duration),
    End,
}

/// The connection between the two ends.
pub struct Link {
    peer: Endpoint,
    /// The time limit of a step.
    pub limit: Duration,
}

pub fn serve(context: &Context, address: &str) -> Result {
    let mut link = Link { peer: await_client(context, address)?, limit: Duration::ZERO };
    let mut running = None;
    loop {
        match link.receive()? {
            Request::Begin(limit) => {
                link.limit = limit;
                link.send(&Host::this(context.config())?)?;
            }
            Request::Run(step) => link.send(&step.start(Role::Alone, &[]).finish(link.limit))?,
            Request::Listen(step) => {
                let (child, port) = link.start_listening(&step)?;
                running = Some(child);
                link.send(&port)?;
            }
            Request::Finish(patience) => {
                let outcome = running.take().map(|child| child.finish(patience.min(LINGER)));
                link.send(&outcome.unwrap_or_default())?;
            }
            Request::End => {
                return output::line("the check is over, and its client has the report");
            }
        }
    }
}

fn await_client(context: &Context, address: &str) -> Result<Endpoint> {
    let worker = context.worker()?;
    let listener = worker.listen(address)?;
    output::line(format!("listening on {}", listener.local_addr()))?;
    let deadline = Instant::now() + ARRIVAL;
    loop {
        let caller = listener.start_incoming().deadline(deadline).wait();
        let caller = caller.map_err(|error| match error.kind() {
            ErrorKind::TimedOut => Failure::Failed(
                "no client came in 10 minutes (run \"farside check THIS_HOST\" on the other host)"
                    .into(),
            ),
            _ => error.into(),
        })?;
        if caller.data() == GREETING {
            return Ok(worker.accept(caller)?);
        }
        caller.reject(
            "this is \"farside check --listen\", which serves only the same version's check",
        );
    }
}

impl Link {
    /// Gives the listener's description too.
    pub fn connect(context: &Context, address: &str, limit: Duration) -> Result<(Self, Host)> {
        let connecting = context.worker()?.start_connect(address, GREETING);
        let link = Self { peer: connecting.timeout(limit + MARGIN).wait()?, limit };
        link.ask(&Request::Begin(limit)).map(|host| (link, host))
    }

    /// The listener's address.
    pub fn address(&self) -> SocketAddr {
        plain(self.peer.peer_addr())
    }

    /// Has the listener take a step alone.
    pub fn run(&self, step: Step) -> Result<Outcome> {
        self.ask(&Request::Run(step))
    }

    /// Takes a step on both hosts. Steps and outcomes are the client's and then the listener's.
    pub fn run_both(&self, [own, other]: [Step; 2], more: &[String]) -> Result<[Outcome; 2]> {
        let mut address = self.address();
        address.set_port(self.ask(&Request::Listen(other))?);
        let outcome = own.start(Role::Connect(address), more).finish(self.limit);
        // A ping's listener never ends by itself.
        let is_ending = outcome.failure.is_none() && !matches!(own, Step::Ping(_));
        let patience = if is_ending { LINGER } else { 10 * POLL };
        Ok([outcome, self.ask(&Request::Finish(patience))?])
    }

    pub fn end(self) -> Result {
        self.send(&Request::End)?;
        // The listener may be gone before it has confirmed.
        _ = self.peer.start_close().timeout(MARGIN).wait();
        Ok(())
    }

    /// Starts a step on a free port of the address that the client called, and waits until it listens.
    fn start_listening(&self, step: &Step) -> Result<(Running, u16)> {
        let mut address = plain(self.peer.local_addr());
        address.set_port(0);
        let free = TcpListener::bind(address).and_then(|socket| socket.local_addr());
        address.set_port(free.map_err(|cause| Failure::cannot("find a free port", cause))?.port());
        let (start, mut child) = (Instant::now(), step.start(Role::Listen(address), &[]));
        while !is_listening(address.port()) && !child.has_ended() && start.elapsed() < self.limit {
            std::thread::sleep(POLL);
        }
        Ok((child, address.port()))
    }

    fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        self.send(request)?;
        self.receive()
    }

    fn send(&self, message: &impl Serialize) -> Result {
        let text = serde_json::to_vec(message).map_err(|e| Failure::cannot("write JSON", e))?;
        self.peer.start_send(TAG, text).timeout(MARGIN).wait().map_err(Error::from)?;
        Ok(())
    }

    fn receive<T: DeserializeOwned>(&self) -> Result<T> {
        let lost =
            |cause: &dyn std::fmt::Display| Failure::cannot("hear from the other host", cause);
        // Between two messages, a client may take a step on its own host and another on both.
        let patience = self.limit.min(Duration::from_secs(86_400)) * 2 + MARGIN;
        let receiving = self.peer.start_recv(TAG, vec![0u8; LONGEST]).timeout(patience);
        let message = receiving.wait().map_err(|failed| lost(&failed.error))?;
        serde_json::from_slice(&message.buffer[..message.envelope.len]).map_err(|e| lost(&e))
    }
}

/// An IPv4 address as such, and not mapped into IPv6.
fn plain(mut address: SocketAddr) -> SocketAddr {
    address.set_ip(address.ip().to_canonical());
    address
}

/// Asks the kernel, since perftest would take a trial connection for its one client.
fn is_listening(port: u16) -> bool {
    let suffix = format!(":{port:04X}");
    let is_it = |line: &str| {
        let fields = Vec::from_iter(line.split_whitespace().take(4));
        matches!(fields[..], [_, local, _, "0A"] if local.ends_with(&suffix))
    };
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].map(std::fs::read_to_string);
    tables.iter().flatten().any(|table| table.lines().any(is_it))
}
