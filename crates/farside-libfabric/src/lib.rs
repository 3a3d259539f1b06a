//! A libfabric provider with reliable-datagram endpoints, on farside's public API.
//!
//! `sys` is the boundary with C. An `endpoint` is a shared worker with a listener, and connects to
//! a peer's `name` on first use. Its operations end in the queues and counters of `completion`.

#![deny(unsafe_code)]

mod address_vector;
mod atomic;
mod completion;
mod domain;
mod endpoint;
mod error;
mod info;
mod name;
#[allow(unsafe_code, reason = "is called by C, with C's pointers")]
mod sys;
mod wait;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// A panic has been reported as its call's error, and the other calls go on.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
