//! Sends the library's `tracing` events to stderr, as `FARSIDE_LOG` asks.

use std::io;

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{fmt, reload};

/// For a command whose output says what the warnings would. It logs only if `FARSIDE_LOG` is set.
pub fn start_if_asked() {
    let log = farside::Config::from_env().and_then(|config| config.get("log"));
    if log.is_ok_and(|log| *log.origin() != farside::Origin::Default) {
        start();
    }
}

pub fn start() {
    // The filter is itself a setting, and reading the settings can log a warning.
    let first = std::env::var("FARSIDE_LOG").ok();
    let first = first.and_then(|text| {
        let mut config = farside::Config::default();
        config.set("log", &text).ok()?;
        filter(&config)
    });
    let first = first.unwrap_or_else(|| Targets::new().with_default(LevelFilter::WARN));
    let (first, handle) = reload::Layer::new(first);
    // Another crate of a build can turn on the colours, which would then reach log files.
    let format = fmt::layer().with_writer(io::stderr).with_ansi(false);
    let format = format.log_internal_errors(false);
    tracing_subscriber::registry().with(first).with(format).init();

    // A bad setting is reported by the command that needs it.
    if let Some(last) = farside::Config::from_env().ok().as_ref().and_then(filter) {
        let _ = handle.reload(last);
    }
}

fn filter(config: &farside::Config) -> Option<Targets> {
    config.get("log").ok()?.value().parse().ok()
}
