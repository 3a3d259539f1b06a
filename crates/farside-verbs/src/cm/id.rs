//! An RDMA-CM identifier with its own event channel: every call into librdmacm is here.
//!
//! Fetching an event changes the identifier that it is for. With one identifier a channel, `&mut`
//! is all the locking that this needs. Events are acknowledged at once, so nothing ever blocks on one.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;
use std::{ptr, slice};

use super::Route;
use super::address::Address;
use crate::fork::Creator;
use crate::sys::{self, Cm, Handle};
use crate::{Error, ErrorKind, Gid, Path, QueuePairState, Result, wait};

#[derive(Debug)]
pub(super) struct Id {
    raw: Handle<sys::rdma_cm_id>,
    channel: Channel,
}

#[derive(Debug)]
struct Channel {
    cm: &'static Cm,
    raw: Handle<sys::rdma_event_channel>,
    creator: Creator,
}

/// A copy of an event.
pub(super) struct Notice {
    pub(super) code: u32,
    pub(super) status: i32,
    pub(super) data: Vec<u8>,
    /// The new identifier of a connection request.
    pub(super) request: Option<Id>,
}

/// What the handshake agreed for the connection's own queue pair.
pub(super) struct Agreement {
    pub(super) path: Path,
    pub(super) local_psn: u32,
    pub(super) remote_number: u32,
    pub(super) remote_psn: u32,
}

impl Channel {
    fn new() -> Result<Self> {
        // librdmacm opens devices itself, and some providers register memory as they do.
        crate::fork_safety()?;
        let cm = Cm::get()?;
        // SAFETY: the call has no preconditions.
        let raw = sys::created(unsafe { (cm.rdma_create_event_channel)() }).map_err(|errno| match errno {
            libc::ENODEV | libc::ENOENT | libc::ENOSYS => {
                let text = "cannot use RDMA-CM: there is no RDMA device, or no /dev/infiniband/rdma_cm \
                            (try \"modprobe rdma_ucm\"; in a container, pass /dev/infiniband)";
                Error::explained(ErrorKind::Unavailable, errno, text.into())
            }
            _ => Error::os("open /dev/infiniband/rdma_cm", errno),
        })?;
        let channel = Self { cm, raw, creator: Creator::current() };
        wait::make_nonblocking(channel.fd())?;
        Ok(channel)
    }

    fn fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor stays open as long as the channel.
        unsafe { BorrowedFd::borrow_raw((*self.raw.as_ptr()).fd) }
    }
}

impl Id {
    pub(super) fn new() -> Result<Self> {
        let channel = Channel::new()?;
        let mut raw = ptr::null_mut();
        // SAFETY: the channel is alive, and `raw` is writable.
        let returned = unsafe {
            (channel.cm.rdma_create_id)(channel.raw.as_ptr(), &raw mut raw, 0, sys::RDMA_PS_TCP)
        };
        let raw = sys::check(returned)
            .and_then(|()| sys::created(raw))
            .map_err(|errno| Error::os("create an RDMA-CM identifier", errno))?;
        Ok(Self { raw, channel })
    }

    fn cm(&self) -> &'static Cm {
        self.channel.cm
    }

    pub(super) fn creator(&self) -> Creator {
        self.channel.creator
    }

    pub(super) fn set_option(&mut self, option: i32, mut value: u8) -> Result<(), i32> {
        let value = (&raw mut value).cast();
        // SAFETY: the identifier is alive, and the value has the one byte stated.
        sys::check(unsafe {
            (self.cm().rdma_set_option)(self.raw.as_ptr(), sys::RDMA_OPTION_ID, option, value, 1)
        })
    }

    pub(super) fn listen(&mut self, address: SocketAddr) -> Result<(), i32> {
        // A full backlog drops requests without a word, and the kernel caps this at its own limit.
        const BACKLOG: i32 = 4096;
        let address = Address::new(address);
        // SAFETY: the identifier is alive, and the address is whole.
        unsafe {
            sys::check((self.cm().rdma_bind_addr)(self.raw.as_ptr(), address.as_ptr()))?;
            sys::check((self.cm().rdma_listen)(self.raw.as_ptr(), BACKLOG))
        }
    }

    pub(super) fn resolve_address(
        &mut self,
        source: Option<SocketAddr>,
        peer: SocketAddr,
        timeout: Duration,
    ) -> Result<(), i32> {
        let (source, peer) = (source.map(Address::new), Address::new(peer));
        let source = source.as_ref().map_or(ptr::null(), Address::as_ptr);
        // SAFETY: the identifier is alive, and the addresses are whole or null.
        sys::check(unsafe {
            (self.cm().rdma_resolve_addr)(
                self.raw.as_ptr(),
                source,
                peer.as_ptr(),
                milliseconds(timeout),
            )
        })
    }

    pub(super) fn resolve_route(&mut self, timeout: Duration) -> Result<(), i32> {
        // SAFETY: the identifier is alive.
        sys::check(unsafe {
            (self.cm().rdma_resolve_route)(self.raw.as_ptr(), milliseconds(timeout))
        })
    }

    pub(super) fn connect(
        &mut self,
        number: u32,
        shared_receives: bool,
        data: &[u8],
    ) -> Result<(), i32> {
        let mut offer = offer(number, shared_receives, data);
        // SAFETY: the identifier is alive, and the offer's data outlives the call.
        sys::check(unsafe { (self.cm().rdma_connect)(self.raw.as_ptr(), &raw mut offer) })
    }

    pub(super) fn accept(
        &mut self,
        number: u32,
        shared_receives: bool,
        data: &[u8],
    ) -> Result<(), i32> {
        let mut offer = offer(number, shared_receives, data);
        // SAFETY: the identifier is alive, and the offer's data outlives the call.
        sys::check(unsafe { (self.cm().rdma_accept)(self.raw.as_ptr(), &raw mut offer) })
    }

    pub(super) fn reject(&mut self, data: &[u8]) -> Result<(), i32> {
        // SAFETY: the identifier is alive, and the length is at most the slice's.
        sys::check(unsafe {
            (self.cm().rdma_reject)(self.raw.as_ptr(), data.as_ptr(), data.len() as u8)
        })
    }

    pub(super) fn establish(&mut self) -> Result<(), i32> {
        // SAFETY: the identifier is alive.
        sys::check(unsafe { (self.cm().rdma_establish)(self.raw.as_ptr()) })
    }

    pub(super) fn disconnect(&mut self) -> Result<(), i32> {
        // librdmacm follows the device pointer without checking it.
        if self.fields().verbs.is_null() {
            return Err(libc::ENOTCONN);
        }
        // SAFETY: the identifier is alive and bound to a device.
        sys::check(unsafe { (self.cm().rdma_disconnect)(self.raw.as_ptr()) })
    }

    fn fields(&self) -> &sys::rdma_cm_id {
        // SAFETY: the identifier is alive, and only calls through `&mut self` change it.
        unsafe { &*self.raw.as_ptr() }
    }

    pub(super) fn local_address(&self) -> SocketAddr {
        Address::read(self.fields().source)
    }

    /// `None` until the identifier is bound to a device.
    pub(super) fn route(&self) -> Option<Route> {
        let id = self.fields();
        if id.verbs.is_null() {
            return None;
        }
        Some(Route {
            // SAFETY: librdmacm keeps the context and its device while an identifier is bound to it.
            device: sys::text(unsafe { &(*(*id.verbs).device).name }),
            port: id.port_num,
            local: self.local_address(),
            peer: Address::read(id.destination),
            local_gid: Gid(id.sgid.0),
            peer_gid: Gid(id.dgid.0),
            // RoCE has only the default partition, and the kernel may leave it out.
            pkey: match u16::from_be(id.pkey) {
                0 => 0xffff,
                pkey => pkey,
            },
        })
    }

    /// Known to a server from the request on, and to a client from the response on.
    pub(super) fn agreement(&self) -> Result<Agreement, i32> {
        let ask = |state: QueuePairState| {
            let mut attributes = sys::ibv_qp_attr { qp_state: state.code(), ..Default::default() };
            let mut mask = 0;
            // SAFETY: the identifier is alive and not changed, and both results are writable.
            sys::check(unsafe {
                (self.cm().rdma_init_qp_attr)(self.raw.as_ptr(), &raw mut attributes, &raw mut mask)
            })
            .map(|()| attributes)
        };
        let receive = ask(QueuePairState::READY_TO_RECEIVE)?;
        let send = ask(QueuePairState::READY_TO_SEND)?;
        Ok(Agreement {
            path: Path::from_attributes(&ask(QueuePairState::INIT)?, &receive, &send),
            local_psn: send.sq_psn,
            remote_number: receive.dest_qp_num,
            remote_psn: receive.rq_psn,
        })
    }

    pub(super) fn next_notice(&mut self) -> Result<Option<Notice>> {
        self.creator().check()?;
        let cm = self.cm();
        let mut raw = ptr::null_mut();
        // SAFETY: the channel is alive, and `raw` is writable.
        match sys::check(unsafe { (cm.rdma_get_cm_event)(self.channel.raw.as_ptr(), &raw mut raw) })
        {
            Ok(()) => {}
            Err(libc::EAGAIN | libc::EINTR) => return Ok(None),
            Err(errno) => return Err(Error::os("read an RDMA-CM event", errno)),
        }
        // SAFETY: the event and its private data are valid until it is acknowledged.
        let (event, data) = unsafe {
            let event = *raw;
            let (start, len) = (event.conn.private_data, event.conn.private_data_len.into());
            let data = if start.is_null() {
                Vec::new()
            } else {
                slice::from_raw_parts(start, len).to_vec()
            };
            (cm.rdma_ack_cm_event)(raw);
            (event, data)
        };
        let request = match event.event {
            // SAFETY: a request's identifier is new, and ours to destroy.
            sys::RDMA_CM_EVENT_CONNECT_REQUEST => Some(unsafe { Self::adopt(cm, event.id) }?),
            _ => None,
        };
        Ok(Some(Notice { code: event.event, status: event.status, data, request }))
    }

    /// Moves a request's identifier to a channel of its own, or else destroys it, which rejects it.
    ///
    /// # Safety
    ///
    /// `raw` is alive, and nothing else owns it.
    unsafe fn adopt(cm: &Cm, raw: *mut sys::rdma_cm_id) -> Result<Self> {
        let moved = Channel::new().and_then(|channel| {
            // SAFETY: both are alive, and the request's event has been acknowledged.
            sys::check(unsafe { (cm.rdma_migrate_id)(raw, channel.raw.as_ptr()) })
                .and_then(|()| sys::created(raw))
                .map(|raw| Self { raw, channel })
                .map_err(|errno| Error::os("take an RDMA-CM request", errno))
        });
        if moved.is_err() {
            // SAFETY: no `Id` was made, so this is the only owner.
            unsafe { (cm.rdma_destroy_id)(raw) };
        }
        moved
    }
}

/// librdmacm replaces the two maxima by what the device and the request allow.
fn offer(qp_num: u32, shared_receives: bool, data: &[u8]) -> sys::rdma_conn_param {
    sys::rdma_conn_param {
        private_data: data.as_ptr(),
        private_data_len: data.len() as u8,
        responder_resources: sys::RDMA_MAX_RESP_RES,
        initiator_depth: sys::RDMA_MAX_INIT_DEPTH,
        flow_control: 1,
        retry_count: Path::RETRIES,
        rnr_retry_count: Path::RNR_RETRIES,
        srq: shared_receives.into(),
        qp_num,
    }
}

/// The kernel refuses a timeout of zero.
fn milliseconds(timeout: Duration) -> i32 {
    i32::try_from(timeout.as_millis()).unwrap_or(i32::MAX).max(1)
}

impl AsFd for Id {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.fd()
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        if self.creator().is_current() {
            // SAFETY: the identifier is alive, and all its events have been acknowledged.
            unsafe { (self.cm().rdma_destroy_id)(self.raw.as_ptr()) };
        }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // Whoever cleans up after a fork may have closed the descriptor, and its number may be in use again.
        if self.creator.is_current() {
            // SAFETY: its one identifier has been destroyed.
            unsafe { (self.cm.rdma_destroy_event_channel)(self.raw.as_ptr()) };
        }
    }
}
