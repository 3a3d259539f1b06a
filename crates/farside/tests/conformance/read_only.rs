//! Regions of memory that nothing may write: shared slices, constants and files.

use std::fs::File;
use std::io::Write;
use std::sync::Arc;

use farside::ErrorKind::{AccessDenied, InvalidInput, StaleKey};
use farside::{Access, Transport};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};

use crate::cases::LONG;
use crate::on_every_transport;
use crate::support::{Test, assert_error, assert_same, pattern};

on_every_transport!(peers_get_from_read_only_memory_and_files_even_if_those_shrink);

fn file_of(bytes: &[u8], seals: SealFlags) -> File {
    let mut file = File::from(memfd_create("contents", MemfdFlags::ALLOW_SEALING).unwrap());
    file.write_all(bytes).unwrap();
    fcntl_add_seals(&file, seals).unwrap();
    file
}

fn contents() -> [Vec<u8>; 4] {
    [b"a constant".to_vec(), pattern(1, LONG), pattern(2, LONG), pattern(3, LONG)]
}

fn peers_get_from_read_only_memory_and_files_even_if_those_shrink(transport: Transport) {
    Test::on(transport).pair(
        |owner| {
            let (builder, bytes) = (|| owner.context.region_builder(Access::READ), contents());
            let unsealed = file_of(&bytes[3], SealFlags::empty());
            let regions = [
                builder().expose_read_only(&b"a constant"[..]),
                builder().expose_read_only(Arc::<[u8]>::from(&bytes[1][..])),
                builder().expose_file(&file_of(&bytes[2], SealFlags::SHRINK | SealFlags::WRITE)),
                builder().expose_file(&unsealed),
            ];
            unsealed.set_len(0).unwrap();
            for region in regions.map(Result::unwrap) {
                owner.tell_key(&region.key());
                owner.endpoint.start_send(0, region.clone()).wait().unwrap();
                owner.sync();
                region.revoke(&region.key()).unwrap();
                owner.sync();
                owner.sync();
            }
        },
        |user| {
            for expected in contents() {
                let (remote, mut found) = (user.unpack(), vec![0u8; expected.len()]);
                remote.get(0, &mut found).unwrap();
                assert_same(&found, &expected);
                found.fill(0);
                user.endpoint.recv(0, &mut found).unwrap();
                assert_same(&found, &expected);
                assert_error(remote.put(0, &[0u8]), AccessDenied, &["WRITE"]);
                user.sync();
                user.sync();
                assert_error(remote.get(0, &mut found), StaleKey, &[]);
                user.sync();
            }
        },
    );
}

#[test]
fn only_a_sealed_file_is_mapped_and_no_right_to_write_is_given() {
    Test::on(Transport::Shm).run(1, |process| {
        let context = process.context();
        let expose = |access, file: &File| context.region_builder(access).expose_file(file);
        for (seals, seen) in [(SealFlags::SHRINK, b"ab"), (SealFlags::empty(), b"aa")] {
            let (file, mut found) = (file_of(b"aa", seals), [0u8; 2]);
            let region = expose(Access::READ, &file).unwrap();
            std::os::unix::fs::FileExt::write_at(&file, b"b", 1).unwrap();
            region.read(0, &mut found).unwrap();
            assert_eq!(&found, seen);
            assert_error(expose(Access::READ_WRITE, &file), InvalidInput, &["Access::READ"]);
        }
        assert!(expose(Access::READ, &file_of(b"", SealFlags::SHRINK)).unwrap().is_empty());
        assert_error(expose(Access::READ, &File::open(".").unwrap()), InvalidInput, &["regular"]);
        let atomic = context.region_builder(Access::ATOMIC).expose_read_only(vec![0u64]);
        assert_error(atomic, InvalidInput, &["read-only"]);
    });
}
