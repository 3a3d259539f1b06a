//! The module `farside._native`. Its doc comments are Python's docstrings, and `_native.pyi` has its types.
//!
//! Only Python's own threads run Python code or touch its objects. The library's threads never ask
//! for the GIL, so they cannot deadlock with it, and they outlive the interpreter unharmed.

#![expect(missing_debug_implementations, reason = "no Rust code can depend on these types")]

mod buffer;
mod collective;
mod context;
mod devices;
mod dlpack;
mod endpoint;
mod error;
mod format;
mod handle;
mod listener;
mod local;
mod message;
mod metrics;
mod notifier;
mod plan;
mod read_only;
mod region;
mod remote;
mod request;
mod several;
mod started;
mod team;
mod wait;
mod word;
mod worker;

#[pyo3::pymodule]
mod _native {
    use pyo3::prelude::*;
    use pyo3::types::IntoPyDict;

    #[pymodule_export]
    use crate::{
        collective::Collective,
        context::Context,
        devices::devices,
        endpoint::Endpoint,
        listener::{Incoming, Listener},
        message::{EndpointId, Envelope, Message, Tag},
        notifier::Notifier,
        plan::Plan,
        read_only::ReadOnlyRegion,
        region::{Region, RegionRange},
        remote::RemoteRegion,
        request::Request,
        team::Team,
        word::{Atomic, Signal, Until},
        worker::Worker,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        let py = module.py();
        let hook = [("after_in_child", wrap_pyfunction!(crate::request::count_fork, module)?)];
        py.import("os")?
            .call_method("register_at_fork", (), Some(&hook.into_py_dict(py)?))
            .map(drop)
    }
}
