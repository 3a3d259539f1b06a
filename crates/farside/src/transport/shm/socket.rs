//! The Unix socket beside a pair of rings. It passes descriptors, wakes a sleeping peer, and
//! closes when the peer dies.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::io::Errno;
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType, accept_with, bind,
    connect, listen, recvmsg, sendmsg, socket_with,
};

use crate::sys::Fd;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// A non-blocking socket that keeps packets apart, with an abstract name: nothing is left on disk.
#[derive(Debug)]
pub(super) struct Socket(Fd);

impl Socket {
    fn open(name: &[u8]) -> Result<(Self, SocketAddrUnix), Errno> {
        let socket =
            Self(Fd::new(socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?));
        let name: String = name.iter().map(|byte| format!("{byte:02x}")).collect();
        Ok((socket, SocketAddrUnix::new_abstract_name(format!("farside-{name}").as_bytes())?))
    }

    pub(super) fn listen(name: &[u8]) -> Result<Self, Errno> {
        let (socket, address) = Self::open(name)?;
        bind(&socket, &address)?;
        listen(&socket, 64).map(|()| socket)
    }

    pub(super) fn connect(name: &[u8]) -> Result<Self, Errno> {
        let (socket, address) = Self::open(name)?;
        connect(&socket, &address).map(|()| socket)
    }

    pub(super) fn accept(&self) -> Result<Self, Errno> {
        accept_with(self, FLAGS).map(|fd| Self(Fd::new(fd)))
    }

    pub(super) fn send(&self, packet: &[u8], fd: Option<BorrowedFd<'_>>) -> Result<(), Errno> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if fd.is_some() {
            control.push(SendAncillaryMessage::ScmRights(fd.as_slice()));
        }
        sendmsg(self, &[IoSlice::new(packet)], &mut control, SendFlags::NOSIGNAL).map(drop)
    }

    /// A packet's length, 0 at the end, and its descriptor unless this process has no room for one.
    pub(super) fn receive(&self, packet: &mut [u8]) -> Result<(usize, Option<Fd>), Errno> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let received =
            recvmsg(self, &mut [IoSliceMut::new(packet)], &mut control, RecvFlags::CMSG_CLOEXEC)?;
        let fd = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut fds) => fds.next().map(Fd::new),
            _ => None,
        });
        Ok((received.bytes, fd))
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
