//! The ordinary work that must go on whatever happens around it.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use farside::{Access, Context, Endpoint, Key, Mode, RemoteRegion, Result, Signal, Until, Worker};

use crate::support::{Process, assert_same, pattern};

/// More than any transport sends without asking first.
pub const LONG: usize = (1 << 20) + 4096;

/// Rank 0 accepts one caller, and any other rank calls it.
pub fn meet(process: &Process, context: &Context) -> Endpoint {
    let worker = context.worker().unwrap();
    match process.rank {
        0 => process.listen(&worker).accept().unwrap(),
        _ => process.connect(&worker),
    }
}

/// The caller's end and the listener's, within one process.
pub fn connect_within<M: Mode>(
    process: &Process,
    client: &Worker<M>,
    server: &Worker<M>,
) -> Result<(Endpoint<M>, Endpoint<M>)> {
    let listener = server.listen(SocketAddr::new(process.ip(), 0))?;
    let (calling, accepting) =
        (client.start_connect(listener.local_addr(), &[]), listener.start_accept());
    while !accepting.done_within(Duration::from_millis(20)) {
        if calling.is_done() {
            return Err(calling.wait().expect_err("nobody has accepted it"));
        }
    }
    let accepted = accepting.wait()?;
    Ok((calling.wait()?, accepted))
}

pub fn receive_key(endpoint: &Endpoint) -> Result<RemoteRegion> {
    let mut key = [0u8; 256];
    let len = endpoint.recv(0, &mut key)?.len;
    endpoint.unpack(&Key::from_bytes(&key[..len])?)
}

/// Both ends call this. Each uses the other in every way, and checks every byte.
pub fn exercise(context: &Context, endpoint: &Endpoint) {
    let region = context.region(16 + LONG, Access::ALL).unwrap();
    endpoint.send(0, &region.key().to_bytes()).unwrap();
    let remote = receive_key(endpoint).unwrap();
    for (round, len) in [(1, 9), (2, LONG)] {
        let (data, mut got) = (pattern(len, len), vec![0u8; len]);
        remote.put_signal(16, &data, Signal::add(0, 1)).unwrap();
        endpoint.wait_until(&region, 0, Until::AtLeast(round)).unwrap();
        remote.flush().unwrap();
        remote.get(16, &mut got).unwrap();
        assert_same(&got, &data);
        assert_eq!(remote.fetch_add(8, 1).unwrap(), round - 1);
        let receiving = endpoint.start_recv(round, vec![0u8; len]);
        endpoint.send(round, &data).unwrap();
        assert_same(&receiving.wait().unwrap().buffer, &data);
    }
}

/// Asserts that no more than five times `bound` has passed.
#[track_caller]
pub fn assert_within(bound: Duration, start: Instant) {
    assert!(start.elapsed() < 5 * bound, "it took {:?}, not {bound:?}", start.elapsed());
}
