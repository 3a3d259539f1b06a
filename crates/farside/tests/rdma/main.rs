//! The verbs transport between two workers of one process: on each kind of device that
//! `tools/stand-in` plays, and under the lab's limits.

mod lab;
mod pair;
mod stand_in;
mod workout;
