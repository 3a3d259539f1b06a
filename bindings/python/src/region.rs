//! Memory that peers may access.

use std::ffi::c_int;
use std::sync::Mutex;

use farside::{Access, ErrorKind, Key};
use pyo3::exceptions::PyBufferError;
use pyo3::ffi;
use pyo3::prelude::*;

use crate::buffer::{self, Exposed};
use crate::error::{Result, exception};
use crate::handle::{Closable, Open, locked};
use crate::local::with_local;
use crate::word::{Atomic, Width};

/// In the order of the bits of `farside.Access`.
const RIGHTS: [Access; 3] = [Access::READ, Access::WRITE, Access::ATOMIC];

pub fn rights(bits: u8) -> Result<Access> {
    if bits >> RIGHTS.len() != 0 {
        let text =
            format!("{bits} is not a set of rights (combine those of farside.Access with |)");
        return Err(exception(ErrorKind::InvalidInput, text));
    }
    let given = (0..).zip(RIGHTS).filter(|(bit, _)| bits >> bit & 1 == 1);
    Ok(given.fold(Access::NONE, |all, (_, right)| all | right))
}

pub fn flags(py: Python<'_>, access: Access) -> PyResult<Bound<'_, PyAny>> {
    let bits: u8 =
        (0..).zip(RIGHTS).map(|(bit, right)| u8::from(access.contains(right)) << bit).sum();
    py.import("farside")?.call_method1("Access", (bits,))
}

/// Memory that peers may put to, get from and change atomically.
///
/// It is a buffer: `numpy.frombuffer(region, dtype)` and `memoryview(region)` view its bytes and keep
/// it alive. Its keys go stale when it is closed or dropped.
#[pyclass(frozen, module = "farside")]
pub struct Region {
    pub inner: Closable<farside::Region>,
    /// One for each view, so that the region counts as in use.
    views: Mutex<Vec<Open<farside::Region>>>,
    exposed: Exposed,
}

impl Region {
    pub fn new(region: farside::Region, exposed: Exposed) -> Self {
        Self { inner: region.into(), views: Mutex::default(), exposed }
    }
}

/// A part of a region, as the local side of operations.
#[pyclass(frozen, module = "farside")]
pub struct RegionRange {
    pub inner: farside::RegionRange,
    _region: Open<farside::Region>,
}

#[pymethods]
impl Region {
    fn __len__(&self) -> Result<usize> {
        Ok(self.inner.get()?.len())
    }

    fn __repr__(&self) -> String {
        self.inner.repr("Region", |region| {
            format!("<Region of {} bytes ({:?})>", region.len(), region.access())
        })
    }

    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let region = this.get().inner.get()?;
        // SAFETY: Python passes a view to fill, and `views` holds the region until that is released.
        unsafe { buffer::expose(this.as_any(), &region, view, flags) }?;
        locked(&this.get().views).push(region);
        Ok(())
    }

    unsafe fn __releasebuffer__(&self, _view: *mut ffi::Py_buffer) {
        let _region = locked(&self.views).pop();
    }

    /// The most that a key to it can allow.
    #[getter]
    fn access<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        flags(py, self.inner.get()?.access())
    }

    /// The key to the whole region, with all its rights.
    fn key(&self) -> Result<Vec<u8>> {
        Ok(self.inner.get()?.key().to_bytes())
    }

    /// A new key to the bytes from `start` up to `stop`. Its holder's offsets count from `start`.
    fn grant(&self, start: usize, stop: usize, access: u8) -> Result<Vec<u8>> {
        Ok(self.inner.get()?.grant(start..stop, rights(access)?)?.to_bytes())
    }

    /// Makes a key stale. No operation that starts from now on changes or reads a byte through it.
    fn revoke(&self, py: Python<'_>, key: &[u8]) -> Result<()> {
        let (region, key) = (self.inner.get()?, Key::from_bytes(key)?);
        Ok(py.detach(|| region.revoke(&key))?)
    }

    /// Copies out as many bytes from `offset` as `buffer` holds.
    fn read(&self, offset: usize, buffer: &Bound<'_, PyAny>) -> Result<()> {
        let region = &**self.inner.get()?;
        Ok(with_local!(buffer, Write, |mut sink| region.read(offset, &mut sink), |done| done)?)
    }

    /// Copies `data` in at `offset`.
    fn write(&self, offset: usize, data: &Bound<'_, PyAny>) -> Result<()> {
        let region = &**self.inner.get()?;
        Ok(with_local!(data, Read, |source| region.write(offset, &source), |done| done)?)
    }

    /// Reads the aligned 64-bit word at `offset`. What was put before a signal to it is then visible.
    fn load(&self, offset: usize) -> Result<u64> {
        Ok(self.inner.get()?.load(offset)?)
    }

    /// Changes the aligned word at `offset`, atomically against peers too, and returns its old value.
    fn fetch(&self, offset: usize, atomic: &Atomic) -> Result<u64> {
        Ok(match atomic.0 {
            Width::Narrow(atomic) => self.inner.get()?.fetch(offset, atomic)?.into(),
            Width::Wide(atomic) => self.inner.get()?.fetch(offset, atomic)?,
        })
    }

    /// The bytes from `start` up to `stop`, to put from, get into, send or receive.
    fn range(&self, start: usize, stop: usize) -> Result<RegionRange> {
        let region = self.inner.get()?;
        Ok(RegionRange { inner: region.range(start..stop)?, _region: region })
    }

    /// Makes its keys stale and frees it, once operations in flight have ended.
    ///
    /// It raises `BufferError` while a view or a range of it lives.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        if self.inner.is_in_use() {
            let text = "cannot close a region that is in use (delete its views and ranges first)";
            return Err(PyBufferError::new_err(text));
        }
        self.inner.close();
        self.exposed.release(py);
        Ok(())
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*exception))]
    fn __exit__(&self, exception: &Bound<'_, PyAny>) -> PyResult<()> {
        self.close(exception.py())
    }
}

#[pymethods]
impl RegionRange {
    fn __len__(&self) -> usize {
        self.inner.len()
    }
}
