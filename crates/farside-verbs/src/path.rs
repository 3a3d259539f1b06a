//! The way from one port to another, and the addresses that it is made from.

use crate::{Context, Error, ErrorKind, Gid, LinkLayer, Mtu, Result, sys};

/// What two ports tell each other in order to connect without RDMA-CM.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PortAddress {
    /// The port's number on its device.
    pub port: u8,
    /// What it is cabled to.
    pub link_layer: LinkLayer,
    /// Its LID; 0 on Ethernet.
    pub lid: u16,
    /// The GID that it will use.
    pub gid: Gid,
    /// That GID's slot in its table.
    pub gid_index: u8,
    /// Whether packets must carry GIDs.
    pub needs_gid: bool,
    /// Its active MTU.
    pub mtu: Mtu,
    /// How many reads and atomics it serves at once.
    pub responder_depth: u8,
}

impl Context {
    /// The address of an active port, with the GID in slot `gid_index` or else the
    /// [best](Self::best_gid) one.
    pub fn address(&self, port: u8, gid_index: Option<u32>) -> Result<PortAddress> {
        let (name, found) = (self.name(), self.port(port)?);
        if !found.is_active() {
            let remedy = match found.state {
                crate::PortState::DOWN => "check the cable, and that the interface is up",
                _ => "check that a subnet manager is running",
            };
            let text = format!("cannot use {name}:{port}: its state is {} ({remedy})", found.state);
            return Err(Error::new(ErrorKind::Unavailable, text));
        }
        let entry = match gid_index {
            Some(index) => self.gid(port, index)?,
            None => self.best_gid(port, None)?,
        };
        let gid_index = u8::try_from(entry.index).map_err(|_| {
            Error::invalid(format!(
                "cannot use GID {entry} of {name}:{port}: verbs reach only slots 0 to 255"
            ))
        })?;
        Ok(PortAddress {
            port,
            link_layer: found.link_layer,
            lid: found.lid,
            gid: entry.gid,
            gid_index,
            needs_gid: found.needs_gid,
            mtu: found.active_mtu,
            responder_depth: self.attributes().max_qp_rd_atom.min(128) as u8,
        })
    }
}

impl PortAddress {
    /// The length of its byte form.
    pub const LEN: usize = 24;

    /// A form to send to the peer, the same on every machine.
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        let [lid_high, lid_low] = self.lid.to_be_bytes();
        let mut bytes = [0; Self::LEN];
        bytes[..16].copy_from_slice(&self.gid.0);
        bytes[16..].copy_from_slice(&[
            lid_high,
            lid_low,
            self.port,
            self.link_layer.code(),
            self.gid_index,
            self.needs_gid.into(),
            u8::try_from(self.mtu.code()).unwrap_or(u8::MAX),
            self.responder_depth,
        ]);
        bytes
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote. Nonsense is refused later, on connecting.
    pub fn from_bytes(bytes: &[u8; Self::LEN]) -> Self {
        let [gid @ .., lid_high, lid_low, port, link_layer, gid_index, needs_gid, mtu, depth] =
            *bytes;
        Self {
            port,
            link_layer: LinkLayer::from_code(link_layer),
            lid: u16::from_be_bytes([lid_high, lid_low]),
            gid: Gid(gid),
            gid_index,
            needs_gid: needs_gid != 0,
            mtu: Mtu::from_code(mtu.into()),
            responder_depth: depth,
        }
    }
}

/// How a queue pair reaches its peer and how long it tries. One path serves any number of queue pairs.
///
/// It comes from [`Path::between`] or from [RDMA-CM](crate::cm::Connection::path), and any field
/// may be changed before [connecting](crate::QueuePair::connect).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Path {
    /// The local port.
    pub port: u8,
    /// The slot of the local partition key; see [`Context::pkey_index`].
    pub pkey_index: u16,
    /// The packet size, which both sides must agree on.
    pub mtu: Mtu,
    /// The peer's LID, on InfiniBand.
    pub remote_lid: u16,
    /// The service level, 0 to 15.
    pub service_level: u8,
    /// The low bits of the source LID, for a port with several.
    pub source_path_bits: u8,
    /// An `ibv_rate` code that caps the rate; 0 for the port's own.
    pub static_rate: u8,
    /// Whether packets carry GIDs. The five fields that follow count only then.
    pub global: bool,
    /// The slot of the local GID.
    pub gid_index: u8,
    /// The peer's GID.
    pub remote_gid: Gid,
    /// On RoCE v2, the IP header's traffic class: DSCP times four, plus the ECN bits.
    pub traffic_class: u8,
    /// The flow label, of 20 bits.
    pub flow_label: u32,
    /// How many routers a packet may pass.
    pub hop_limit: u8,
    /// How many reads and atomics may be outstanding. At most the peer's `responder_depth`.
    pub initiator_depth: u8,
    /// How many of the peer's reads and atomics are served at once.
    pub responder_depth: u8,
    /// A packet is sent again after 4.096 µs × 2 to this power, 1 to 31; 0 means never.
    pub ack_timeout: u8,
    /// How often a packet is sent again, 0 to 7. Soft-RoCE takes 7 as endless.
    pub retries: u8,
    /// How often a message is sent again when no receive awaits it, 0 to 6; 7 means endless.
    pub rnr_retries: u8,
    /// A code, 0 to 31, for how long the peer then pauses: 1 is 0.01 ms, 12 is 0.64 ms, 0 is 655 ms.
    pub rnr_timer: u8,
}

impl Path {
    /// About a second, so that a congested fabric is not taken for a dead peer.
    pub(crate) const ACK_TIMEOUT: u8 = 18;
    /// The most that every device takes as finite.
    pub(crate) const RETRIES: u8 = 6;
    pub(crate) const RNR_RETRIES: u8 = 7;
    pub(crate) const RNR_TIMER: u8 = 12;

    /// The path from `local` to `remote`: by LID within an InfiniBand subnet, otherwise by GID.
    ///
    /// It has the smaller MTU, the default partition, class and service level, gives up on a
    /// silent peer after about 8 s, and waits for a receive for ever.
    pub fn between(local: &PortAddress, remote: &PortAddress) -> Result<Self> {
        let unreachable = |text| Err(Error::new(ErrorKind::Unreachable, text));
        let ethernet = local.link_layer == LinkLayer::ETHERNET;
        if ethernet != (remote.link_layer == LinkLayer::ETHERNET) {
            let (here, there) = (local.link_layer, remote.link_layer);
            return unreachable(format!("cannot connect a port on {here} to one on {there}"));
        }
        let (here, there) = (local.gid.ip(), remote.gid.ip());
        if ethernet && here.is_ipv4() != there.is_ipv4() {
            return unreachable(format!(
                "cannot connect {here} to {there}: choose GIDs of one address family"
            ));
        }
        let other_subnet = !remote.gid.is_zero() && local.gid.0[..8] != remote.gid.0[..8];
        Ok(Self {
            port: local.port,
            pkey_index: 0,
            mtu: local.mtu.min(remote.mtu),
            remote_lid: remote.lid,
            service_level: 0,
            source_path_bits: 0,
            static_rate: 0,
            global: local.needs_gid || remote.needs_gid || other_subnet || remote.lid == 0,
            gid_index: local.gid_index,
            remote_gid: remote.gid,
            traffic_class: 0,
            flow_label: 0,
            hop_limit: 64,
            initiator_depth: remote.responder_depth,
            responder_depth: local.responder_depth,
            ack_timeout: Self::ACK_TIMEOUT,
            retries: Self::RETRIES,
            rnr_retries: Self::RNR_RETRIES,
            rnr_timer: Self::RNR_TIMER,
        })
    }

    /// From the attributes that RDMA-CM gives for the three transitions.
    pub(crate) fn from_attributes(
        init: &sys::ibv_qp_attr,
        receive: &sys::ibv_qp_attr,
        send: &sys::ibv_qp_attr,
    ) -> Self {
        let vector = &receive.ah_attr;
        Self {
            port: init.port_num,
            pkey_index: init.pkey_index,
            mtu: Mtu::from_code(receive.path_mtu),
            remote_lid: vector.dlid,
            service_level: vector.sl,
            source_path_bits: vector.src_path_bits,
            static_rate: vector.static_rate,
            global: vector.is_global != 0,
            gid_index: vector.grh.sgid_index,
            remote_gid: Gid(vector.grh.dgid.0),
            traffic_class: vector.grh.traffic_class,
            flow_label: vector.grh.flow_label,
            hop_limit: vector.grh.hop_limit,
            initiator_depth: send.max_rd_atomic,
            responder_depth: receive.max_dest_rd_atomic,
            ack_timeout: send.timeout,
            retries: send.retry_cnt,
            rnr_retries: send.rnr_retry,
            // RDMA-CM's own choice pauses for 655 ms.
            rnr_timer: Self::RNR_TIMER,
        }
    }

    pub(crate) fn address_vector(&self) -> sys::ibv_ah_attr {
        sys::ibv_ah_attr {
            grh: sys::ibv_global_route {
                dgid: sys::ibv_gid(self.remote_gid.0),
                flow_label: self.flow_label,
                sgid_index: self.gid_index,
                hop_limit: self.hop_limit,
                traffic_class: self.traffic_class,
            },
            dlid: self.remote_lid,
            sl: self.service_level,
            src_path_bits: self.source_path_bits,
            static_rate: self.static_rate,
            is_global: self.global.into(),
            port_num: self.port,
        }
    }

    /// Drivers cut some of these fields short instead of refusing them.
    pub(crate) fn check(&self) -> Result<()> {
        let fields = [
            ("service level", self.service_level.into(), 0..=15),
            ("flow label", self.flow_label, 0..=0xf_ffff),
            ("ACK timeout", self.ack_timeout.into(), 0..=31),
            ("retry count", self.retries.into(), 0..=7),
            ("RNR retry count", self.rnr_retries.into(), 0..=7),
            ("RNR timer", self.rnr_timer.into(), 0..=31),
            ("MTU code", self.mtu.code(), 1..=255),
        ];
        for (name, value, valid) in fields {
            if !valid.contains(&value) {
                let (low, high) = valid.into_inner();
                let text = format!("a path's {name} must be {low} to {high}, not {value}");
                return Err(Error::invalid(text));
            }
        }
        Ok(())
    }
}
