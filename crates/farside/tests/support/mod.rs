//! Runs a test between real processes, on one host or across the lab's two.
//!
//! ```ignore
//! on_every_transport!(a_message_arrives);
//!
//! fn a_message_arrives(transport: Transport) {
//!     Test::on(transport).pair(
//!         |server| assert_eq!(server.endpoint.recv(7, &mut [0u8; 8]).unwrap().len, 5),
//!         |client| client.endpoint.send(7, "hello").unwrap(),
//!     );
//! }
//! ```
//!
//! The test's own thread only supervises. Each rank is a fresh copy of the test binary, which runs
//! the test again as far as the same call, plays its part there, and exits.

#![allow(dead_code, unused_imports, reason = "each test binary uses a part")]

mod checks;
mod place;
mod process;
mod side;
mod supervisor;

pub use checks::{PATIENCE, assert_error, assert_same, eventually, pattern};
pub use place::{in_lab, on_two_hosts};
pub use process::{Peer, Process};
pub use side::Side;
pub use supervisor::Test;

/// Makes the tests `NAME::shm`, `NAME::tcp` and `NAME::verbs` of each `fn NAME(Transport)`.
#[macro_export]
macro_rules! on_every_transport {
    ($($name:ident),+ $(,)?) => {$(
        mod $name {
            #[test]
            fn shm() {
                super::$name(farside::Transport::Shm);
            }

            #[test]
            fn tcp() {
                super::$name(farside::Transport::Tcp);
            }

            #[test]
            #[ignore = "needs an RDMA device: run it with tools/lab-test"]
            fn verbs() {
                super::$name(farside::Transport::Verbs);
            }
        }
    )+};
}
