//! The calls of RMA and atomics. An argument named `_` is a descriptor, which no buffer needs.

use std::ffi::c_int;

use super::Memory;
use super::abi::*;
use super::constants::*;
use super::endpoint::Endpoint;
use super::memory::only;
use super::messages::Flags::{self, Given, Usual};
use super::messages::{call, maybe, transmit_flags};
use super::object::entry;
use crate::atomic::{self, Atomic, Form};
use crate::endpoint::{self, Access, Action};
use crate::error::Result;

/// A peer's address, an offset and a key.
type Target = (u64, u64, u64);

fn post(
    endpoint: &endpoint::Endpoint,
    (address, offset, key): Target,
    flags: u64,
    context: Option<usize>,
    action: Action,
) -> Result {
    endpoint.post(|state| state.access(Access { address, key, offset, flags, context }, action))
}

fn read(
    endpoint: &endpoint::Endpoint,
    memory: Memory,
    from: Target,
    flags: Flags,
    context: usize,
) -> Result {
    let flags = transmit_flags(endpoint, flags, false, Some(context));
    post(endpoint, from, flags, Some(context), Action::Read(memory))
}

fn write(
    endpoint: &endpoint::Endpoint,
    memory: Memory,
    to: Target,
    data: Option<u64>,
    flags: Flags,
    context: Option<usize>,
) -> Result {
    let flags = transmit_flags(endpoint, flags, data.is_some(), context);
    post(endpoint, to, flags, context, Action::Write(memory, data.unwrap_or(0)))
}

/// # Safety
/// `message` and its lists must be readable, and its buffer as [`Memory::new`] asks.
unsafe fn parts(message: *const fi_msg_rma) -> Result<(Memory, Target, fi_msg_rma)> {
    // SAFETY: the caller's promise.
    unsafe {
        let it = *message.as_ref().ok_or(FI_EINVAL)?;
        let memory = Memory::of_list(it.msg_iov, it.iov_count)?;
        let remote =
            only(it.rma_iov, it.rma_iov_count)?.filter(|remote| remote.len >= memory.len());
        remote.map(|remote| (memory, (it.addr, remote.addr, remote.key), it)).ok_or(FI_EINVAL)
    }
}

macro_rules! read_call {
    ($buffer:ident) => {
        call! { $buffer |ep, memory, peer: u64, at: u64, key: u64, context: usize|
            read(ep, memory, (peer, at, key), Usual, context)
        }
    };
}

macro_rules! write_call {
    ($buffer:ident [$($data:ident)?] [$($context:ident)?]) => {
        call! { $buffer |ep, memory, $($data: u64,)? peer: u64, at: u64, key: u64 $(, $context: usize)?|
            write(ep, memory, (peer, at, key), maybe!($($data)?), Usual, maybe!($($context)?))
        }
    };
}

pub static RMA: fi_ops_rma = fi_ops_rma {
    size: size_of::<fi_ops_rma>(),
    read: read_call!(flat),
    readv: read_call!(list),
    readmsg: entry!(|ep: *mut Endpoint, message: *const fi_msg_rma, flags: u64| {
        let (memory, from, it) = parts(message)?;
        read(Endpoint::body(ep), memory, from, Given(flags), it.context)
    }),
    write: write_call!(flat [] [context]),
    writev: write_call!(list [] [context]),
    writemsg: entry!(|ep: *mut Endpoint, message: *const fi_msg_rma, flags: u64| {
        let (memory, to, it) = parts(message)?;
        write(Endpoint::body(ep), memory, to, Some(it.data), Given(flags), Some(it.context))
    }),
    inject: write_call!(injected [] []),
    writedata: write_call!(flat[data][context]),
    injectdata: write_call!(injected [data] []),
};

/// The local arrays of an atomic: its operands, the values to compare with, and room for the result.
/// The first is absent for a read, and the others as the form says.
type Arrays = [Option<fi_ioc>; 3];

/// # Safety
/// As for [`only`], except for a read, whose operands may be anything.
unsafe fn operands(list: *const fi_ioc, count: usize, op: c_int) -> Result<Option<fi_ioc>> {
    // SAFETY: the caller's promise.
    if op == FI_ATOMIC_READ { Ok(None) } else { unsafe { only(list, count) } }
}

/// # Safety
/// The endpoint must be open, and each array as [`Memory::new`] asks.
unsafe fn change(
    endpoint: *mut Endpoint,
    [operands, compared, result]: Arrays,
    target: Target,
    (datatype, op): (c_int, c_int),
    flags: Flags,
    context: Option<usize>,
) -> Result {
    let form = compared.map_or(result.map_or(Form::Plain, |_| Form::Fetch), |_| Form::Compare);
    let atomic = Atomic::new(datatype, op)?.in_form(form)?;
    let operands = operands.filter(|_| op != FI_ATOMIC_READ);
    let count = operands.or(result).ok_or(FI_EINVAL)?.count;
    let len =
        count.checked_mul(atomic.size).filter(|len| *len <= atomic::LONGEST).ok_or(FI_EMSGSIZE)?;
    let memory = |array: fi_ioc| match array.count >= count {
        // SAFETY: the caller's promise.
        true => unsafe { Memory::new(array.addr, len) },
        false => Err(FI_EINVAL),
    };
    let mut bytes = Vec::new();
    for array in [operands, compared].into_iter().flatten() {
        bytes.extend(memory(array)?.bytes());
    }
    let action =
        Action::Atomic { atomic, len, operands: bytes, result: result.map(memory).transpose()? };
    // SAFETY: the caller's promise.
    let endpoint = unsafe { Endpoint::body(endpoint) };
    post(endpoint, target, transmit_flags(endpoint, flags, false, context), context, action)
}

/// The entry points of one form, which is known by the arrays that it has besides the operands.
macro_rules! atomic {
    (flat [$($compared:ident)?] [$($result:ident)?]) => {
        atomic! {
            [start: *mut u8, count: usize, _: usize $(, $compared: *mut u8, _: usize)?
                $(, $result: *mut u8, _: usize)?]
            op [context]
            [Some(start), maybe!($($compared)?), maybe!($($result)?)]
                .map(|start| start.map(|addr| fi_ioc { addr, count }))
        }
    };
    (injected) => {
        atomic!([addr: *mut u8, count: usize] op [] [Some(fi_ioc { addr, count }), None, None])
    };
    (list [$($compared:ident $c:ident)?] [$($result:ident $r:ident)?]) => {
        atomic! {
            [list: *const fi_ioc, _: usize, count: usize
                $(, $compared: *const fi_ioc, _: usize, $c: usize)?
                $(, $result: *const fi_ioc, _: usize, $r: usize)?]
            op [context]
            [operands(list, count, op)?, listed!($($compared $c)?), listed!($($result $r)?)]
        }
    };
    (message [$($compared:ident $c:ident)?] [$($result:ident $r:ident)?]) => {
        entry!(|ep: *mut Endpoint, message: *const fi_msg_atomic,
            $($compared: *const fi_ioc, _: usize, $c: usize,)?
            $($result: *const fi_ioc, _: usize, $r: usize,)? flags: u64| {
            let it = message.as_ref().ok_or(FI_EINVAL)?;
            let remote = only(it.rma_iov, it.rma_iov_count)?.ok_or(FI_EINVAL)?;
            let operands = operands(it.msg_iov, it.iov_count, it.op)?;
            let arrays = [operands, listed!($($compared $c)?), listed!($($result $r)?)];
            let (target, what) = ((it.addr, remote.addr, remote.key), (it.datatype, it.op));
            change(ep, arrays, target, what, Given(flags), Some(it.context))
        })
    };
    ([$($local:tt)*] $op:ident [$($context:ident)?] $arrays:expr) => {
        entry!(|ep: *mut Endpoint, $($local)*, peer: u64, at: u64, key: u64, datatype: c_int,
            $op: c_int $(, $context: usize)?| {
            change(ep, $arrays, (peer, at, key), (datatype, $op), Usual, maybe!($($context)?))
        })
    };
}

macro_rules! listed {
    ($($list:ident $count:ident)?) => {
        None $(.or(only($list, $count)?))?
    };
}

macro_rules! valid {
    ($form:ident) => {
        entry!(|_: *mut Endpoint, datatype: c_int, op: c_int, count: *mut usize| {
            let size = Atomic::new(datatype, op)?.in_form(Form::$form)?.size;
            *count.as_mut().ok_or(FI_EINVAL)? = atomic::LONGEST / size;
            Ok(())
        })
    };
}

pub static ATOMIC: fi_ops_atomic = fi_ops_atomic {
    size: size_of::<fi_ops_atomic>(),
    write: atomic!(flat [] []),
    writev: atomic!(list [] []),
    writemsg: atomic!(message [] []),
    inject: atomic!(injected),
    readwrite: atomic!(flat [] [result]),
    readwritev: atomic!(list [] [result results]),
    readwritemsg: atomic!(message [] [result results]),
    compwrite: atomic!(flat[compared][result]),
    compwritev: atomic!(list [compared compares] [result results]),
    compwritemsg: atomic!(message [compared compares] [result results]),
    writevalid: valid!(Plain),
    readwritevalid: valid!(Fetch),
    compwritevalid: valid!(Compare),
};
