//! Two contexts, connected.

use std::sync::{Barrier, Mutex};
use std::time::{Duration, Instant};

use farside::{Access, Config, Context, Endpoint, Region, RemoteRegion, Result, Team, Worker};

pub struct Side {
    pub context: Context,
    pub worker: Worker,
    pub peer: Endpoint,
}

/// A context that may use only verbs, unless the settings say otherwise.
pub fn context(settings: &[(&str, &str)]) -> Context {
    let mut config = Config::default();
    for (name, value) in
        [("transports", "verbs"), ("secret", "a test's secret")].iter().chain(settings)
    {
        config.set(name, value).unwrap();
    }
    Context::with_config(config).unwrap()
}

pub fn connect(client: &Context, server: &Context) -> Result<(Side, Side)> {
    let workers = (client.worker()?, server.worker()?);
    let listener = workers.1.listen("127.0.0.1:0")?;
    let connecting = workers.0.start_connect(listener.local_addr(), &[]);
    let accepting = listener.start_accept();
    while !accepting.done_within(Duration::from_millis(20)) {
        if connecting.is_done() {
            return Err(connecting.wait().unwrap_err());
        }
    }
    let server = Side { peer: accepting.wait()?, worker: workers.1, context: server.clone() };
    Ok((Side { peer: connecting.wait()?, worker: workers.0, context: client.clone() }, server))
}

pub fn pair(settings: &[(&str, &str)]) -> (Side, Side) {
    connect(&context(settings), &context(settings)).unwrap()
}

/// A region of the server's with every right, and the client's handle to it.
pub fn share(client: &Side, server: &Side, len: usize) -> (Region, RemoteRegion) {
    let region = server.context.region(len, Access::READ_WRITE | Access::ATOMIC).unwrap();
    let remote = client.peer.unpack(&region.key()).unwrap();
    (region, remote)
}

/// Bytes that differ with `seed`, and that no shift by a power of two maps onto themselves.
pub fn pattern(len: usize, seed: usize) -> Vec<u8> {
    (0..len).map(|index| ((index + seed) % 251) as u8 + 1).collect()
}

pub fn contents(region: &Region, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    region.read(0, &mut bytes).unwrap();
    bytes
}

#[track_caller]
pub fn assert_has(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    assert!(parts.iter().all(|part| text.contains(part)), "not all of {parts:?} are in: {text}");
}

pub fn is_rerun() -> bool {
    std::env::var_os("FARSIDE_TEST_RERUN").is_some()
}

/// Runs the calling test again in a process of its own, after these variables and commands, and
/// returns true. In that process it returns false.
pub fn rerun_with(prefix: &str) -> bool {
    if !is_rerun() {
        let (program, test) = (std::env::current_exe().unwrap(), std::thread::current());
        let command = format!("{prefix} {program:?} --ignored --exact {}", test.name().unwrap());
        assert_has(crate::lab::shell(&format!("FARSIDE_TEST_RERUN=1 {command}")), &["1 passed"]);
    }
    !is_rerun()
}

/// The two ranks of a team, each on a thread of its own. Returns what they return.
pub fn as_two_ranks<T: Send>(settings: &[(&str, &str)], part: impl Fn(Team) -> T + Sync) -> [T; 2] {
    let (all, barrier) = (Mutex::new(vec![Vec::new(); 2]), Barrier::new(2));
    let rank = |rank: usize| {
        let exchange = |own: &[u8]| {
            all.lock().unwrap()[rank] = own.to_vec();
            barrier.wait();
            let all = all.lock().unwrap().clone();
            barrier.wait();
            Ok(all)
        };
        part(Team::from_exchange(&context(settings), rank, 2, exchange).unwrap())
    };
    std::thread::scope(|scope| {
        [0, 1].map(|it| scope.spawn(move || rank(it))).map(|it| it.join().unwrap())
    })
}

/// Waits until `holds`.
#[track_caller]
pub fn eventually(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(30), "waited in vain");
        std::thread::sleep(Duration::from_millis(1));
    }
}
