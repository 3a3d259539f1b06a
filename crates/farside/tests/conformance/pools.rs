//! Pools of registered buffers.

use farside::ErrorKind::LimitExceeded;
use farside::Transport;

use crate::cases::{KIB, LONG, MIB};
use crate::on_every_transport;
use crate::support::{Test, assert_error, assert_same, eventually, pattern};

on_every_transport!(
    a_buffer_in_flight_is_not_given_out_again,
    a_reused_buffer_or_address_sends_its_new_bytes,
);

#[test]
fn buffers_are_apart_and_are_reused() {
    Test::on(Transport::Shm).run(1, |process| {
        let context = process.context();
        let lens = [0, 1, 63, 64, 65, 4 * KIB, 64 * KIB + 1, 2 * MIB, 2 * MIB + 1].repeat(3);
        let fill = |(seed, &len)| {
            let mut buf = context.buf(len).unwrap();
            buf.copy_from_slice(&pattern(seed, len));
            buf
        };
        let mut bufs: Vec<_> = lens.iter().enumerate().map(fill).collect();
        bufs.iter()
            .enumerate()
            .for_each(|(seed, buf)| assert_same(buf, &pattern(seed, lens[seed])));

        let mut buf = bufs.swap_remove(5);
        let address = buf.as_ptr().addr();
        buf.truncate(10);
        assert_eq!(buf.len(), 10);
        std::thread::spawn(move || drop(buf)).join().unwrap();
        assert_eq!(context.buf(4 * KIB - 1).unwrap().as_ptr().addr(), address);
    });
}

#[test]
fn a_pool_grows_to_its_cap_and_serves_other_sizes_once_idle() {
    Test::on(Transport::Shm).set("pool_limit", "4M").run(1, |process| {
        let context = process.context();
        for len in [4 * KIB, MIB, 64, 4 * MIB] {
            let all: Vec<_> = std::iter::from_fn(|| context.buf(len).ok()).take(MIB).collect();
            assert_eq!(all.len(), 4 * MIB / len);
            assert_error(context.buf(len), LimitExceeded, &["4194304", "FARSIDE_POOL_LIMIT"]);
        }
        assert_error(context.buf(usize::MAX), LimitExceeded, &[]);
    });
}

/// The flags of the mapping that holds `address`.
fn mapping_flags(address: usize) -> String {
    let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
    let holds = |line: &&str| {
        let bounds = line.split([' ', '-']).take(2).map(|n| usize::from_str_radix(n, 16).ok());
        matches!(bounds.collect::<Vec<_>>()[..], [Some(a), Some(b)] if (a..b).contains(&address))
    };
    let mut lines = maps.lines().skip_while(|line| !holds(line));
    lines.find(|line| line.starts_with("VmFlags")).unwrap().into()
}

#[test]
fn a_large_buffer_asks_for_huge_pages_where_there_are_any() {
    Test::on(Transport::Shm).run(1, |process| {
        let buf = process.context().buf(4 * MIB).unwrap();
        let flags = mapping_flags(buf.as_ptr().addr());
        let has_any = std::path::Path::new("/sys/kernel/mm/transparent_hugepage").exists();
        assert_eq!(flags.contains(" hg") || flags.contains(" ht"), has_any, "{flags}");
        assert_eq!(buf.as_ptr().addr() % (2 * MIB), 0);
    });
}

fn a_buffer_in_flight_is_not_given_out_again(transport: Transport) {
    Test::on(transport).set("pool_limit", "2M").pair(
        |receiver| {
            receiver.sync();
            let received = receiver.endpoint.start_recv(1, vec![0u8; LONG]).wait().unwrap();
            assert_same(&received.buffer, &pattern(1, LONG));
        },
        |sender| {
            let mut only = sender.context.buf(LONG).unwrap();
            only.copy_from_slice(&pattern(1, LONG));
            drop(sender.endpoint.start_send(1, only));
            assert_error(sender.context.buf(LONG), LimitExceeded, &[]);
            sender.sync();
            eventually("the buffer is back", || sender.context.buf(LONG).is_ok());
        },
    );
}

/// A cache of registrations that went by address would send the pages of an earlier round.
fn a_reused_buffer_or_address_sends_its_new_bytes(transport: Transport) {
    const LEN: usize = 300 * KIB;
    Test::on(transport).pair(
        |owner| drop(owner.offer(LEN)),
        |user| {
            let (remote, mut kept) = (user.unpack(), user.context.register(vec![0; LEN]));
            let mut check = |seed| {
                remote.flush().unwrap();
                remote.get(0, &mut kept).unwrap();
                assert_same(&kept, &pattern(seed, LEN));
            };
            // SAFETY: this only has the allocator map and unmap each long vector.
            unsafe { libc::mallopt(libc::M_MMAP_THRESHOLD, 64 << 10) };
            for round in 0..4 {
                remote.put(0, &pattern(round, LEN)).unwrap();
                check(round);
                remote.put(0, &user.context.register(pattern(round + 10, LEN))).unwrap();
                check(round + 10);
            }
        },
    );
}
