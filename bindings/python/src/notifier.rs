//! How the library's threads wake an asyncio loop, without the GIL.

use std::io::{Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::task::Wake;

use pyo3::prelude::*;

use crate::handle::locked;

/// A loop's list of tokens, each for a task that should poll again. Its descriptor is readable while there are any.
#[pyclass(frozen, name = "_Notifier", module = "farside._native")]
pub struct Notifier(Arc<Posted>);

struct Posted {
    tokens: Mutex<Vec<u64>>,
    reader: UnixStream,
    writer: UnixStream,
}

#[pymethods]
impl Notifier {
    #[new]
    fn new() -> PyResult<Self> {
        let (reader, writer) = UnixStream::pair()?;
        reader.set_nonblocking(true)?;
        Ok(Self(Arc::new(Posted { tokens: Mutex::default(), reader, writer })))
    }

    fn fileno(&self) -> RawFd {
        self.0.reader.as_raw_fd()
    }

    fn take(&self) -> Vec<u64> {
        let mut tokens = locked(&self.0.tokens);
        _ = (&self.0.reader).read(&mut [0]);
        std::mem::take(&mut tokens)
    }
}

/// The tasks that wait for one thing. As a waker, it posts each one's token once.
#[derive(Default)]
pub struct Awaiters(Mutex<Vec<(Arc<Posted>, u64)>>);

impl Awaiters {
    pub fn add(&self, notifier: &Notifier, token: u64) {
        self.remove(notifier, token);
        locked(&self.0).push((notifier.0.clone(), token));
    }

    /// For when the task that polls has the outcome, and needs no waking.
    pub fn remove(&self, notifier: &Notifier, token: u64) {
        locked(&self.0)
            .retain(|(posted, known)| *known != token || !Arc::ptr_eq(posted, &notifier.0));
    }
}

impl Wake for Awaiters {
    fn wake(self: Arc<Self>) {
        let awaiters = std::mem::take(&mut *locked(&self.0));
        for (posted, token) in awaiters {
            let mut tokens = locked(&posted.tokens);
            // The socket never holds more than this byte, so the write cannot block.
            if tokens.is_empty() {
                _ = (&posted.writer).write_all(&[0]);
            }
            tokens.push(token);
        }
    }
}
