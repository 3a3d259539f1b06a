//! The `farside` program, run as a user runs it.

mod config;
mod devices;
mod manual;
mod program;
mod run;
