//! Both ends of a link in one process, and what a peer could do to its end.

use rustix::io::Errno;

use super::socket::Socket;
use super::{RING_LEN, ShmLink};
use crate::memory::shared::{Span, Window};
use crate::sys::{Mapping, random};

impl ShmLink {
    pub(crate) fn pair() -> (Self, Self) {
        let ring = || {
            let (mapping, fd) = Mapping::shared("farside-ring", RING_LEN, false).unwrap();
            (Window::new(mapping), Window::new(Mapping::attach(fd, RING_LEN, true).unwrap()))
        };
        let name = random::<16>().unwrap();
        let sockets = Socket::listen(&name)
            .and_then(|listener| Ok::<_, Errno>((Socket::connect(&name)?, listener.accept()?)));
        let (sockets, there, back) = (sockets.unwrap(), ring(), ring());
        (Self::new(sockets.0, there.0, back.0), Self::new(sockets.1, back.1, there.1))
    }

    /// Writes over either ring or the other end's doorbell, or sends a packet on the socket.
    pub(crate) fn scribble(&self, place: u8, offset: usize, bytes: &[u8]) {
        let shared = match (place % 4, &self.doorbell) {
            (0, _) => self.outbound.span(),
            (1, _) => self.inbound.span(),
            (2, Some((doorbell, _))) => doorbell.span(),
            _ => return self.socket.send(bytes, None).unwrap_or_default(),
        };
        shared.skip(offset % shared.len()).copy_from(Span::of(bytes));
    }
}
