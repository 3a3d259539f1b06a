//! Standard output. `println!` would panic once the reader has gone.

use std::fmt::Display;
use std::io::{self, Write};

use serde::Serialize;

use crate::failure::{Failure, Result};

/// Writes a line. Colours are dropped unless stdout is a terminal that wants them.
pub fn line(text: impl Display) -> Result {
    let text = format!("{text}\n");
    checked(anstream::stdout().write_all(text.as_bytes()))
}

/// Writes one JSON object on a line.
pub fn json(value: &impl Serialize) -> Result {
    let mut text = serde_json::to_vec(value).map_err(|e| Failure::cannot("write JSON", e))?;
    text.push(b'\n');
    bytes(&text)
}

/// Writes bytes as they are.
pub fn bytes(bytes: &[u8]) -> Result {
    let mut stdout = io::stdout().lock();
    checked(stdout.write_all(bytes).and_then(|()| stdout.flush()))
}

fn checked(outcome: io::Result<()>) -> Result {
    outcome.map_err(|cause| match cause.kind() {
        io::ErrorKind::BrokenPipe => Failure::OutputClosed,
        _ => Failure::cannot("write to standard output", cause),
    })
}
