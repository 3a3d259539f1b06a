//! What lies between the two engines.

use std::io::{ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use fastrand::Rng;
use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};

use crate::harness::sockets;
use crate::protocol::transport::Transport;
use crate::sys::Fd;
use crate::transport::Link;
use crate::transport::shm::ShmLink;
use crate::transport::tcp::TcpLink;

/// The far ends of two streams. Rings have nothing between them.
pub(super) struct Wire(Option<[UnixStream; 2]>, Vec<u8>);

impl Wire {
    pub(super) fn new(transport: Transport, random: &mut Rng) -> ([Link; 2], Self) {
        if transport == Transport::Shm {
            return (<[_; 2]>::from(ShmLink::pair()).map(Link::Shm), Self(None, Vec::new()));
        }
        let (sockets, wire) = Self::between_sockets(1 << random.u32(11..17));
        (sockets.map(|socket| Link::Tcp(TcpLink::new(socket))), wire)
    }

    /// Each socket holds about `room` bytes each way.
    pub(super) fn between_sockets(room: usize) -> ([Fd; 2], Self) {
        let [first, second] = [room; 2].map(sockets);
        ([first.0, second.0], Self(Some([first.1, second.1]), vec![0; 1 << 18]))
    }

    /// Moves up to `most` bytes that side `from` has written, or its hang-up. True if it moved bytes.
    pub(super) fn carry(&mut self, from: usize, most: usize) -> bool {
        let (Some(ends), bytes) = (&self.0, &mut self.1[..]) else { return false };
        let (mut source, mut target) = (&ends[from], &ends[1 - from]);
        let count = match recv(source, &mut bytes[..most], RecvFlags::PEEK) {
            Ok((count @ 1.., _)) => count,
            Err(Errno::AGAIN) => return false,
            _ => {
                _ = target.shutdown(Shutdown::Write);
                return false;
            }
        };
        let moved = match target.write(&bytes[..count]) {
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => 0,
            written => written.unwrap_or(count),
        };
        source.read_exact(&mut bytes[..moved]).unwrap();
        moved > 0
    }

    /// Loses all that is on its way. False if there is no wire to cut.
    pub(super) fn cut(&mut self) -> bool {
        self.0.take().is_some()
    }
}
