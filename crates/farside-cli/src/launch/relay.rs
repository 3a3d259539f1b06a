//! Copies the ranks' output, a whole line at a time.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

/// A longer line is passed on in pieces, which bounds the memory that a rank can take here.
const LONGEST_LINE: usize = 16 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Sink {
    Stdout,
    Stderr,
}

struct Stream {
    pipe: Option<OwnedFd>,
    sink: Sink,
    held: Vec<u8>,
}

#[derive(Default)]
pub struct Relay {
    streams: Vec<Stream>,
    /// For each place written to, the stream that left a line unfinished there.
    unfinished: [Option<usize>; 2],
    /// Whether stdout and stderr lead to one place.
    merged: bool,
    failure: Option<io::Error>,
}

impl Relay {
    pub fn add(&mut self, pipe: Option<impl Into<OwnedFd>>, sink: Sink) {
        let (pipe, held) = (pipe.map(Into::into), Vec::new());
        self.streams.push(Stream { pipe, sink, held });
    }

    /// Returns when every pipe has closed, with any error that lost output, and whether stderr is
    /// left in the middle of a line.
    pub fn run(mut self) -> (Option<io::Error>, bool) {
        let identity = |fd: BorrowedFd| rustix::fs::fstat(fd).ok().map(|s| (s.st_dev, s.st_ino));
        self.merged = identity(io::stdout().as_fd()) == identity(io::stderr().as_fd());
        let mut chunk = vec![0; 64 << 10];
        while let Some(ready) = self.ready() {
            for index in ready {
                self.serve(index, &mut chunk);
            }
        }
        let mid_line = self.unfinished[self.place(Sink::Stderr)].is_some();
        (self.failure, mid_line)
    }

    fn place(&self, sink: Sink) -> usize {
        if self.merged { 0 } else { sink as usize }
    }

    fn ready(&self) -> Option<Vec<usize>> {
        let open = self.streams.iter().enumerate();
        let open =
            open.filter_map(|(i, s)| Some((i, PollFd::new(s.pipe.as_ref()?, PollFlags::IN))));
        let (indices, mut polled): (Vec<_>, Vec<_>) = open.unzip();
        if polled.is_empty() {
            return None;
        }
        let _ = poll(&mut polled, None);
        let events = indices.into_iter().zip(polled);
        let ready = events.filter(|(_, fd)| !fd.revents().is_empty());
        Some(ready.map(|(index, _)| index).collect())
    }

    fn serve(&mut self, index: usize, chunk: &mut [u8]) {
        let stream = &mut self.streams[index];
        let Some(pipe) = &stream.pipe else { return };
        let count = rustix::io::retry_on_intr(|| rustix::io::read(pipe, &mut *chunk)).unwrap_or(0);
        let fresh = stream.held.len();
        stream.held.extend_from_slice(&chunk[..count]);
        if count == 0 {
            stream.pipe = None;
        }
        let end = match last_line_end(&stream.held, fresh) {
            Some(end) => end,
            None if count == 0 || stream.held.len() > LONGEST_LINE => stream.held.len(),
            None => 0,
        };
        if end > 0 {
            let rest = stream.held.split_off(end);
            let lines = std::mem::replace(&mut stream.held, rest);
            self.pass_on(index, &lines);
        }
    }

    fn pass_on(&mut self, index: usize, lines: &[u8]) {
        let sink = self.streams[index].sink;
        let now = (!lines.ends_with(b"\n")).then_some(index);
        let before = std::mem::replace(&mut self.unfinished[self.place(sink)], now);
        let break_line = before.is_some_and(|other| other != index);
        let written = write(sink, if break_line { b"\n" } else { b"" });
        if let Err(cause) = written.and_then(|()| write(sink, lines)) {
            // The ranks then meet a closed pipe, as they would without a launcher.
            for stream in self.streams.iter_mut().filter(|s| s.sink == sink) {
                stream.pipe = None;
            }
            if cause != Errno::PIPE {
                self.failure = Some(cause.into());
            }
        }
    }
}

/// The end of the last line that the bytes from `fresh` on complete. A carriage return with no
/// line feed after it ends a line too, or a progress bar would never show.
fn last_line_end(held: &[u8], fresh: usize) -> Option<usize> {
    let ends_line = |&i: &usize| held[i] == b'\n' || (held[i] == b'\r' && i + 1 < held.len());
    let last = (fresh.saturating_sub(1)..held.len()).rev().find(ends_line);
    last.map(|last| last + 1)
}

fn write(sink: Sink, mut bytes: &[u8]) -> Result<(), Errno> {
    let (stdout, stderr) = (io::stdout(), io::stderr());
    let fd = match sink {
        Sink::Stdout => stdout.as_fd(),
        Sink::Stderr => stderr.as_fd(),
    };
    while !bytes.is_empty() {
        match rustix::io::write(fd, bytes) {
            Ok(count) => bytes = &bytes[count..],
            // Another user of the same pipe or terminal may have made it nonblocking.
            Err(Errno::AGAIN | Errno::INTR) => {
                let _ = poll(&mut [PollFd::new(&fd, PollFlags::OUT)], None);
            }
            Err(cause) => return Err(cause),
        }
    }
    Ok(())
}
