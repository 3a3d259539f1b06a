//! A handshake that makes no link: it proves the secret, and passes one message. Ranks meet that way.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Instant;

use super::auth::{authenticate, greet};
use super::stream::Stream;
use super::waiter::{Waiter, block_on};
use crate::config::Config;
use crate::error::Result;
use crate::protocol::handshake::Role;
use crate::resources::Resources;
use crate::sys::tasks::Task;

/// The caller's side, which blocks.
pub(crate) fn send(socket: BorrowedFd<'_>, config: &Config, hello: &[u8]) -> Result<()> {
    authenticate(socket, Role::Client, config, Instant::now() + config.connect_timeout)?;
    block_on(Stream { socket, waiter: &Waiter::new(None, config.connect_timeout) }.send(hello))
}

/// The listener's side, as a task.
pub(crate) async fn receive(
    resources: &Arc<Resources>,
    task: Arc<Task>,
    socket: BorrowedFd<'_>,
) -> Result<Vec<u8>> {
    let stream =
        Stream { socket, waiter: &Waiter::new(Some(task), resources.config.connect_timeout) };
    greet(resources, stream, Role::Server).await?;
    stream.recv().await
}
