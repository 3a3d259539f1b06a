//! Memory that peers may only read.

use farside::Key;
use pyo3::prelude::*;

use crate::buffer::Exposed;
use crate::error::Result;
use crate::handle::Closable;

/// A buffer that peers may get from, and that nothing writes through it. Its keys go stale when it is closed or dropped.
#[pyclass(frozen, module = "farside")]
pub struct ReadOnlyRegion(pub Closable<farside::ReadOnlyRegion>, pub Exposed);

#[pymethods]
impl ReadOnlyRegion {
    fn __len__(&self) -> Result<usize> {
        Ok(self.0.get()?.len())
    }

    fn __repr__(&self) -> String {
        self.0
            .repr("ReadOnlyRegion", |region| format!("<ReadOnlyRegion of {} bytes>", region.len()))
    }

    /// The key to all of it.
    fn key(&self) -> Result<Vec<u8>> {
        Ok(self.0.get()?.key().to_bytes())
    }

    /// A new key to the bytes from `start` up to `stop`. Its holder's offsets count from `start`.
    fn grant(&self, start: usize, stop: usize) -> Result<Vec<u8>> {
        Ok(self.0.get()?.grant(start..stop)?.to_bytes())
    }

    /// Makes a key stale. Once it returns, no peer reads another byte through it.
    fn revoke(&self, py: Python<'_>, key: &[u8]) -> Result<()> {
        let (region, key) = (self.0.get()?, Key::from_bytes(key)?);
        Ok(py.detach(|| region.revoke(&key))?)
    }

    /// Makes its keys stale, and lets go of the buffer.
    fn close(&self, py: Python<'_>) {
        self.0.close();
        self.1.release(py);
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*exception))]
    fn __exit__(&self, exception: &Bound<'_, PyAny>) {
        self.close(exception.py());
    }
}
