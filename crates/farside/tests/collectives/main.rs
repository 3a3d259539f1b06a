//! Teams and collectives, tested with real processes. `.ci/steps/40-collectives` runs the ignored tests.

#![allow(clippy::redundant_closure, reason = "a job finds its test by the name of a closure")]

mod background;
mod disagreements;
mod failures;
mod hosts;
mod job;
mod joining;
mod lab;
mod launchers;
mod leaving;
mod mixed_forms;
mod namespaces;
mod numbers;
mod open_mpi;
mod reference;
mod results;
#[path = "../support/seccomp.rs"]
mod seccomp;
mod shrinking;
mod solvers;
mod starting;
mod stencil;
mod two_cables;
mod varying;
