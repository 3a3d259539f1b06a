//! Opening, binding and naming endpoints.

use std::ffi::c_int;
use std::sync::Arc;

use super::abi::*;
use super::constants::*;
use super::domain::{Addresses, Domain};
use super::object::{Object, UNSUPPORTED, copy_out, entry, head};
use super::provider::{read_info, read_name};
use super::queues::{Counter, Queue};
use super::{messages, rma};
use crate::endpoint::Binding;
use crate::error::Result;
use crate::{info, name};

pub type Endpoint = Object<fid_ep, Arc<crate::endpoint::Endpoint>>;

pub const OPEN: Function = entry!(|domain: *mut Domain,
                                   info: *const fi_info,
                                   place: *mut *mut Endpoint,
                                   context: usize| {
    let info = info.as_ref().ok_or(FI_EINVAL)?;
    let offer = info::offer(&read_info(info)).map_err(|attribute| {
        tracing::error!(
            "cannot open a libfabric endpoint with that {attribute} (use what fi_getinfo gave)"
        );
        FI_EINVAL
    })?;
    let (source, flags) =
        (read_name(info.src_addr, info.src_addrlen)?, (offer.tx.op_flags, offer.rx.op_flags));
    let endpoint =
        crate::endpoint::Endpoint::open(Domain::body(domain), offer.caps, flags, source)?;
    let head = fid_ep {
        fid: head(FI_CLASS_EP, context, &BASE),
        ops: &OPS,
        cm: &NAMING,
        msg: &messages::UNTAGGED,
        rma: &rma::RMA,
        tagged: &messages::TAGGED,
        atomic: &rma::ATOMIC,
        collective: &COLLECTIVE,
    };
    Endpoint::publish(place, head, endpoint);
    Ok(())
});

static BASE: fi_ops = fi_ops {
    size: size_of::<fi_ops>(),
    close: entry!(|endpoint: *mut Endpoint| {
        Endpoint::body(endpoint).close();
        Endpoint::free(endpoint);
        Ok(())
    }),
    bind: entry!(|endpoint: *mut Endpoint, other: *mut fid, flags: u64| {
        let binding = match other.as_ref().ok_or(FI_EINVAL)?.fclass {
            FI_CLASS_AV => Binding::Addresses(Addresses::body(other.cast()).clone()),
            FI_CLASS_CQ => Binding::Queue(Queue::body(other.cast()).queue.clone()),
            FI_CLASS_CNTR => Binding::Counter(Counter::body(other.cast()).clone()),
            FI_CLASS_EQ => return Ok(()),
            _ => return Err(FI_EINVAL),
        };
        Endpoint::body(endpoint).bind(binding, flags)
    }),
    control: entry!(|endpoint: *mut Endpoint, command: c_int| match command {
        FI_ENABLE => Endpoint::body(endpoint).enable(),
        _ => Err(FI_ENOSYS),
    }),
    ops_open: UNSUPPORTED,
};

static OPS: fi_ops_ep = fi_ops_ep {
    size: size_of::<fi_ops_ep>(),
    cancel: entry!(|endpoint: *mut Endpoint, context: usize| {
        Endpoint::body(endpoint).with(|state| state.cancel(context))
    }),
    getopt: entry!(|endpoint: *mut Endpoint,
                    level: c_int,
                    option: c_int,
                    value: *mut usize,
                    len: *mut usize| {
        check_option(level, option)?;
        if len.replace(size_of::<usize>()) < size_of::<usize>() {
            return Err(FI_ETOOSMALL);
        }
        value.write_unaligned(Endpoint::body(endpoint).with(|state| Ok(*state.least_room()))?);
        Ok(())
    }),
    setopt: entry!(|endpoint: *mut Endpoint,
                    level: c_int,
                    option: c_int,
                    value: *const usize,
                    len: usize| {
        check_option(level, option)?;
        let value = (len == size_of::<usize>()).then(|| value.read_unaligned()).ok_or(FI_EINVAL)?;
        Endpoint::body(endpoint).with(|state| {
            *state.least_room() = value;
            Ok(())
        })
    }),
    tx_ctx: UNSUPPORTED,
    rx_ctx: UNSUPPORTED,
    rx_size_left: UNSUPPORTED,
    tx_size_left: UNSUPPORTED,
};

fn check_option(level: c_int, option: c_int) -> Result {
    ((level, option) == (FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV))
        .then_some(())
        .ok_or(FI_ENOPROTOOPT)
}

static NAMING: fi_ops_cm = fi_ops_cm {
    size: size_of::<fi_ops_cm>(),
    setname: UNSUPPORTED,
    getname: entry!(|endpoint: *mut Endpoint, place: *mut u8, room: *mut usize| {
        let name = Endpoint::body(endpoint).name.to_bytes();
        copy_out(&name, place, room.replace(name::LEN)).then_some(()).ok_or(FI_ETOOSMALL)
    }),
    getpeer: UNSUPPORTED,
    connect: UNSUPPORTED,
    listen: UNSUPPORTED,
    accept: UNSUPPORTED,
    reject: UNSUPPORTED,
    shutdown: UNSUPPORTED,
};

static COLLECTIVE: fi_ops_collective = fi_ops_collective {
    size: size_of::<fi_ops_collective>(),
    barrier: UNSUPPORTED,
    broadcast: UNSUPPORTED,
    alltoall: UNSUPPORTED,
    allreduce: UNSUPPORTED,
    allgather: UNSUPPORTED,
    reduce_scatter: UNSUPPORTED,
    reduce: UNSUPPORTED,
    scatter: UNSUPPORTED,
    gather: UNSUPPORTED,
    msg: UNSUPPORTED,
};
