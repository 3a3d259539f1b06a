//! The step of a handshake that tries shared memory: the server invites, and the client comes.

use super::stream::Stream;
use crate::error::{Result, printable};
use crate::protocol::handshake::Role;
use crate::protocol::violation;
use crate::sys::random;
use crate::transport::shm::ShmLink;
use crate::transport::shm::attach::{Invitation, Listener, join};

/// Both sides call this in step. The inner error says why shared memory does not work for the pair.
pub(super) async fn attach(stream: Stream<'_>, role: Role) -> Result<Result<ShmLink, String>> {
    match role {
        Role::Server => {
            let invitation: Invitation = random()?;
            let listener = Listener::new(invitation).map_err(|error| error.to_string());
            // If there is no listener the client finds none, and says so.
            stream.send(&invitation).await?;
            let verdict = recv_verdict(stream).await?;
            let link = listener.and_then(|listener| {
                verdict?;
                listener.accept().map_err(|error| error.to_string())
            });
            send_verdict(stream, link).await
        }
        Role::Client => {
            let invitation = Invitation::try_from(stream.recv().await?);
            let invitation = invitation.map_err(|_| violation("a malformed invitation"))?;
            let link = join(invitation).map_err(|error| error.to_string());
            let link = send_verdict(stream, link).await?;
            let verdict = recv_verdict(stream).await?;
            Ok(link.and_then(|link| verdict.map(|()| link)))
        }
    }
}

async fn send_verdict<T>(
    stream: Stream<'_>,
    outcome: Result<T, String>,
) -> Result<Result<T, String>> {
    let reason = outcome.as_ref().err().map_or(&[][..], String::as_bytes);
    stream.send(reason).await.map(|()| outcome)
}

async fn recv_verdict(stream: Stream<'_>) -> Result<Result<(), String>> {
    let reason = stream.recv().await?;
    Ok(if reason.is_empty() { Ok(()) } else { Err(printable(&reason)) })
}
