//! The library's counters as dictionaries, to which keys may be added.

use farside::{Counters, EndpointMetrics, Metrics, RailCounters};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::message::EndpointId;

/// A dictionary of the named fields.
macro_rules! fields {
    ($py:expr, $($value:expr => [$($field:ident),*]),*) => {{
        let dictionary = PyDict::new($py);
        $($(dictionary.set_item(stringify!($field), &$value.$field)?;)*)*
        dictionary
    }};
}

pub fn worker<'py>(py: Python<'py>, metrics: &Metrics) -> PyResult<Bound<'py, PyDict>> {
    let all = fields!(py, metrics => [
        unfinished, posted_receives, unexpected_messages, unexpected_bytes, unexpected_limit,
        pinned_bytes
    ]);
    all.set_item("counters", counters(py, &metrics.counters)?)?;
    let endpoints = metrics.endpoints.iter().map(|each| endpoint(py, each));
    all.set_item("endpoints", endpoints.collect::<PyResult<Vec<_>>>()?)?;
    Ok(all)
}

fn endpoint<'py>(py: Python<'py>, metrics: &EndpointMetrics) -> PyResult<Bound<'py, PyDict>> {
    let all = fields!(py, metrics => [
        unexpected_messages, unexpected_bytes, peer_holds_back, sends_awaiting_credit,
        sends_announced, queued_frames, queued_bytes
    ]);
    all.set_item("id", EndpointId(metrics.id))?;
    all.set_item("peer_addr", metrics.peer_addr.to_string())?;
    all.set_item("transport", metrics.transport.name())?;
    all.set_item("counters", counters(py, &metrics.counters)?)?;
    all.set_item("rails", rails(py, &metrics.rails)?)?;
    Ok(all)
}

pub fn counters<'py>(py: Python<'py>, counters: &Counters) -> PyResult<Bound<'py, PyDict>> {
    Ok(fields!(py, counters => [
        puts, gets, atomics, messages_sent, messages_received, bytes_sent, bytes_received, posts,
        work_requests, inlined, signalled
    ]))
}

pub fn rails<'py>(py: Python<'py>, rails: &[RailCounters]) -> PyResult<Vec<Bound<'py, PyDict>>> {
    let describe = |rail: &RailCounters| {
        let all = fields!(
            py,
            rail.path => [device, port, gid_index, mtu],
            rail => [failure, losses, bytes_sent, bytes_received, work_requests]
        );
        all.set_item("gid", rail.path.gid.to_string())?;
        Ok(all)
    };
    rails.iter().map(describe).collect()
}
