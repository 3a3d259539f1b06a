//! The findings, on the terminal and in a file that also has the output of every step.

use std::fmt::Display;
use std::path::PathBuf;

use anstyle::AnsiColor;

use super::step::Outcome;
use crate::failure::{Failure, Result};
use crate::output;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Ok,
    Warn,
    Skip,
    Fail,
}

/// The file is written anew after each finding, so an interrupted check leaves what it had found.
pub struct Report {
    path: PathBuf,
    statuses: Vec<Status>,
    findings: String,
    details: String,
}

impl Report {
    pub fn create(path: PathBuf) -> Result<Self> {
        let (findings, details) = Default::default();
        let report = Self { path, statuses: Vec::new(), findings, details };
        report.save(None).map(|()| report)
    }

    pub fn add(&mut self, status: Status, subject: impl Display, message: impl Display) -> Result {
        let (word, colour) = match status {
            Status::Ok => ("ok", AnsiColor::Green),
            Status::Warn => ("warn", AnsiColor::Yellow),
            Status::Skip => ("skip", AnsiColor::Cyan),
            Status::Fail => ("fail", AnsiColor::Red),
        };
        let text = printable(&format!("{subject}: {message}"));
        self.statuses.push(status);
        self.findings += &format!("{word:4}  {text}\n");
        self.save(None)?;
        let style = colour.on_default().bold();
        output::line(format!("{style}{word:4}{style:#}  {text}"))
    }

    /// Keeps a step's output for the file.
    pub fn record(&mut self, host: &str, Outcome { command, failure, stdout, stderr }: &Outcome) {
        let end = failure.as_ref().map(|why| format!("({why})\n")).unwrap_or_default();
        self.details += &printable(&format!("\n{host}$ {command}\n{stdout}{stderr}{end}"));
    }

    /// `outcome` is an error if the check could not go on.
    pub fn finish(mut self, outcome: Result) -> Result {
        match outcome {
            Err(Failure::Failed(why)) => self.add(Status::Fail, "the check ended early", why)?,
            other => other?,
        }
        let count = |status| self.statuses.iter().filter(|it| **it == status).count();
        let [ok, warn, skip, fail] =
            [Status::Ok, Status::Warn, Status::Skip, Status::Fail].map(count);
        let verdict = format!("{ok} ok, {warn} with a warning, {skip} skipped, {fail} failed");
        self.save(Some(&verdict))?;
        output::line(format!("\n{verdict}. The report is in {}", self.path.display()))?;
        if fail > 0 { Err(Failure::Failed("a check failed".into())) } else { Ok(()) }
    }

    fn save(&self, verdict: Option<&str>) -> Result {
        let Self { path, findings, details, .. } = self;
        let verdict = verdict.unwrap_or("it has not finished");
        let text = format!("farside check: {verdict}\n\n{findings}\nThe steps:\n{details}");
        std::fs::write(path, text)
            .map_err(|cause| Failure::cannot(format_args!("write the report to {path:?}"), cause))
    }
}

/// Without the control characters by which another host's text could steer a terminal.
fn printable(text: &str) -> String {
    text.replace(|it: char| it.is_control() && !matches!(it, '\n' | '\t'), " ")
}
