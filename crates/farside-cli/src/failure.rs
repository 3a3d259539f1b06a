//! Why a command ends early, and the exit status that says so.

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use farside::ErrorKind;

pub type Result<T = (), E = Failure> = std::result::Result<T, E>;

#[derive(Debug)]
pub enum Failure {
    /// The work could not be done: status 1.
    Failed(String),
    /// An argument or a setting is wrong: status 2.
    Usage(String),
    /// The cause has been printed already, and this is the status.
    Reported(u8),
    /// The reader of stdout has gone, as `head` does. That is not an error.
    OutputClosed,
}

impl Failure {
    /// A failed system call. `attempt` completes the words "cannot ...".
    pub fn cannot(attempt: impl Display, cause: impl Display) -> Self {
        Self::Failed(format!("cannot {attempt}: {cause}"))
    }

    pub fn report(self) -> ExitCode {
        let (status, text) = match self {
            Self::Failed(text) => (1, text),
            Self::Usage(text) => (2, text),
            Self::Reported(status) => return ExitCode::from(status),
            Self::OutputClosed => return ExitCode::SUCCESS,
        };
        note(text);
        ExitCode::from(status)
    }
}

impl From<farside::Error> for Failure {
    fn from(error: farside::Error) -> Self {
        match error.kind() {
            ErrorKind::InvalidSetting | ErrorKind::InvalidInput => Self::Usage(error.to_string()),
            _ => Self::Failed(error.to_string()),
        }
    }
}

/// Writes a line to stderr, in one piece, and without the panic of `eprintln!` if it is closed.
pub fn note(text: impl Display) {
    let _ = io::stderr().write_all(format!("farside: {text}\n").as_bytes());
}
