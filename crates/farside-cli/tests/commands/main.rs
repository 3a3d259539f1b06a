//! The `farside` program, run as a user runs it.

mod config;
mod manual;
mod program;
mod run;
