//! Every setting, declared once. Parsing, `farside config` and `docs/settings.md` come from here.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use super::Origin;
use super::value::{self, DeviceName, Kind, ReservedQpn};
use crate::config::algorithms::Forced;
use crate::protocol::transport::Transport;

/// Variables that a launcher gives each rank. They are not settings, and not typing mistakes.
pub(super) const LAUNCHER_VARIABLES: &[&str] = &["FARSIDE_RANK", "FARSIDE_SIZE", "FARSIDE_JOB"];

/// What is known of a setting without its type.
pub(super) struct Row {
    /// The name in lower case, without the prefix.
    pub(super) key: &'static str,
    pub(super) default: &'static str,
    pub(super) help: &'static str,
    pub(super) forms: &'static str,
    /// Returns false, and changes nothing, if the text is not a valid value.
    pub(super) store: fn(&mut Config, &str) -> bool,
    pub(super) show: fn(&Config) -> String,
}

/// Each row is: help, `field: Type = "default", kind;`.
macro_rules! settings {
    ($($(#[doc = $help:literal])+ $key:ident: $type:ty = $default:literal, $kind:expr;)+) => {
        /// The settings of a context.
        ///
        /// Code overrides `FARSIDE_*` variables, which override the TOML file that
        /// `FARSIDE_CONFIG` names. `farside config` lists every setting.
        ///
        /// ```
        /// let mut config = farside::Config::from_env()?;
        /// config.set("transports", "shm, tcp")?;
        /// config.set("FARSIDE_PEER_TIMEOUT", "1.5m")?;
        /// assert_eq!(config.get("peer_timeout")?.value(), "90s");
        /// # Ok::<(), farside::Error>(())
        /// ```
        #[derive(Clone)]
        pub struct Config {
            $($(#[doc = $help])+ pub(crate) $key: $type,)+
            /// One for each of `ROWS`.
            pub(super) origins: Vec<Origin>,
            pub(super) unknown: Vec<super::UnknownSetting>,
        }

        pub(super) const ROWS: &[Row] = &[$({
            const KIND: Kind<$type> = $kind;
            Row {
                key: stringify!($key),
                default: $default,
                help: concat!($($help),+).trim_ascii(),
                forms: KIND.forms,
                store: |config, text| (KIND.parse)(text).map(|v| config.$key = v).is_some(),
                show: |config| (KIND.show)(&config.$key),
            }
        }),+];

        /// The defaults alone, whatever the environment says.
        impl Default for Config {
            fn default() -> Self {
                Self {
                    $($key: ($kind.parse)($default).expect("a default is a valid value"),)+
                    origins: vec![Origin::Default; ROWS.len()],
                    unknown: Vec::new(),
                }
            }
        }
    };
}

settings! {
    /// The transports that are allowed, best first.
    transports: Vec<Transport> = "shm,verbs,tcp", value::TRANSPORTS;

    /// The RDMA devices and ports that may be used, best first.
    devices: Vec<DeviceName> = "auto", value::DEVICES;

    /// The network interfaces whose addresses RoCE may use and ranks may advertise, best first.
    interfaces: Vec<String> = "auto", value::INTERFACES;

    /// The entry of the port's GID table to send from. By default, one that reaches the peer.
    gid_index: Option<u8> = "auto", value::BYTE;

    /// The traffic class of RDMA packets: four times the DSCP, plus ECN bits. By default the
    /// fabric's, which on RoCE may be a lossy queue.
    traffic_class: Option<u8> = "auto", value::BYTE;

    /// The service level of RDMA packets. By default the fabric's.
    service_level: Option<u8> = "auto", value::SERVICE_LEVEL;

    /// The InfiniBand partition key. By default the route's, or else the port's first.
    pkey: Option<u16> = "auto", value::PKEY;

    /// The most rails, which are pairs of RDMA ports, that an endpoint uses. By default two, and
    /// all others that are near and fast. The lesser of the two ends' values holds.
    rails: Option<u8> = "auto", value::RAILS;

    /// How many queue pairs each rail has. Each is a flow of its own, which switches can spread
    /// over equal paths. The greater of the two ends' values holds.
    queue_pairs: u8 = "1", value::UP_TO_EIGHT;

    /// About how long an adapter repeats a request before it gives up, and its rail counts as lost.
    rdma_timeout: Duration = "8s", value::TIMEOUT;

    /// How long to try to reach a peer.
    connect_timeout: Duration = "30s", value::TIMEOUT;

    /// How long a peer may stay silent before it counts as lost.
    peer_timeout: Duration = "30s", value::TIMEOUT;

    /// Whether RDMA-CM finds the route. When off, the two sides exchange LIDs or GIDs directly.
    rdma_cm: bool = "on", value::SWITCH;

    /// The source address for RDMA-CM's address resolution.
    rdma_cm_source_address: Option<IpAddr> = "none", value::IP_ADDRESS;

    /// How long RDMA-CM may take to find a path, within a quarter of the connect timeout.
    rdma_cm_timeout: Duration = "10s", value::TIMEOUT;

    /// The QP number of an RDMA-CM handshake. yes: reserve one or fail; no: make a dummy QP;
    /// try: the first, else the second.
    rdma_cm_reserved_qpn: ReservedQpn = "try", value::RESERVED_QPN;

    /// How many bytes of messages one worker holds that no receive has asked for yet.
    unexpected_limit: usize = "64MiB", value::SIZE;

    /// The longest message on one host that is sent before a receive asks for it. In the
    /// libfabric provider the default is 16KiB.
    shm_eager_limit: usize = "256KiB", value::SHM_EAGER_LIMIT;

    /// Whether longer messages on one host are read straight from the sender's memory, where
    /// the kernel allows it. By default they are while that measures faster.
    single_copy: Option<bool> = "auto", value::AUTO_SWITCH;

    /// The most memory that the pool of registered buffers may take.
    pool_limit: usize = "1GiB", value::SIZE;

    /// The NUMA node on which to put regions and the pool, and whose adapters to prefer. By default
    /// a page goes where it is first touched, and adapters are chosen by the process's CPUs.
    numa_node: Option<u32> = "auto", value::NUMA_NODE;

    /// Where rank 0 listens for the ranks on other hosts.
    root: Option<String> = "none", value::ADDRESS;

    /// The algorithms that collectives must use, the same on all ranks. A collective that is named
    /// goes by messages on one host too.
    algorithms: Forced = "auto", value::ALGORITHMS;

    /// Whether peers must prove that they share the secret. When off, whoever reaches a
    /// listener can connect.
    auth: bool = "on", value::SWITCH;

    /// The shared secret itself. It overrides the secret file, and is never printed.
    secret: Option<String> = "", value::SECRET;

    /// The file that holds the shared secret. By default farside/secret in the user's
    /// configuration folder, made on first use.
    secret_file: Option<PathBuf> = "", value::PATH;

    /// What the farside program logs to stderr.
    log: String = "warn", value::LOG_FILTER;

    /// A TOML file of settings. Only the environment can name it.
    config: Option<PathBuf> = "", value::PATH;
}
