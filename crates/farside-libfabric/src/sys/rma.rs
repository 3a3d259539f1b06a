//! The calls of RMA and atomics. An argument named `_` is a descriptor, which no buffer needs.

use std::ffi::c_int;

use libc::iovec;

use super::Memory;
use super::abi::*;
use super::constants::*;
use super::endpoint::Endpoint;
use super::memory::only;
use super::messages::Flags::{self, Given, Usual};
use super::messages::transmit_flags;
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

pub static RMA: fi_ops_rma = fi_ops_rma {
    size: size_of::<fi_ops_rma>(),
    read: entry!(|ep: *mut Endpoint,
                  start: *mut u8,
                  len: usize,
                  _: usize,
                  peer: u64,
                  at: u64,
                  key: u64,
                  context: usize| {
        read(Endpoint::body(ep), Memory::new(start, len)?, (peer, at, key), Usual, context)
    }),
    readv: entry!(|ep: *mut Endpoint,
                   list: *const iovec,
                   _: usize,
                   count: usize,
                   peer: u64,
                   at: u64,
                   key: u64,
                   context: usize| {
        read(Endpoint::body(ep), Memory::of_list(list, count)?, (peer, at, key), Usual, context)
    }),
    readmsg: entry!(|ep: *mut Endpoint, message: *const fi_msg_rma, flags: u64| {
        let (memory, from, it) = parts(message)?;
        read(Endpoint::body(ep), memory, from, Given(flags), it.context)
    }),
    write: entry!(|ep: *mut Endpoint,
                   start: *mut u8,
                   len: usize,
                   _: usize,
                   peer: u64,
                   at: u64,
                   key: u64,
                   context: usize| {
        write(
            Endpoint::body(ep),
            Memory::new(start, len)?,
            (peer, at, key),
            None,
            Usual,
            Some(context),
        )
    }),
    writev: entry!(|ep: *mut Endpoint,
                    list: *const iovec,
                    _: usize,
                    count: usize,
                    peer: u64,
                    at: u64,
                    key: u64,
                    context: usize| {
        write(
            Endpoint::body(ep),
            Memory::of_list(list, count)?,
            (peer, at, key),
            None,
            Usual,
            Some(context),
        )
    }),
    writemsg: entry!(|ep: *mut Endpoint, message: *const fi_msg_rma, flags: u64| {
        let (memory, to, it) = parts(message)?;
        write(Endpoint::body(ep), memory, to, Some(it.data), Given(flags), Some(it.context))
    }),
    inject: entry!(|ep: *mut Endpoint,
                    start: *mut u8,
                    len: usize,
                    peer: u64,
                    at: u64,
                    key: u64| {
        write(Endpoint::body(ep), Memory::new(start, len)?, (peer, at, key), None, Usual, None)
    }),
    writedata: entry!(|ep: *mut Endpoint,
                       start: *mut u8,
                       len: usize,
                       _: usize,
                       data: u64,
                       peer: u64,
                       at: u64,
                       key: u64,
                       context: usize| {
        write(
            Endpoint::body(ep),
            Memory::new(start, len)?,
            (peer, at, key),
            Some(data),
            Usual,
            Some(context),
        )
    }),
    injectdata: entry!(|ep: *mut Endpoint,
                        start: *mut u8,
                        len: usize,
                        data: u64,
                        peer: u64,
                        at: u64,
                        key: u64| {
        write(
            Endpoint::body(ep),
            Memory::new(start, len)?,
            (peer, at, key),
            Some(data),
            Usual,
            None,
        )
    }),
};

/// The local arrays of an atomic. The first is absent for a read, and the others as the form says.
#[derive(Default)]
struct Arrays {
    operands: Option<fi_ioc>,
    compared: Option<fi_ioc>,
    result: Option<fi_ioc>,
}

fn array(addr: *mut u8, count: usize) -> Option<fi_ioc> {
    Some(fi_ioc { addr, count })
}

/// # Safety
/// The endpoint must be open, and each array as [`Memory::new`] asks.
unsafe fn change(
    endpoint: *mut Endpoint,
    Arrays { operands, compared, result }: Arrays,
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
        bytes.extend(memory(array)?.to_vec());
    }
    let action =
        Action::Atomic { atomic, len, operands: bytes, result: result.map(memory).transpose()? };
    // SAFETY: the caller's promise.
    let endpoint = unsafe { Endpoint::body(endpoint) };
    post(endpoint, target, transmit_flags(endpoint, flags, false, context), context, action)
}

/// # Safety
/// As for [`change`], and `message` and its lists must be readable.
unsafe fn change_by(
    endpoint: *mut Endpoint,
    message: *const fi_msg_atomic,
    arrays: Arrays,
    flags: u64,
) -> Result {
    // SAFETY: the caller's promise.
    unsafe {
        let it = message.as_ref().ok_or(FI_EINVAL)?;
        let remote = only(it.rma_iov, it.rma_iov_count)?.ok_or(FI_EINVAL)?;
        let operands = if it.op == FI_ATOMIC_READ { None } else { only(it.msg_iov, it.iov_count)? };
        let (target, what) = ((it.addr, remote.addr, remote.key), (it.datatype, it.op));
        change(
            endpoint,
            Arrays { operands, ..arrays },
            target,
            what,
            Given(flags),
            Some(it.context),
        )
    }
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

type List = *const fi_ioc;

pub static ATOMIC: fi_ops_atomic = fi_ops_atomic {
    size: size_of::<fi_ops_atomic>(),
    write: entry!(|ep: *mut Endpoint,
                   start: *mut u8,
                   count: usize,
                   _: usize,
                   peer: u64,
                   at: u64,
                   key: u64,
                   datatype: c_int,
                   op: c_int,
                   context: usize| {
        let arrays = Arrays { operands: array(start, count), ..Arrays::default() };
        change(ep, arrays, (peer, at, key), (datatype, op), Usual, Some(context))
    }),
    writev: entry!(|ep: *mut Endpoint,
                    list: List,
                    _: usize,
                    count: usize,
                    peer: u64,
                    at: u64,
                    key: u64,
                    datatype: c_int,
                    op: c_int,
                    context: usize| {
        let arrays = Arrays { operands: only(list, count)?, ..Arrays::default() };
        change(ep, arrays, (peer, at, key), (datatype, op), Usual, Some(context))
    }),
    writemsg: entry!(|ep: *mut Endpoint, message: *const fi_msg_atomic, flags: u64| {
        change_by(ep, message, Arrays::default(), flags)
    }),
    inject: entry!(|ep: *mut Endpoint,
                    start: *mut u8,
                    count: usize,
                    peer: u64,
                    at: u64,
                    key: u64,
                    datatype: c_int,
                    op: c_int| {
        let arrays = Arrays { operands: array(start, count), ..Arrays::default() };
        change(ep, arrays, (peer, at, key), (datatype, op), Usual, None)
    }),
    readwrite: entry!(|ep: *mut Endpoint,
                       start: *mut u8,
                       count: usize,
                       _: usize,
                       result: *mut u8,
                       _: usize,
                       peer: u64,
                       at: u64,
                       key: u64,
                       datatype: c_int,
                       op: c_int,
                       context: usize| {
        let arrays =
            Arrays { operands: array(start, count), compared: None, result: array(result, count) };
        change(ep, arrays, (peer, at, key), (datatype, op), Usual, Some(context))
    }),
    readwritev: entry!(|ep: *mut Endpoint,
                        list: List,
                        _: usize,
                        count: usize,
                        result: List,
                        _: usize,
                        results: usize,
                        peer: u64,
                        at: u64,
                        key: u64,
                        datatype: c_int,
                        op: c_int,
                        context: usize| {
        let operands = if op == FI_ATOMIC_READ { None } else { only(list, count)? };
        let arrays = Arrays { operands, compared: None, result: only(result, results)? };
        change(ep, arrays, (peer, at, key), (datatype, op), Usual, Some(context))
    }),
    readwritemsg: entry!(|ep: *mut Endpoint,
                          message: *const fi_msg_atomic,
                          result: List,
                          _: usize,
                          results: usize,
                          flags: u64| {
        change_by(
            ep,
            message,
            Arrays { result: only(result, results)?, ..Arrays::default() },
            flags,
        )
    }),
    compwrite: entry!(|ep: *mut Endpoint,
                       start: *mut u8,
                       count: usize,
                       _: usize,
                       compared: *mut u8,
                       _: usize,
                       result: *mut u8,
                       _: usize,
                       peer: u64,
                       at: u64,
                       key: u64,
                       datatype: c_int,
                       op: c_int,
                       context: usize| {
        let [operands, compared, result] = [start, compared, result].map(|it| array(it, count));
        change(
            ep,
            Arrays { operands, compared, result },
            (peer, at, key),
            (datatype, op),
            Usual,
            Some(context),
        )
    }),
    compwritev: entry!(|ep: *mut Endpoint,
                        list: List,
                        _: usize,
                        count: usize,
                        compared: List,
                        _: usize,
                        compares: usize,
                        result: List,
                        _: usize,
                        results: usize,
                        peer: u64,
                        at: u64,
                        key: u64,
                        datatype: c_int,
                        op: c_int,
                        context: usize| {
        let (compared, result) = (only(compared, compares)?, only(result, results)?);
        let arrays = Arrays { operands: only(list, count)?, compared, result };
        change(ep, arrays, (peer, at, key), (datatype, op), Usual, Some(context))
    }),
    compwritemsg: entry!(|ep: *mut Endpoint,
                          message: *const fi_msg_atomic,
                          compared: List,
                          _: usize,
                          compares: usize,
                          result: List,
                          _: usize,
                          results: usize,
                          flags: u64| {
        let (compared, result) = (only(compared, compares)?, only(result, results)?);
        change_by(ep, message, Arrays { operands: None, compared, result }, flags)
    }),
    writevalid: valid!(Plain),
    readwritevalid: valid!(Fetch),
    compwritevalid: valid!(Compare),
};
