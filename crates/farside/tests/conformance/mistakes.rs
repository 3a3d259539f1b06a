//! A mistake gives an error that names it, changes no byte, and leaves the endpoint usable.

use farside::ErrorKind::{AccessDenied, InvalidInput, Misaligned, OutOfRange};
use farside::{Access, Atomic, Piece, RemoteRegion, Signal, Transport, Until};

use crate::cases::{contents, mapped_and_served};
use crate::on_every_transport;
use crate::support::{Test, assert_error, assert_same, pattern};

on_every_transport!(an_offset_out_of_range, a_misaligned_word, a_missing_right);

/// Lets `blunder` loose on a grant of bytes `start..start + 100`, in each kind of region.
fn nothing_changes(transport: Transport, grants: &[(usize, Access)], blunder: fn(&RemoteRegion)) {
    Test::on(transport).pair(
        |owner| {
            for region in mapped_and_served(&owner.context, 200) {
                for &(start, access) in grants {
                    owner.tell_key(&region.grant(start..start + 100, access).unwrap());
                    owner.endpoint.recv(0, &mut [0u8; 0]).unwrap();
                    assert_same(&contents(&region), &[0; 200]);
                }
            }
        },
        |user| {
            for &(_, access) in grants.iter().chain(grants) {
                let remote = user.unpack();
                assert_eq!((remote.len(), remote.access()), (100, access));
                blunder(&remote);
                remote.flush().unwrap();
                user.endpoint.send(0, "").unwrap();
            }
        },
    );
}

fn an_offset_out_of_range(transport: Transport) {
    nothing_changes(transport, &[(16, Access::ALL)], |remote| {
        for offset in [96, 104, usize::MAX - 7] {
            let words = [&*offset.to_string(), "100 bytes"];
            assert_error(remote.put(offset, &[1u64]), OutOfRange, &words);
            assert_error(remote.get(offset, &mut [1u64]), OutOfRange, &words);
            assert_error(remote.fetch_add(offset, 1), OutOfRange, &words);
            assert_error(remote.start_atomic(offset, Atomic::Add(1u64)).wait(), OutOfRange, &words);
            assert_error(remote.put_signal(0, "data", Signal::set(offset, 1)), OutOfRange, &words);
            assert_error(remote.put_signal(offset, &[1u64], Signal::set(0, 1)), OutOfRange, &words);
        }
        assert_error(remote.put(101, ""), OutOfRange, &["101"]);

        let failed = remote.start_put(1, pattern(1, 100)).wait().unwrap_err();
        assert_eq!((failed.error.kind(), &failed.buffer), (OutOfRange, &pattern(1, 100)));
        let failed = remote.start_get(1, failed.buffer).wait().unwrap_err();
        assert_eq!((failed.error.kind(), &failed.buffer), (OutOfRange, &pattern(1, 100)));

        let (good, mut buffer) = (Piece { local: 0, remote: 0, len: 8 }, [1u8; 16]);
        let bad = [(Piece { remote: 93, ..good }, "region"), (Piece { local: 9, ..good }, "local")];
        for (bad, side) in bad {
            assert_error(remote.put_batch(&buffer, &[good, bad], None), OutOfRange, &[side]);
            assert_error(remote.get_batch(&mut buffer, &[good, bad]), OutOfRange, &[side]);
            assert_eq!(buffer, [1; 16]);
        }
    });
}

/// What counts is the word's place in memory, not its offset in the grant.
fn a_misaligned_word(transport: Transport) {
    nothing_changes(transport, &[(3, Access::ALL)], |remote| {
        for offset in [0, 1, 4] {
            assert_error(remote.fetch_add(offset, 1), Misaligned, &["8-byte", "offset is 5"]);
            assert_error(remote.put_signal(20, "data", Signal::add(offset, 1)), Misaligned, &[]);
        }
        assert_error(remote.atomic(0, Atomic::Or(1u32)), Misaligned, &["4-byte", "offset is 1"]);
        assert_error(remote.start_fetch(3, Atomic::Swap(1u32)).wait(), Misaligned, &[]);
        assert_eq!(remote.fetch(1, Atomic::Add(0u32)).unwrap(), 0);
        assert_eq!(remote.fetch_add(5, 0).unwrap(), 0);
    });
}

fn a_missing_right(transport: Transport) {
    let rights = [Access::NONE, Access::READ, Access::WRITE, Access::ATOMIC, Access::READ_WRITE];
    nothing_changes(transport, &rights.map(|access| (0, access)), |remote| {
        let has = |right| remote.access().contains(right);
        match has(Access::WRITE) {
            true => remote.put_signal(0, &[0u8], Signal::set(8, 0)).unwrap(),
            false => {
                assert_error(remote.put(0, "data"), AccessDenied, &["WRITE"]);
                assert_error(remote.put_signal(0, "", Signal::add(8, 1)), AccessDenied, &["WRITE"]);
            }
        }
        match has(Access::READ) {
            true => remote.get(0, &mut [0u8]).unwrap(),
            false => assert_error(remote.get(0, &mut [0u8]), AccessDenied, &["READ"]),
        }
        match has(Access::ATOMIC) {
            true => assert_eq!(remote.fetch_add(0, 0).unwrap(), 0),
            false => assert_error(remote.fetch_add(0, 1), AccessDenied, &["ATOMIC"]),
        }
    });
}

#[test]
fn an_owner_is_checked_as_well() {
    Test::on(Transport::Shm).run(1, |process| {
        let context = process.context();
        let (region, worker) =
            (context.region(20, Access::READ).unwrap(), context.worker().unwrap());
        assert_error(region.write(13, &[1u64]), OutOfRange, &["13", "20 bytes"]);
        assert_error(region.read(usize::MAX, &mut [1u64]), OutOfRange, &[]);
        assert_error(region.load(16), OutOfRange, &[]);
        assert_error(region.fetch(4, Atomic::Add(1u64)), Misaligned, &[]);
        assert_error(region.range(..=20), OutOfRange, &[]);
        assert_error(region.grant(21.., Access::READ), OutOfRange, &[]);
        assert_error(region.grant(.., Access::WRITE), AccessDenied, &["WRITE"]);
        assert_error(worker.wait_until(&region, 1, Until::Equal(0)), Misaligned, &[]);
        assert_error(worker.start_wait_until(&region, 16, Until::Equal(0)).wait(), OutOfRange, &[]);
        assert_same(&contents(&region), &[0; 20]);

        let elsewhere = context.region_builder(Access::READ).devices(["absent0"]).build(8);
        assert_error(elsewhere, InvalidInput, &["absent0"]);
        assert_error(
            context.region(usize::MAX, Access::READ),
            farside::ErrorKind::LimitExceeded,
            &[],
        );
    });
}

#[test]
fn errors_pass_through_functions_that_return_io_errors() {
    use std::io;

    let worker = farside::Context::new().unwrap().worker().unwrap();
    let connect = || -> io::Result<_> { Ok(worker.connect("node:port")?) };
    let late = || worker.start_recv(1, vec![0u8; 8]).timeout(std::time::Duration::ZERO);
    let receive = || -> io::Result<_> { Ok(late().wait()?) };
    assert_eq!(receive().unwrap_err().kind(), io::ErrorKind::TimedOut);
    let error = connect().unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::InvalidInput);
    assert!(error.to_string().contains("is not an address"), "{error}");
    assert_eq!(error.downcast::<farside::Error>().unwrap().kind(), InvalidInput);
}
