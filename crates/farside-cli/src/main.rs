//! The `farside` program.

fn main() {}
