//! The crate through its public interface.

mod any_device;
mod connection_manager;
mod host;
mod link;
mod stand_in;
mod stock_programs;
mod teardown;
