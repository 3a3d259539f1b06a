//! Rank 0's side of the meeting: lets each rank in once, and strangers hold nobody up.

use std::collections::VecDeque;
use std::net::Shutdown;
use std::sync::{Arc, Weak, mpsc};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::Socket;

use super::Launch;
use super::meeting::{answer, greet, read_frame};
use crate::collective::wire::Reader;
use crate::connect::auth::Role;
use crate::error::printable;
use crate::{Config, Error, ErrorKind, Result};

/// With this many callers yet to prove themselves, the oldest makes way for a new one.
const MOST_UNPROVEN: usize = 256;
const LONGEST_HELLO: u64 = 4096;

/// Returns the sockets of ranks 1 and up. Closes the listener first, so that the same ranks can meet again.
pub(super) fn admit_all(listener: Socket, launch: &Launch, config: &Config) -> Result<Vec<Socket>> {
    let mut ranks: Vec<Option<Socket>> = (1..launch.size).map(|_| None).collect();
    let (mut missing, mut turned_away) = (ranks.len(), None);
    let deadline = Instant::now() + config.connect_timeout;
    let (greeted, hellos) = mpsc::channel();
    let mut unproven = VecDeque::<Weak<Socket>>::new();
    let hang_up =
        |caller: Weak<Socket>| _ = caller.upgrade().map(|socket| socket.shutdown(Shutdown::Both));

    std::thread::scope(|scope| {
        while missing > 0 && Instant::now() < deadline {
            unproven.retain(|caller| caller.strong_count() > 0);
            for (socket, hello) in hellos.try_iter() {
                match admit(hello, launch, &ranks) {
                    Ok(rank) => (ranks[rank - 1], missing) = (Arc::into_inner(socket), missing - 1),
                    Err(error) => {
                        tracing::warn!("rank 0 turned a caller away: {error}");
                        answer([&*socket], Err(&error));
                        turned_away = Some(error);
                    }
                }
            }
            let pause = Duration::from_millis(if unproven.is_empty() { 50 } else { 1 });
            let socket = match listener.accept() {
                Ok((socket, _)) => Arc::new(socket),
                Err(cause) if cause.kind() != std::io::ErrorKind::WouldBlock => {
                    turned_away = Some(Error::system("accept a rank", cause));
                    std::thread::sleep(pause);
                    continue;
                }
                Err(_) if missing == 0 => break,
                Err(_) => {
                    _ = poll(
                        &mut [PollFd::new(&listener, PollFlags::IN)],
                        Timespec::try_from(pause).ok().as_ref(),
                    );
                    continue;
                }
            };
            if unproven.len() >= MOST_UNPROVEN.max(missing) {
                unproven.pop_front().map(hang_up);
            }
            unproven.push_back(Arc::downgrade(&socket));
            let greeted = greeted.clone();
            let started = std::thread::Builder::new().name("farside-door".into()).spawn_scoped(
                scope,
                move || {
                    let hello = greet(&socket, Role::Server, config).and_then(|()| {
                        let hello = read_frame(&socket, config.connect_timeout, LONGEST_HELLO);
                        hello.map_err(|cause| Error::system("read a caller's rank", cause))
                    });
                    _ = greeted.send((socket, hello));
                },
            );
            if let Err(cause) = started {
                turned_away = Some(Error::system("start a thread", cause));
            }
        }
        unproven.drain(..).for_each(hang_up);
    });
    drop(listener);

    if missing == 0 {
        return Ok(ranks.into_iter().flatten().collect());
    }
    let error = absent(&ranks, config.connect_timeout, turned_away);
    answer(ranks.iter().flatten(), Err(&error));
    Err(error)
}

pub(super) fn admit(
    hello: Result<Vec<u8>>,
    launch: &Launch,
    ranks: &[Option<Socket>],
) -> Result<usize> {
    let hello = hello?;
    let mut reader = Reader(&hello);
    let text = match (reader.bytes(), reader.index(), reader.index()) {
        (Some(job), Some(rank), Some(size)) => {
            if job != launch.job.as_bytes() {
                let (theirs, ours) = (printable(job), &launch.job);
                format!(
                    "rank {rank} of job \"{theirs}\" called job {ours:?} (give each job its own FARSIDE_ROOT)"
                )
            } else if size != launch.size {
                format!("rank {rank} expects {size} ranks, but rank 0 expects {}", launch.size)
            } else if let Some(None) = rank.checked_sub(1).and_then(|index| ranks.get(index)) {
                return Ok(rank);
            } else {
                format!(
                    "rank {rank} is taken: another process joined under that number (start each rank once)"
                )
            }
        }
        _ => "a caller named no rank (run the same farside version on all ranks)".into(),
    };
    Err(Error::new(ErrorKind::InvalidInput, text))
}

fn absent(ranks: &[Option<Socket>], timeout: Duration, turned_away: Option<Error>) -> Error {
    const LISTED: usize = 16;
    let missing: Vec<_> =
        (1..).zip(ranks).filter(|(_, socket)| socket.is_none()).map(|(rank, _)| rank).collect();
    let listed: Vec<_> =
        missing.iter().take(LISTED).map(|rank: &usize| format!("rank {rank}")).collect();
    let mut text = listed.join(", ");
    if missing.len() > LISTED {
        text += &format!(" and {} more", missing.len() - LISTED);
    }
    text += &format!(
        " did not join within {timeout:?} (see whether every rank started, or raise FARSIDE_CONNECT_TIMEOUT)"
    );
    if let Some(error) = turned_away {
        text += &format!("; the last caller was turned away: {error}");
    }
    Error::new(ErrorKind::TimedOut, text)
}
