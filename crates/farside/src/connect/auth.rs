//! Agreeing on a version, and proving the secret.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Instant;

use zerocopy::{FromZeros, IntoBytes};

use super::stream::Stream;
use super::waiter::{Waiter, block_on};
use crate::config::Config;
use crate::config::secret::Secret;
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::handshake::{Hello, Protocol, Role, check_magic, proof};
use crate::resources::Resources;
use crate::sys::random;

/// What the server answers to a wrong proof.
const NO_PROOF: [u8; 32] = [0; 32];

/// Runs the first words of a connection on any stream socket, and blocks meanwhile. Both ends learn
/// why it failed. Time that the process spends stopped moves the deadline back.
pub(crate) fn authenticate(
    socket: BorrowedFd<'_>,
    role: Role,
    config: &Config,
    deadline: Instant,
) -> Result<()> {
    let waiter = Waiter::new(None, deadline.saturating_duration_since(Instant::now()));
    block_on(prove(Stream { socket, waiter: &waiter }, role, config.secret()?)).map(drop)
}

/// The same, as the first step of a handshake.
pub(super) async fn greet(
    resources: &Arc<Resources>,
    stream: Stream<'_>,
    role: Role,
) -> Result<Protocol> {
    let secret = if resources.config.has_secret_in_file() {
        let late = "reading the secret file took too long (see whether its file system answers)";
        let own = resources.clone();
        stream.waiter.offload(&resources.pools.secret, late, move || own.config.secret()).await?
    } else {
        resources.config.secret()?
    };
    prove(stream, role, secret).await
}

async fn prove(stream: Stream<'_>, role: Role, secret: Option<Secret>) -> Result<Protocol> {
    let ours = Hello::new(secret.is_some(), random()?);
    stream.write_all(ours.as_bytes()).await?;
    let (mut theirs, mut filled) = (Hello::new_zeroed(), 0);
    while filled < size_of::<Hello>() {
        filled += stream.read(&mut theirs.as_mut_bytes()[filled..]).await?;
        check_magic(&theirs.as_bytes()[..filled])?;
    }
    let protocol = ours.agree(&theirs)?;
    let Some(secret) = secret else { return Ok(protocol) };

    let (client, server) = if role == Role::Client { (&ours, &theirs) } else { (&theirs, &ours) };
    let proof_of = |role| proof(secret.key(), role, client, server);
    let mut shown = [0; 32];
    let is_proved = if role == Role::Client {
        stream.write_all(proof_of(Role::Client).as_bytes()).await?;
        stream.read_exact(&mut shown).await?;
        proof_of(Role::Server) == shown
    } else {
        stream.read_exact(&mut shown).await?;
        let is_proved = proof_of(Role::Client) == shown;
        stream.write_all(&if is_proved { proof_of(Role::Server).into() } else { NO_PROOF }).await?;
        is_proved
    };
    let wrong = || {
        let text = format!("the peer has another secret ({})", secret.remedy());
        Error::new(ErrorKind::Authentication, text)
    };
    is_proved.then_some(protocol).ok_or_else(wrong)
}
