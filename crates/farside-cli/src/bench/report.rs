//! Rows as a table or as JSON, under a progress bar.

use anstyle::Style;
use farside::{Counters, Path, Transport};
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::{Value, json};

use super::options::{Test, Unit};
use super::timing::Timing;
use crate::failure::Result;
use crate::output;

const PERCENTILES: [(&str, f64); 3] = [("p50", 50.0), ("p99", 99.0), ("p999", 99.9)];

pub struct Row {
    pub test: Test,
    pub transport: Transport,
    pub ranks: usize,
    pub len: usize,
    pub timing: Timing,
}

pub struct Report {
    rows: Vec<Row>,
    is_json: bool,
    /// It shows only on a terminal, and is drawn only between rows.
    bar: ProgressBar,
}

impl Report {
    pub fn new(row_count: usize, is_json: bool) -> Self {
        let style = ProgressStyle::with_template("{bar:30} {pos}/{len} {msg}")
            .unwrap_or_else(|_| ProgressStyle::default_bar());
        let bar = ProgressBar::new(row_count as u64)
            .with_style(style)
            .with_finish(indicatif::ProgressFinish::AndClear);
        Self { rows: Vec::new(), is_json, bar }
    }

    pub fn begin(&self, test: Test, len: usize) {
        self.bar.set_message(format!("{} {}", test.name(), size_name(len)));
    }

    pub fn add(&mut self, row: Row) -> Result {
        self.bar.suspend(|| {
            if self.is_json {
                return output::json(&row.to_json());
            } else if self.rows.is_empty() {
                let bold = Style::new().bold();
                let names =
                    ["test", "transport", "ranks", "size", "mean", "", "p50", "p99", "p99.9"];
                output::line(format_args!("{bold}{}{bold:#}", columns(names.map(String::from))))?;
            }
            output::line(row.to_text())?;
            row.rails_text().map_or(Ok(()), output::line)
        })?;
        self.bar.inc(1);
        self.rows.push(row);
        Ok(())
    }

    pub fn finish(self) -> Vec<Row> {
        self.rows
    }
}

impl Row {
    pub fn value(&self) -> f64 {
        match self.test.unit() {
            Unit::Microseconds => self.timing.seconds * 1e6,
            Unit::MillionsPerSecond => 1e-6 / self.timing.seconds,
            Unit::GigabytesPerSecond => self.len as f64 * 1e-9 / self.timing.seconds,
        }
    }

    fn to_json(&self) -> Value {
        let mut object = json!({
            "test": self.test,
            "transport": self.transport.name(),
            "ranks": self.ranks,
            "bytes": self.len,
            "value": self.value(),
            "unit": self.test.unit().name(),
        });
        for (name, percent) in PERCENTILES {
            if let Some(seconds) = self.timing.percentile(percent) {
                object[name] = json!(seconds * 1e6);
            }
        }
        if let Some([before, after]) =
            self.timing.counters.filter(|_| self.transport == Transport::Verbs)
        {
            let grown = |counter: fn(&Counters) -> u64| counter(&after) - counter(&before);
            object["counters"] = json!({
                "posts": grown(|counters| counters.posts),
                "work_requests": grown(|counters| counters.work_requests),
                "inlined": grown(|counters| counters.inlined),
                "signalled": grown(|counters| counters.signalled),
            });
            let rail = |(path, sent, received): (&Path, u64, u64)| json!({"device": path.device, "port": path.port, "bytes_sent": sent, "bytes_received": received});
            object["rails"] = self.rails().map(rail).collect();
        }
        object
    }

    /// Each rail, with the bytes that it sent and received in the timed batch.
    fn rails(&self) -> impl Iterator<Item = (&Path, u64, u64)> {
        let [before, after] = &self.timing.rails;
        before.iter().zip(after).map(|(before, after)| {
            let sent = after.bytes_sent - before.bytes_sent;
            (&after.path, sent, after.bytes_received - before.bytes_received)
        })
    }

    /// A line that says how the bytes were shared, if there was more than one rail.
    fn rails_text(&self) -> Option<String> {
        let rails = Vec::from_iter(self.rails().map(|(path, sent, received)| {
            let megabytes = number((sent + received) as f64 / 1e6);
            format!("{}:{} {megabytes} MB", path.device.escape_debug(), path.port)
        }));
        (rails.len() > 1).then(|| format!("  rails: {}", rails.join(", ")))
    }

    fn to_text(&self) -> String {
        let [p50, p99, p999] = PERCENTILES.map(|(_, percent)| {
            self.timing.percentile(percent).map(|seconds| number(seconds * 1e6)).unwrap_or_default()
        });
        let (transport, unit) = (self.transport.to_string(), self.test.unit().name().into());
        columns([
            self.test.name(),
            transport,
            self.ranks.to_string(),
            size_name(self.len),
            number(self.value()),
            unit,
            p50,
            p99,
            p999,
        ])
    }
}

fn columns([test, transport, ranks, size, mean, unit, p50, p99, p999]: [String; 9]) -> String {
    format!("{test:18} {transport:9} {ranks:>5} {size:>9} {mean:>9} {unit:4} {p50:>8} {p99:>8} {p999:>8}").trim_end().into()
}

/// At least three significant digits.
pub fn number(value: f64) -> String {
    let decimals = (2.0 - value.log10().floor()).clamp(0.0, 4.0) as usize;
    format!("{value:.decimals$}")
}

pub fn size_name(len: usize) -> String {
    let unit = [(30, "GiB"), (20, "MiB"), (10, "KiB")]
        .into_iter()
        .find(|(shift, _)| len > 0 && len.trailing_zeros() >= *shift);
    unit.map_or_else(|| format!("{len} B"), |(shift, name)| format!("{} {name}", len >> shift))
}
