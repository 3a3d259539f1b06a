//! A client with a bug, which writes to its own connection what the library never would.

use std::fs::{self, File};
use std::io::Write;
use std::net::TcpStream;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::FileExt;

use farside::{Endpoint, ErrorKind, Transport};

use crate::on_every_transport;
use crate::support::{PATIENCE, Test, assert_error};

on_every_transport!(a_malformed_frame_is_reported_and_ends_only_its_endpoint);

/// A frame's header, of a kind that does not exist.
const NONSENSE: [u8; 32] = {
    let mut header = [0; 32];
    header[0] = 0xee;
    header
};

fn spoil_socket(endpoint: &Endpoint) {
    let copy = |number| {
        // SAFETY: the descriptor is only duplicated, which fails if it is not open.
        unsafe { BorrowedFd::borrow_raw(number) }.try_clone_to_owned().ok().map(TcpStream::from)
    };
    let is_it = |socket: &TcpStream| socket.local_addr().is_ok_and(|a| a == endpoint.local_addr());
    (0..256).filter_map(copy).find(is_it).unwrap().write_all(&NONSENSE).unwrap();
}

/// Fills the second cell of this process's unused rings, and has a send fill the first.
fn spoil_rings(endpoint: &Endpoint) {
    const SECOND_CELL: u64 = 512 + 64;
    let memory = File::options().write(true).open("/proc/self/mem").unwrap();
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    for line in maps.lines().filter(|line| line.contains("farside-ring")) {
        let start = u64::from_str_radix(line.split('-').next().unwrap(), 16).unwrap();
        let stamped = [&2u64.to_le_bytes()[..], &NONSENSE].concat();
        memory.write_all_at(&stamped, start + SECOND_CELL).unwrap();
    }
    drop(endpoint.start_send(1, vec![0u8]));
}

fn a_malformed_frame_is_reported_and_ends_only_its_endpoint(transport: Transport) {
    Test::on(transport).run(3, |process| {
        let (worker, mut word) = (process.context().worker().unwrap(), [0u8; 4]);
        if process.rank == 0 {
            let listener = process.listen(&worker);
            let sound = listener.accept().unwrap();
            process.barrier();
            let broken = listener.accept().unwrap();
            let (end, address) = (broken.closed().timeout(PATIENCE), broken.peer_addr());
            assert_error(end.wait(), ErrorKind::Protocol, &[&address.to_string()]);
            sound.send(1, "fine").unwrap();
            sound.close().unwrap();
        } else if process.rank == 1 {
            let address = process.peer(0).hear_text();
            process.barrier();
            let broken = worker.connect(address).unwrap();
            if transport == Transport::Shm {
                spoil_rings(&broken)
            } else {
                spoil_socket(&broken)
            }
            assert!(broken.closed().wait().is_err());
        } else {
            let sound = process.connect(&worker);
            process.barrier();
            sound.recv(1, &mut word).unwrap();
            assert_eq!(&word, b"fine");
        }
    });
}
