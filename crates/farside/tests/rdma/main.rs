//! The verbs transport between two workers of one process: on each kind of device that
//! `tools/stand-in` plays, and under the lab's limits.

mod choice;
#[path = "../../../../tools/stand-in/control.rs"]
mod control;
mod failover;
mod lab;
mod log;
mod pages;
mod pair;
mod receives;
mod stand_in;
mod striping;
mod workout;
mod zero_copy;
