//! The host's RDMA devices.

use farside_verbs::{Device, GidEntry, Port};
use pyo3::prelude::*;
use pyo3::types::PyDict;

macro_rules! dict {
    ($py:expr, { $($key:ident: $value:expr),* $(,)? }) => {{
        let dict = PyDict::new($py);
        $(dict.set_item(stringify!($key), $value)?;)*
        Ok(dict)
    }};
}

type Dict<'py> = PyResult<Bound<'py, PyDict>>;

/// The host's RDMA devices, as dictionaries with the fields of `farside devices --json`.
///
/// One that cannot be opened has only `name` and `error`.
#[pyfunction]
pub fn devices(py: Python<'_>) -> PyResult<Vec<Bound<'_, PyDict>>> {
    py.detach(farside_verbs::devices).iter().map(|device| describe(py, device)).collect()
}

fn describe<'py>(py: Python<'py>, device: &Device) -> Dict<'py> {
    let query = || -> farside_verbs::Result<_> {
        let context = device.open()?;
        let ports = context.ports()?;
        let gids: Result<Vec<_>, _> = ports.iter().map(|port| context.gids(port.number)).collect();
        Ok((context.attributes().clone(), ports, gids?))
    };
    let (limits, ports, gids) = match py.detach(query) {
        Ok(found) => found,
        Err(why) => return dict!(py, { name: device.name(), error: why.to_string() }),
    };
    let ports = ports.iter().zip(&gids).map(|(port, gids)| describe_port(py, port, gids));
    dict!(py, {
        name: device.name(),
        guid: device.guid().to_string(),
        node_type: device.node_type().to_string(),
        firmware: limits.firmware,
        numa_node: device.numa_node(),
        max_qp: limits.max_qp,
        max_cq: limits.max_cq,
        max_mr: limits.max_mr,
        ports: ports.collect::<PyResult<Vec<_>>>()?,
    })
}

fn describe_port<'py>(py: Python<'py>, port: &Port, gids: &[GidEntry]) -> Dict<'py> {
    let describe_gid = |entry: &GidEntry| {
        dict!(py, {
            index: entry.index,
            gid: entry.gid.to_string(),
            type: entry.kind.to_string(),
            netdev: &entry.interface,
            address: entry.address().map(|ip| ip.to_string()),
        })
    };
    dict!(py, {
        port: port.number,
        state: port.state.to_string(),
        link_layer: port.link_layer.to_string(),
        lid: port.lid,
        active_mtu: port.active_mtu.bytes(),
        rate_gbps: port.rate_gbps(),
        max_msg_size: port.max_msg_size,
        gid_table_len: port.gid_table_len,
        gids: gids.iter().map(describe_gid).collect::<PyResult<Vec<_>>>()?,
    })
}
