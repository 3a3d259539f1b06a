//! Rank 0's side of the meeting: lets each rank in once, and strangers hold nobody up.

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsFd;
use std::sync::mpsc;
use std::time::Duration;

use socket2::{Domain, SockAddr, Socket, Type};

use super::launcher::Launch;
use super::meeting::{Hello, Welcome, local_address, write_frame};
use super::tree::Tree;
use crate::address;
use crate::connect::hello;
use crate::context::Context;
use crate::error::{Error, ErrorKind, Result, printable};
use crate::sys::deadline::Deadline;
use crate::sys::future::{Spawned, spawn};
use crate::sys::{random, wait_readable};
use crate::team::form::{could_not_join, taken};
use crate::team::tuning::FORMING_CHECK;

/// With this many callers yet to prove themselves, the oldest makes way for a new one.
const MOST_UNPROVEN: usize = 256;

/// Who has come, by rank from 1.
struct Arrivals {
    has_come: Vec<bool>,
    missing: usize,
    /// With the rank's contact. After a failure each is told and let go.
    waiting: Vec<Option<(Socket, Vec<u8>)>>,
    failure: Option<Error>,
    turned_away: Option<Error>,
}

/// Returns the sockets and contacts of ranks 1 and up. Closes the listener first, so that the same
/// ranks can meet again. After a failure it stays until every rank has heard of that.
pub(super) fn admit_all(context: &Context, launch: &Launch) -> Result<Vec<(Socket, Vec<u8>)>> {
    if launch.size == 1 {
        return Ok(Vec::new());
    }
    let (listener, timeout, missing) =
        (listen(launch)?, context.config().connect_timeout, launch.size - 1);
    let waiting = (0..missing).map(|_| None).collect();
    let mut arrivals = Arrivals {
        has_come: vec![false; missing],
        missing,
        waiting,
        failure: None,
        turned_away: None,
    };
    let (deadline, (greeted, hellos)) = (Deadline::after(timeout), mpsc::channel());
    let mut unproven = VecDeque::<Spawned>::new();
    while let Some(pause) = deadline.pause(Duration::ZERO) {
        unproven.retain(|caller| !caller.has_ended());
        hellos.try_iter().for_each(|(socket, hello)| arrivals.admit(launch, socket, hello));
        if arrivals.missing == 0 {
            break;
        }
        let pause =
            pause.min(if unproven.is_empty() { FORMING_CHECK } else { Duration::from_millis(1) });
        match listener.accept() {
            Ok((socket, _)) => {
                if unproven.len() >= MOST_UNPROVEN.max(arrivals.missing) {
                    unproven.pop_front();
                }
                // A Unix socket refuses this, and has no need of it.
                _ = socket.set_tcp_nodelay(true);
                let (resources, greeted) = (context.0.resources.clone(), greeted.clone());
                unproven.push_back(spawn(&context.0.resources.tasks, |task| async move {
                    let hello = hello::receive(&resources, task, socket.as_fd()).await;
                    _ = greeted.send((socket, hello));
                }));
            }
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {
                _ = wait_readable([listener.as_fd()], Some(pause))
            }
            Err(cause) => {
                let error = Error::system("accept a rank", cause);
                // Callers that may be strangers give their descriptors back first.
                if error.kind() == ErrorKind::LimitExceeded && unproven.is_empty() {
                    arrivals.fail(could_not_join(0, &error));
                }
                arrivals.turned_away = Some(error);
                std::thread::sleep(pause);
            }
        }
    }
    drop(listener);
    if arrivals.missing > 0 {
        arrivals.fail(arrivals.absent(timeout));
    }
    arrivals.failure.map_or(Ok(arrivals.waiting.into_iter().flatten().collect()), Err)
}

/// Tells each rank how to reach its parent. `contacts` are those of ranks 1 and up.
pub(super) fn welcome(
    sockets: &[(usize, Socket)],
    own: Vec<u8>,
    mut contacts: Vec<Vec<u8>>,
) -> Result<Welcome> {
    contacts.insert(0, own);
    let token = u64::from_le_bytes(random()?);
    for (rank, socket) in sockets {
        let parent = contacts[Tree::new(*rank, contacts.len()).parent.unwrap_or(0)].clone();
        write_frame(socket, Ok(&Welcome { token, parent }.encode()));
    }
    Ok(Welcome { token, parent: Vec::new() })
}

impl Arrivals {
    fn admit(&mut self, launch: &Launch, socket: Socket, hello: Result<Vec<u8>>) {
        match hello
            .as_deref()
            .map_err(Error::clone)
            .and_then(|hello| check(hello, launch, &self.has_come))
        {
            Ok(Hello { rank, contact, .. }) => {
                (self.has_come[rank - 1], self.missing) = (true, self.missing - 1);
                self.waiting[rank - 1] =
                    Some((socket, contact.clone().unwrap_or_default().to_vec()));
                if let Some(error) =
                    self.failure.clone().or(contact.err().map(|error| could_not_join(rank, &error)))
                {
                    self.fail(error);
                }
            }
            Err(error) => {
                tracing::warn!("rank 0 turned a caller away: {error}");
                write_frame(&socket, Err(&error));
                self.turned_away = Some(error);
            }
        }
    }

    fn fail(&mut self, error: Error) {
        let error = self.failure.get_or_insert(error);
        for (socket, _) in self.waiting.iter_mut().filter_map(Option::take) {
            write_frame(&socket, Err(error));
        }
    }

    fn absent(&self, timeout: Duration) -> Error {
        const LISTED: usize = 16;
        let missing = (1..).zip(&self.has_come).filter(|(_, has_come)| !**has_come);
        let first = missing.clone().next().map(|(rank, _)| rank);
        let listed: Vec<_> =
            missing.take(LISTED).map(|(rank, _): (usize, _)| format!("rank {rank}")).collect();
        let mut text = listed.join(", ");
        if self.missing > LISTED {
            text += &format!(" and {} more", self.missing - LISTED);
        }
        text += &format!(
            " did not join within {timeout:?} (see whether every rank started, or raise FARSIDE_CONNECT_TIMEOUT)"
        );
        if let Some(error) = &self.turned_away {
            text += &format!("; the last caller was turned away: {error}");
        }
        Error::new(ErrorKind::TimedOut, text).with_rank(first)
    }
}

/// Reads the hello of a rank that is still missing.
pub(super) fn check<'a>(hello: &'a [u8], launch: &Launch, has_come: &[bool]) -> Result<Hello<'a>> {
    let text = match Hello::decode(hello) {
        Some(Hello { job, rank, .. }) if job != launch.job.as_bytes() => {
            let (theirs, ours) = (printable(job), &launch.job);
            format!(
                "rank {rank} of job \"{theirs}\" called job {ours:?} (give each job its own FARSIDE_ROOT)"
            )
        }
        Some(Hello { rank, size, .. }) if size != launch.size => {
            format!("rank {rank} expects {size} ranks, but rank 0 expects {}", launch.size)
        }
        Some(hello) => {
            let is_missing =
                hello.rank.checked_sub(1).and_then(|index| has_come.get(index)) == Some(&false);
            return if is_missing { Ok(hello) } else { Err(taken(hello.rank)) };
        }
        None => "a caller named no rank (run the same farside version on all ranks)".into(),
    };
    Err(Error::new(ErrorKind::InvalidInput, text))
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
            let everywhere = || {
                bind(SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)).into())
                    .or_else(|_| bind(SocketAddr::from((Ipv4Addr::UNSPECIFIED, port)).into()))
            };
            let is_literal =
                host == "localhost" || host.contains(':') || host.parse::<IpAddr>().is_ok();
            // Here the host's own name may mean 127.0.1.1, which no other host can reach. A launcher's
            // other hosts may know it by another address, and one that is translated is not its own.
            match (is_literal && !launch.spans_hosts).then(|| address::resolve(root)).transpose()? {
                Some(addresses) => bind(addresses[0].into()).or_else(|cause| match cause.kind() {
                    io::ErrorKind::AddrNotAvailable => everywhere(),
                    _ => Err(cause),
                }),
                None => everywhere(),
            }
        }
    };
    bound.map_err(|cause: io::Error| match cause.kind() {
        io::ErrorKind::AddrInUse => {
            let text = format!(
                "rank 0 is taken: another process already listens {} \
                 (start each rank once, and give each job its own FARSIDE_ROOT)",
                launch.place()
            );
            Error::new(ErrorKind::InvalidInput, text)
        }
        _ => Error::system(format_args!("listen {} as rank 0", launch.place()), cause),
    })
}
