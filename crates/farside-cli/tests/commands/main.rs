//! The `farside` program, run as a user runs it.

mod bench;
mod check;
mod config;
mod devices;
mod doctor;
mod manual;
mod ping;
mod program;
mod release;
mod run;
mod two_hosts;
