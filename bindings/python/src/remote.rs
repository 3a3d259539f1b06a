//! One-sided operations on a peer's region.

use farside::{ErrorKind, Piece, Shared};
use pyo3::prelude::*;

use crate::buffer::{Sweep, Use};
use crate::endpoint::Endpoint;
use crate::error::{Result, exception};
use crate::handle::Closable;
use crate::local::{Local, with_local};
use crate::region::flags;
use crate::request::{Object, Then};
use crate::several::Several;
use crate::wait::moving;
use crate::word::{Atomic, Signal, Width, addend};

/// An unpacked key: a range of a peer's region, with the endpoint that reaches it.
///
/// Offsets and lengths count bytes.
#[pyclass(frozen, module = "farside")]
pub struct RemoteRegion(pub Closable<farside::RemoteRegion<Shared>>);

#[pymethods]
impl RemoteRegion {
    fn __len__(&self) -> Result<usize> {
        Ok(self.0.get()?.len())
    }

    fn __repr__(&self) -> String {
        self.0.repr("RemoteRegion", |remote| format!("<{remote:?}>"))
    }

    /// What the key allows.
    #[getter]
    fn access<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        flags(py, self.0.get()?.access())
    }

    /// The endpoint to the region's owner.
    #[getter]
    fn endpoint(&self) -> Result<Endpoint> {
        Ok(Endpoint(self.0.get()?.endpoint().clone().into()))
    }

    /// Writes `data` at `offset`, and returns once `data` is free again. It has taken effect after a `flush`.
    #[pyo3(signature = (offset, data, *, timeout=None))]
    fn put(&self, offset: usize, data: &Bound<'_, PyAny>, timeout: Option<f64>) -> Result<Object> {
        self.put_then(Then::wait(timeout)?, offset, data, None)
    }

    /// Starts a `put`.
    fn start_put(&self, offset: usize, data: &Bound<'_, PyAny>) -> Result<Object> {
        self.put_then(Then::HandOut, offset, data, None)
    }

    /// Puts `data`, and then gives `signal`. Whoever sees the signal sees the data.
    #[pyo3(signature = (offset, data, signal, *, timeout=None))]
    fn put_signal(
        &self,
        offset: usize,
        data: &Bound<'_, PyAny>,
        signal: &Signal,
        timeout: Option<f64>,
    ) -> Result<Object> {
        self.put_then(Then::wait(timeout)?, offset, data, Some(signal))
    }

    /// Starts a `put_signal`.
    fn start_put_signal(
        &self,
        offset: usize,
        data: &Bound<'_, PyAny>,
        signal: &Signal,
    ) -> Result<Object> {
        self.put_then(Then::HandOut, offset, data, Some(signal))
    }

    /// Puts pieces of `data`, each a (local offset, remote offset, length), and then gives any `signal`.
    ///
    /// If one piece is out of range, none is put.
    #[pyo3(signature = (data, pieces, signal=None, *, timeout=None))]
    fn put_batch(
        &self,
        data: &Bound<'_, PyAny>,
        pieces: Vec<[usize; 3]>,
        signal: Option<&Signal>,
        timeout: Option<f64>,
    ) -> Result<Object> {
        self.put_batch_then(Then::wait(timeout)?, data, pieces, signal)
    }

    /// Starts a `put_batch`.
    #[pyo3(signature = (data, pieces, signal=None))]
    fn start_put_batch(
        &self,
        data: &Bound<'_, PyAny>,
        pieces: Vec<[usize; 3]>,
        signal: Option<&Signal>,
    ) -> Result<Object> {
        self.put_batch_then(Then::HandOut, data, pieces, signal)
    }

    /// Fills `buffer` with the bytes at `offset`.
    #[pyo3(signature = (offset, buffer, *, timeout=None))]
    fn get(
        &self,
        offset: usize,
        buffer: &Bound<'_, PyAny>,
        timeout: Option<f64>,
    ) -> Result<Object> {
        self.get_then(Then::wait(timeout)?, offset, buffer)
    }

    /// Starts a `get`.
    fn start_get(&self, offset: usize, buffer: &Bound<'_, PyAny>) -> Result<Object> {
        self.get_then(Then::HandOut, offset, buffer)
    }

    /// Gets pieces into `buffer`, each a (local offset, remote offset, length).
    #[pyo3(signature = (buffer, pieces, *, timeout=None))]
    fn get_batch(
        &self,
        buffer: &Bound<'_, PyAny>,
        pieces: Vec<[usize; 3]>,
        timeout: Option<f64>,
    ) -> Result<Object> {
        self.get_batch_then(Then::wait(timeout)?, buffer, pieces)
    }

    /// Starts a `get_batch`.
    fn start_get_batch(
        &self,
        buffer: &Bound<'_, PyAny>,
        pieces: Vec<[usize; 3]>,
    ) -> Result<Object> {
        self.get_batch_then(Then::HandOut, buffer, pieces)
    }

    /// Fills several buffers, each given as (remote offset, buffer). If one is unfit or out of range, none is filled.
    #[pyo3(signature = (parts, *, timeout=None))]
    fn get_many(&self, parts: &Bound<'_, PyAny>, timeout: Option<f64>) -> Result<Object> {
        self.get_many_then(Then::wait(timeout)?, parts)
    }

    /// Starts a `get_many`.
    fn start_get_many(&self, parts: &Bound<'_, PyAny>) -> Result<Object> {
        self.get_many_then(Then::HandOut, parts)
    }

    /// Changes the aligned word at `offset`, without waiting for the peer. It has taken effect after a `flush`.
    #[pyo3(signature = (offset, atomic, *, timeout=None))]
    fn atomic(
        &self,
        py: Python<'_>,
        offset: usize,
        atomic: &Atomic,
        timeout: Option<f64>,
    ) -> Result<Object> {
        self.atomic_then(py, Then::wait(timeout)?, offset, atomic)
    }

    /// Starts an `atomic`.
    fn start_atomic(&self, py: Python<'_>, offset: usize, atomic: &Atomic) -> Result<Object> {
        self.atomic_then(py, Then::HandOut, offset, atomic)
    }

    /// Changes the aligned word at `offset`, and returns its old value.
    #[pyo3(signature = (offset, atomic, *, timeout=None))]
    fn fetch(
        &self,
        py: Python<'_>,
        offset: usize,
        atomic: &Atomic,
        timeout: Option<f64>,
    ) -> Result<Object> {
        self.fetch_then(py, Then::wait(timeout)?, offset, atomic)
    }

    /// Starts a `fetch`.
    fn start_fetch(&self, py: Python<'_>, offset: usize, atomic: &Atomic) -> Result<Object> {
        self.fetch_then(py, Then::HandOut, offset, atomic)
    }

    /// Adds to the aligned 64-bit word at `offset`, and returns its old value.
    #[pyo3(signature = (offset, value, *, timeout=None))]
    fn fetch_add(
        &self,
        py: Python<'_>,
        offset: usize,
        #[pyo3(from_py_with = addend)] value: u64,
        timeout: Option<f64>,
    ) -> Result<Object> {
        self.fetch(py, offset, &Atomic::add(value), timeout)
    }

    /// Sets the aligned 64-bit word at `offset` to `new` if it is `expected`, and returns its old value.
    #[pyo3(signature = (offset, expected, new, *, timeout=None))]
    fn compare_swap(
        &self,
        py: Python<'_>,
        offset: usize,
        expected: u64,
        new: u64,
        timeout: Option<f64>,
    ) -> Result<Object> {
        self.fetch(py, offset, &Atomic::compare_swap(expected, new), timeout)
    }

    /// Flushes the endpoint.
    #[pyo3(signature = (*, timeout=None))]
    fn flush(&self, py: Python<'_>, timeout: Option<f64>) -> Result<Object> {
        Then::wait(timeout)?.apply(py, self.0.get()?.endpoint().start_flush())
    }

    /// Fences the endpoint.
    #[pyo3(signature = (*, timeout=None))]
    fn fence(&self, py: Python<'_>, timeout: Option<f64>) -> Result<Object> {
        Then::wait(timeout)?.apply(py, self.0.get()?.endpoint().start_fence())
    }

    /// Lets go of the key. Operations in flight go on.
    fn close(&self) {
        self.0.close();
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyAny>) {
        self.close();
    }
}

impl RemoteRegion {
    #[inline(always)]
    fn put_then(
        &self,
        then: Then,
        offset: usize,
        data: &Bound<'_, PyAny>,
        signal: Option<&Signal>,
    ) -> Result<Object> {
        let remote = &**self.0.get()?;
        with_local!(
            data,
            Read,
            |source| match signal {
                None => remote.start_put(offset, source),
                Some(signal) => remote.start_put_signal(offset, source, signal.0),
            },
            |request| then.apply(data.py(), request)
        )
    }

    fn get_then(&self, then: Then, offset: usize, buffer: &Bound<'_, PyAny>) -> Result<Object> {
        let remote = &**self.0.get()?;
        with_local!(buffer, Write, |sink| remote.start_get(offset, sink), |request| then
            .apply(buffer.py(), request))
    }

    fn put_batch_then(
        &self,
        then: Then,
        data: &Bound<'_, PyAny>,
        pieces: Vec<[usize; 3]>,
        signal: Option<&Signal>,
    ) -> Result<Object> {
        let (pieces, signal) = (&batch(pieces), signal.map(|signal| signal.0));
        let remote = &**self.0.get()?;
        with_local!(
            data,
            Read,
            |source| remote.start_put_batch(source, pieces, signal),
            |request| then.apply(data.py(), request)
        )
    }

    fn get_batch_then(
        &self,
        then: Then,
        buffer: &Bound<'_, PyAny>,
        pieces: Vec<[usize; 3]>,
    ) -> Result<Object> {
        let pieces = &batch(pieces);
        let remote = &**self.0.get()?;
        with_local!(buffer, Write, |sink| remote.start_get_batch(sink, pieces), |request| then
            .apply(buffer.py(), request))
    }

    fn get_many_then(&self, then: Then, parts: &Bound<'_, PyAny>) -> Result<Object> {
        let (py, remote) = (parts.py(), self.0.get()?);
        let _sweep = Sweep(py);
        let (mut sinks, mut total) = (Vec::new(), 0usize);
        for part in parts.try_iter()? {
            let (offset, buffer): (usize, Bound<'_, PyAny>) = part?.extract()?;
            let (sink, len) = Local::of(&buffer, Use::Write)?;
            if offset.checked_add(len).is_none_or(|end| end > remote.len()) {
                let (number, size) = (sinks.len(), remote.len());
                let text = format!(
                    "part {number}, of {len} bytes at {offset}, is outside the region's {size} bytes"
                );
                return Err(exception(ErrorKind::OutOfRange, text));
            }
            sinks.push((offset, sink));
            total = total.saturating_add(len);
        }
        let mut gets = Several::default();
        moving(py, total, || {
            for (offset, sink) in sinks {
                match sink {
                    Local::Foreign(sink) => gets.push(then.limit(remote.start_get(offset, sink))),
                    Local::Range(sink) => gets.push(then.limit(remote.start_get(offset, sink))),
                }
            }
        });
        then.apply_to_several(py, gets)
    }

    fn atomic_then(
        &self,
        py: Python<'_>,
        then: Then,
        offset: usize,
        atomic: &Atomic,
    ) -> Result<Object> {
        let remote = self.0.get()?;
        match atomic.0 {
            Width::Narrow(atomic) => then.apply(py, remote.start_atomic(offset, atomic)),
            Width::Wide(atomic) => then.apply(py, remote.start_atomic(offset, atomic)),
        }
    }

    fn fetch_then(
        &self,
        py: Python<'_>,
        then: Then,
        offset: usize,
        atomic: &Atomic,
    ) -> Result<Object> {
        let remote = self.0.get()?;
        match atomic.0 {
            Width::Narrow(atomic) => then.apply(py, remote.start_fetch(offset, atomic)),
            Width::Wide(atomic) => then.apply(py, remote.start_fetch(offset, atomic)),
        }
    }
}

fn batch(pieces: Vec<[usize; 3]>) -> Vec<Piece> {
    pieces.into_iter().map(|[local, remote, len]| Piece { local, remote, len }).collect()
}
