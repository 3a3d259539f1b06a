//! Codes that describe devices and ports.

code! {
    /// What kind of node a device is.
    NodeType(i32) {
        UNKNOWN = -1, IBV_NODE_UNKNOWN, "unknown";
        CHANNEL_ADAPTER = 1, IBV_NODE_CA, "channel adapter";
        SWITCH = 2, IBV_NODE_SWITCH, "switch";
        ROUTER = 3, IBV_NODE_ROUTER, "router";
        RNIC = 4, IBV_NODE_RNIC, "iWARP NIC";
        USNIC = 5, IBV_NODE_USNIC, "usNIC";
        USNIC_UDP = 6, IBV_NODE_USNIC_UDP, "usNIC UDP";
        UNSPECIFIED = 7, IBV_NODE_UNSPECIFIED, "unspecified";
    }
}

code! {
    /// The protocol that a device speaks. RoCE counts as InfiniBand; see [`LinkLayer`].
    TransportType(i32) {
        UNKNOWN = -1, IBV_TRANSPORT_UNKNOWN, "unknown";
        INFINIBAND = 0, IBV_TRANSPORT_IB, "InfiniBand";
        IWARP = 1, IBV_TRANSPORT_IWARP, "iWARP";
        USNIC = 2, IBV_TRANSPORT_USNIC, "usNIC";
        USNIC_UDP = 3, IBV_TRANSPORT_USNIC_UDP, "usNIC UDP";
        UNSPECIFIED = 4, IBV_TRANSPORT_UNSPECIFIED, "unspecified";
    }
}

code! {
    /// What a device's atomic operations exclude: nothing (it has none), only one another, or also
    /// those of the CPU and of other devices.
    Atomicity(u32) {
        NONE = 0, IBV_ATOMIC_NONE, "none";
        DEVICE = 1, IBV_ATOMIC_HCA, "device";
        GLOBAL = 2, IBV_ATOMIC_GLOB, "global";
    }
}

code! {
    /// A port's logical state.
    PortState(u32) {
        DOWN = 1, IBV_PORT_DOWN, "down";
        INIT = 2, IBV_PORT_INIT, "init";
        ARMED = 3, IBV_PORT_ARMED, "armed";
        ACTIVE = 4, IBV_PORT_ACTIVE, "active";
        ACTIVE_DEFER = 5, IBV_PORT_ACTIVE_DEFER, "active-defer";
    }
}

code! {
    /// What a port is cabled to.
    LinkLayer(u8) {
        UNSPECIFIED = 0, IBV_LINK_LAYER_UNSPECIFIED, "unspecified";
        INFINIBAND = 1, IBV_LINK_LAYER_INFINIBAND, "InfiniBand";
        ETHERNET = 2, IBV_LINK_LAYER_ETHERNET, "Ethernet";
    }
}

code! {
    /// The protocol that a GID is used with.
    GidType(u32) {
        INFINIBAND = 0, IBV_GID_TYPE_IB, "InfiniBand";
        ROCE_V1 = 1, IBV_GID_TYPE_ROCE_V1, "RoCE v1";
        ROCE_V2 = 2, IBV_GID_TYPE_ROCE_V2, "RoCE v2";
    }
}

code! {
    /// The largest payload of a packet. Smaller sizes compare as less.
    Mtu(u32) {
        BYTES_256 = 1, IBV_MTU_256, "256";
        BYTES_512 = 2, IBV_MTU_512, "512";
        BYTES_1024 = 3, IBV_MTU_1024, "1024";
        BYTES_2048 = 4, IBV_MTU_2048, "2048";
        BYTES_4096 = 5, IBV_MTU_4096, "4096";
    }
}

impl Mtu {
    /// The size in bytes, if the code is known.
    pub fn bytes(self) -> Option<u32> {
        self.name().map(|_| 128 << self.0)
    }
}
