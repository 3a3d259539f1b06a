//! Blocking reads and writes on a socket, under one deadline.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};

use crate::protocol::violation;
use crate::sys::wait_ready;
use crate::transport::Talk;
use crate::{Error, ErrorKind, Result};

const LONGEST_MESSAGE: usize = 8 << 10;

pub(super) struct Stream<'a> {
    pub(super) socket: BorrowedFd<'a>,
    pub(super) deadline: Instant,
}

impl Stream<'_> {
    pub(super) fn write_all(&self, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            let sent = self.retry(PollFlags::OUT, || {
                send(self.socket, bytes, SendFlags::NOSIGNAL | SendFlags::DONTWAIT)
            })?;
            bytes = &bytes[sent..];
        }
        Ok(())
    }

    /// Reads at least one byte.
    pub(super) fn read(&self, bytes: &mut [u8]) -> Result<usize> {
        match self.retry(PollFlags::IN, || recv(self.socket, &mut *bytes, RecvFlags::DONTWAIT))? {
            (0, _) => Err(hung_up()),
            (count, _) => Ok(count),
        }
    }

    /// Never reads further, since what follows may be the link's.
    pub(super) fn read_exact(&self, mut bytes: &mut [u8]) -> Result<()> {
        while !bytes.is_empty() {
            let count = self.read(bytes)?;
            bytes = &mut bytes[count..];
        }
        Ok(())
    }

    pub(super) fn retry<T>(
        &self,
        wanted: PollFlags,
        mut attempt: impl FnMut() -> Result<T, Errno>,
    ) -> Result<T> {
        loop {
            match attempt() {
                Ok(done) => return Ok(done),
                Err(Errno::AGAIN | Errno::INTR) => {
                    _ = wait_ready([self.socket], wanted, Some(self.time_left()?))
                }
                Err(Errno::CONNRESET | Errno::PIPE) => return Err(hung_up()),
                Err(cause) => {
                    return Err(Error::new(
                        ErrorKind::Unreachable,
                        std::io::Error::from(cause).to_string(),
                    ));
                }
            }
        }
    }

    fn time_left(&self) -> Result<Duration> {
        let text = "the peer did not answer in time (see whether it is running farside there, or raise FARSIDE_CONNECT_TIMEOUT)";
        self.deadline
            .checked_duration_since(Instant::now())
            .ok_or_else(|| Error::new(ErrorKind::TimedOut, text))
    }
}

impl Talk for Stream<'_> {
    fn send(&mut self, message: &[u8]) -> Result<()> {
        let message = &message[..message.len().min(LONGEST_MESSAGE)];
        self.write_all(&[&(message.len() as u16).to_le_bytes(), message].concat())
    }

    fn recv(&mut self) -> Result<Vec<u8>> {
        let mut len = [0; 2];
        self.read_exact(&mut len)?;
        let len = usize::from(u16::from_le_bytes(len));
        if len > LONGEST_MESSAGE {
            return Err(violation("an overlong handshake message"));
        }
        let mut message = vec![0; len];
        self.read_exact(&mut message).map(|()| message)
    }
}

fn hung_up() -> Error {
    Error::new(ErrorKind::PeerLost, "the peer hung up during the handshake (see its log)")
}
