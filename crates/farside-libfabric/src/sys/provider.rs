//! What libfabric itself calls: the provider, its `fi_getinfo` and its fabric.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use super::abi::*;
use super::constants::*;
use super::object::{Object, UNSUPPORTED, closing, entry, head, text};
use crate::error::Result;
use crate::info::{self, Info, NAME};
use crate::name::{self, Name};

/// Earlier versions of the API have other rules for memory registration.
const OLDEST: u32 = 1 << 16 | 5;

#[unsafe(no_mangle)]
extern "C" fn fi_prov_ini() -> *mut fi_provider {
    let provider = || {
        start_log();
        // SAFETY: this is `fi_version`'s signature.
        let fi_version = unsafe {
            std::mem::transmute::<*mut c_void, extern "C" fn() -> u32>(libfabric(c"fi_version")?)
        };
        let number = |text: &str| text.parse::<u32>().unwrap_or(0);
        // libfabric keeps it, and writes its context, until the process ends.
        Some(Box::into_raw(Box::new(fi_provider {
            version: number(env!("CARGO_PKG_VERSION_MAJOR")) << 16
                | number(env!("CARGO_PKG_VERSION_MINOR")),
            fi_version: fi_version(),
            context: [0; 4],
            name: NAME.as_ptr(),
            getinfo: GET_INFO,
            fabric: OPEN_FABRIC,
            cleanup: Function(null()),
        })))
    };
    std::panic::catch_unwind(provider).ok().flatten().unwrap_or(null_mut())
}

/// Lets the PMPI library see that the MPI really uses the provider.
#[unsafe(no_mangle)]
extern "C" fn farside_fi_endpoints() -> usize {
    crate::endpoint::OPENED.load(Relaxed)
}

fn start_log() {
    // A bad setting is reported when a domain is opened.
    let config = farside::Config::from_env().unwrap_or_default();
    let filter = config.get("log").ok().and_then(|log| log.value().parse::<Targets>().ok());
    let format = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_ansi(false);
    _ = tracing_subscriber::registry().with(filter).with(format).try_init();
}

/// A function of the libfabric that has loaded the provider, which may itself be loaded privately.
fn libfabric(name: &CStr) -> Option<*mut c_void> {
    // SAFETY: this loads nothing. A null handle means all global symbols.
    let address = unsafe {
        libc::dlsym(
            libc::dlopen(c"libfabric.so.1".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD),
            name.as_ptr(),
        )
    };
    if address.is_null() {
        tracing::error!("cannot find {name:?} (link the program dynamically with libfabric)");
    }
    (!address.is_null()).then_some(address)
}

/// # Safety
/// `info` must be an `fi_info` of libfabric's, whose parts may be null.
pub unsafe fn read_info(info: &fi_info) -> Info {
    // SAFETY: the caller's promise.
    unsafe {
        Info {
            caps: info.caps,
            address_format: info.addr_format,
            tx: info.tx_attr.as_ref().copied().unwrap_or_default(),
            rx: info.rx_attr.as_ref().copied().unwrap_or_default(),
            endpoint: info.ep_attr.as_ref().copied().unwrap_or_default(),
            domain: info.domain_attr.as_ref().copied().unwrap_or_default(),
        }
    }
}

/// # Safety
/// `start` must be null or have `len` bytes.
pub unsafe fn read_name(start: *const u8, len: usize) -> Result<Option<Name>> {
    // SAFETY: the caller's promise.
    let bytes = (!start.is_null()).then(|| unsafe { std::slice::from_raw_parts(start, len) });
    bytes.map(|bytes| Name::from_bytes(bytes).ok_or(FI_EINVAL)).transpose()
}

/// A copy that `fi_freeinfo` can free, with its length.
fn allocated(name: Option<Name>) -> (*mut u8, usize) {
    let Some(name) = name else { return (null_mut(), 0) };
    // SAFETY: the copy goes to as many bytes as were allocated.
    unsafe {
        let start = libc::malloc(name::LEN).cast();
        (
            start,
            if super::object::copy_out(&name.to_bytes(), start, name::LEN) { name::LEN } else { 0 },
        )
    }
}

const GET_INFO: Function = entry!(|version: u32,
                                   node: *const c_char,
                                   service: *const c_char,
                                   flags: u64,
                                   hints: *const fi_info,
                                   place: *mut *mut fi_info| {
    let hints = hints.as_ref().copied().unwrap_or_default();
    let (asked, fabric) =
        (read_info(&hints), hints.fabric_attr.as_ref().copied().unwrap_or_default());
    let is_other = |name: *mut c_char| !name.is_null() && CStr::from_ptr(name) != NAME;
    if version < OLDEST
        || flags & CORE_PROVIDERS_ONLY != 0
        || is_other(fabric.name)
        || is_other(asked.domain.name)
    {
        return Err(FI_ENODATA);
    }
    let offer = info::offer(&asked).map_err(|hint| {
        tracing::debug!("the libfabric provider cannot meet the hint {hint}");
        FI_ENODATA
    })?;
    let mut source = read_name(hints.src_addr, hints.src_addrlen).or(Err(FI_ENODATA))?;
    let mut destination = read_name(hints.dest_addr, hints.dest_addrlen).or(Err(FI_ENODATA))?;
    if !node.is_null() || !service.is_null() {
        let named = if flags & FI_SOURCE != 0 { &mut source } else { &mut destination };
        *named = Some(Name::resolve(text(node)?, text(service)?)?);
    }

    // Only libfabric knows how long its structures are.
    type Duplicate = unsafe extern "C" fn(*const fi_info) -> *mut fi_info;
    let duplicate =
        std::mem::transmute::<*mut c_void, Duplicate>(libfabric(c"fi_dupinfo").ok_or(FI_ENOSYS)?);
    let info = duplicate(null()).as_mut().ok_or(FI_ENOMEM)?;
    info.caps = offer.caps;
    (info.src_addr, info.src_addrlen) = allocated(source);
    (info.dest_addr, info.dest_addrlen) = allocated(destination);
    (*info.tx_attr, *info.rx_attr, *info.ep_attr) = (offer.tx, offer.rx, offer.endpoint);
    *info.domain_attr = fi_domain_attr {
        domain: asked.domain.domain,
        name: libc::strdup(NAME.as_ptr()),
        ..offer.domain
    };
    *info.fabric_attr = fi_fabric_attr { name: libc::strdup(NAME.as_ptr()), ..fabric };
    place.write(info);
    Ok(())
});

type Fabric = Object<fid_fabric, ()>;

const OPEN_FABRIC: Function =
    entry!(|_: *const fi_fabric_attr, place: *mut *mut Fabric, context: usize| {
        static BASE: fi_ops = closing(entry!(|fabric: *mut Fabric| {
            Fabric::free(fabric);
            Ok(())
        }));
        static OPS: fi_ops_fabric = fi_ops_fabric {
            size: size_of::<fi_ops_fabric>(),
            domain: super::domain::OPEN,
            passive_ep: UNSUPPORTED,
            eq_open: OPEN_EVENTS,
            wait_open: UNSUPPORTED,
            trywait: UNSUPPORTED,
        };
        let fid = head(FI_CLASS_FABRIC, context, &BASE);
        Fabric::publish(place, fid_fabric { fid, ops: &OPS, api_version: 0 }, ());
        Ok(())
    });

/// Programs open an event queue as a matter of course. Every control operation here ends within its
/// call, so none ever has an event.
type Events = Object<fid_eq, ()>;

const OPEN_EVENTS: Function =
    entry!(|_: *mut Fabric, _: usize, place: *mut *mut Events, context: usize| {
        static BASE: fi_ops = closing(entry!(|events: *mut Events| {
            Events::free(events);
            Ok(())
        }));
        const EMPTY: Function = entry!(|_: *mut Events| Err::<(), _>(FI_EAGAIN));
        static OPS: fi_ops_eq = fi_ops_eq {
            size: size_of::<fi_ops_eq>(),
            read: EMPTY,
            readerr: EMPTY,
            write: UNSUPPORTED,
            sread: entry!(|_: *mut Events, _: usize, _: usize, _: usize, timeout: c_int| {
                std::thread::sleep(super::queues::limit(timeout).unwrap_or(Duration::MAX));
                Err::<(), _>(FI_EAGAIN)
            }),
            strerror: super::queues::DESCRIBE,
        };
        Events::publish(place, fid_eq { fid: head(FI_CLASS_EQ, context, &BASE), ops: &OPS }, ());
        Ok(())
    });
