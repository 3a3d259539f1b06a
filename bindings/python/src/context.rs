//! The root of all other handles.

use std::collections::BTreeMap;

use farside::{Access, Config};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::buffer::{Export, Exposed, Sweep, Use};
use crate::error::Result;
use crate::handle::Closable;
use crate::read_only::ReadOnlyRegion;
use crate::region::{Region, rights};
use crate::worker::Worker;

/// Settings, devices, registered memory and the service thread. A process needs only one.
///
/// Keywords override the `FARSIDE_*` variables, as in `Context(transports="tcp")`.
#[pyclass(frozen, module = "farside")]
pub struct Context(pub Closable<farside::Context>);

#[pymethods]
impl Context {
    #[new]
    #[pyo3(signature = (**settings))]
    pub fn new(settings: Option<&Bound<'_, PyDict>>) -> Result<Self> {
        let mut config = Config::from_env()?;
        for (name, value) in settings.into_iter().flatten() {
            config.set(name.str()?.to_str()?, value.str()?.to_str()?)?;
        }
        Ok(Self(farside::Context::with_config(config)?.into()))
    }

    /// Every setting's value, by the name of its variable.
    fn settings(&self) -> Result<BTreeMap<String, String>> {
        let settings = self.0.get()?.config().settings();
        Ok(settings.iter().map(|setting| (setting.name().into(), setting.value().into())).collect())
    }

    /// Makes a worker, which any thread may use.
    fn worker(&self) -> Result<Worker> {
        Ok(self.0.get()?.shared_worker()?.into())
    }

    /// Makes a region of `size` zeroed bytes, to which peers may be given the rights in `access`.
    #[pyo3(signature = (size, access, *, devices=None, huge_pages=None, revocable=false, adapter_atomics=false))]
    #[expect(clippy::too_many_arguments, reason = "they are Python's keywords")]
    fn region(
        &self,
        py: Python<'_>,
        size: usize,
        access: u8,
        devices: Option<Vec<String>>,
        huge_pages: Option<bool>,
        revocable: bool,
        adapter_atomics: bool,
    ) -> Result<Region> {
        let mut builder = (self.0.get()?.region_builder(rights(access)?))
            .devices(devices.unwrap_or_default())
            .revocable(revocable)
            .adapter_atomics(adapter_atomics);
        if let Some(wanted) = huge_pages {
            builder = builder.huge_pages(wanted);
        }
        Ok(Region::new(py.detach(|| builder.build(size))?, Exposed::default()))
    }

    /// Makes a region of a writable buffer, and keeps that alive. Peers on this host are served, and do not map it.
    fn expose(&self, buffer: &Bound<'_, PyAny>, access: u8) -> Result<Region> {
        let _sweep = Sweep(buffer.py());
        let (memory, exposed) = Export::of(buffer, Use::Write)?.into_exposed();
        Ok(Region::new(self.0.get()?.region_builder(rights(access)?).expose(memory)?, exposed))
    }

    /// Lets peers get from a buffer that may be read-only, such as a mapped file, and keeps that alive.
    ///
    /// As with any use of a mapping, the process ends with SIGBUS if a get reaches past the end of a shortened file.
    fn expose_read_only(&self, buffer: &Bound<'_, PyAny>) -> Result<ReadOnlyRegion> {
        let _sweep = Sweep(buffer.py());
        let (memory, exposed) = Export::of(buffer, Use::Read)?.into_exposed();
        let builder = self.0.get()?.region_builder(Access::READ);
        Ok(ReadOnlyRegion(builder.expose_read_only(memory)?.into(), exposed))
    }

    /// Lets go of the context. It ends once its workers and regions have.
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
