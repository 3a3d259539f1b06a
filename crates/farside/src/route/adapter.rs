//! The RDMA devices that a context has opened.

use std::fs;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use farside_verbs::cm::{HandshakeNumber, HandshakeNumbers, Reservation};
use farside_verbs::{self as verbs, Device, ProtectionDomain};

use super::candidate::Offer;
use super::events::Events;
use super::history::History;
use super::place::Place;
use super::{QueueSizes, from_verbs, locked_memory_limit};
use crate::config::{Config, ReservedQpn};
use crate::error::Result;
use crate::protocol::transport::Transport;
use crate::sys::lock;

/// No event tells of a new device, or of a new MTU.
const SURVEY_LASTS: Duration = Duration::from_secs(10);
/// What keeps a device from opening, such as a lack of descriptors, may soon pass.
const FAULTY_SURVEY_LASTS: Duration = Duration::from_secs(1);

/// A context's devices. Each is opened when it is first wanted, and then stays open.
#[derive(Debug)]
pub(crate) struct Adapters {
    opened: Mutex<Vec<Arc<Adapter>>>,
    latest: Mutex<Option<Latest>>,
    pub(super) place: Place,
}

/// The latest survey, which serves until a port changes.
#[derive(Debug)]
struct Latest {
    adapters: Vec<Arc<Adapter>>,
    offer: Offer,
    started: Instant,
    lasts: Duration,
}

/// An open device.
#[derive(Debug)]
pub(crate) struct Adapter {
    /// Small, and never reused within a context.
    pub(crate) index: usize,
    pub(crate) name: String,
    /// Its limits are in `device.attributes()`.
    pub(crate) device: verbs::Context,
    pub(crate) domain: ProtectionDomain,
    pub(crate) has_atomics: bool,
    pub(crate) has_windows: bool,
    pub(super) events: Events,
    pub(super) history: History,
    has_fallen_back: AtomicBool,
    numbers: OnceLock<HandshakeNumbers>,
}

/// The adapters that may be used, and what is wrong with the other devices.
#[derive(Default)]
struct Survey {
    adapters: Vec<Arc<Adapter>>,
    faults: Vec<String>,
    /// Whether a device that cannot be driven has an active port.
    idle_port: bool,
}

impl Adapters {
    pub(crate) fn new() -> Self {
        Self { opened: Mutex::default(), latest: Mutex::default(), place: Place::here() }
    }

    /// Refuses settings that name a device, port or interface which this host does not have.
    pub(crate) fn check(config: &Config) -> Result<()> {
        check_interfaces(config)?;
        if config.devices.is_empty() || !config.transports.contains(&Transport::Verbs) {
            return Ok(());
        }
        let all = verbs::devices();
        for wanted in &config.devices {
            let device = named(&all, &wanted.name, config)?;
            // Why a device does not open is told when a connection passes it over.
            if let Some(port) = wanted.port
                && let Ok(device) = device.open()
                && let Err(missing) = device.port(port)
            {
                return Err(config.refuse("devices", missing));
            }
        }
        Ok(())
    }

    /// The devices that are allowed and can be driven, best first. Without RDMA there is none.
    pub(crate) fn usable(&self, config: &Config) -> Result<Vec<Arc<Adapter>>> {
        Ok(self.survey(config)?.adapters)
    }

    /// The usable adapters, with every candidate that they have. `config` is the context's.
    pub(super) fn offer(&self, config: &Config) -> Result<(Vec<Arc<Adapter>>, Offer)> {
        let mut latest = lock(&self.latest);
        // An adapter that no worker uses has nobody else to take its events.
        lock(&self.opened).clone().iter().for_each(|adapter| _ = adapter.take_events());
        let holds = |latest: &&Latest| {
            latest.started.elapsed() < latest.lasts
                && !latest.adapters.iter().any(|it| it.history.was_cleared_since(latest.started))
        };
        if let Some(latest) = latest.as_ref().filter(holds) {
            return Ok((latest.adapters.clone(), latest.offer.clone()));
        }
        let started = Instant::now();
        let Survey { adapters, faults, idle_port } = self.survey(config)?;
        let mut offer = Offer::gather(&adapters, config);
        let mut uplinks = Vec::new();
        for adapter in &adapters {
            let device = adapter.device.device();
            let is_far = self.place.is_far(device, config);
            // The root complex and its port.
            let uplink = Vec::from_iter(device.pci_path().into_iter().take(2));
            let earlier = uplinks.iter().filter(|&other| *other == uplink && !uplink.is_empty());
            let behind_uplink = earlier.count().try_into().unwrap_or(u8::MAX);
            let own =
                offer.candidates.iter_mut().filter(|c| usize::from(c.adapter) == adapter.index);
            own.for_each(|c| (c.is_far, c.behind_uplink) = (is_far, behind_uplink));
            uplinks.push(uplink);
        }
        let is_sound = faults.is_empty() && !offer.candidates.is_empty();
        let lasts = if is_sound { SURVEY_LASTS } else { FAULTY_SURVEY_LASTS };
        offer.lacks.extend(faults);
        offer.has_active_port |= idle_port;
        *latest = Some(Latest { adapters: adapters.clone(), offer: offer.clone(), started, lasts });
        Ok((adapters, offer))
    }

    fn survey(&self, config: &Config) -> Result<Survey> {
        let all = verbs::devices();
        let mut chosen: Vec<&Device> = Vec::new();
        for wanted in &config.devices {
            let device = named(&all, &wanted.name, config)?;
            if chosen.iter().all(|other| other.name() != device.name()) {
                chosen.push(device);
            }
        }
        if chosen.is_empty() {
            chosen.extend(&all);
        }
        let mut survey = Survey::default();
        if chosen.is_empty() {
            let missing = verbs::availability().err();
            survey.faults.extend(missing.map(|why| why.to_string()));
        }
        for device in chosen {
            match self.open(device) {
                Ok(adapter) => survey.adapters.push(adapter),
                Err(fault) => {
                    let ports = device.open().and_then(|device| device.ports());
                    survey.idle_port |= ports.is_ok_and(|all| all.iter().any(|p| p.is_active()));
                    survey.faults.push(fault.to_string());
                }
            }
        }
        Ok(survey)
    }

    fn open(&self, wanted: &Device) -> Result<Arc<Adapter>> {
        wanted.check_supported().map_err(from_verbs)?;
        let mut opened = lock(&self.opened);
        // A device that was removed and came back has the same name, but the old handle is dead.
        let alive = |a: &&Arc<Adapter>| {
            a.name == wanted.name() && a.device.port(1).is_ok() && a.check_health().is_ok()
        };
        if let Some(adapter) = opened.iter().rfind(alive) {
            return Ok(adapter.clone());
        }
        let device = wanted.open().map_err(from_verbs)?;
        device.port(1).map_err(from_verbs)?;
        let adapter = Arc::new(Adapter {
            index: opened.len(),
            name: wanted.name().to_owned(),
            domain: device.protection_domain().map_err(from_verbs)?,
            events: Events::new(&device.ports().map_err(from_verbs)?)?,
            has_windows: device.attributes().has_windows(),
            has_atomics: device.attributes().has_atomics(),
            device,
            history: History::default(),
            has_fallen_back: false.into(),
            numbers: OnceLock::new(),
        });
        adapter.check_fit()?;
        tracing::debug!(device = adapter.name, "opened");
        opened.push(adapter.clone());
        Ok(adapter)
    }
}

impl Adapter {
    /// How large its queues and a worker's buffers on it may be.
    pub(crate) fn sizes(&self) -> QueueSizes {
        QueueSizes::new(self.device.attributes(), locked_memory_limit())
    }

    /// Finds now what would otherwise fail at a connection's first use, when it cannot fall back.
    fn check_fit(&self) -> Result<()> {
        let least = self.sizes().least();
        if locked_memory_limit().is_some_and(|limit| limit <= 2 * least) {
            self.domain.buffer(least).map_err(from_verbs)?;
        }
        Ok(())
    }

    /// True at the first call, so that a fabric without RDMA-CM is worth one warning.
    pub(super) fn is_first_fallback(&self) -> bool {
        !self.has_fallen_back.swap(true, Relaxed)
    }

    /// A queue pair number for one RDMA-CM handshake.
    pub(super) fn handshake_number(&self, config: &Config) -> verbs::Result<HandshakeNumber> {
        if let Some(numbers) = self.numbers.get() {
            return numbers.take();
        }
        let policy = match config.rdma_cm_reserved_qpn {
            ReservedQpn::Yes => Reservation::Yes,
            ReservedQpn::No => Reservation::No,
            ReservedQpn::Try => Reservation::Try,
        };
        let numbers = HandshakeNumbers::new(&self.device, policy)?;
        tracing::debug!(device = self.name, reserved = numbers.reserves(), "handshake QP numbers");
        self.numbers.get_or_init(|| numbers).take()
    }
}

fn named<'a>(all: &'a [Device], name: &str, config: &Config) -> Result<&'a Device> {
    let found = all.iter().find(|d| d.name().eq_ignore_ascii_case(name));
    found.ok_or_else(|| {
        let names: Vec<_> = all.iter().map(Device::name).collect();
        let advice = match verbs::availability() {
            Err(why) if names.is_empty() => format!("this host has none: {why}"),
            _ => format!("this host has {}", names.join(", ")),
        };
        config.refuse("devices", format!("no RDMA device is named {name}; {advice}"))
    })
}

fn check_interfaces(config: &Config) -> Result<()> {
    if config.interfaces.is_empty() {
        return Ok(());
    }
    // Unlike /sys/class/net, this always shows the caller's own network namespace.
    let Ok(table) = fs::read_to_string("/proc/thread-self/net/dev") else {
        return Ok(());
    };
    let rows = table.lines().filter_map(|row| row.split_once(':'));
    let names: Vec<_> = rows.map(|(name, _)| name.trim()).collect();
    let exists = |wanted: &&String| names.iter().any(|name| name.eq_ignore_ascii_case(wanted));
    match config.interfaces.iter().find(|wanted| !exists(wanted)) {
        None => Ok(()),
        Some(name) => {
            let names = names.join(", ");
            let why = format!("no interface is named {name}; this host has {names}");
            Err(config.refuse("interfaces", why))
        }
    }
}
