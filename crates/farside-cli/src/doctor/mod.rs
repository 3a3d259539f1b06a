//! `farside doctor`

mod host;
mod loopback;
mod rdma;
mod topology;

use std::fmt::Display;

use anstyle::AnsiColor;
use farside::{Config, Transport};
use serde_json::json;

use crate::failure::{Failure, Result};
use crate::output;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Fail unless these transports work, as in verbs or shm,tcp
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    require: Vec<Transport>,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Status {
    Ok,
    /// farside works, but perhaps not as well as it could.
    Warn,
    Fail,
}

/// Prints each finding as it is made, so that a check that hangs can be told from those before it.
struct Report {
    json: bool,
    has_failure: bool,
}

pub fn run(args: &Args) -> Result {
    let mut report = Report { json: args.json, has_failure: false };
    // Making a context finds the settings that name something which this host lacks.
    let config = Config::from_env().and_then(farside::Context::with_config);
    let config = match config {
        Ok(context) => context.config().clone(),
        Err(error) => {
            report.add("settings", Status::Fail, &error)?;
            return Err(error.into());
        }
    };
    host::settings(&mut report, &config)?;
    host::secret(&mut report, &config)?;
    host::descriptors(&mut report)?;
    let ports = rdma::check(&mut report)?;
    loopback::check(&mut report, &config, &ports, &args.require)?;
    if report.has_failure {
        return Err(Failure::Failed("a check failed".into()));
    }
    Ok(())
}

impl Report {
    fn add(&mut self, check: impl Display, status: Status, message: impl Display) -> Result {
        self.has_failure |= status == Status::Fail;
        let (check, message) = (check.to_string(), message.to_string());
        let (word, colour) = match status {
            Status::Ok => ("ok", AnsiColor::Green),
            Status::Warn => ("warn", AnsiColor::Yellow),
            Status::Fail => ("fail", AnsiColor::Red),
        };
        if self.json {
            return output::json(&json!({"check": check, "status": word, "message": message}));
        }
        let style = colour.on_default().bold();
        output::line(format!("{style}{word:4}{style:#}  {check:16}  {message}"))
    }

    /// Adds what went well, or else a warning.
    fn add_outcome(
        &mut self,
        check: impl Display,
        outcome: Result<impl Display, impl Display>,
    ) -> Result {
        match outcome {
            Ok(message) => self.add(check, Status::Ok, message),
            Err(message) => self.add(check, Status::Warn, message),
        }
    }
}
