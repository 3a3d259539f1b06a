//! farside's speed, and on a single rail perftest's beside it. Both use registered memory.

use super::plan::{Check, HOSTS, Way};
use super::report::Status;
use super::step::{Outcome, Perftest, Port, Program, Step};
use crate::bench::{number, size_name};
use crate::failure::Result;

struct Row {
    test: &'static str,
    bytes: u32,
    /// How many operations are in flight.
    depth: u16,
    /// What does the same in perftest.
    program: Option<Program>,
}

/// Neighbours with the same size and depth share one run of `farside bench`.
const ROWS: [Row; 7] = [
    Row { test: "latency", bytes: 8, depth: 1, program: None },
    Row { test: "put_latency", bytes: 8, depth: 1, program: Some(Program::WriteLatency) },
    Row { test: "put_rate", bytes: 8, depth: 128, program: Some(Program::WriteBandwidth) },
    Row {
        test: "put_bandwidth",
        bytes: 1 << 16,
        depth: 16,
        program: Some(Program::WriteBandwidth),
    },
    Row { test: "get_bandwidth", bytes: 1 << 16, depth: 16, program: Some(Program::ReadBandwidth) },
    Row { test: "put_bandwidth", bytes: 1 << 20, depth: 4, program: Some(Program::WriteBandwidth) },
    Row { test: "bandwidth", bytes: 1 << 20, depth: 4, program: None },
];

impl Check<'_> {
    pub fn speed(&mut self, way: &Way) -> Result {
        let mut rail = way.rail.as_ref();
        if let Some(why) = self.perftest_obstacle().filter(|_| rail.is_some()) {
            self.report.add(Status::Skip, &way.name, format_args!("perftest, since {why}"))?;
            rail = None;
        }
        for rows in ROWS.chunk_by(|a, b| (a.bytes, a.depth) == (b.bytes, b.depth)) {
            let tests = Vec::from_iter(rows.iter().map(|row| row.test)).join(" ");
            let (Row { bytes, depth, .. }, seconds) = (&rows[0], self.seconds);
            let more = format!(
                "{tests} --sizes {bytes} --depth {depth} --memory registered --seconds {seconds}"
            );
            let measured = self.both(way.routes.clone().map(Step::Bench), &more)?;
            for row in rows {
                let ours = measured.as_ref().map_err(String::clone);
                let (status, message) = match ours.and_then(|[own, _]| row.seconds_in_bench(own)) {
                    Ok(ours) => self.compare(row, ours, rail)?,
                    Err(why) => (Status::Fail, why),
                };
                let (name, size) = (&way.name, size_name(row.bytes as usize));
                self.report.add(status, format_args!("{name}: {} of {size}", row.test), message)?;
            }
        }
        Ok(())
    }

    /// The finding for a row in which farside took `ours` seconds an operation.
    fn compare(
        &mut self,
        row: &Row,
        ours: f64,
        rail: Option<&[Port; 2]>,
    ) -> Result<(Status, String)> {
        let figure = row.figure(ours);
        let Some((program, rail)) = row.program.zip(rail) else { return Ok((Status::Ok, figure)) };
        let name = program.name();
        Ok(match self.perftest(row, program, rail, ours)? {
            Ok(theirs) => {
                let (other, ratio) = (row.figure(theirs), theirs / ours);
                (Status::Ok, format!("{figure}, {name} {other}, ratio {ratio:.2}"))
            }
            Err(why) => (Status::Warn, format!("{figure}, and {name} failed: {why}")),
        })
    }

    fn perftest_obstacle(&self) -> Option<String> {
        if let Some(side) = self.hosts.iter().position(|host| !host.has_perftest) {
            return Some(format!("the {} lacks it (install the package perftest)", HOSTS[side]));
        }
        let why = "its versions differ on IPv6 (give the listener's IPv4 address)";
        self.link.address().is_ipv6().then(|| why.into())
    }

    /// The seconds of one operation. It does about as many as farside did, which took `ours` for each.
    fn perftest(
        &mut self,
        row: &Row,
        program: Program,
        rail: &[Port; 2],
        ours: f64,
    ) -> Result<Result<f64, String>> {
        let (bytes, depth) = (row.bytes, row.depth);
        let iterations = ((self.seconds / ours) as u32).clamp(u32::from(depth).max(5), 1_000_000);
        let steps = rail.clone().map(|port| Perftest { program, port, bytes, depth, iterations });
        let outcomes = self.both(steps.map(Step::Perftest), "")?;
        Ok(outcomes.and_then(|[own, _]| row.seconds_in_perftest(&own)))
    }
}

impl Row {
    /// The test's figure for an operation that takes `seconds`, with its unit.
    fn figure(&self, seconds: f64) -> String {
        let (value, unit) = self.value(seconds);
        format!("{} {unit}", number(value))
    }

    fn value(&self, seconds: f64) -> (f64, &'static str) {
        match self.test.rsplit('_').next() {
            Some("latency") => (seconds * 1e6, "us"),
            Some("rate") => (1e-6 / seconds, "M/s"),
            _ => (f64::from(self.bytes) * 1e-9 / seconds, "GB/s"),
        }
    }

    fn seconds_in_bench(&self, outcome: &Outcome) -> Result<f64, String> {
        let found = outcome.rows().find(|row| row["test"] == self.test);
        let value = found.and_then(|row| row["value"].as_f64());
        positive(value.map(|value| match self.value(1.0) {
            (in_a_second, "us") => value / in_a_second,
            (in_a_second, _) => in_a_second / value,
        }))
    }

    /// Its row starts with the size. The sixth column of a latency is the mean in microseconds, and
    /// the fifth of a bandwidth is millions of operations a second.
    fn seconds_in_perftest(&self, outcome: &Outcome) -> Result<f64, String> {
        positive(outcome.stdout.lines().find_map(|line| {
            let columns = line.split_whitespace().map_while(|column| column.parse().ok());
            let columns: Vec<f64> = columns.collect();
            match (self.program, &columns[..]) {
                (_, [bytes, ..]) if *bytes != f64::from(self.bytes) => None,
                (Some(Program::WriteLatency), _) => Some(columns.get(5)? * 1e-6),
                _ => Some(1e-6 / columns.get(4)?),
            }
        }))
    }
}

fn positive(seconds: Option<f64>) -> Result<f64, String> {
    seconds.filter(|it| it.is_finite() && *it > 0.0).ok_or_else(|| "it gave no figure".into())
}

#[cfg(test)]
mod tests {
    use super::{Outcome, ROWS};

    fn read(row: usize, stdout: &str) -> Option<String> {
        let outcome = Outcome { stdout: stdout.into(), ..Outcome::default() };
        ROWS[row].seconds_in_perftest(&outcome).ok().map(|seconds| ROWS[row].figure(seconds))
    }

    #[test]
    fn a_figure_of_perftest_comes_from_the_row_of_its_size() {
        let latency = " #bytes #iterations t_min\n 8 1000 1.10 9.00 1.20 1.25 0.1 2.0 9.0\n";
        assert_eq!(read(1, latency).unwrap(), "1.25 us");
        assert_eq!(read(3, " 65536 5000 11000.0 10937.5 0.175000\n").unwrap(), "11.5 GB/s");
        assert_eq!(read(3, latency), None);
    }

    #[test]
    fn no_output_of_perftest_gives_a_senseless_figure() {
        let words = ["8", "0", "-1", "inf", "nan", "1e-320", "x", "\n"];
        for number in 0..words.len().pow(5) {
            let columns = (0..5).map(|place| words[number / words.len().pow(place) % words.len()]);
            let line = format!("8 {}", Vec::from_iter(columns).join(" "));
            for figure in [read(1, &line), read(2, &line)].into_iter().flatten() {
                assert!(figure.starts_with(|it: char| it.is_ascii_digit()), "{line}: {figure}");
            }
        }
    }
}
