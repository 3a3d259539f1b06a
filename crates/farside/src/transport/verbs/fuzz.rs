//! The part of the fuzz target `route` that reads the side channel.

use std::io::Write;
use std::os::unix::net::UnixStream;

use super::side::{Note, Side, next_note};
use crate::harness::assert_fit_for_a_terminal;
use crate::protocol::rails::Report;
use crate::sys::Fd;

pub(crate) fn notes(said: &[u8]) {
    let (near, mut far) = UnixStream::pair().unwrap();
    far.write_all(said).unwrap();
    drop(far);
    let mut side = Side::new(Fd::new(near));
    let mut report = Report::new(2);
    while let Ok(notes) = side.read() {
        let mut rest = &notes[..];
        while let Ok(Some(note)) = next_note(&mut rest).inspect_err(assert_fit_for_a_terminal) {
            if let Note::Report(bytes) = note {
                _ = report.update(bytes).inspect_err(assert_fit_for_a_terminal);
                assert!(!report.cause.contains(char::is_control), "{:?}", report.cause);
                _ = report.lanes[0].next_step(&report.lanes[1]);
            }
        }
    }
}
