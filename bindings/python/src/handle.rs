//! How Python's objects hold the library's handles.

use std::ops::Deref;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use farside::ErrorKind;
use pyo3::prelude::*;

use crate::buffer::Sweep;
use crate::error::{Failure, Result, exception};

/// A Python object's handle, which is dropped without the GIL: a worker's last one waits for its peers.
pub struct Handle<T: Send>(Option<T>);

impl<T: Send> From<T> for Handle<T> {
    fn from(value: T) -> Self {
        Self(Some(value))
    }
}

impl<T: Send> Deref for Handle<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        self.0.as_ref().expect("only dropping takes the value")
    }
}

impl<T: Send> Drop for Handle<T> {
    fn drop(&mut self) {
        Python::try_attach(|py| {
            let (_sweep, value) = (Sweep(py), self.0.take());
            py.detach(|| drop(value));
        });
    }
}

/// A handle that its object can let go of early. Calls in progress keep it until they return.
pub struct Closable<T: Send>(Mutex<Option<Open<T>>>);

pub type Open<T> = Arc<Handle<T>>;

impl<T: Send> From<T> for Closable<T> {
    fn from(value: T) -> Self {
        Self(Mutex::new(Some(Arc::new(value.into()))))
    }
}

impl<T: Send> Closable<T> {
    #[inline]
    pub fn get(&self) -> Result<Open<T>> {
        locked(&self.0).clone().ok_or_else(closed)
    }

    pub fn close(&self) {
        let open = locked(&self.0).take();
        drop(open);
    }

    /// Whether anything that `get` returned is still held.
    pub fn is_in_use(&self) -> bool {
        locked(&self.0).as_ref().is_some_and(|open| Arc::strong_count(open) > 1)
    }

    pub fn repr(&self, class: &str, describe: impl FnOnce(&T) -> String) -> String {
        self.get().map_or_else(|_| format!("<closed {class}>"), |open| describe(&open))
    }
}

#[cold]
pub fn closed() -> Failure {
    exception(ErrorKind::Closed, "this object was closed (use it inside its with block)")
}

/// No lock of this package is held while anything can panic.
#[inline]
pub fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
