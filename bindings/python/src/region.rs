//! Memory that peers may access.

use std::ffi::c_int;

use farside::{Access, ErrorKind, Key};
use pyo3::ffi;
use pyo3::prelude::*;

use crate::buffer;
use crate::error::{Result, exception};
use crate::local::with_local;
use crate::wait::Handle;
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
/// it alive. Its keys go stale when it is dropped.
#[pyclass(frozen, module = "farside")]
pub struct Region(pub Handle<farside::Region>);

/// A part of a region, as the local side of operations.
#[pyclass(frozen, module = "farside")]
pub struct RegionRange(pub farside::RegionRange);

#[pymethods]
impl Region {
    fn __len__(&self) -> usize {
        self.0.len()
    }

    fn __repr__(&self) -> String {
        format!("<Region of {} bytes ({:?})>", self.0.len(), self.0.access())
    }

    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        // SAFETY: Python passes a view to fill, and the class is frozen.
        unsafe { buffer::expose(this.as_any(), &this.get().0, view, flags) }
    }

    /// The most that a key to it can allow.
    #[getter]
    fn access<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        flags(py, self.0.access())
    }

    /// The key to the whole region, with all its rights.
    fn key(&self) -> Vec<u8> {
        self.0.key().to_bytes()
    }

    /// A new key to the bytes from `start` up to `stop`. Its holder's offsets count from `start`.
    fn grant(&self, start: usize, stop: usize, access: u8) -> Result<Vec<u8>> {
        Ok(self.0.grant(start..stop, rights(access)?)?.to_bytes())
    }

    /// Makes a key stale. No operation that starts from now on changes or reads a byte through it.
    fn revoke(&self, py: Python<'_>, key: &[u8]) -> Result<()> {
        let key = Key::from_bytes(key)?;
        Ok(py.detach(|| self.0.revoke(&key))?)
    }

    /// Copies out as many bytes from `offset` as `buffer` holds.
    fn read(&self, offset: usize, buffer: &Bound<'_, PyAny>) -> Result<()> {
        Ok(with_local!(buffer, Write, |mut sink| self.0.read(offset, &mut sink), |done| done)?)
    }

    /// Copies `data` in at `offset`.
    fn write(&self, offset: usize, data: &Bound<'_, PyAny>) -> Result<()> {
        Ok(with_local!(data, Read, |source| self.0.write(offset, &source), |done| done)?)
    }

    /// Reads the aligned 64-bit word at `offset`. What was put before a signal to it is then visible.
    fn load(&self, offset: usize) -> Result<u64> {
        Ok(self.0.load(offset)?)
    }

    /// Changes the aligned word at `offset`, atomically against peers too, and returns its old value.
    fn fetch(&self, offset: usize, atomic: &Atomic) -> Result<u64> {
        Ok(match atomic.0 {
            Width::Narrow(atomic) => self.0.fetch(offset, atomic)?.into(),
            Width::Wide(atomic) => self.0.fetch(offset, atomic)?,
        })
    }

    /// The bytes from `start` up to `stop`, to put from, get into, send or receive.
    fn range(&self, start: usize, stop: usize) -> Result<RegionRange> {
        Ok(RegionRange(self.0.range(start..stop)?))
    }
}

#[pymethods]
impl RegionRange {
    fn __len__(&self) -> usize {
        self.0.len()
    }
}
