//! A real transfer on each transport, between two workers of this process.

use std::thread;
use std::time::Duration;

use farside::{Config, Context, Transport};

use super::{Report, Status};
use crate::echo;
use crate::failure::{Failure, Result};

const TIMEOUT: Duration = Duration::from_secs(10);

/// A transport that fails is a warning, unless it is required or no other works.
pub(super) fn check(
    report: &mut Report,
    config: &Config,
    ports: &[String],
    required: &[Transport],
) -> Result {
    let allowed = config.get("transports")?;
    let allowed = allowed.value().split(',').map(str::parse);
    let allowed: Vec<Transport> = allowed.collect::<Result<_, _>>()?;
    for transport in required.iter().filter(|it| !allowed.contains(it)) {
        report.add(transport, Status::Fail, "it is required (add it to FARSIDE_TRANSPORTS)")?;
    }
    let devices = config.get("devices")?;
    let mut any_works = false;
    for &transport in &allowed {
        let mut trials = vec![devices.value()];
        if transport == Transport::Verbs && devices.value() == "auto" && !ports.is_empty() {
            trials = ports.iter().map(String::as_str).collect();
        }
        let outcomes = trials.iter().map(|device| transfer(config, transport, device));
        let outcomes: Vec<_> = outcomes.collect();
        let works = outcomes.iter().any(Result::is_ok);
        any_works |= works;
        let is_last_hope = !any_works && allowed.last() == Some(&transport);
        let is_failure = !works && required.contains(&transport) || is_last_hope;
        for outcome in outcomes {
            match outcome {
                Ok(message) => report.add(transport, Status::Ok, message)?,
                Err(Failure::Failed(why) | Failure::Usage(why)) => {
                    report.add(
                        transport,
                        if is_failure { Status::Fail } else { Status::Warn },
                        why,
                    )?;
                }
                Err(other) => return Err(other),
            }
        }
    }
    Ok(())
}

fn transfer(config: &Config, transport: Transport, device: &str) -> Result<String> {
    let mut config = config.clone();
    config.set("transports", transport.name())?;
    config.set("devices", device)?;
    // The user's secret has a check of its own.
    config.set("auth", "on")?;
    config.set("secret", &crate::launch::random_hex::<32>()?)?;
    let context = Context::with_config(config)?;
    let worker = context.worker()?;
    let listener = worker.listen("127.0.0.1:0")?;
    let connecting = worker.start_connect(listener.local_addr(), &[]);
    let caller = listener.start_incoming();
    while !caller.is_done() && !connecting.is_done() {
        worker.wait(TIMEOUT)?;
    }
    if !caller.is_done() {
        let error = connecting.wait().expect_err("nobody has accepted it");
        let why = error.to_string();
        let cause = why.rsplit_once(&format!("{transport}: ")).map_or(&*why, |parts| parts.1);
        // The others were forbidden for this trial, which is no news.
        let others = ["verbs", "tcp"].map(|other| format!("; {other}: FARSIDE_TRANSPORTS"));
        let end = others.iter().filter_map(|other| cause.find(other)).min();
        return Err(Failure::Failed(cause[..end.unwrap_or(cause.len())].into()));
    }
    let caller = caller.wait()?;
    thread::scope(|scope| {
        scope.spawn(|| echo::serve(&context, &context.worker()?.accept(caller)?));
        let server = connecting.wait()?;
        let outcome = echo::check(&server, TIMEOUT);
        server.abort();
        let through = server.paths().iter().map(|path| format!(" through {path}"));
        outcome.map(|()| format!("moved checked data{}", String::from_iter(through)))
    })
}
