//! The crate through its public interface.

mod any_device;
mod connection_manager;
#[path = "../../../../tools/stand-in/control.rs"]
mod control;
mod host;
mod link;
mod stand_in;
mod stock_programs;
mod teardown;
mod windows;
