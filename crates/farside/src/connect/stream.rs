//! A handshake's reads and writes on its socket.

use std::os::fd::BorrowedFd;

use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};

use super::waiter::{Ready, Waiter};
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::violation;

const LONGEST_MESSAGE: usize = 8 << 10;

#[derive(Clone, Copy)]
pub(super) struct Stream<'a> {
    pub(super) socket: BorrowedFd<'a>,
    pub(super) waiter: &'a Waiter,
}

impl Stream<'_> {
    /// Sends one message, after its length.
    pub(super) async fn send(self, message: &[u8]) -> Result<()> {
        let message = &message[..message.len().min(LONGEST_MESSAGE)];
        self.write_all(&[&(message.len() as u16).to_le_bytes(), message].concat()).await
    }

    pub(super) async fn recv(self) -> Result<Vec<u8>> {
        let mut len = [0; 2];
        self.read_exact(&mut len).await?;
        let len = usize::from(u16::from_le_bytes(len));
        if len > LONGEST_MESSAGE {
            return Err(violation("an overlong handshake message"));
        }
        let mut message = vec![0; len];
        self.read_exact(&mut message).await.map(|()| message)
    }

    pub(super) async fn write_all(self, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            let attempt = || send(self.socket, bytes, SendFlags::NOSIGNAL | SendFlags::DONTWAIT);
            bytes = &bytes[self.retry(Ready::ToWrite, attempt).await?..];
        }
        Ok(())
    }

    /// Reads at least one byte.
    pub(super) async fn read(self, bytes: &mut [u8]) -> Result<usize> {
        let attempt = || recv(self.socket, &mut *bytes, RecvFlags::DONTWAIT);
        match self.retry(Ready::ToRead, attempt).await? {
            (0, _) => Err(hung_up()),
            (count, _) => Ok(count),
        }
    }

    /// Never reads further, since what follows may be the link's.
    pub(super) async fn read_exact(self, mut bytes: &mut [u8]) -> Result<()> {
        while !bytes.is_empty() {
            let count = self.read(bytes).await?;
            bytes = &mut bytes[count..];
        }
        Ok(())
    }

    pub(super) async fn retry<T>(
        self,
        ready: Ready,
        mut attempt: impl FnMut() -> Result<T, Errno>,
    ) -> Result<T> {
        loop {
            match attempt() {
                Ok(done) => return Ok(done),
                Err(Errno::AGAIN | Errno::INTR) => {}
                Err(Errno::CONNRESET | Errno::PIPE) => return Err(hung_up()),
                Err(cause) => {
                    let text = std::io::Error::from(cause).to_string();
                    return Err(Error::new(ErrorKind::Unreachable, text));
                }
            }
            self.waiter.wait(self.socket, ready).await?;
        }
    }
}

fn hung_up() -> Error {
    Error::new(ErrorKind::PeerLost, "the peer hung up during the handshake (see its log)")
}
