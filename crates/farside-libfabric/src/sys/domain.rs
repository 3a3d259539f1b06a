//! Domains, memory registrations and address vectors.

use std::ffi::{c_char, c_int};
use std::sync::Arc;

use libc::iovec;

use super::abi::*;
use super::constants::*;
use super::object::{Object, UNSUPPORTED, closing, copy_out, copy_text, entry, head, text};
use super::provider::read_name;
use super::{Memory, endpoint, queues};
use crate::address_vector::AddressVector;
use crate::atomic::{self, Atomic, Form};
use crate::error::Result;
use crate::name::{self, Name};

pub type Domain = Object<fid_domain, Arc<crate::domain::Domain>>;

pub const OPEN: Function =
    entry!(|_: *mut fid, _: *const fi_info, place: *mut *mut Domain, context: usize| {
        static BASE: fi_ops = closing(entry!(|domain: *mut Domain| {
            if Arc::strong_count(Domain::body(domain)) > 1 {
                return Err(FI_EBUSY);
            }
            Domain::free(domain);
            Ok(())
        }));
        let head =
            fid_domain { fid: head(FI_CLASS_DOMAIN, context, &BASE), ops: &OPS, mr: &REGISTER };
        Domain::publish(place, head, Arc::new(crate::domain::Domain::new()?));
        Ok(())
    });

static OPS: fi_ops_domain = fi_ops_domain {
    size: size_of::<fi_ops_domain>(),
    av_open: OPEN_ADDRESSES,
    cq_open: queues::OPEN_QUEUE,
    endpoint: endpoint::OPEN,
    scalable_ep: UNSUPPORTED,
    cntr_open: queues::OPEN_COUNTER,
    poll_open: UNSUPPORTED,
    stx_ctx: UNSUPPORTED,
    srx_ctx: UNSUPPORTED,
    query_atomic: entry!(|_: *mut Domain,
                          datatype: c_int,
                          op: c_int,
                          attr: *mut fi_atomic_attr,
                          flags: u64| {
        let form = match flags {
            0 => Form::Plain,
            FI_FETCH_ATOMIC => Form::Fetch,
            FI_COMPARE_ATOMIC => Form::Compare,
            FI_TAGGED => return Err(FI_EOPNOTSUPP),
            _ => return Err(FI_EBADFLAGS),
        };
        let size = Atomic::new(datatype, op)?.in_form(form)?.size;
        *attr.as_mut().ok_or(FI_EINVAL)? = fi_atomic_attr { count: atomic::LONGEST / size, size };
        Ok(())
    }),
    query_collective: UNSUPPORTED,
};

/// With its key, if peers have rights to it.
type Registration = Object<fid_mr, (Arc<crate::domain::Domain>, Option<u64>)>;

static REGISTRATION: fi_ops = fi_ops {
    bind: entry!(|registration: *mut Registration, other: *mut fid, flags: u64| {
        let (domain, key) = Registration::body(registration);
        let key = key.filter(|_| other.as_ref().is_some_and(|it| it.fclass == FI_CLASS_CNTR));
        match (key, flags) {
            (None, _) => Err(FI_EINVAL),
            (Some(key), FI_REMOTE_WRITE) => {
                domain.count_writes(key, queues::Counter::body(other.cast()).clone())
            }
            _ => Err(FI_EBADFLAGS),
        }
    }),
    ..closing(entry!(|registration: *mut Registration| {
        let (domain, key) = Registration::body(registration);
        key.map_or(Ok(()), |key| domain.deregister(key))?;
        Registration::free(registration);
        Ok(())
    }))
};

static REGISTER: fi_ops_mr = fi_ops_mr {
    size: size_of::<fi_ops_mr>(),
    reg: entry!(|domain: *mut Domain,
                 start: *mut u8,
                 len: usize,
                 access: u64,
                 offset: u64,
                 requested_key: u64,
                 flags: u64,
                 place: *mut *mut Registration,
                 context: usize| {
        let attr = fi_mr_attr { access, offset, requested_key, context, ..Default::default() };
        register(domain, Memory::new(start, len)?, &attr, flags, place)
    }),
    regv: entry!(|domain: *mut Domain,
                  list: *const iovec,
                  count: usize,
                  access: u64,
                  offset: u64,
                  requested_key: u64,
                  flags: u64,
                  place: *mut *mut Registration,
                  context: usize| {
        let attr = fi_mr_attr { access, offset, requested_key, context, ..Default::default() };
        register(domain, Memory::of_list(list, count)?, &attr, flags, place)
    }),
    regattr: entry!(|domain: *mut Domain,
                     attr: *const fi_mr_attr,
                     flags: u64,
                     place: *mut *mut Registration| {
        let attr = attr.as_ref().filter(|_| flags == 0).ok_or(FI_EINVAL)?;
        register(domain, Memory::of_list(attr.mr_iov, attr.iov_count)?, attr, flags, place)
    }),
};

/// # Safety
/// `domain` must be open, and `place` writable.
unsafe fn register(
    domain: *mut Domain,
    memory: Memory,
    attr: &fi_mr_attr,
    flags: u64,
    place: *mut *mut Registration,
) -> Result {
    if flags != 0 {
        return Err(FI_EBADFLAGS);
    } else if attr.offset != 0 || attr.auth_key_size != 0 || attr.iface != FI_HMEM_SYSTEM {
        return Err(FI_EINVAL);
    }
    // SAFETY: the caller's promise.
    let (domain, key) = (unsafe { Domain::body(domain) }.clone(), attr.requested_key);
    let taken = domain.register(memory, attr.access, key)?.then_some(key);
    let head = fid_mr { fid: head(FI_CLASS_MR, attr.context, &REGISTRATION), mem_desc: 0, key };
    // SAFETY: the caller's promise.
    unsafe { Registration::publish(place, head, (domain, taken)) };
    Ok(())
}

pub type Addresses = Object<fid_av, Arc<AddressVector>>;

const OPEN_ADDRESSES: Function =
    entry!(|_: *mut Domain, attr: *mut fi_av_attr, place: *mut *mut Addresses, context: usize| {
        static BASE: fi_ops = closing(entry!(|addresses: *mut Addresses| {
            if !Addresses::body(addresses).endpoints.list().is_empty() {
                return Err(FI_EBUSY);
            }
            Addresses::free(addresses);
            Ok(())
        }));
        let attr = attr.as_mut().ok_or(FI_EINVAL)?;
        if !attr.name.is_null() || attr.flags & !FI_SYMMETRIC != 0 {
            return Err(FI_ENOSYS);
        } else if attr.kind == 0 {
            attr.kind = FI_AV_TABLE;
        }
        let head = fid_av { fid: head(FI_CLASS_AV, context, &BASE), ops: &ADDRESSES };
        Addresses::publish(place, head, Arc::default());
        Ok(())
    });

static ADDRESSES: fi_ops_av = fi_ops_av {
    size: size_of::<fi_ops_av>(),
    insert: entry!(|addresses: *mut Addresses,
                    names: *const u8,
                    count: usize,
                    places: *mut u64,
                    flags: u64,
                    codes: *mut c_int| {
        let read =
            |index| read_name(names.wrapping_add(index * name::LEN), name::LEN).ok().flatten();
        insert(Addresses::body(addresses), (0..count).map(read), places, flags, codes)
    }),
    insertsvc: entry!(|addresses: *mut Addresses,
                       node: *const c_char,
                       service: *const c_char,
                       place: *mut u64,
                       flags: u64,
                       code: *mut c_int| {
        let name = Name::resolve(text(node)?, text(service)?).ok();
        insert(Addresses::body(addresses), [name].into_iter(), place, flags, code)
    }),
    insertsym: UNSUPPORTED,
    remove: entry!(|addresses: *mut Addresses, list: *const u64, count: usize| {
        (0..count).try_for_each(|index| Addresses::body(addresses).remove(*list.add(index)))
    }),
    lookup: entry!(|addresses: *mut Addresses, address: u64, place: *mut u8, room: *mut usize| {
        let name = Addresses::body(addresses).name(address)?;
        copy_out(&name.to_bytes(), place, room.replace(name::LEN));
        Ok(())
    }),
    straddr: entry!(|_: *mut Addresses, name: *const u8, place: *mut c_char, room: *mut usize| {
        let name = read_name(name, name::LEN).ok().flatten();
        let text = name.map_or("not a name of farside's".into(), |name| name.to_string());
        copy_text(text.as_bytes(), place, room.replace(text.len() + 1));
        Ok(place as usize)
    }),
};

/// Gives the number of those that are names.
///
/// # Safety
/// `places` must be null or have room for all, and so must `codes` with `FI_SYNC_ERR`.
unsafe fn insert(
    addresses: &AddressVector,
    names: impl Iterator<Item = Option<Name>>,
    places: *mut u64,
    flags: u64,
    codes: *mut c_int,
) -> Result<usize> {
    if flags & !(FI_MORE | FI_SYNC_ERR) != 0 {
        return Err(FI_EBADFLAGS);
    }
    let mut count = 0;
    for (index, name) in names.enumerate() {
        let address = name.map(|name| addresses.insert(name));
        count += usize::from(address.is_some());
        // SAFETY: the caller's promise.
        unsafe {
            if !places.is_null() {
                places.add(index).write(address.unwrap_or(FI_ADDR_NOTAVAIL));
            }
            if !codes.is_null() && flags & FI_SYNC_ERR != 0 {
                codes.add(index).write(address.map_or(FI_EINVAL, |_| 0));
            }
        }
    }
    Ok(count)
}
