//! What must hold on every device: Soft-RoCE in the lab, and each of the stand-in's.

use std::time::Duration;

use farside_verbs::raw::{Piece, ReceiveChain, SendChain, SendFlags, WorkCompletion};
use farside_verbs::*;

use crate::link::*;
use crate::windows::*;

#[test]
#[ignore = "needs an RDMA device"]
fn messages_arrive_whole_with_their_immediates() {
    let (a, b) = linked();
    for len in [0, 1, 64, 65, 4097, 60_000] {
        b.pair.post_receive(9, b.empty(60_000)).unwrap();
        let sent = a.run(Work::send(a.filled(&pattern(len))).id(4).immediate(0x0102_0304));
        assert_eq!((sent.id(), sent.operation(), sent.byte_len()), (4, Operation::Send, len));
        let received = b.next_success();
        assert_eq!((received.id(), received.operation()), (9, Operation::Receive));
        assert_eq!(received.immediate(), Some(0x0102_0304));
        assert_eq!(received.bytes(), pattern(len));
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_chain_writes_then_reads_back_in_order() {
    let (a, b) = linked();
    let memory = b.domain.expose(9000, Access::REMOTE_READ | Access::REMOTE_WRITE).unwrap();
    let remote = memory.remote_address();
    memory.write(1, b"abc").unwrap();
    b.pair.post_receive(0, b.empty(0)).unwrap();
    a.pair
        .post_chain([
            Work::write(a.filled(&pattern(6000)), remote.offset(4)).range(10..5010).id(1),
            Work::write(a.filled(b"end"), remote.offset(8997)).immediate(5).id(2),
            Work::read(a.empty(9000), remote).id(3),
        ])
        .unwrap();

    let mut expected = [b"\0abc", &pattern(6000)[10..5010]].concat();
    expected.resize(8997, 0);
    expected.extend(b"end");
    let notice = b.next_success();
    assert_eq!(notice.operation(), Operation::RemoteWrite);
    assert_eq!((notice.immediate(), notice.byte_len()), (Some(5), 3));
    let mut seen = vec![0; 8997];
    memory.read(3, &mut seen).unwrap();
    assert_eq!(seen, expected[3..]);
    let done = [(); 3].map(|()| a.next_success());
    assert_eq!(done.each_ref().map(Completion::id), [1, 2, 3]);
    assert_eq!(done[2].bytes(), expected);
}

#[test]
#[ignore = "needs an RDMA device"]
fn atomics_give_the_old_value() {
    let (a, b) = linked();
    let memory = b.domain.expose(16, Access::REMOTE_ATOMIC).unwrap();
    let word = memory.remote_address().offset(8);
    memory.write(8, &40_u64.to_ne_bytes()).unwrap();
    assert_eq!(a.run(Work::fetch_add(a.empty(8), word, 2)).fetched(), Some(40));
    assert_eq!(a.run(Work::compare_swap(a.empty(8), word, 41, 0)).fetched(), Some(42));
    assert_eq!(a.run(Work::compare_swap(a.empty(8), word, 42, 1 << 40)).fetched(), Some(42));
    let mut bytes = [0; 8];
    memory.read(8, &mut bytes).unwrap();
    assert_eq!(u64::from_ne_bytes(bytes), 1 << 40);
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_shared_queue_serves_several_queue_pairs() {
    let context = first_device();
    let domain = context.protection_domain().unwrap();
    let shared = domain.shared_receive_queue(4).unwrap();
    for id in 0..2 {
        shared.post_receive(id, domain.buffer(16).unwrap()).unwrap();
    }
    let mut kept = Vec::new();
    for id in 0..2 {
        let completions = context.completion_queue(8).unwrap();
        let pair = domain.queue_pair(&completions).shared_receive_queue(&shared).build().unwrap();
        let refused = pair.post_receive(0, domain.buffer(1).unwrap()).unwrap_err();
        assert_error(refused, ErrorKind::InvalidInput, &["shared receive queue"]);
        let client = Side::new(&context);
        join(&client.pair, &pair);
        client.run(Work::send(client.filled(&[id as u8; 3])));
        let received = completions.wait(PATIENCE).unwrap();
        assert_eq!((received.id(), received.qp_number()), (id, pair.number()));
        assert_eq!(received.bytes(), [id as u8; 3]);
        kept.push(pair);
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_failure_names_its_cause_and_returns_every_buffer() {
    let (a, b) = linked();
    let memory = b.domain.expose(64, Access::REMOTE_READ).unwrap();
    a.pair.post_receive(3, a.empty(3)).unwrap();
    let write =
        |id: u64| Work::write(a.filled(&pattern(id as usize)), memory.remote_address()).id(id);
    a.pair.post_chain([write(1), write(2)]).unwrap();
    let mut done = [(); 3].map(|()| a.next());
    done.sort_by_key(Completion::id);
    assert_error(
        done[0].check().unwrap_err(),
        ErrorKind::WorkFailed,
        &["a write", "remote access error", "key"],
    );
    assert_eq!(
        done.each_ref().map(Completion::status),
        [Status::REMOTE_ACCESS, Status::FLUSHED, Status::FLUSHED]
    );
    assert_eq!(
        done.each_ref().map(Completion::operation),
        [Operation::Write, Operation::Write, Operation::Receive]
    );
    assert!(done.iter().all(|one| one.byte_len() == 0 && one.immediate().is_none()));
    assert_eq!(done.map(|one| one.into_buffer().len()), [1, 2, 3]);
    assert_eq!(a.pair.state().unwrap(), QueuePairState::ERROR);
    let mut seen = [1; 64];
    memory.read(0, &mut seen).unwrap();
    assert_eq!(seen, [0; 64]);
}

#[test]
#[ignore = "needs an RDMA device"]
fn mistakes_are_refused_and_leave_the_connection_usable() {
    let (a, b) = linked();
    let memory = b.domain.expose(64, Access::all()).unwrap();
    let remote = memory.remote_address();
    for (work, words) in [
        (Work::send(b.empty(8)), "another protection domain"),
        (Work::send(a.empty(8)).range(4..9), "4..9"),
        (Work::fetch_add(a.empty(7), remote, 1), "0..8"),
        (Work::fetch_add(a.empty(16), remote, 1).range(0..16), "exactly 8"),
        (Work::fetch_add(a.empty(8), remote.offset(4), 1), "aligned"),
        (Work::read(a.empty(8), remote).immediate(1), "immediate"),
    ] {
        let refused = a.pair.post_chain([Work::write(a.filled(b"x"), remote), work]).unwrap_err();
        assert_eq!(refused.buffers.len(), 2);
        assert_error(refused, ErrorKind::InvalidInput, &[words]);
    }
    assert_eq!(a.run(Work::read(a.empty(1), remote)).bytes(), [0]);

    assert_error(memory.read(60, &mut [0; 5]).unwrap_err(), ErrorKind::InvalidInput, &["64 bytes"]);
    assert_error(
        memory.write(usize::MAX, &[0]).unwrap_err(),
        ErrorKind::InvalidInput,
        &["outside"],
    );
    let again = a.pair.connect(&path(&a.pair, &b.pair), 0, b.pair.number(), 0);
    assert_error(again.unwrap_err(), ErrorKind::InvalidInput, &["connects once"]);
    let early = Side::new(a.domain.context());
    let refused = early.pair.post(Work::send(early.empty(1))).unwrap_err();
    assert_error(refused, ErrorKind::InvalidInput, &["not connected"]);
    let mixed = a.domain.queue_pair(&b.completions).build();
    assert_error(mixed.unwrap_err(), ErrorKind::InvalidInput, &["its context"]);
}

#[test]
#[ignore = "needs an RDMA device"]
fn what_does_not_exist_is_reported_beside_what_does() {
    let context = first_device();
    assert_error(
        Context::open("none0").unwrap_err(),
        ErrorKind::NotFound,
        &["none0", context.name()],
    );
    assert_error(context.port(0).unwrap_err(), ErrorKind::NotFound, &["1 to"]);
    assert_error(
        context.address(1, Some(200)).unwrap_err(),
        ErrorKind::NotFound,
        &["no GID 200", "it has 0 (fe80::"],
    );
    assert_error(
        context.pkey_index(1, 0x1234).unwrap_err(),
        ErrorKind::NotFound,
        &["0x1234", "0xffff"],
    );
    assert_eq!(context.pkey_index(1, 0x7fff).unwrap(), 0);
    let limit = context.attributes().max_cqe;
    let too_large = context.completion_queue(limit + 1).unwrap_err();
    assert_error(too_large, ErrorKind::LimitExceeded, &[&limit.to_string()]);
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_full_queue_takes_more_after_polling() {
    let context = first_device();
    let (a, b) = (Side::with(&context, |pair| pair.sends(4)), Side::new(&context));
    join(&a.pair, &b.pair);
    let memory = b.domain.expose(8, Access::REMOTE_WRITE).unwrap();
    let write = || Work::write(a.empty(8), memory.remote_address());
    for _ in 0..a.pair.capacities().sends {
        a.pair.post(write()).unwrap();
    }
    assert_error(a.pair.post(write()).unwrap_err(), ErrorKind::QueueFull, &["send queue"]);
    a.next_success();
    a.pair.post(write()).unwrap();
}

#[test]
#[ignore = "needs an RDMA device"]
fn safe_posting_cannot_overrun_a_completion_queue() {
    let context = first_device();
    let (domain, completions) =
        (context.protection_domain().unwrap(), context.completion_queue(2).unwrap());
    let pair = domain.queue_pair(&completions).build().unwrap();
    let post = || pair.post_receive(0, domain.buffer(1).unwrap());
    for _ in 0..completions.capacity() {
        post().unwrap();
    }
    assert_error(post().unwrap_err(), ErrorKind::QueueFull, &["completion queue"]);
}

#[test]
#[ignore = "needs an RDMA device"]
fn dropping_a_queue_pair_keeps_its_completions_and_flushes_the_rest() {
    let (a, b) = linked();
    for id in 0..3 {
        b.pair.post_receive(id, b.empty(8)).unwrap();
    }
    a.run(Work::send(a.filled(b"kept")));
    drop(b.pair);
    let mut done = std::iter::from_fn(|| b.completions.poll().unwrap());
    assert_eq!(done.next().unwrap().bytes(), b"kept");
    let rest: Vec<_> = done.map(|one| (one.id(), one.status())).collect();
    assert_eq!(rest, [(1, Status::FLUSHED), (2, Status::FLUSHED)]);
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_channel_wakes_only_an_armed_queue() {
    let (a, b) = linked();
    let channel = b.completions.channel().unwrap();
    let deliver = || {
        b.pair.post_receive(0, b.empty(1)).unwrap();
        a.run(Work::send(a.empty(1)));
        while b.completions.poll().unwrap().is_none() {}
    };
    deliver();
    assert_eq!(channel.next_event().unwrap(), None);
    b.completions.arm().unwrap();
    deliver();
    assert_eq!(
        std::iter::repeat_with(|| channel.next_event().unwrap()).flatten().next(),
        Some(b.completions.id())
    );
    deliver();
    assert_eq!(channel.drain().unwrap(), 0);
    let idle = b.completions.wait(Duration::from_millis(20)).unwrap_err();
    assert_error(idle, ErrorKind::TimedOut, &["20ms"]);
}

#[test]
#[ignore = "needs an RDMA device"]
fn the_inline_size_is_negotiated_downward() {
    let side = Side::with(&first_device(), |pair| pair.inline(1 << 20));
    assert!((48..1 << 20).contains(&side.pair.capacities().inline));
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_raw_chain_is_reusable_and_honours_a_chosen_address() {
    let context = first_device();
    let (a, b) = (Side::with(&context, |pair| pair.send_pieces(2)), Side::new(&context));
    join(&a.pair, &b.pair);
    let mut memory = vec![0_u8; 32];
    let start = memory.as_mut_ptr();
    let address = (1 << 40) + start.addr() as u64 % (1 << 16);
    // SAFETY: the vector is not touched until it has been deregistered.
    let target = unsafe { b.domain.register_at(start, 32, address, Access::REMOTE_WRITE) }.unwrap();
    let inline = |bytes: &'static [u8]| Piece {
        address: bytes.as_ptr() as u64,
        len: bytes.len() as u32,
        key: 0,
    };
    let mut receives = ReceiveChain::with_capacity(2);
    for id in 0..2 {
        receives
            .push(id, Piece { address: address + 16 + 8 * id, len: 8, key: target.local_key() });
    }
    // SAFETY: both pieces lie in the vector.
    unsafe { b.pair.post_receive_raw(&mut receives) }.unwrap();

    let one = |side: &Side| {
        let mut found = [WorkCompletion::default(); 1];
        while side.completions.poll_raw(&mut found).unwrap() == 0 {}
        found[0].check().unwrap();
        found[0]
    };
    let mut chain = SendChain::with_capacity(3);
    for round in 0..2 {
        chain.clear();
        for index in 0..=round {
            chain.write(
                0,
                inline(b"w"),
                target.remote_address().offset(round + index),
                SendFlags::INLINE,
            );
        }
        chain.send(0, inline(b"head"), SendFlags::INLINE);
        chain.extend_last(inline(b"tail"));
        chain.signal_last();
        chain.set_last_id(70 + round);
        // SAFETY: every piece is inline and static.
        unsafe { a.pair.post_raw(&mut chain) }.unwrap();
        assert_eq!(one(&a).id(), 70 + round);
        assert_eq!(one(&b).byte_len(), 8);
    }
    target.deregister().unwrap();
    assert_eq!(memory, [&b"www"[..], &[0; 13], b"headtailheadtail"].concat());
}

const LENDABLE: Access = Access::WINDOW_BIND.union(Access::RELAXED_ORDERING);

#[test]
#[ignore = "needs an RDMA device"]
fn a_window_lends_under_a_new_key_each_time_until_it_is_invalidated() {
    let (a, b) = linked();
    assert!(b.domain.context().attributes().has_windows());
    let mut lender = Lender::new(&b, pattern(9000), LENDABLE);
    let mut last = lender.lend(&b, 0, 1).unwrap();
    for offset in 1..5 {
        invalidate(&b, last.key).unwrap();
        let lent = lender.lend(&b, offset as u64, 5000).unwrap();
        assert_ne!(lent.key, last.key);
        assert_eq!(read(&a, lent, 5000).unwrap(), pattern(9000)[offset..][..5000]);
        last = lent;
    }
    invalidate(&b, last.key).unwrap();
    assert_eq!(read(&a, last, 1), Err(Status::REMOTE_ACCESS));
    lender.registration.deregister().unwrap();
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_window_lends_only_its_rights_and_ends_with_its_deallocation() {
    for mistake in ["a write", "deallocated"] {
        let (a, b) = linked();
        let mut lender = Lender::new(&b, pattern(100), LENDABLE | Access::LOCAL_WRITE);
        let lent = lender.lend(&b, 10, 20).unwrap();
        let mut window = Some(lender.window);
        let work = match mistake {
            "a write" => Work::write(a.empty(1), lent),
            _ => {
                window.take().unwrap().deallocate().unwrap();
                Work::read(a.empty(1), lent)
            }
        };
        a.pair.post(work).unwrap();
        assert_eq!(a.next().status(), Status::REMOTE_ACCESS, "{mistake}");
        drop(window);
        lender.registration.deregister().unwrap();
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_window_cannot_be_bound_without_the_right() {
    let (_a, b) = linked();
    Lender::new(&b, pattern(8), Access::empty()).lend(&b, 0, 8).unwrap_err();
    assert_eq!(b.pair.state().unwrap(), QueuePairState::ERROR);
}
