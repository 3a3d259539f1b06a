//! The calls that send and receive. An argument named `_` is a descriptor, which no buffer needs.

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

/// An entry point whose first arguments are an endpoint and a buffer. That is `flat`, a `list`, or
/// `injected`, which is flat with no descriptor.
macro_rules! call {
    (flat $($rest:tt)*) => {
        call!([start: *mut u8, len: usize, _: usize] Memory::new(start, len), $($rest)*)
    };
    (list $($rest:tt)*) => {
        call!([list: *const libc::iovec, _: usize, n: usize] Memory::of_list(list, n), $($rest)*)
    };
    (injected $($rest:tt)*) => {
        call!([start: *mut u8, len: usize] Memory::new(start, len), $($rest)*)
    };
    ([$($buffer:tt)*] $read:expr, |$ep:ident, $memory:ident, $($name:ident: $type:ty),*| $body:expr) => {
        entry!(|$ep: *mut Endpoint, $($buffer)*, $($name: $type),*| {
            let ($ep, $memory) = (Endpoint::body($ep), $read?);
            $body
        })
    };
}
pub(super) use call;

/// The two tables differ only in the arguments and fields that are named last.
macro_rules! table {
    ($table:ident, $message:ident $(, $tag:ident, $ignore:ident)?) => {
        $table {
            size: size_of::<$table>(),
            recv: table!(recv flat $($tag $ignore)?),
            recvv: table!(recv list $($tag $ignore)?),
            recvmsg: entry!(|ep: *mut Endpoint, message: *const $message, flags: u64| {
                let it = message.as_ref().ok_or(FI_EINVAL)?;
                let memory = Memory::of_list(it.msg_iov, it.iov_count)?;
                let tag = maybe!($((it.$tag, it.$ignore))?);
                receive(Endpoint::body(ep), memory, it.addr, tag, Given(flags), it.context)
            }),
            send: table!(send flat [] [$($tag)?] [context]),
            sendv: table!(send list [] [$($tag)?] [context]),
            sendmsg: entry!(|ep: *mut Endpoint, message: *const $message, flags: u64| {
                let it = message.as_ref().ok_or(FI_EINVAL)?;
                let memory = Memory::of_list(it.msg_iov, it.iov_count)?;
                let to = (it.addr, maybe!($(it.$tag)?));
                send(Endpoint::body(ep), memory, to, Some(it.data), Given(flags), Some(it.context))
            }),
            inject: table!(send injected [] [$($tag)?] []),
            senddata: table!(send flat [data] [$($tag)?] [context]),
            injectdata: table!(send injected [data] [$($tag)?] []),
        }
    };
    (recv $buffer:ident $($tag:ident $ignore:ident)?) => {
        call! { $buffer |ep, memory, from: u64, $($tag: u64, $ignore: u64,)? context: usize|
            receive(ep, memory, from, maybe!($(($tag, $ignore))?), Usual, context)
        }
    };
    (send $buffer:ident [$($data:ident)?] [$($tag:ident)?] [$($context:ident)?]) => {
        call! { $buffer |ep, memory, $($data: u64,)? to: u64 $(, $tag: u64)? $(, $context: usize)?|
            send(ep, memory, (to, maybe!($($tag)?)), maybe!($($data)?), Usual, maybe!($($context)?))
        }
    };
}

/// The value of an argument that only some calls have.
macro_rules! maybe {
    () => {
        None
    };
    ($value:expr) => {
        Some($value)
    };
}
pub(super) use maybe;

pub static UNTAGGED: fi_ops_msg = table!(fi_ops_msg, fi_msg);
pub static TAGGED: fi_ops_tagged = table!(fi_ops_tagged, fi_msg_tagged, tag, ignore);
