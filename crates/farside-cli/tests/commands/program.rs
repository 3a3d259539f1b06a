//! Starts the program under test, and reads what it printed.

use std::process::Command;

use serde_json::Value;

/// The program, with a secret of its own and none of the caller's settings.
pub fn farside(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_farside"));
    for (name, _) in std::env::vars_os() {
        if name.as_encoded_bytes().starts_with(b"FARSIDE_") {
            command.env_remove(name);
        }
    }
    command.args(args).env("FARSIDE_SECRET", "a test's secret");
    command
}

#[derive(Debug)]
pub struct Outcome {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        Self {
            status: output.status.code(),
            stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
            stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
        }
    }

    /// Checks the exit status, and that stderr has each of the words.
    #[track_caller]
    pub fn expect(self, status: i32, words: &[&str]) -> Self {
        assert_eq!(self.status, Some(status), "{self:#?}");
        for word in words {
            assert!(self.stderr.contains(word), "no {word:?} in {self:#?}");
        }
        self
    }

    /// Every line of stdout, each of which must be JSON.
    pub fn rows(&self) -> Vec<Value> {
        let rows = self.stdout.lines().map(serde_json::from_str);
        rows.collect::<Result<_, _>>().unwrap()
    }

    /// The first row in which `field` has this value.
    #[track_caller]
    pub fn row(&self, field: &str, value: &str) -> Value {
        let row = self.rows().into_iter().find(|row| row[field] == value);
        row.unwrap_or_else(|| panic!("no {field} {value:?} in {self:#?}"))
    }
}
