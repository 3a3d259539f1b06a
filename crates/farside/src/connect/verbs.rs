//! The step of a handshake that looks for RDMA routes. It blocks, so it runs on a pool's thread.
//!
//! A negotiation holds a thread at each end, and the pools are bounded. They cannot deadlock, because
//! every pair takes its threads in the same order: clients and servers have separate pools, and a
//! server asks for a thread only once its client has one. So a server's thread never waits for a
//! client that is queued.

use std::net::{Shutdown, SocketAddr};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Instant;

use socket2::SockRef;

use super::stream::Stream;
use super::waiter::{Waiter, block_on};
use crate::error::Result;
use crate::protocol::handshake::Role;
use crate::resources::Resources;
use crate::route::{self, Route, Talk, Unusable};
use crate::sys::Fd;

const LATE: &str = "no RDMA route was agreed in time (see the debug log of both sides, \
                    or raise FARSIDE_CONNECT_TIMEOUT)";

/// Both sides call this in step. When it returns routes, or a reason why there are none, no other
/// thread holds the socket any more.
pub(super) async fn negotiate(
    resources: &Arc<Resources>,
    socket: &Arc<Fd>,
    waiter: &Waiter,
    role: Role,
    [local, peer]: [SocketAddr; 2],
) -> Result<Result<Vec<Route>, Unusable>> {
    let is_client = role == Role::Client;
    let pool = if is_client {
        &resources.pools.client_routes
    } else {
        Stream { socket: socket.as_fd(), waiter }.recv().await?;
        &resources.pools.server_routes
    };
    let job = {
        let (resources, socket, waiter) = (resources.clone(), socket.clone(), waiter.blocking());
        move || {
            let mut stream = Blocking(Stream { socket: socket.as_fd(), waiter: &waiter });
            if is_client {
                // Says that the client has its thread.
                stream.send(&[])?;
            }
            let Resources { adapters, config, .. } = &*resources;
            let deadline = Instant::now() + waiter.time_left();
            route::negotiate(adapters, config, is_client, &mut stream, local, peer, deadline)
        }
    };
    let _interrupt = Interrupt(socket);
    waiter.offload(pool, LATE, job).await
}

/// Ends a negotiation that nobody waits for any more: the peer sees the socket close, and the job
/// fails at its next read or write.
struct Interrupt<'a>(&'a Arc<Fd>);

impl Drop for Interrupt<'_> {
    fn drop(&mut self) {
        if Arc::strong_count(self.0) > 1 {
            _ = SockRef::from(&**self.0).shutdown(Shutdown::Both);
        }
    }
}

struct Blocking<'a>(Stream<'a>);

impl Talk for Blocking<'_> {
    fn send(&mut self, message: &[u8]) -> Result<()> {
        block_on(self.0.send(message))
    }

    fn recv(&mut self) -> Result<Vec<u8>> {
        block_on(self.0.recv())
    }
}
