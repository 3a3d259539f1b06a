//! Descriptors, memory and CPU time stay bounded.

use std::fs::File;
use std::net::SocketAddr;
use std::time::Duration;

use farside::{Access, Config, Context, ErrorKind, Result, Transport, Until};
use rustix::process::Resource;
use rustix::time::{ClockId, clock_gettime};

use crate::gauges::{Holdings, status};
use crate::on_every_transport;
use crate::routine::connect_within;
use crate::sandbox::limit;
use crate::support::{Process, Test, assert_error, assert_same, in_lab, pattern};

on_every_transport!(
    cycles_of_create_and_drop_leave_nothing,
    an_idle_waiter_uses_under_a_hundredth_of_a_core,
    a_flood_from_three_senders_stays_under_the_cap,
);

fn cycle(process: &Process, number: usize, timeout: &str) -> Result<()> {
    let mut config = Config::from_env()?;
    config.set("connect_timeout", timeout)?;
    let context = Context::with_config(config)?;
    let (client, server) = (context.worker()?, context.worker()?);
    if number % 5 == 4 {
        let listener = server.listen(SocketAddr::new(process.ip(), 0))?;
        let calling = client.start_connect(listener.local_addr(), &[]);
        listener.incoming()?.reject("not now");
        assert_error(calling.wait(), ErrorKind::Rejected, &["not now"]);
        return Ok(());
    }
    let (near, far) = connect_within(process, &client, &server)?;
    let region = context.region(4096, Access::ALL)?;
    let remote = near.unpack(&region.key())?;
    remote.put(0, &context.buf(4096)?)?;
    near.send(1, "never received")?;
    let _pending = far.start_recv(2, context.buf(64)?);
    match number % 5 {
        0 => far.abort(),
        1 => near.close()?,
        _ => remote.flush()?,
    }
    Ok(())
}

fn cycles_of_create_and_drop_leave_nothing(transport: Transport) {
    Test::on(transport).limit(Duration::from_secs(180)).run(1, |process| {
        limit(Resource::Nofile, 256);
        cycle(process, 2, "30s").unwrap();
        let (before, cycles) = (Holdings::now(), if in_lab() { 10 } else { 1000 });
        let mut sizes = Vec::new();
        for number in 0..cycles {
            cycle(process, number, "30s").unwrap();
            sizes.push(status("self", "RssAnon"));
        }
        before.await_again();
        assert!(sizes[cycles - 1] < sizes[cycles / 2] + 2048, "memory grows: {sizes:?}");

        // With one more descriptor to spare each time, every step that needs one fails in turn.
        let is_enough = |&spare: &usize| {
            let mut hogs: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
            hogs.truncate(hogs.len() - spare);
            let outcome = cycle(process, 2, if in_lab() { "2s" } else { "300ms" });
            drop(hogs);
            before.await_again();
            if spare < 12 {
                assert_error(outcome.clone(), ErrorKind::LimitExceeded, &["ulimit -n"]);
            }
            outcome.inspect_err(|error| println!("{spare} to spare: {error}")).is_ok()
        };
        assert!((0..100).find(is_enough).is_some());
    });
}

fn an_idle_waiter_uses_under_a_hundredth_of_a_core(transport: Transport) {
    const WHILE: Duration = Duration::from_secs(1);
    let used = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap();
    Test::on(transport).run(2, |process| {
        let context = process.context();
        let endpoint = crate::routine::meet(process, &context);
        crate::routine::exercise(&context, &endpoint);
        let region = context.region(8, Access::ALL).unwrap();
        let (message, word) = (endpoint.start_recv(9, vec![0u8; 8]), Until::Equal(1));
        let _word = (process.rank == 1).then(|| endpoint.start_wait_until(&region, 0, word));
        assert!(!message.done_within(WHILE / 5));
        let before = used();
        assert!(!message.done_within(WHILE));
        // An emulated CPU takes many times longer for each wake-up.
        let most = WHILE / 100 * if in_lab() { 20 } else { 5 };
        assert!(used() - before < most, "it used {:?} of {WHILE:?}", used() - before);
        process.barrier();
    });
}

fn a_flood_from_three_senders_stays_under_the_cap(transport: Transport) {
    const LEN: usize = 16 << 10;
    let count = if in_lab() { 200 } else { 1000 };
    Test::on(transport).set("unexpected_limit", "1MiB").run(4, |process| {
        let worker = process.context().worker().unwrap();
        if process.rank != 0 {
            let server = process.connect(&worker);
            server.send(0, "").unwrap();
            process.barrier();
            let start = |number| server.start_send(1, pattern(number, LEN));
            let sends: Vec<_> = (0..count).map(start).collect();
            assert!(!sends[count - 1].done_within(Duration::from_millis(300)));
            process.barrier();
            return sends.into_iter().for_each(|send| drop(send.wait().unwrap()));
        }
        let listener = process.listen(&worker);
        let senders = [(); 3].map(|()| listener.accept().unwrap());
        senders.iter().for_each(|sender| _ = sender.recv(0, &mut [0u8; 0]).unwrap());
        let resident = || status("self", "RssAnon") + status("self", "RssShmem");
        let before = resident();
        process.barrier();
        let all_wait = || worker.metrics().unwrap().endpoints.iter().all(|it| it.peer_holds_back);
        crate::support::eventually("every sender holds messages back", all_wait);
        // Besides the cap, there are the links' buffers: on verbs, up to 256 receives of 8 KiB for each.
        let most = before + 4096 + if transport == Transport::Verbs { 3 * 2048 } else { 0 };
        assert!(resident() < most, "it grew from {before} to {} KiB", resident());
        process.barrier();
        let mut buffer = vec![0u8; LEN];
        for (sender, number) in senders.iter().flat_map(|it| (0..count).map(move |n| (it, n))) {
            sender.recv(1, &mut buffer).unwrap();
            assert_same(&buffer, &pattern(number, LEN));
        }
    });
}

#[test]
#[ignore = "needs tools/stand-in"]
fn stand_in_a_region_beyond_the_devices_limit_is_refused_and_its_parts_work() {
    const LIMIT: usize = 64 << 20;
    Test::on(Transport::Verbs).set("devices", "small0").run(1, |process| {
        let context = process.context();
        let (client, server) = (context.worker().unwrap(), context.worker().unwrap());
        let (near, _far) = connect_within(process, &client, &server).unwrap();
        let region = context.region(LIMIT + 4096, Access::ALL).unwrap();
        assert_error(near.unpack(&region.key()), ErrorKind::LimitExceeded, &["small0", "64 MiB"]);
        let remote = near.unpack(&region.grant(4096.., Access::ALL).unwrap()).unwrap();
        // The local side is beyond the limit too.
        let (data, mut got) = (context.register(pattern(1, LIMIT + 4096)), vec![0u8; LIMIT]);
        let piece = farside::Piece { local: 4096, remote: 0, len: LIMIT };
        remote.put_batch(&data, &[piece], None).and_then(|()| remote.flush()).unwrap();
        region.read(4096, &mut got).unwrap();
        assert_same(&got, &data[4096..]);
        assert_error(remote.put(LIMIT, &[1u8]), ErrorKind::OutOfRange, &[]);
    });
}
