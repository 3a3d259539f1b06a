//! The place where ranks first find each other: a socket of rank 0, over which all can exchange bytes.

use std::io::{self, Read};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use socket2::{Domain, SockAddr, Socket, Type};

use super::{Launch, door};
use crate::collective::wire::{Reader, Writer, malformed};
use crate::connect::auth::{Role, authenticate};
use crate::{Config, Error, ErrorKind, Result, address};

/// Enough for the addresses of a hundred thousand ranks.
const LONGEST_FRAME: u64 = 256 << 20;
/// How much longer a rank waits than the one that it waits for, which can say more about the cause.
const MARGIN: Duration = Duration::from_secs(2);

pub(in crate::collective) struct Meeting {
    rank: usize,
    /// On rank 0, one to each other rank in order. Elsewhere, the one to rank 0.
    sockets: Vec<Socket>,
    timeout: Duration,
}

impl Meeting {
    /// On rank 0, returns once all ranks have come.
    pub fn join(launch: &Launch, config: &Config) -> Result<Self> {
        let sockets = match launch.rank {
            _ if launch.size == 1 => Vec::new(),
            0 => door::admit_all(listen(launch)?, launch, config)?,
            _ => vec![enter(launch, config)?],
        };
        Ok(Self { rank: launch.rank, sockets, timeout: config.connect_timeout + MARGIN })
    }

    /// This rank's address on the network that brought the ranks together.
    pub fn proven_address(&self) -> Option<std::net::IpAddr> {
        let local = self.sockets.iter().filter_map(|socket| socket.local_addr().ok()?.as_socket());
        local.map(|address| address.ip().to_canonical()).find(|ip| !ip.is_loopback())
    }

    /// Gives every rank's bytes to every rank.
    pub fn exchange(&self, own: &[u8]) -> Result<Vec<Vec<u8>>> {
        if self.rank > 0 {
            // If rank 0 has hung up, its reason is still there to be read.
            _ = write_frame(&self.sockets[0], own);
            let frame = read_frame(&self.sockets[0], self.timeout + MARGIN, LONGEST_FRAME);
            return decode(&frame.map_err(|cause| gone(0, &cause))?).ok_or_else(|| malformed(0))?;
        }
        let others = self.sockets.iter().zip(1..).map(|(socket, rank)| {
            read_frame(socket, self.timeout, LONGEST_FRAME).map_err(|cause| gone(rank, &cause))
        });
        let all: Result<Vec<_>> = std::iter::once(Ok(own.to_vec())).chain(others).collect();
        answer(&self.sockets, all.as_deref());
        all
    }
}

/// A rank that has gone misses the answer, and is noticed at the next exchange.
pub(super) fn answer<'a>(
    sockets: impl IntoIterator<Item = &'a Socket>,
    outcome: Result<&[Vec<u8>], &Error>,
) {
    let frame = match outcome {
        Ok(all) => Writer::default().number(0).list(all, |writer, bytes| writer.bytes(bytes)),
        Err(error) => Writer::default().number(1).error(error),
    };
    sockets.into_iter().for_each(|socket| _ = write_frame(socket, &frame.0));
}

pub(super) fn decode(frame: &[u8]) -> Option<Result<Vec<Vec<u8>>>> {
    let mut reader = Reader(frame);
    match reader.number()? {
        0 => reader.list(|reader| Some(reader.bytes()?.to_vec())).map(Ok),
        _ => reader.error().map(Err),
    }
}

fn gone(rank: usize, cause: &io::Error) -> Error {
    let (kind, what) = match cause.kind() {
        io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut => (ErrorKind::TimedOut, "fell silent"),
        _ => (ErrorKind::PeerLost, "went away"),
    };
    Error::new(kind, format!("rank {rank} {what} while the team was forming (see its output)"))
}

fn write_frame(socket: &Socket, bytes: &[u8]) -> io::Result<()> {
    let frame = Writer::default().bytes(bytes).0;
    let mut rest = &frame[..];
    while !rest.is_empty() {
        match socket.send_with_flags(rest, libc::MSG_NOSIGNAL) {
            Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
            sent => rest = &rest[sent?..],
        }
    }
    Ok(())
}

pub(super) fn read_frame(
    mut socket: &Socket,
    timeout: Duration,
    longest: u64,
) -> io::Result<Vec<u8>> {
    socket.set_read_timeout(Some(timeout))?;
    let mut len = [0; 8];
    socket.read_exact(&mut len)?;
    let (len, mut frame) = (u64::from_le_bytes(len), Vec::new());
    if len > longest || (socket.take(len).read_to_end(&mut frame)? as u64) < len {
        return Err(io::ErrorKind::InvalidData.into());
    }
    Ok(frame)
}

/// Sets a new connection up and proves the secret on it.
pub(super) fn greet(socket: &Socket, role: Role, config: &Config) -> Result<()> {
    // A Unix socket refuses this, and has no need of it.
    _ = socket.set_tcp_nodelay(true);
    let timeout = Some(config.connect_timeout);
    let limited = socket.set_read_timeout(timeout).and_then(|()| socket.set_write_timeout(timeout));
    limited.map_err(|cause| Error::system("set a socket's timeout", cause))?;
    authenticate(socket.as_fd(), role, config, Instant::now() + config.connect_timeout)
}

/// An abstract name, which vanishes with its process.
fn local_address(job: &str) -> Result<SockAddr> {
    let job = blake3::hash(job.as_bytes()).to_hex();
    let name = format!("\0farside-job-{}-{}", rustix::process::getuid().as_raw(), &job[..32]);
    SockAddr::unix(name).map_err(|cause| Error::system("name the job's socket", cause))
}

fn listen(launch: &Launch) -> Result<Socket> {
    let bind = |address: SockAddr| {
        let socket = Socket::new(address.domain(), Type::STREAM, None)?;
        if address.domain() == Domain::IPV6 {
            socket.set_only_v6(false)?;
        }
        socket.set_reuse_address(true)?;
        socket.bind(&address)?;
        socket.listen(i32::MAX)?;
        socket.set_nonblocking(true).map(|()| socket)
    };
    let bound = match &launch.root {
        None => bind(local_address(&launch.job)?),
        Some(root) => {
            let address::Address { host, port } = address::parse(root)?;
            if host == "localhost" || host.contains(':') || host.parse::<Ipv4Addr>().is_ok() {
                bind(address::resolve(root)?[0].into())
            } else {
                // Here the host's own name may mean 127.0.1.1, which no other host can reach.
                bind(SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)).into())
                    .or_else(|_| bind(SocketAddr::from((Ipv4Addr::UNSPECIFIED, port)).into()))
            }
        }
    };
    bound.map_err(|cause: io::Error| match cause.kind() {
        io::ErrorKind::AddrInUse => {
            let text = format!(
                "rank 0 is taken: another process already listens {} \
                 (start each rank once, and give each job its own FARSIDE_ROOT)",
                place(launch)
            );
            Error::new(ErrorKind::InvalidInput, text)
        }
        _ => Error::system(format_args!("listen {} as rank 0", place(launch)), cause),
    })
}

fn place(launch: &Launch) -> String {
    launch.root.as_ref().map_or("on this job's local socket".into(), |root| format!("at {root}"))
}

/// Keeps calling until rank 0 is there.
fn enter(launch: &Launch, config: &Config) -> Result<Socket> {
    if let Some(root) = &launch.root {
        address::parse(root)?;
    }
    let start = Instant::now();
    let socket = loop {
        // An address that swallows packets must leave time for the others.
        let patience = (config.connect_timeout / 4).min(Duration::from_secs(3));
        match call(launch, patience) {
            Ok(socket) => break socket,
            Err(cause) if start.elapsed() >= config.connect_timeout => {
                let text = format!(
                    "rank 0 did not join within {:?}: nothing answers {} ({cause}; \
                     see whether it started, or raise FARSIDE_CONNECT_TIMEOUT)",
                    config.connect_timeout,
                    place(launch)
                );
                return Err(Error::new(ErrorKind::TimedOut, text));
            }
            Err(_) => std::thread::sleep(
                (start.elapsed() / 8).clamp(Duration::from_millis(1), Duration::from_millis(100)),
            ),
        }
    };
    let greeted = greet(&socket, Role::Client, config);
    greeted.map_err(|error| error.context(format_args!("cannot join rank 0 {}", place(launch))))?;
    let hello = Writer::default()
        .bytes(launch.job.as_bytes())
        .number(launch.rank as u64)
        .number(launch.size as u64);
    write_frame(&socket, &hello.0).map_err(|cause| gone(0, &cause))?;
    Ok(socket)
}

fn call(launch: &Launch, patience: Duration) -> io::Result<Socket> {
    // A name is looked up each time: an orchestrator may publish it only once rank 0 runs.
    let addresses = match &launch.root {
        None => local_address(&launch.job).map(|address| vec![address]),
        Some(root) => {
            address::resolve(root).map(|all| all.into_iter().map(SockAddr::from).collect())
        }
    };
    let mut outcome = Err(io::ErrorKind::NotFound.into());
    for address in addresses.map_err(io::Error::other)? {
        outcome = outcome.or_else(|_: io::Error| {
            let socket = Socket::new(address.domain(), Type::STREAM, None)?;
            socket.connect_timeout(&address, patience)?;
            // TCP lets a socket that calls an unused local port answer itself.
            if !address.is_unix() && socket.local_addr()? == socket.peer_addr()? {
                socket.set_linger(Some(Duration::ZERO))?;
                return Err(io::ErrorKind::ConnectionRefused.into());
            }
            Ok(socket)
        });
    }
    outcome
}
