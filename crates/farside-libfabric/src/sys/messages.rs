//! The calls that send and receive. An argument named `_` is a descriptor, which no buffer needs.

use libc::iovec;

use super::Memory;
use super::abi::*;
use super::constants::*;
use super::endpoint::Endpoint;
use super::object::entry;
use crate::endpoint::{self, Receive, Send};
use crate::error::Result;
use Flags::{Given, Usual};

/// The flags of a call.
#[derive(Clone, Copy)]
pub enum Flags {
    /// Those of its endpoint.
    Usual,
    Given(u64),
}

/// The flags of a transmit operation. One without a context is an inject.
pub fn transmit_flags(
    endpoint: &endpoint::Endpoint,
    flags: Flags,
    has_data: bool,
    context: Option<usize>,
) -> u64 {
    let data = if has_data { FI_REMOTE_CQ_DATA } else { 0 };
    match (flags, context) {
        (Flags::Given(flags), _) => flags,
        (Flags::Usual, Some(_)) => endpoint.tx_flags | data,
        (Flags::Usual, None) => FI_INJECT | data,
    }
}

/// A peer's address, with the tag if there is one.
type To = (u64, Option<u64>);

#[inline]
fn send(
    endpoint: &endpoint::Endpoint,
    memory: Memory,
    (address, tag): To,
    data: Option<u64>,
    flags: Flags,
    context: Option<usize>,
) -> Result {
    let (flags, data) =
        (transmit_flags(endpoint, flags, data.is_some(), context), data.unwrap_or(0));
    endpoint.post(|state| state.send(Send { memory, address, tag, data, flags, context }))
}

/// `tag` comes with the bits to ignore.
#[inline]
fn receive(
    endpoint: &endpoint::Endpoint,
    memory: Memory,
    address: u64,
    tag: Option<(u64, u64)>,
    flags: Flags,
    context: usize,
) -> Result {
    let flags = match flags {
        Flags::Given(flags) => flags,
        Flags::Usual if tag.is_some() => endpoint.rx_flags & !FI_MULTI_RECV,
        Flags::Usual => endpoint.rx_flags,
    };
    let receive = Receive { memory, address, flags, context };
    endpoint.post(|state| match tag {
        Some((tag, ignore)) => state.receive_tagged(receive, tag, ignore),
        None => state.receive_untagged(receive),
    })
}

pub static UNTAGGED: fi_ops_msg = fi_ops_msg {
    size: size_of::<fi_ops_msg>(),
    recv: entry!(|ep: *mut Endpoint,
                  start: *mut u8,
                  len: usize,
                  _: usize,
                  from: u64,
                  context: usize| {
        receive(Endpoint::body(ep), Memory::new(start, len)?, from, None, Usual, context)
    }),
    recvv: entry!(|ep: *mut Endpoint,
                   list: *const iovec,
                   _: usize,
                   count: usize,
                   from: u64,
                   context: usize| {
        receive(Endpoint::body(ep), Memory::of_list(list, count)?, from, None, Usual, context)
    }),
    recvmsg: entry!(|ep: *mut Endpoint, message: *const fi_msg, flags: u64| {
        let it = message.as_ref().ok_or(FI_EINVAL)?;
        let memory = Memory::of_list(it.msg_iov, it.iov_count)?;
        receive(Endpoint::body(ep), memory, it.addr, None, Given(flags), it.context)
    }),
    send: entry!(|ep: *mut Endpoint,
                  start: *mut u8,
                  len: usize,
                  _: usize,
                  to: u64,
                  context: usize| {
        send(Endpoint::body(ep), Memory::new(start, len)?, (to, None), None, Usual, Some(context))
    }),
    sendv: entry!(|ep: *mut Endpoint,
                   list: *const iovec,
                   _: usize,
                   count: usize,
                   to: u64,
                   context: usize| {
        send(
            Endpoint::body(ep),
            Memory::of_list(list, count)?,
            (to, None),
            None,
            Usual,
            Some(context),
        )
    }),
    sendmsg: entry!(|ep: *mut Endpoint, message: *const fi_msg, flags: u64| {
        let it = message.as_ref().ok_or(FI_EINVAL)?;
        let memory = Memory::of_list(it.msg_iov, it.iov_count)?;
        send(
            Endpoint::body(ep),
            memory,
            (it.addr, None),
            Some(it.data),
            Given(flags),
            Some(it.context),
        )
    }),
    inject: entry!(|ep: *mut Endpoint, start: *mut u8, len: usize, to: u64| {
        send(Endpoint::body(ep), Memory::new(start, len)?, (to, None), None, Usual, None)
    }),
    senddata: entry!(|ep: *mut Endpoint,
                      start: *mut u8,
                      len: usize,
                      _: usize,
                      data: u64,
                      to: u64,
                      context: usize| {
        send(
            Endpoint::body(ep),
            Memory::new(start, len)?,
            (to, None),
            Some(data),
            Usual,
            Some(context),
        )
    }),
    injectdata: entry!(|ep: *mut Endpoint, start: *mut u8, len: usize, data: u64, to: u64| {
        send(Endpoint::body(ep), Memory::new(start, len)?, (to, None), Some(data), Usual, None)
    }),
};

pub static TAGGED: fi_ops_tagged = fi_ops_tagged {
    size: size_of::<fi_ops_tagged>(),
    recv: entry!(|ep: *mut Endpoint,
                  start: *mut u8,
                  len: usize,
                  _: usize,
                  from: u64,
                  tag: u64,
                  ignore: u64,
                  context: usize| {
        receive(
            Endpoint::body(ep),
            Memory::new(start, len)?,
            from,
            Some((tag, ignore)),
            Usual,
            context,
        )
    }),
    recvv: entry!(|ep: *mut Endpoint,
                   list: *const iovec,
                   _: usize,
                   count: usize,
                   from: u64,
                   tag: u64,
                   ignore: u64,
                   context: usize| {
        receive(
            Endpoint::body(ep),
            Memory::of_list(list, count)?,
            from,
            Some((tag, ignore)),
            Usual,
            context,
        )
    }),
    recvmsg: entry!(|ep: *mut Endpoint, message: *const fi_msg_tagged, flags: u64| {
        let it = message.as_ref().ok_or(FI_EINVAL)?;
        let memory = Memory::of_list(it.msg_iov, it.iov_count)?;
        receive(
            Endpoint::body(ep),
            memory,
            it.addr,
            Some((it.tag, it.ignore)),
            Given(flags),
            it.context,
        )
    }),
    send: entry!(|ep: *mut Endpoint,
                  start: *mut u8,
                  len: usize,
                  _: usize,
                  to: u64,
                  tag: u64,
                  context: usize| {
        send(
            Endpoint::body(ep),
            Memory::new(start, len)?,
            (to, Some(tag)),
            None,
            Usual,
            Some(context),
        )
    }),
    sendv: entry!(|ep: *mut Endpoint,
                   list: *const iovec,
                   _: usize,
                   count: usize,
                   to: u64,
                   tag: u64,
                   context: usize| {
        send(
            Endpoint::body(ep),
            Memory::of_list(list, count)?,
            (to, Some(tag)),
            None,
            Usual,
            Some(context),
        )
    }),
    sendmsg: entry!(|ep: *mut Endpoint, message: *const fi_msg_tagged, flags: u64| {
        let it = message.as_ref().ok_or(FI_EINVAL)?;
        let (memory, to) = (Memory::of_list(it.msg_iov, it.iov_count)?, (it.addr, Some(it.tag)));
        send(Endpoint::body(ep), memory, to, Some(it.data), Given(flags), Some(it.context))
    }),
    inject: entry!(|ep: *mut Endpoint, start: *mut u8, len: usize, to: u64, tag: u64| {
        send(Endpoint::body(ep), Memory::new(start, len)?, (to, Some(tag)), None, Usual, None)
    }),
    senddata: entry!(|ep: *mut Endpoint,
                      start: *mut u8,
                      len: usize,
                      _: usize,
                      data: u64,
                      to: u64,
                      tag: u64,
                      context: usize| {
        send(
            Endpoint::body(ep),
            Memory::new(start, len)?,
            (to, Some(tag)),
            Some(data),
            Usual,
            Some(context),
        )
    }),
    injectdata: entry!(|ep: *mut Endpoint,
                        start: *mut u8,
                        len: usize,
                        data: u64,
                        to: u64,
                        tag: u64| {
        send(Endpoint::body(ep), Memory::new(start, len)?, (to, Some(tag)), Some(data), Usual, None)
    }),
};
