//! What a check does, in order: each host, TCP, each rail alone, and all rails together.

use std::collections::BTreeMap;
use std::time::Duration;

use farside::Context;
use serde_json::Value;

use super::host::{self, Host};
use super::link::Link;
use super::report::{Report, Status};
use super::step::{Outcome, Port, Role, Route, Step};
use crate::failure::Result;

/// Whatever there is two of is the client's first.
pub const HOSTS: [&str; 2] = ["client", "listener"];
/// The longest size goes in several slices, and so over several rails.
const TRANSFERS: &str = "put_bandwidth get_bandwidth fetch_add_latency bandwidth halo touched_allreduce \
                         --verify --sizes 8,70001,1100001 --depth 2";

/// A check that has reached the other host.
pub struct Check<'a> {
    pub link: Link,
    pub report: &'a mut Report,
    pub hosts: [Host; 2],
    pub seconds: f64,
    /// Each host's usable ports.
    ports: [Vec<host::Port>; 2],
}

/// A way between the hosts.
pub struct Way {
    pub name: String,
    pub routes: [Route; 2],
    /// Its two ends, if it is one rail.
    pub rail: Option<[Port; 2]>,
}

pub fn check(
    context: &Context,
    address: &str,
    seconds: f64,
    limit: Duration,
    report: &mut Report,
) -> Result {
    let own = Host::this(context.config())?;
    // This comes first, so that the report has it even if the other host is out of reach.
    let run = |step: Step| Ok(step.start(Role::Alone, &[]).finish(limit));
    let own_ports = survey(report, HOSTS[0], &own, run)?;
    let (link, other) = Link::connect(context, address, limit)?;
    let other_ports = survey(report, HOSTS[1], &other, |step| link.run(step))?;
    let mut check =
        Check { link, report, hosts: [own, other], seconds, ports: [own_ports, other_ports] };
    check.exercise(&Way { name: "tcp".into(), routes: [Route::Tcp, Route::Tcp], rail: None })?;
    let rails = check.find_rails()?;
    for rail in &rails {
        let name = check.name("rail", std::slice::from_ref(rail));
        let routes = rail.each_ref().map(|port| Route::Verbs(vec![port.name()]));
        check.exercise(&Way { name, routes, rail: Some(rail.clone()) })?;
    }
    check.together(&rails)?;
    check.link.end()
}

/// Runs doctor on a host, and gives its usable ports.
fn survey(
    report: &mut Report,
    name: &str,
    host: &Host,
    run: impl Fn(Step) -> Result<Outcome>,
) -> Result<Vec<host::Port>> {
    report.add(Status::Ok, name, host)?;
    let (doctor, subject) = (run(Step::Doctor)?, format!("{name}: doctor"));
    report.record(name, &doctor);
    let mut is_clean = true;
    for line in doctor.stdout.lines() {
        for (word, status) in [("warn", Status::Warn), ("fail", Status::Fail)] {
            if let Some(finding) = line.strip_prefix(word) {
                report.add(
                    status,
                    &subject,
                    Vec::from_iter(finding.split_whitespace()).join(" "),
                )?;
                is_clean = false;
            }
        }
    }
    match doctor.complaint() {
        Some(why) => report.add(Status::Fail, &subject, why)?,
        None if is_clean => report.add(Status::Ok, &subject, "it found nothing wrong")?,
        None => {}
    }
    let devices = run(Step::Devices)?;
    report.record(name, &devices);
    if let Some(why) = devices.complaint() {
        report.add(Status::Fail, format_args!("{name}: devices"), why)?;
    }
    let mut ports = host.ports(&devices);
    for port in &ports {
        let (status, message) = match &port.unusable {
            Some(why) => (Status::Skip, why),
            None if port.is_software => (Status::Warn, &port.description),
            None => (Status::Ok, &port.description),
        };
        report.add(status, format_args!("{name}: {}", port.name), message)?;
    }
    ports.retain(|port| port.unusable.is_none());
    Ok(ports)
}

impl Check<'_> {
    /// Takes a step on both hosts. It gives both outcomes, or else why the step failed.
    pub fn both(&mut self, steps: [Step; 2], more: &str) -> Result<Result<[Outcome; 2], String>> {
        let is_ping = matches!(steps[0], Step::Ping(_));
        let more = Vec::from_iter(more.split_whitespace().map(String::from));
        let mut outcomes = self.link.run_both(steps, &more)?;
        if is_ping && outcomes[0].failure.is_none() {
            outcomes[1].failure = None;
        }
        HOSTS.iter().zip(&outcomes).for_each(|(host, outcome)| self.report.record(host, outcome));
        let on_listener = || Some(format!("on the listener, {}", outcomes[1].complaint()?));
        Ok(outcomes[0].complaint().or_else(on_listener).map_or(Ok(outcomes), Err))
    }

    /// Gives each usable port the chance to reach any of the other host's.
    fn find_rails(&mut self) -> Result<Vec<[Port; 2]>> {
        let mut rails = Vec::<[Port; 2]>::new();
        if let Some(side) = self.ports.iter().position(Vec::is_empty) {
            let why =
                format!("the {} has no usable RDMA port, so only TCP was checked", HOSTS[side]);
            return self.report.add(Status::Skip, "rails", why).map(|()| rails);
        }
        let names =
            self.ports.each_ref().map(|all| Vec::from_iter(all.iter().map(|it| it.name.clone())));
        for side in 0..2 {
            for name in &names[side] {
                if rails.iter().any(|rail| rail[side].name() == *name) {
                    continue;
                }
                let mut routes = names.clone().map(Route::Verbs);
                routes[side] = Route::Verbs(vec![name.clone()]);
                let pinged = self.both(routes.map(Step::Ping), "")?;
                match pinged
                    .and_then(|outcomes| rail_of(&outcomes).ok_or("ping named no rail".into()))
                {
                    Ok(rail) => rails.push(rail),
                    Err(why) => {
                        let subject = format_args!("{}: {name} reaches no port", HOSTS[side]);
                        self.report.add(Status::Warn, subject, why)?;
                    }
                }
            }
        }
        if rails.is_empty() {
            self.report.add(
                Status::Fail,
                "rails",
                "both hosts have active ports, but no pair works",
            )?;
        }
        Ok(rails)
    }

    /// Uses as many of `rails` at once as share no port.
    fn together(&mut self, rails: &[[Port; 2]]) -> Result {
        let mut apart = Vec::<[Port; 2]>::new();
        for rail in rails {
            if apart.iter().all(|other| (0..2).all(|side| other[side].name() != rail[side].name()))
            {
                apart.push(rail.clone());
            }
        }
        if apart.len() < 2 {
            let why = "that takes two rails which share no port";
            return self.report.add(Status::Skip, "rails together", why);
        }
        let routes =
            [0, 1].map(|side| Route::Verbs(apart.iter().map(|rail| rail[side].name()).collect()));
        self.exercise(&Way { name: self.name("together", &apart), routes, rail: None })
    }

    /// Moves checked data, and if that works, measures the speed.
    fn exercise(&mut self, way: &Way) -> Result {
        let more = format!("{TRANSFERS} --seconds {}", self.seconds / 20.0);
        let outcome = match self.both(way.routes.clone().map(Step::Bench), &more)? {
            Ok([outcome, _]) => outcome,
            Err(why) => {
                self.report.add(
                    Status::Fail,
                    &way.name,
                    format_args!("checked transfers: {why}"),
                )?;
                return self.report.add(Status::Skip, &way.name, "speed, since transfers fail");
            }
        };
        let message = "every byte of puts, gets, atomics, messages and collectives was right";
        self.report.add(Status::Ok, &way.name, message)?;
        if let Route::Verbs(ports) = &way.routes[0]
            && ports.len() > 1
        {
            let carried = bytes_by_port(&outcome);
            let bytes = |port| carried.get(port).copied().unwrap_or(0);
            let shares = ports.iter().map(|port| format!("{port} carried {} bytes", bytes(port)));
            let is_shared = ports.iter().all(|port| bytes(port) > 0);
            let status = if is_shared { Status::Ok } else { Status::Warn };
            self.report.add(status, &way.name, Vec::from_iter(shares).join(", "))?;
        }
        self.speed(way)
    }

    /// Every finding on a software device says so, since its speed is no adapter's.
    fn name(&self, kind: &str, rails: &[[Port; 2]]) -> String {
        let is_software = |side: usize, end: &Port| {
            self.ports[side].iter().any(|port| port.is_software && port.name == end.name())
        };
        let any = rails.iter().any(|[own, other]| is_software(0, own) || is_software(1, other));
        let note = if any { " (software)" } else { "" };
        match rails {
            [[own, other]] => format!("{kind} {} to {}{note}", own.name(), other.name()),
            _ => format!("{} rails {kind}{note}", rails.len()),
        }
    }
}

/// The rail that both ends of a ping name.
fn rail_of(outcomes: &[Outcome; 2]) -> Option<[Port; 2]> {
    let [own, other] = outcomes.each_ref().map(|outcome| {
        outcome.rows().find_map(|row| serde_json::from_value(row["paths"][0].clone()).ok())
    });
    Some([own?, other?])
}

/// What each of the client's ports carried in the rows of `farside bench`.
fn bytes_by_port(outcome: &Outcome) -> BTreeMap<String, u64> {
    let mut carried = BTreeMap::new();
    for row in outcome.rows() {
        for rail in row["rails"].as_array().into_iter().flatten() {
            let name = format!("{}:{}", rail["device"].as_str().unwrap_or_default(), rail["port"]);
            let bytes = [&rail["bytes_sent"], &rail["bytes_received"]].map(Value::as_u64);
            *carried.entry(name).or_default() += bytes.into_iter().flatten().sum::<u64>();
        }
    }
    carried
}
