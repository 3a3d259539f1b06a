//! A service that gives data back, and a client that checks it. `ping` and `doctor` use them.

use std::time::{Duration, Instant};

use farside::{Access, Context, Endpoint, ErrorKind, Key};

use crate::failure::{Failure, Result};

/// The connect data of a client.
pub const GREETING: &[u8] = b"farside ping 1";

/// Long enough to take many packets, and short enough for a small locked-memory limit.
const LEN: usize = 200_000;
const KEY: u64 = 1;
const ECHO: u64 = 2;

/// Offers a region, and then sends each message back until the client leaves.
pub fn serve(context: &Context, client: &Endpoint) -> Result {
    let region = context.region(LEN + 8, Access::READ_WRITE | Access::ATOMIC)?;
    client.send(KEY, &region.key().to_bytes())?;
    let mut message = vec![0u8; LEN];
    loop {
        match client.recv(ECHO, &mut message) {
            Ok(envelope) => client.send(ECHO, &message[..envelope.len])?,
            Err(error) if error.kind() == ErrorKind::Closed => return Ok(()),
            Err(error) => return Err(error.into()),
        }
    }
}

/// Moves random bytes by put, get and message, and adds to a word. Fails if any comes back wrong.
pub fn check(server: &Endpoint, timeout: Duration) -> Result {
    let key = server.start_recv(KEY, vec![0u8; 1024]).timeout(timeout);
    let key = key.wait().map_err(|failed| match failed.error.kind() {
        ErrorKind::TimedOut => Failure::Failed(format!(
            "{} accepted, but does not answer pings (start \"farside ping --listen\" there)",
            server.peer_addr()
        )),
        _ => failed.error.into(),
    })?;
    let remote = server.unpack(&Key::from_bytes(&key.buffer[..key.envelope.len])?)?;

    let (mut sent, mut back) = (vec![0u8; LEN], vec![0u8; LEN]);
    getrandom::fill(&mut sent).map_err(|cause| Failure::cannot("get random bytes", cause))?;
    remote.put(0, &sent)?;
    remote.flush()?;
    remote.get(0, &mut back)?;
    intact(back == sent, "a put and a get")?;

    remote.fetch_add(LEN, 41)?;
    intact(remote.fetch_add(LEN, 1)? == 41, "an atomic")?;

    sent.reverse();
    server.send(ECHO, &sent)?;
    server.recv(ECHO, &mut back)?;
    intact(back == sent, "a message")
}

/// The median time in which a short message comes back. `count` is at least 1.
pub fn round_trip(server: &Endpoint, count: u32) -> Result<Duration> {
    let mut times = Vec::new();
    for number in 0..u64::from(count) {
        let (start, mut back) = (Instant::now(), [u64::MAX]);
        server.send(ECHO, &[number])?;
        server.recv(ECHO, &mut back)?;
        times.push(start.elapsed());
        intact(back == [number], "a message")?;
    }
    times.sort();
    Ok(times[times.len() / 2])
}

fn intact(is_intact: bool, what: &str) -> Result {
    let changed = || format!("{what} changed the data (check the hosts' memory and the adapters)");
    is_intact.then_some(()).ok_or_else(|| Failure::Failed(changed()))
}
