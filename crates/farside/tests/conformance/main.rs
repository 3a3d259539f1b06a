//! What every transport must do alike, tested between real processes through the public API.
//!
//! The `verbs` tests are ignored, and run in the lab: `tools/lab-test -p farside --test conformance`.

#[path = "../support/mod.rs"]
mod support;

mod active_messages;
mod atomics;
mod backlog;
mod buffers;
mod calls;
mod cases;
mod claims;
mod closing;
mod completions;
mod connections;
mod costs;
mod credits;
mod error_values;
mod event_loops;
mod examples;
mod keys;
mod lanes;
mod leaving;
mod lists;
mod malformed;
mod messages;
mod metrics;
mod mistakes;
mod ordering;
mod pools;
mod read_only;
mod requests;
mod tokio_tasks;
mod transfers;
mod waits;
