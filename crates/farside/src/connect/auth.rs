//! Agreeing on a version, and proving the secret.

use std::os::fd::BorrowedFd;
use std::time::Instant;

use zerocopy::{FromZeros, IntoBytes};

use super::stream::Stream;
pub(crate) use crate::protocol::handshake::Role;
use crate::protocol::handshake::{Hello, check_magic, proof};
use crate::sys::random;
use crate::{Config, Error, ErrorKind, Result};

/// What the server answers to a wrong proof.
const NO_PROOF: [u8; 32] = [0; 32];

/// Runs the first words of a connection on any stream socket. Both ends learn why it failed.
pub(crate) fn authenticate(
    socket: BorrowedFd<'_>,
    role: Role,
    config: &Config,
    deadline: Instant,
) -> Result<()> {
    let (stream, secret) = (Stream { socket, deadline }, config.secret()?);
    let ours = Hello::new(secret.is_some(), random()?);
    stream.write_all(ours.as_bytes())?;
    let (mut theirs, mut filled) = (Hello::new_zeroed(), 0);
    while filled < size_of::<Hello>() {
        filled += stream.read(&mut theirs.as_mut_bytes()[filled..])?;
        check_magic(&theirs.as_bytes()[..filled])?;
    }
    ours.agree(&theirs)?;
    let Some(secret) = secret else { return Ok(()) };

    let (client, server) = if role == Role::Client { (&ours, &theirs) } else { (&theirs, &ours) };
    let proof_of = |role| proof(secret.key(), role, client, server);
    let mut shown = [0; 32];
    let is_proved = if role == Role::Client {
        stream.write_all(proof_of(Role::Client).as_bytes())?;
        stream.read_exact(&mut shown)?;
        proof_of(Role::Server) == shown
    } else {
        stream.read_exact(&mut shown)?;
        let is_proved = proof_of(Role::Client) == shown;
        stream.write_all(&if is_proved { proof_of(Role::Server).into() } else { NO_PROOF })?;
        is_proved
    };
    let wrong = || {
        Error::new(
            ErrorKind::Authentication,
            format!("the peer has another secret ({})", secret.remedy()),
        )
    };
    is_proved.then_some(()).ok_or_else(wrong)
}
