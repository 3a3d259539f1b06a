//! The place where ranks first find each other: a socket of rank 0.
//!
//! A rank sends one hello, and gets one welcome. After that, each end sends one more frame: an
//! error that ends the forming, or else an empty one when it is done.

use std::io::{self, Read};
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::{SockAddr, Socket, Type};

use super::launcher::Launch;
use super::root;
use crate::address;
use crate::config::Config;
use crate::connect::hello;
use crate::connect::ports::lacking_to_connect;
use crate::context::Context;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::deadline::Deadline;
use crate::sys::{EventFd, wait_readable};
use crate::team::contact::Contact;
use crate::team::form::{Port, could_not_join};
use crate::team::wire::{Reader, Writer, malformed};

const LONGEST_FRAME: u64 = 16 << 10;
/// How much longer a rank waits than the one that it waits for, which can say more about the cause.
pub(super) const MARGIN: Duration = Duration::from_secs(2);
/// How long rank 0 listens for a better cause than its own error.
const SECOND_OPINION: Duration = Duration::from_millis(200);
/// A rank that waits with fewer descriptors to spare than a handshake takes, so many checks in a
/// row, is probably what the others are waiting for.
const SPARE_DESCRIPTORS: usize = 4;
const STARVED_CHECKS: u32 = 4;

pub(super) struct Hello<'a> {
    pub job: &'a [u8],
    pub rank: usize,
    pub size: usize,
    /// Or why the rank cannot take part.
    pub contact: Result<&'a [u8]>,
}

impl<'a> Hello<'a> {
    pub fn encode(&self) -> Vec<u8> {
        let writer =
            Writer::default().bytes(self.job).number(self.rank as u64).number(self.size as u64);
        writer.outcome(self.contact.as_ref()).0
    }

    pub fn decode(bytes: &'a [u8]) -> Option<Self> {
        let r = &mut Reader(bytes);
        Some(Self { job: r.bytes()?, rank: r.index()?, size: r.index()?, contact: r.outcome()? })
    }
}

pub(super) struct Welcome {
    /// What the ranks of this meeting show each other in the tree.
    pub token: u64,
    /// The contact of the rank's parent.
    pub parent: Vec<u8>,
}

impl Welcome {
    pub fn encode(&self) -> Vec<u8> {
        Writer::default().number(self.token).bytes(&self.parent).0
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let r = &mut Reader(bytes);
        Some(Self { token: r.number()?, parent: r.bytes()?.to_vec() })
    }
}

pub(super) struct Meeting {
    rank: usize,
    /// With their ranks: on rank 0 one to each other, and elsewhere one to rank 0. Each goes when its
    /// last frame has come.
    sockets: Vec<(usize, Socket)>,
    /// This rank's address on the network that brought the ranks together.
    proven: Option<SocketAddr>,
    /// The error that all ranks get.
    failure: Option<Error>,
    starved_checks: u32,
}

impl Meeting {
    /// Returns once all ranks have come.
    pub fn attend(context: &Context, launch: &Launch) -> Result<(Self, Port, Contact, Welcome)> {
        let config = context.config();
        let sockets = match launch.rank {
            0 => root::admit_all(context, launch)?,
            _ => vec![(enter(launch, config)?, Vec::new())],
        };
        let (sockets, contacts): (Vec<_>, Vec<_>) = sockets.into_iter().unzip();
        let local = sockets.iter().filter_map(|socket| socket.local_addr().ok()?.as_socket());
        let proven = local.into_iter().find(|address| !address.ip().to_canonical().is_loopback());
        let sockets = (usize::from(launch.rank == 0)..).zip(sockets).collect();
        let mut meeting =
            Self { rank: launch.rank, sockets, proven, failure: None, starved_checks: 0 };

        let own = Port::open(context, launch.reaches_outside()).and_then(|port| {
            let proven = proven.map(|address| address.ip().to_canonical());
            Ok((Contact::new(launch.rank, config, port.listener.local_addr(), proven)?, port))
        });
        let contact = own.as_ref().map(|(contact, _)| contact.encode()).map_err(Error::clone);
        let welcome = match launch.rank {
            0 => contact
                .and_then(|own| root::welcome(&meeting.sockets, own, contacts))
                .map_err(|error| meeting.give_up(error)),
            _ => meeting.greet(launch, config, contact),
        };
        let (contact, port) = own.map_err(|error| could_not_join(launch.rank, &error))?;
        Ok((meeting, port, contact, welcome?))
    }

    fn greet(
        &mut self,
        launch: &Launch,
        config: &Config,
        contact: Result<Vec<u8>>,
    ) -> Result<Welcome> {
        let (socket, Launch { rank, size, job, .. }) = (&self.sockets[0].1, launch);
        let hello = Hello {
            job: job.as_bytes(),
            rank: *rank,
            size: *size,
            contact: contact.as_deref().map_err(Error::clone),
        };
        let sent = hello::send(socket.as_fd(), config, &hello.encode());
        sent.map_err(|error| error.context(format_args!("cannot join rank 0 {}", launch.place())))?;
        contact?;
        let deadline = Deadline::after(config.connect_timeout + MARGIN);
        while !wait_readable(
            [socket.as_fd()],
            Some(deadline.pause(Duration::ZERO).ok_or_else(|| super::silent(0))?),
        ) {}
        Welcome::decode(&read_frame(0, socket)??).ok_or_else(|| malformed(0))
    }

    /// The interface through which this rank reaches link-local addresses, if it met the others at one.
    pub fn zone(&self) -> Option<u32> {
        let Some(SocketAddr::V6(address)) = self.proven else { return None };
        address.ip().is_unicast_link_local().then(|| address.scope_id())
    }

    /// Fails if another rank has given up or died, or if this one cannot take a call. It does not wait.
    pub fn check(&mut self) -> Result<()> {
        self.listen(Duration::ZERO);
        self.failure.clone().map_or(Ok(()), Err)?;
        let spare: Result<Vec<_>> = (0..SPARE_DESCRIPTORS).map(|_| EventFd::new()).collect();
        self.starved_checks = if spare.is_ok() { 0 } else { self.starved_checks + 1 };
        match spare {
            Err(error) if self.starved_checks >= STARVED_CHECKS => {
                Err(error.context("it cannot take the other ranks' calls"))
            }
            _ => Ok(()),
        }
    }

    /// Takes the last frames that come within `limit`.
    fn listen(&mut self, limit: Duration) {
        let mut fds: Vec<_> =
            self.sockets.iter().map(|(_, socket)| PollFd::new(socket, PollFlags::IN)).collect();
        _ = poll(&mut fds, Timespec::try_from(limit).ok().as_ref());
        let ready: Vec<_> = (0..fds.len()).filter(|at| !fds[*at].revents().is_empty()).collect();
        let (mut deaths, mut reports) = (Vec::new(), Vec::new());
        for &at in ready.iter().rev() {
            let (rank, socket) = &self.sockets[at];
            match read_frame(*rank, socket) {
                Ok(Ok(_)) => drop(self.sockets.remove(at)),
                Ok(Err(error)) => reports.push(error),
                Err(error) => deaths.push(error),
            }
        }
        self.failure = self.failure.take().or(deaths.pop()).or(reports.pop());
    }

    /// Tells the others of this rank's error, unless theirs came first. Returns the one that counts.
    pub fn give_up(&mut self, error: Error) -> Error {
        let own = could_not_join(self.rank, &error);
        if self.failure.is_none() && self.rank > 0 {
            self.tell(Err(&own));
        }
        // Rank 0 answers with the first that it has heard. It has heard none if the meeting has just begun.
        if self.failure.is_none()
            && !self.sockets.is_empty()
            && error.kind() != ErrorKind::LimitExceeded
        {
            self.listen(if self.rank > 0 { MARGIN } else { SECOND_OPINION });
        }
        let failure = self.failure.get_or_insert(own).clone();
        self.tell(Err(&failure));
        self.sockets.clear();
        failure
    }

    fn tell(&self, outcome: Result<&[u8], &Error>) {
        self.sockets.iter().for_each(|(_, socket)| write_frame(socket, outcome));
    }
}

impl Drop for Meeting {
    fn drop(&mut self) {
        self.tell(Ok(&[]));
    }
}

/// A rank that has gone misses it, and is noticed otherwise. A frame fits any socket's buffer.
pub(super) fn write_frame(socket: &Socket, outcome: Result<&[u8], &Error>) {
    let frame = Writer::default().bytes(&Writer::default().outcome(outcome).0).0;
    _ = socket.send_with_flags(&frame, libc::MSG_NOSIGNAL | libc::MSG_DONTWAIT);
}

/// For a socket that is readable. The outer error says that no frame came.
fn read_frame(rank: usize, mut socket: &Socket) -> Result<Result<Vec<u8>>> {
    let mut read = || {
        socket.set_read_timeout(Some(MARGIN))?;
        let (mut len, mut frame) = ([0; 8], Vec::new());
        socket.read_exact(&mut len)?;
        socket.take(u64::from_le_bytes(len).min(LONGEST_FRAME)).read_to_end(&mut frame)?;
        io::Result::Ok(frame)
    };
    let frame = read().map_err(|_| {
        let text = format!("rank {rank} went away while the team was forming (see its output)");
        Error::new(ErrorKind::PeerLost, text).with_rank(rank)
    })?;
    Ok(Reader(&frame).outcome().ok_or_else(|| malformed(rank))?.map(<[u8]>::to_vec))
}

/// An abstract name, which vanishes with its process.
pub(super) fn local_address(job: &str) -> Result<SockAddr> {
    let job = blake3::hash(job.as_bytes()).to_hex();
    let name = format!("\0farside-job-{}-{}", rustix::process::getuid().as_raw(), &job[..32]);
    SockAddr::unix(name).map_err(|cause| Error::system("name the job's socket", cause))
}

/// Keeps calling until rank 0 is there.
fn enter(launch: &Launch, config: &Config) -> Result<Socket> {
    if let Some(root) = &launch.root {
        address::parse(root)?;
    }
    // An address that swallows packets must leave time for the others.
    let limit = (config.connect_timeout / 4).min(Duration::from_secs(3));
    let mut waited = Duration::ZERO;
    loop {
        let start = Instant::now();
        let cause = match call(launch, limit) {
            Ok(socket) => return Ok(socket),
            Err(cause) if matches!(cause.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {
                return Err(could_not_join(launch.rank, &Error::system("call rank 0", cause)));
            }
            Err(cause) => cause,
        };
        if waited >= config.connect_timeout {
            let text = format!(
                "rank 0 did not join within {:?}: nothing answers {} ({cause}; see whether it started, \
                 set FARSIDE_ROOT if it runs on another host, or raise FARSIDE_CONNECT_TIMEOUT)",
                config.connect_timeout,
                launch.place()
            );
            return Err(Error::new(ErrorKind::TimedOut, text));
        }
        std::thread::sleep(
            (waited / 8).clamp(Duration::from_millis(1), Duration::from_millis(100)),
        );
        // A try that took far longer than it may was stopped, which does not count.
        waited += start.elapsed().min(limit + Duration::from_millis(100));
    }
}

fn call(launch: &Launch, limit: Duration) -> io::Result<Socket> {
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
            socket.connect_timeout(&address, limit).map_err(|cause| {
                let lack = address.as_socket().and_then(|to| lacking_to_connect(to, &cause));
                lack.map_or(cause, io::Error::from)
            })?;
            // TCP lets a socket that calls an unused local port answer itself.
            if !address.is_unix() && socket.local_addr()? == socket.peer_addr()? {
                socket.set_linger(Some(Duration::ZERO))?;
                return Err(io::ErrorKind::ConnectionRefused.into());
            }
            _ = socket.set_tcp_nodelay(true);
            Ok(socket)
        });
    }
    outcome
}
