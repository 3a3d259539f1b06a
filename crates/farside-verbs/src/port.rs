//! Ports and their partition keys.

use std::mem::offset_of;

use crate::sys::{self, verbs_context};
use crate::{Context, Error, ErrorKind, LinkLayer, Mtu, PortState, Result};

/// A port, as it was when queried.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Port {
    /// Its number, from 1.
    pub number: u8,
    /// Its logical state.
    pub state: PortState,
    /// What it is cabled to.
    pub link_layer: LinkLayer,
    /// Its address in an InfiniBand subnet; 0 on Ethernet, or until a subnet manager gives it one.
    pub lid: u16,
    /// The subnet manager's LID.
    pub sm_lid: u16,
    /// The largest MTU that it can have.
    pub max_mtu: Mtu,
    /// The MTU that it has.
    pub active_mtu: Mtu,
    /// The most bytes that one request can move.
    pub max_msg_size: u32,
    /// The number of slots in its GID table, empty ones included.
    pub gid_table_len: u32,
    /// The number of slots in its partition key table.
    pub pkey_table_len: u16,
    /// The code behind [`lanes`](Self::lanes).
    pub width_code: u8,
    /// The code behind [`lane_gbps`](Self::lane_gbps).
    pub speed_code: u32,
    /// Whether packets must carry GIDs, as they must on Ethernet and on some virtual functions.
    pub needs_gid: bool,
}

impl Port {
    /// Whether it can carry traffic.
    pub fn is_active(&self) -> bool {
        matches!(self.state, PortState::ACTIVE | PortState::ACTIVE_DEFER)
    }

    /// How many lanes the link has, if the code is known.
    pub fn lanes(&self) -> Option<u32> {
        Some(match self.width_code {
            1 => 1,
            2 => 4,
            4 => 8,
            8 => 12,
            16 => 2,
            _ => return None,
        })
    }

    /// The speed of a lane in Gb/s, if the code is known.
    pub fn lane_gbps(&self) -> Option<f64> {
        Some(match self.speed_code {
            1 => 2.5,
            2 => 5.0,
            4 | 8 => 10.0,
            16 => 14.0,
            32 => 25.0,
            64 => 50.0,
            128 => 100.0,
            256 => 200.0,
            _ => return None,
        })
    }

    /// The link's nominal rate in Gb/s, if both codes are known. Software devices make theirs up.
    pub fn rate_gbps(&self) -> Option<f64> {
        Some(f64::from(self.lanes()?) * self.lane_gbps()?)
    }
}

impl Context {
    /// Queries every port.
    pub fn ports(&self) -> Result<Vec<Port>> {
        let count = self.attributes().port_count;
        (1..=count).map(|number| self.port(number)).collect()
    }

    /// Queries one port. See `ibv_query_port(3)`.
    pub fn port(&self, number: u8) -> Result<Port> {
        let count = self.attributes().port_count;
        if !(1..=count).contains(&number) {
            let name = self.name();
            let text = format!("{name} has no port {number} (its ports are 1 to {count})");
            return Err(Error::new(ErrorKind::NotFound, text));
        }
        let mut raw = sys::ibv_port_attr::default();
        // SAFETY: the context is open, and `raw` is writable for the size given.
        let returned = unsafe {
            match self.extended_port_query() {
                Some(query) => query(self.raw(), number, &raw mut raw, size_of_val(&raw)),
                None => (self.verbs().ibv_query_port)(self.raw(), number, &raw mut raw),
            }
        };
        sys::check(returned).map_err(|e| self.error(format_args!("query port {number}"), e))?;
        let link_layer = LinkLayer::from_code(raw.link_layer);
        Ok(Port {
            number,
            state: PortState::from_code(raw.state),
            link_layer,
            lid: raw.lid,
            sm_lid: raw.sm_lid,
            max_mtu: Mtu::from_code(raw.max_mtu),
            active_mtu: Mtu::from_code(raw.active_mtu),
            max_msg_size: raw.max_msg_sz,
            gid_table_len: raw.gid_tbl_len.try_into().unwrap_or(0),
            pkey_table_len: raw.pkey_tbl_len,
            width_code: raw.active_width,
            speed_code: match raw.active_speed_ex {
                0 => raw.active_speed.into(),
                extended => extended,
            },
            needs_gid: link_layer == LinkLayer::ETHERNET
                || raw.flags & sys::IBV_QPF_GRH_REQUIRED != 0,
        })
    }

    /// The header's `verbs_get_ctx_op(context, query_port)`. The exported call omits the newest speeds.
    fn extended_port_query(&self) -> Option<sys::QueryPort> {
        // SAFETY: an `abi_compat` of all ones promises that the context ends a `verbs_context`,
        // whose `sz` says how far back that reaches. Only fields within it are read.
        unsafe {
            if (*self.raw()).abi_compat != usize::MAX {
                return None;
            }
            let distance = offset_of!(verbs_context, _context);
            let extended = self.raw().wrapping_byte_sub(distance).cast::<verbs_context>();
            let size = self.raw().byte_sub(distance - offset_of!(verbs_context, _sz));
            if *size.cast::<usize>() < size_of::<verbs_context>() {
                return None;
            }
            (*extended)._query_port
        }
    }

    /// The slot of a port's table that holds this partition key.
    ///
    /// The membership bit (`0x8000`) of `pkey` is ignored, and full membership is preferred.
    pub fn pkey_index(&self, port: u8, pkey: u16) -> Result<u16> {
        const FULL_MEMBER: u16 = 0x8000;
        let mut limited = None;
        let mut others = Vec::new();
        for index in 0..self.port(port)?.pkey_table_len {
            let mut found = 0;
            // SAFETY: the context is open, and `found` is writable.
            sys::check(unsafe {
                (self.verbs().ibv_query_pkey)(self.raw(), port, index.into(), &raw mut found)
            })
            .map_err(|errno| self.error("read the partition keys", errno))?;
            match u16::from_be(found) {
                0 | FULL_MEMBER => {}
                found if found == pkey | FULL_MEMBER => return Ok(index),
                found if found == pkey & !FULL_MEMBER => limited = limited.or(Some(index)),
                found => others.push(format!("{found:#06x}")),
            }
        }
        limited.ok_or_else(|| {
            let (name, others) = (self.name(), others.join(", "));
            let text = format!("{name}:{port} is not in partition {pkey:#06x} (it has {others})");
            Error::new(ErrorKind::NotFound, text)
        })
    }
}
