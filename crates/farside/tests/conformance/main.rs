//! What every transport must do alike, tested between real processes through the public API.

#[path = "../support/mod.rs"]
mod support;

mod transfers;
