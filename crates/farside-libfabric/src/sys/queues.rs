//! Completion queues and counters.

use std::ffi::{CStr, CString, c_char, c_int};
use std::mem::offset_of;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::abi::*;
use super::constants::*;
use super::domain::Domain;
use super::object::{Object, closing, copy_text, entry, head};
use crate::completion::{self, Completion};
use crate::error::Result;
use crate::lock;

pub type Queue = Object<fid_cq, Reader>;
pub type Counter = Object<fid_cntr, Arc<completion::Counter>>;

pub struct Reader {
    pub queue: Arc<completion::Queue>,
    entry_size: usize,
    /// The last failure's text, for a program that gives no room for it.
    text: Mutex<CString>,
}

/// Each format is the start of the next.
pub fn entry_size(format: c_int) -> Result<usize> {
    match format {
        FI_CQ_FORMAT_CONTEXT => Ok(offset_of!(fi_cq_tagged_entry, flags)),
        FI_CQ_FORMAT_MSG => Ok(offset_of!(fi_cq_tagged_entry, buf)),
        FI_CQ_FORMAT_DATA => Ok(offset_of!(fi_cq_tagged_entry, tag)),
        FI_CQ_FORMAT_TAGGED => Ok(size_of::<fi_cq_tagged_entry>()),
        _ => Err(FI_EINVAL),
    }
}

/// A negative number of milliseconds is no limit.
pub fn limit(timeout: c_int) -> Option<Duration> {
    timeout.try_into().ok().map(Duration::from_millis)
}

/// There is no object for the program to wait on by itself.
fn check_wait(object: c_int) -> Result {
    [FI_WAIT_NONE, FI_WAIT_UNSPEC, FI_WAIT_YIELD].contains(&object).then_some(()).ok_or(FI_ENOSYS)
}

pub const OPEN_QUEUE: Function =
    entry!(|_: *mut Domain, attr: *mut fi_cq_attr, place: *mut *mut Queue, context: usize| {
        static BASE: fi_ops = closing(entry!(|queue: *mut Queue| {
            if !Queue::body(queue).queue.waiters.endpoints.list().is_empty() {
                return Err(FI_EBUSY);
            }
            Queue::free(queue);
            Ok(())
        }));
        let attr = attr.as_mut().ok_or(FI_EINVAL)?;
        check_wait(attr.wait_obj)?;
        if attr.format == FI_CQ_FORMAT_UNSPEC {
            attr.format = FI_CQ_FORMAT_CONTEXT;
        }
        let (queue, entry_size) = (Arc::new(completion::Queue::new()?), entry_size(attr.format)?);
        let head = fid_cq { fid: head(FI_CLASS_CQ, context, &BASE), ops: &QUEUE };
        Queue::publish(place, head, Reader { queue, entry_size, text: Mutex::default() });
        Ok(())
    });

static QUEUE: fi_ops_cq = fi_ops_cq {
    size: size_of::<fi_ops_cq>(),
    read: entry!(|queue: *mut Queue, entries: *mut u8, count: usize| {
        Queue::body(queue).read(entries, count, std::ptr::null_mut())
    }),
    readfrom: entry!(|queue: *mut Queue, entries: *mut u8, count: usize, sources: *mut u64| {
        Queue::body(queue).read(entries, count, sources)
    }),
    readerr: entry!(|queue: *mut Queue, entry: *mut fi_cq_err_entry| {
        let (reader, entry) = (Queue::body(queue), entry.as_mut().ok_or(FI_EINVAL)?);
        let Completion { context, flags, len, buffer, data, tag, failure } =
            reader.queue.read_failure()?;
        let failure = failure.ok_or(FI_EAGAIN)?;
        let (mut err_data, mut err_data_size) = (entry.err_data, failure.text.count_bytes() + 1);
        let prov_errno = if failure.text.is_empty() { 0 } else { failure.code };
        let has_room = entry.err_data_size > 0 && !err_data.is_null();
        if has_room && prov_errno == 0 {
            // Programs that expect a failure, as of a peek, often leave the entry uninitialised.
            err_data_size = 0;
        } else if has_room {
            copy_text(failure.text.as_bytes(), err_data, entry.err_data_size);
            err_data_size = err_data_size.min(entry.err_data_size);
        } else {
            let mut text = lock(&reader.text);
            *text = failure.text;
            // A size would make a program that uses the entry again offer this text as room.
            (err_data, err_data_size) = (text.as_ptr().cast_mut(), 0);
        }
        let (olen, err) = (failure.overflow, failure.code);
        *entry = fi_cq_err_entry {
            op_context: context,
            flags,
            len,
            buf: buffer,
            data,
            tag,
            olen,
            err,
            prov_errno,
            err_data,
            err_data_size,
        };
        Ok(1)
    }),
    sread: entry!(|queue: *mut Queue, entries: *mut u8, count: usize, _: usize, timeout: c_int| {
        Queue::body(queue).queue.wait(limit(timeout));
        Queue::body(queue).read(entries, count, std::ptr::null_mut())
    }),
    sreadfrom: entry!(|queue: *mut Queue,
                       entries: *mut u8,
                       count: usize,
                       sources: *mut u64,
                       _: usize,
                       timeout: c_int| {
        Queue::body(queue).queue.wait(limit(timeout));
        Queue::body(queue).read(entries, count, sources)
    }),
    signal: entry!(|queue: *mut Queue| {
        Queue::body(queue).queue.signal();
        Ok(())
    }),
    strerror: DESCRIBE,
};

/// A failure has a `number` of the provider's only if it has a text.
pub const DESCRIBE: Function =
    entry!(|_: *mut fid, number: c_int, data: *const c_char, place: *mut c_char, room: usize| {
        let text = (number != 0 && !data.is_null()).then(|| CStr::from_ptr(data));
        let text = text.filter(|text| !text.is_empty());
        let text = text.unwrap_or(c"the error number says it all");
        copy_text(text.to_bytes(), place, room);
        Ok(text.as_ptr() as usize)
    });

impl Reader {
    /// # Safety
    /// `entries` must have room for `count`, and so must `sources` unless it is null.
    #[inline]
    unsafe fn read(&self, entries: *mut u8, count: usize, sources: *mut u64) -> Result<usize> {
        self.queue.read(
            count,
            |index, &Completion { context, flags, len, buffer, data, tag, .. }| {
                let entry =
                    fi_cq_tagged_entry { op_context: context, flags, len, buf: buffer, data, tag };
                // SAFETY: the caller's promise, and no format is longer than `entry`.
                unsafe {
                    entries
                        .add(index * self.entry_size)
                        .copy_from((&raw const entry).cast(), self.entry_size);
                    if !sources.is_null() {
                        sources.add(index).write(FI_ADDR_NOTAVAIL);
                    }
                }
            },
        )
    }
}

pub const OPEN_COUNTER: Function =
    entry!(|_: *mut Domain,
            attr: *const fi_cntr_attr,
            place: *mut *mut Counter,
            context: usize| {
        static BASE: fi_ops = closing(entry!(|counter: *mut Counter| {
            if !Counter::body(counter).waiters.endpoints.list().is_empty() {
                return Err(FI_EBUSY);
            }
            Counter::free(counter);
            Ok(())
        }));
        let attr = attr.as_ref().copied().unwrap_or_default();
        check_wait(attr.wait_obj)?;
        if attr.events != FI_CNTR_EVENTS_COMP {
            return Err(FI_ENOSYS);
        }
        let head = fid_cntr { fid: head(FI_CLASS_CNTR, context, &BASE), ops: &COUNTER };
        Counter::publish(place, head, Arc::new(completion::Counter::new()?));
        Ok(())
    });

macro_rules! change {
    ($method:ident, $of_failures:literal) => {
        entry!(|counter: *mut Counter, value: u64| {
            Counter::body(counter).$method($of_failures, value);
            Ok(())
        })
    };
}

static COUNTER: fi_ops_cntr = fi_ops_cntr {
    size: size_of::<fi_ops_cntr>(),
    read: entry!(|counter: *mut Counter| Ok(Counter::body(counter).read(false) as usize)),
    readerr: entry!(|counter: *mut Counter| Ok(Counter::body(counter).read(true) as usize)),
    add: change!(add, false),
    set: change!(set, false),
    wait: entry!(|counter: *mut Counter, threshold: u64, timeout: c_int| {
        Counter::body(counter).wait(threshold, limit(timeout))
    }),
    adderr: change!(add, true),
    seterr: change!(set, true),
};
