//! What long transfers cost and expose, by the stand-in's counts. Each test has a process to itself.

use std::alloc::{GlobalAlloc, Layout, System};

use farside::{Access, Allocator, Foreign, List, Op, Owned, Signal, Sink};

use crate::control::{self, total};
use crate::log::Warnings;
use crate::pair::*;

const MIB: usize = 1 << 20;
const LEN: usize = 16 * MIB;

/// farside's allocator in a process that asks for it, and the system's in all others.
struct Either;

#[global_allocator]
static ALLOCATOR: Either = Either;

fn allocator() -> &'static dyn GlobalAlloc {
    static TRACKING: Allocator = Allocator::new(System);
    // SAFETY: the name is a C string, and no test changes its own environment.
    let is_asked_for = unsafe { !libc::getenv(c"FARSIDE_TEST_ALLOCATOR".as_ptr()).is_null() };
    if is_asked_for { &TRACKING } else { &System }
}

// SAFETY: all calls of a process go to the same allocator.
unsafe impl GlobalAlloc for Either {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        unsafe { allocator().alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { allocator().dealloc(start, layout) }
    }

    unsafe fn realloc(&self, start: *mut u8, layout: Layout, len: usize) -> *mut u8 {
        // SAFETY: the caller's promise.
        unsafe { allocator().realloc(start, layout, len) }
    }
}

/// Two sides whose queue pairs have been made.
fn warm_pair(device: &str) -> (Side, Side) {
    let (client, server) = pair(&[("devices", device)]);
    client.peer.send(0, "").and_then(|()| server.peer.recv(0, &mut [0u8; 0])).unwrap();
    (client, server)
}

/// What `work` adds to some counts.
fn added<const N: usize>(names: [&str; N], work: impl FnOnce()) -> [usize; N] {
    let before = names.map(total);
    work();
    std::array::from_fn(|index| (total(names[index]) - before[index]) as usize)
}

#[track_caller]
fn assert_uncopied(work: impl FnOnce()) {
    let [requests, sent, read, written] =
        added(["requests", "sent_bytes", "read_bytes", "written_bytes"], work);
    println!("{requests} requests, and {sent} bytes in sends");
    assert!(requests < 100 && sent < LEN / 100, "{requests} requests sent {sent} bytes");
    assert!((LEN..LEN + 100).contains(&(read + written)), "{read} bytes read, {written} written");
}

fn foreign(mut bytes: Vec<u8>) -> Foreign {
    let (start, len) = (bytes.as_mut_ptr(), bytes.len());
    // SAFETY: the vector is the owner, and nothing else can reach its elements.
    unsafe { Foreign::new(start, len, bytes) }
}

/// Sends, puts and gets the pattern from one kind of buffer into another.
fn move_all(client: &Side, server: &Side, source: impl Owned, sink: impl Owned + Sink) {
    let (region, remote) = share(client, server, LEN);
    let check = |sink: &dyn Fn(&farside::Region)| {
        let copy = server.context.region(LEN, Access::NONE).unwrap();
        sink(&copy);
        assert!(contents(&copy, LEN) == pattern(LEN, 1));
    };
    let (mut source, mut sink) = (Some(source), Some(sink));
    assert_uncopied(|| {
        let receive = server.peer.start_recv(1, sink.take().unwrap());
        source = client.peer.start_send(1, source.take().unwrap()).wait().ok();
        sink = receive.wait().ok().map(|received| received.buffer);
    });
    let (source, mut sink) = (source.unwrap(), sink.unwrap());
    check(&|copy| copy.write(0, &sink).unwrap());
    region.read(0, &mut sink).unwrap();
    assert_uncopied(|| remote.put(0, &source).and_then(|()| remote.flush()).unwrap());
    assert_uncopied(|| remote.get(0, &mut sink).unwrap());
    check(&|copy| copy.write(0, &sink).unwrap());
}

#[test]
#[ignore = "needs tools/stand-in"]
fn stand_in_long_transfers_of_every_kind_of_buffer_are_not_copied() {
    if rerun_with("") {
        return;
    }
    for device in ["roce0", "no_windows0"] {
        let (client, server) = warm_pair(device);
        let (context, data, zeros) = (&client.context, || pattern(LEN, 1), || vec![0u8; LEN]);
        let region = |bytes: Vec<u8>, skipped| {
            let region = context.region(skipped + LEN, Access::NONE).unwrap();
            region.write(skipped, &bytes).and_then(|()| region.range(skipped..)).unwrap()
        };
        move_all(&client, &server, data(), zeros());
        move_all(&client, &server, context.register(data()), context.register(zeros()));
        move_all(&client, &server, region(data(), 0), region(zeros(), 12_345));
        move_all(&client, &server, foreign(data()), foreign(zeros()));
        // No registration outlives its memory.
        eventually(|| total("registered_bytes") < 2 * MIB as u64);
    }
}

#[test]
#[ignore = "needs tools/stand-in"]
fn stand_in_long_lists_are_not_copied_however_they_are_cut() {
    if rerun_with("") {
        return;
    }
    let ((client, server), data) = (warm_pair("roce0"), pattern(LEN, 1));
    let (sources, mut sinks) = (Vec::from_iter(data.chunks(5 * MIB + 3)), vec![0u8; LEN]);
    let list = List(Vec::from_iter(sinks.chunks(3 * MIB - 1).map(<[u8]>::to_vec)));
    assert_uncopied(|| {
        let receive = server.peer.start_recv_vectored(1, list);
        client.peer.send_vectored(1, &sources).unwrap();
        sinks = receive.wait().unwrap().buffer.0.concat();
    });
    assert!(sinks == data);
}

#[test]
#[ignore = "needs tools/stand-in"]
fn stand_in_an_allreduce_sends_none_of_its_data_through_buffers() {
    if rerun_with("") {
        return;
    }
    let [sent, read] = added(["sent_bytes", "read_bytes"], || {
        as_two_ranks(&[("devices", "roce0")], |team| {
            let mut data = vec![team.rank() as u32 + 1; LEN / 4];
            team.allreduce(&mut data, Op::Sum).unwrap();
            assert!(data.iter().all(|&sum| sum == 3));
        });
    });
    assert!(sent < LEN / 100 && read == 2 * LEN, "{sent} bytes sent, and {read} read");
}

#[test]
#[ignore = "needs tools/stand-in"]
fn stand_in_a_peer_can_read_a_message_alone_and_only_until_it_has_it() {
    if rerun_with("") {
        return;
    }
    for device in ["roce0", "no_windows0"] {
        let (client, server) = warm_pair(device);
        let rights = || (total("readable_bytes"), total("writable_bytes"));
        let (before, len) = (rights(), 100_000);
        for is_cancelled in [false, false, true] {
            // It is cut from a block of 2 MiB.
            let send = client.peer.start_send(1, client.context.buf(len).unwrap());
            eventually(|| server.peer.probe(1).unwrap().is_some());
            assert!(rights().0 <= before.0 + len as u64);
            match is_cancelled {
                true => send.cancel(),
                false => _ = server.peer.recv(1, &mut server.context.buf(len).unwrap()).unwrap(),
            }
            assert_eq!(send.wait().is_err(), is_cancelled);
            assert_eq!(rights(), before);
        }
    }
}

#[test]
#[ignore = "needs tools/stand-in"]
fn stand_in_the_allocator_keeps_a_vector_registered_while_it_lives() {
    if rerun_with("FARSIDE_TEST_ALLOCATOR=1") {
        return;
    }
    let (client, server) = warm_pair("roce0");
    let (mut data, mut buffer) = (pattern(LEN, 1), vec![0u8; LEN]);
    let transfer = |data: &mut Vec<u8>, buffer: &mut Vec<u8>| {
        let send = client.peer.start_send(1, std::mem::take(data));
        server.peer.recv(1, buffer).unwrap();
        *data = send.wait().unwrap();
        assert!(data == buffer);
    };
    transfer(&mut data, &mut buffer);
    data.reverse();
    assert_uncopied(|| transfer(&mut data, &mut buffer));
    // The link may still register buffers of its own, while it grows.
    assert!((0..8).any(|_| added(["registrations"], || transfer(&mut data, &mut buffer)) == [0]));

    let kept = total("registered_bytes");
    data.reserve(LEN);
    assert_eq!(
        total("registered_bytes"),
        kept - LEN as u64,
        "a vector that has moved is registered"
    );
    data.fill(9);
    transfer(&mut data, &mut buffer);
    drop((data, buffer));
    assert!(total("registered_bytes") < 2 * MIB as u64);
}

#[test]
#[ignore = "needs tools/stand-in"]
fn stand_in_a_region_that_peers_use_is_not_registered_again_as_a_buffer() {
    if rerun_with("") {
        return;
    }
    let (client, server) = warm_pair("roce0");
    let ((mut own, _granted), (other, remote)) =
        (share(&server, &client, LEN), share(&client, &server, LEN));
    own.write(0, &pattern(LEN, 1)).unwrap();
    let copy = || remote.put(0, &own).and_then(|()| remote.flush()).unwrap();
    assert_eq!(added(["registered_bytes"], copy), [0]);
    other.write(0, &[9u8]).unwrap();
    assert_eq!(added(["registered_bytes"], || remote.get(0, &mut own).unwrap()), [0]);

    // Its registration may end under a transfer.
    let put = client.worker.gather(|| (remote.start_put(0, own.clone()), own.revoke(&own.key())).0);
    put.wait().map(drop).map_err(Into::into).and_then(|()| remote.flush()).unwrap();
    assert!(contents(&other, LEN) == contents(&own, LEN) && own.load(0).unwrap() as u8 == 9);
}

#[test]
#[ignore = "needs tools/stand-in"]
fn stand_in_memory_that_an_adapter_will_not_let_go_of_is_leaked_with_a_warning() {
    if rerun_with("") {
        return;
    }
    let (warnings, (client, server)) = (Warnings::collect(), warm_pair("roce0"));
    let (region, remote) = share(&client, &server, MIB);
    let owner = std::sync::Arc::new(vec![0u8; MIB]);
    // SAFETY: the clone keeps the bytes, which nothing writes.
    let memory = unsafe { Foreign::new(owner.as_ptr().cast_mut(), MIB, owner.clone()) };
    remote.put(0, &memory).unwrap();
    control::fail_deregistration(2);
    drop(memory);
    assert_eq!(std::sync::Arc::strong_count(&owner), 2, "the memory was given back");

    let start = region.as_ptr().unwrap();
    assert_has(region.revoke(&region.key()).unwrap_err(), &["adapter may still honour it"]);
    drop((region, remote, client, server));
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let covers = |line: &str| {
        let (from, to) = line.split(' ').next().unwrap().split_once('-').unwrap();
        let [from, to] = [from, to].map(|hex| usize::from_str_radix(hex, 16).unwrap());
        (from..to).contains(&start.addr().get())
    };
    assert!(maps.lines().any(covers), "the region was unmapped");
    assert_eq!(warnings.count(&["cannot deregister", "stay locked"]), 2);
}

#[test]
#[ignore = "needs tools/stand-in"]
fn stand_in_a_round_trip_does_not_wait_for_another_peers_registration() {
    let (client, server) = pair(&[("devices", "slow0")]);
    let listener = server.worker.listen("127.0.0.1:0").unwrap();
    let calling = client.worker.start_connect(listener.local_addr(), &[]);
    let (accepted, other) = (listener.accept().unwrap(), calling.wait().unwrap());
    let region = server.context.region(64 * MIB, Access::WRITE).unwrap();
    let unpacking = client.peer.start_unpack(&region.key());
    // The unpack request is ahead of this message, so the registration has begun once that arrives.
    client.peer.send(1, "").and_then(|()| server.peer.recv(1, &mut [0u8; 0])).unwrap();
    for (from, to) in [(&other, &accepted), (&accepted, &other)] {
        from.send(1, "").and_then(|()| to.recv(1, &mut [0u8; 0])).unwrap();
    }
    assert!(!unpacking.is_done());
    unpacking.wait().unwrap();
}

#[test]
#[ignore = "needs tools/stand-in"]
fn stand_in_32_streaming_peers_never_find_the_receiver_not_ready() {
    const COUNT: usize = 200;
    if rerun_with("") {
        return;
    }
    for device in ["roce0", "no_srq0", "small0"] {
        let (client, server) = pair(&[("devices", device)]);
        let listener = server.worker.listen("127.0.0.1:0").unwrap();
        let open = |_| {
            let connecting = client.worker.start_connect(listener.local_addr(), &[]);
            (listener.accept().unwrap(), connecting.wait().unwrap())
        };
        let links = Vec::from_iter((0..32).map(open));
        let len = |number: usize| [8, 3000, 20_000][number % 3];
        let send = |number| {
            links.iter().map(move |(_, to)| to.start_send(1, pattern(len(number), number)))
        };
        let sends = Vec::from_iter((0..COUNT).flat_map(send));
        for (number, (from, _)) in
            (0..COUNT).flat_map(|it| links.iter().map(move |link| (it, link)))
        {
            let mut message = vec![0; len(number)];
            from.recv(1, &mut message).unwrap();
            assert!(message == pattern(len(number), number));
        }
        sends.into_iter().for_each(|send| drop(send.wait().unwrap()));
        assert_eq!(control::count(device, "receiver_not_ready"), 0);
    }
}

#[test]
#[ignore = "needs tools/stand-in"]
fn stand_in_8_kib_go_in_one_send_and_inline_data_is_as_long_as_the_adapter_allows() {
    let (client, server) = warm_pair("roce0");
    let (_region, remote) = share(&client, &server, 1000);
    let cost = |work: &dyn Fn()| {
        // The first tries borrow room, and any may meet a heartbeat.
        let attempt = |_| {
            let before = client.peer.counters();
            work();
            let after = client.peer.counters();
            (after.work_requests - before.work_requests, after.inlined - before.inlined)
        };
        (0..10).map(attempt).min().unwrap()
    };
    let send = |len| {
        client.peer.send(1, &vec![1u8; len]).unwrap();
        server.peer.recv(1, &mut vec![0u8; len]).unwrap();
    };
    assert_eq!(
        [220, 221].map(|len| cost(&|| remote.put(0, &vec![1u8; len]).unwrap())),
        [(1, 1), (1, 0)]
    );
    assert_eq!([220 - 32, 8192].map(|len| cost(&|| send(len))), [(1, 1), (1, 0)]);
}

/// On this device a write overtakes an earlier one, if the target's registration allows that.
#[test]
#[ignore = "needs tools/stand-in"]
fn stand_in_a_fence_orders_writes_under_relaxed_ordering() {
    let (client, server) = warm_pair("late0");
    let (region, remote) = share(&client, &server, 16);
    let last_of_two = |round: u64, has_fence: bool| {
        client.worker.gather(|| {
            remote.put(0, &[0u64]).unwrap();
            assert!(!has_fence || remote.fence().is_ok());
            remote.put_signal(0, &[round], Signal::set(8, round)).unwrap();
        });
        remote.flush().and_then(|()| region.load(0)).unwrap()
    };
    assert!((1..100).any(|round| last_of_two(round, false) == 0), "no write was overtaken");
    assert!((1..100).all(|round| last_of_two(round, true) == round));
}
