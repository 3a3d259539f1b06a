//! Python's buffers as memory that operations can own. The package's `unsafe` is here and in `dlpack`.
//!
//! An export keeps its object alive and its size fixed. The library may drop one on any thread, even
//! after the interpreter has gone, so dropping only puts it on a list that a [`Sweep`] releases.

use std::ffi::{CStr, c_int};
use std::ptr::{NonNull, dangling_mut, null_mut};
use std::sync::Mutex;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use farside::Foreign;
use pyo3::exceptions::{PyBufferError, PyTypeError, PyValueError};
use pyo3::ffi;
use pyo3::prelude::*;

use crate::handle::locked;
use crate::{dlpack, format};

/// What an operation does to a buffer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Use {
    Read,
    Write,
}

/// Contiguous bytes of a Python object, which hold no object references.
pub struct Export(NonNull<Node>);

/// On the heap, because a view may point into itself.
struct Node {
    view: ffi::Py_buffer,
    next: *mut Node,
}

/// Dropped exports. It has no lock, which a fork could leave held.
static DROPPED: AtomicPtr<Node> = AtomicPtr::new(null_mut());

// SAFETY: the view does not change until a sweep releases it, which happens under the GIL.
unsafe impl Send for Export {}
// SAFETY: as above.
unsafe impl Sync for Export {}

impl Export {
    #[inline]
    pub fn of(object: &Bound<'_, PyAny>, purpose: Use) -> PyResult<Self> {
        // A node of all zeros would come from calloc, which takes a lock where malloc does not.
        let mut node = Box::new(Node { view: ffi::Py_buffer::new(), next: dangling_mut() });
        // Asking for the least, and checking afterwards, gives the same errors for every exporter.
        // SAFETY: the thread is attached, and the view is ours to fill.
        if unsafe { ffi::PyObject_GetBuffer(object.as_ptr(), &mut node.view, ffi::PyBUF_FULL_RO) }
            != 0
        {
            fill_from_dlpack(object, &mut node.view)?;
        }
        let export = Self(NonNull::from(Box::leak(node)));
        // SAFETY: the view is filled.
        if unsafe { ffi::PyBuffer_IsContiguous(export.view(), b'C' as _) } == 0 {
            Err(not_contiguous())
        } else if purpose == Use::Write && export.view().readonly != 0 {
            let text = "the buffer is read-only, and this call writes to it (use a bytearray or a writable array)";
            Err(PyValueError::new_err(text))
        } else if format::has_objects(export.format()) {
            let text = "the array holds Python objects, which mean nothing to another process (use a numeric dtype)";
            Err(PyTypeError::new_err(text))
        } else {
            Ok(export)
        }
    }

    /// The type of its items, in the notation of the `struct` module.
    pub fn format(&self) -> &[u8] {
        match self.view().format {
            format if format.is_null() => b"B",
            // SAFETY: it is a C string that lives as long as the export.
            format => unsafe { CStr::from_ptr(format) }.to_bytes(),
        }
    }

    pub fn item_size(&self) -> usize {
        self.view().itemsize as usize
    }

    pub fn len(&self) -> usize {
        self.view().len as usize
    }

    /// An export that was made for [`Use::Read`] must go only to operations that read.
    #[inline]
    pub fn into_foreign(self) -> Foreign {
        // SAFETY: the exporter keeps the bytes in place until the view is released, and no Rust
        // reference covers them. If they are to be written they are writable, and hold no pointers.
        unsafe { Foreign::new(self.view().buf.cast(), self.len(), self) }
    }

    /// As [`Self::into_foreign`], for a region.
    pub fn into_exposed(self) -> (Foreign, Exposed) {
        let (sender, receiver) = channel();
        // SAFETY: as in `into_foreign`.
        let memory = unsafe { Foreign::new(self.view().buf.cast(), self.len(), (self, sender)) };
        (memory, Exposed(Mutex::new(Some(receiver))))
    }

    fn view(&self) -> &ffi::Py_buffer {
        // SAFETY: the node is this export's until it is dropped.
        unsafe { &self.0.as_ref().view }
    }
}

/// Tells when the library has dropped a region's export, which is once every worker has heard of the region's end.
#[derive(Default)]
pub struct Exposed(Mutex<Option<Receiver<()>>>);

impl Exposed {
    /// Only an operation in flight can hold the export for longer.
    const PATIENCE: Duration = Duration::from_secs(2);

    /// Lets whoever has closed the region resize or unmap its buffer next.
    pub fn release(&self, py: Python<'_>) {
        let (_sweep, dropped) = (Sweep(py), locked(&self.0).take());
        py.detach(|| dropped.map(|dropped| dropped.recv_timeout(Self::PATIENCE)));
    }
}

/// Memory of no bytes.
pub fn nothing() -> Foreign {
    // SAFETY: there are no bytes to make promises about.
    unsafe { Foreign::new(null_mut(), 0, ()) }
}

/// For an object that has just refused to give a buffer.
#[cold]
fn fill_from_dlpack(object: &Bound<'_, PyAny>, view: &mut ffi::Py_buffer) -> PyResult<()> {
    let (py, cause) = (object.py(), PyErr::fetch(object.py()));
    if !cause.is_instance_of::<PyTypeError>(py) {
        return Err(cause);
    } else if !object.hasattr("__dlpack__")? {
        return Err(PyTypeError::new_err(format!(
            "a {} is not a buffer (use bytes, a bytearray, a memoryview, a NumPy array or a tensor)",
            object.get_type().name()?
        )));
    }
    let owner = py.import("farside._dlpack")?.call_method1("export", (object,))?;
    let array = dlpack::Array::of(&owner.get_item(0)?)?;
    if !array.is_contiguous {
        return Err(not_contiguous());
    }
    let (start, is_read_only) = (array.start.cast(), array.is_read_only.into());
    // SAFETY: the thread is attached. The view keeps `owner` alive, and that keeps the bytes in place.
    if unsafe { ffi::PyBuffer_FillInfo(view, owner.as_ptr(), start, array.len, is_read_only, 0) }
        != 0
    {
        return Err(PyErr::fetch(py));
    }
    (view.format, view.itemsize) = (array.format.as_ptr().cast_mut(), array.item_size);
    Ok(())
}

#[cold]
fn not_contiguous() -> PyErr {
    PyValueError::new_err(
        "the array is not C-contiguous (use numpy.ascontiguousarray or .contiguous(), and copy a result back)",
    )
}

impl Drop for Export {
    #[inline]
    fn drop(&mut self) {
        let node = self.0.as_ptr();
        // Release pairs with the sweep's swap.
        _ = DROPPED.fetch_update(Release, Relaxed, |next| {
            // SAFETY: nobody else has the node until the update succeeds.
            unsafe { (*node).next = next };
            Some(node)
        });
    }
}

/// Releases all dropped exports when it goes out of scope. Declare it before the call's own exports.
pub struct Sweep<'py>(pub Python<'py>);

impl Drop for Sweep<'_> {
    #[inline]
    fn drop(&mut self) {
        if DROPPED.load(Relaxed).is_null() {
            return;
        }
        let mut next = DROPPED.swap(null_mut(), Acquire);
        while !next.is_null() {
            // SAFETY: the swap made these nodes ours, each holds a filled view, and the thread is attached.
            unsafe {
                ffi::PyBuffer_Release(&raw mut (*next).view);
                next = Box::from_raw(next).next;
            }
        }
    }
}

/// Fills `view` with the bytes of `region`, and has it keep `owner` alive.
///
/// # Safety
/// `view` must be a view to fill, and `owner` must hold `region` until the view is released.
pub unsafe fn expose(
    owner: &Bound<'_, PyAny>,
    region: &farside::Region,
    view: *mut ffi::Py_buffer,
    flags: c_int,
) -> PyResult<()> {
    let unreachable = || PyBufferError::new_err("the CPU cannot reach this region's memory");
    let (start, len) = (region.as_ptr().ok_or_else(unreachable)?.as_ptr(), region.len() as _);
    // SAFETY: the caller's promise; a region's memory stays mapped while the region lives.
    match unsafe { ffi::PyBuffer_FillInfo(view, owner.as_ptr(), start.cast(), len, 0, flags) } {
        0 => Ok(()),
        _ => Err(PyErr::fetch(owner.py())),
    }
}
