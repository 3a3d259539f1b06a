//! Waiting without the GIL, and with an ear for Ctrl-C.

use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use farside::ErrorKind;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::error::{Result, exception};

/// How long a wait goes on before signal handlers get their turn.
const SLICE: Duration = Duration::from_millis(50);
/// Copying this much takes microseconds. Getting the GIL back from a busy thread takes milliseconds.
const MOST_BYTES_WITH_GIL: usize = 64 << 10;

/// Reads a timeout in seconds.
pub fn duration(seconds: Option<f64>) -> PyResult<Option<Duration>> {
    match seconds {
        None => Ok(None),
        Some(seconds) if seconds >= 0.0 => Ok(Duration::try_from_secs_f64(seconds).ok()),
        Some(seconds) => Err(PyValueError::new_err(format!(
            "a timeout cannot be {seconds} (give seconds, or None for no limit)"
        ))),
    }
}

/// Gives `attempt` one slice of time after another until it returns true. False after `timeout`.
pub fn in_slices(
    py: Python<'_>,
    timeout: Option<Duration>,
    mut attempt: impl FnMut(Duration) -> Result<bool>,
) -> Result<bool> {
    let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    loop {
        let left =
            deadline.map_or(Duration::MAX, |end| end.saturating_duration_since(Instant::now()));
        if attempt(left.min(SLICE))? {
            return Ok(true);
        }
        py.check_signals()?;
        if left <= SLICE {
            return Ok(false);
        }
    }
}

/// Does `work`, which may copy `len` bytes but waits for no peer.
#[inline(always)]
pub fn moving<T: Send>(py: Python<'_>, len: usize, work: impl FnOnce() -> T + Send) -> T {
    if len <= MOST_BYTES_WITH_GIL { work() } else { py.detach(work) }
}

/// A blocking call of the library, on a thread of its own so that the wait for it can be interrupted.
pub struct Aside<T>(Receiver<farside::Result<T>>);

impl<T: Send + 'static> Aside<T> {
    pub fn start(call: impl FnOnce() -> farside::Result<T> + Send + 'static) -> Result<Self> {
        let (sender, receiver) = channel();
        let thread = std::thread::Builder::new().name("farside-call".into());
        thread.spawn(move || _ = sender.send(call())).map_err(PyErr::from)?;
        Ok(Self(receiver))
    }

    /// If this is interrupted, the call runs to its end, and its result is dropped.
    pub fn wait(mut self, py: Python<'_>) -> Result<T> {
        let lost = || exception(ErrorKind::System, "a call panicked (this is a bug in farside)");
        Ok(receive(py, &mut self.0)?.ok_or_else(lost)??)
    }
}

/// The next value, or `None` once the sender has gone.
pub fn receive<T: Send>(py: Python<'_>, receiver: &mut Receiver<T>) -> Result<Option<T>> {
    let mut value = None;
    in_slices(py, None, |slice| {
        let receiver = &mut *receiver;
        let received = py.detach(move || receiver.recv_timeout(slice));
        let is_over = !matches!(received, Err(RecvTimeoutError::Timeout));
        value = received.ok();
        Ok(is_over)
    })?;
    Ok(value)
}
