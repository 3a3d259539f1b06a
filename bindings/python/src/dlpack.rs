//! Reads the description of an array from a DLPack capsule.

use std::ffi::{CStr, c_void};

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::ffi;
use pyo3::prelude::*;

const CPU: i32 = 1;
const READ_ONLY: u64 = 1;

/// DLPack's `DLTensor`.
#[repr(C)]
struct Tensor {
    data: *mut u8,
    device_type: i32,
    device_id: i32,
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// `DLManagedTensorVersioned`. Only the version's place is the same in all major versions.
#[repr(C)]
struct Versioned {
    major: u32,
    minor: u32,
    manager: *mut c_void,
    deleter: *mut c_void,
    flags: u64,
    tensor: Tensor,
}

/// Bytes in the host's memory. They stay there for as long as the capsule lives, since it is never marked as used.
pub struct Array {
    pub start: *mut u8,
    pub len: isize,
    pub item_size: isize,
    pub format: &'static CStr,
    pub is_contiguous: bool,
    pub is_read_only: bool,
}

impl Array {
    pub fn of(capsule: &Bound<'_, PyAny>) -> PyResult<Self> {
        // SAFETY: the thread is attached, and the first call takes any object.
        let content = |name: &CStr| unsafe {
            (ffi::PyCapsule_IsValid(capsule.as_ptr(), name.as_ptr()) == 1)
                .then(|| ffi::PyCapsule_GetPointer(capsule.as_ptr(), name.as_ptr()))
        };
        // SAFETY: DLPack says what a capsule of each name points to.
        unsafe {
            match (content(c"dltensor_versioned"), content(c"dltensor")) {
                (Some(managed), _) if *managed.cast::<u32>() == 1 => {
                    let managed = &*managed.cast::<Versioned>();
                    Self::read(&managed.tensor, managed.flags & READ_ONLY != 0)
                }
                // The older form cannot say whether the array may be written.
                (_, Some(managed)) => Self::read(&*managed.cast(), true),
                _ => Err(PyTypeError::new_err(
                    "__dlpack__ gave no unused capsule of DLPack 1 or earlier (convert the array to NumPy)",
                )),
            }
        }
    }

    /// # Safety
    /// `tensor` must describe its shape and strides truly.
    unsafe fn read(tensor: &Tensor, is_read_only: bool) -> PyResult<Self> {
        if tensor.device_type != CPU {
            let text = "the array is not in the host's memory (copy it to the CPU)";
            return Err(PyValueError::new_err(text));
        }
        let bits = isize::from(tensor.bits) * tensor.lanes as isize;
        if bits == 0 || bits % 8 != 0 {
            let text = format!("the array's items have {bits} bits (view it as bytes)");
            return Err(PyTypeError::new_err(text));
        }
        let (mut items, mut is_contiguous) = (1i64, true);
        for axis in (0..usize::try_from(tensor.ndim).unwrap_or(0)).rev() {
            // SAFETY: the shape has `ndim` entries, and so do the strides unless they are absent.
            let (extent, stride) = unsafe {
                let has_strides = !tensor.strides.is_null();
                (*tensor.shape.add(axis), has_strides.then(|| *tensor.strides.add(axis)))
            };
            is_contiguous &= extent == 1 || stride.is_none_or(|stride| stride == items);
            items = items.saturating_mul(extent);
        }
        let len = isize::try_from(items).ok().and_then(|items| items.checked_mul(bits / 8));
        let len = len.filter(|&len| len == 0 || len > 0 && !tensor.data.is_null());
        Ok(Self {
            start: tensor.data.wrapping_add(tensor.byte_offset as usize),
            len: len.ok_or_else(|| PyValueError::new_err("the array has no memory of its own"))?,
            item_size: bits / 8,
            format: format(tensor),
            is_contiguous: is_contiguous || items == 0,
            is_read_only,
        })
    }
}

/// The code for the items that [`crate::format`] knows. It takes their size from the buffer.
fn format(tensor: &Tensor) -> &'static CStr {
    match (tensor.code, tensor.bits, tensor.lanes) {
        (0, _, 1) => c"q",
        (1, _, 1) => c"Q",
        (2, _, 1) => c"d",
        (4, 16, 1) => c"E",
        (5, 64, 1) => c"Zf",
        (5, 128, 1) => c"Zd",
        (6, 8, 1) => c"?",
        _ => c"x",
    }
}
