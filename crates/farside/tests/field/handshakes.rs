//! Handshakes through a seeded relay that splits, delays, cuts and alters their streams.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use farside::{ErrorKind, Transport};
use fastrand::Rng;

use crate::gauges::Holdings;
use crate::support::{PATIENCE, Test};

/// Each side's hello and proof.
const AUTHENTICATED: usize = 53 + 32;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Harm {
    None,
    CutAfter(usize),
    Flip(usize),
}

fn relay(mut from: &TcpStream, mut to: &TcpStream, harm: Harm, mut random: Rng) {
    let (mut byte, mut count) = ([0], 0);
    let mut piece = Vec::new();
    to.set_nodelay(true).unwrap();
    while harm != Harm::CutAfter(count) && from.read_exact(&mut byte).is_ok() {
        piece.push(byte[0] ^ if harm == Harm::Flip(count) { 1 << random.u8(..8) } else { 0 });
        count += 1;
        if random.u8(..12) == 0 || rustix::io::ioctl_fionread(from).unwrap_or(0) == 0 {
            _ = to.write_all(&std::mem::take(&mut piece));
            std::thread::sleep(Duration::from_micros(random.u64(..200)));
        }
    }
    _ = to.write_all(&piece);
    _ = to.shutdown(Shutdown::Both);
}

#[test]
fn a_handshake_survives_any_split_and_no_damage() {
    Test::on(Transport::Tcp).set("transports", "shm,tcp").run(1, |process| {
        let before = Holdings::now();
        let server = process.context().worker().unwrap();
        let listener = server.listen(SocketAddr::new(process.ip(), 0)).unwrap();
        let (target, entrance) = (listener.local_addr(), TcpListener::bind((process.ip(), 0)));
        let entrance = entrance.unwrap();
        for seed in 0..120 {
            println!("seed {seed}");
            let mut random = Rng::with_seed(seed);
            let transport = [Transport::Shm, Transport::Tcp][random.usize(..2)];
            let client =
                process.context_with(&[("transports", transport.name())]).worker().unwrap();
            let mut harms = [Harm::None; 2];
            harms[random.usize(..2)] = match seed % 3 {
                0 => Harm::None,
                1 => Harm::CutAfter(random.usize(..AUTHENTICATED + 9)),
                _ => Harm::Flip(random.usize(..AUTHENTICATED)),
            };
            let calling = client.start_connect(entrance.local_addr().unwrap(), b"data");
            let (near, far) = (entrance.accept().unwrap().0, TcpStream::connect(target).unwrap());
            std::thread::scope(|scope| {
                let (near, far, there, back) = (&near, &far, random.fork(), random.fork());
                scope.spawn(move || relay(near, far, harms[0], there));
                scope.spawn(move || relay(far, near, harms[1], back));
                if harms == [Harm::None; 2] {
                    let caller = listener.start_incoming().timeout(PATIENCE).wait().unwrap();
                    assert_eq!(caller.data(), b"data");
                    let (accepted, called) = (server.accept(caller), calling.wait().unwrap());
                    assert_eq!(called.transport(), transport);
                    called.send(1, "through").unwrap();
                    assert_eq!(accepted.unwrap().recv(1, &mut [0u8; 8]).unwrap().len, 7);
                } else {
                    let error = calling.timeout(PATIENCE).wait().unwrap_err();
                    assert_ne!(error.kind(), ErrorKind::TimedOut, "{harms:?}: {error}");
                }
            });
        }
        assert!(!listener.start_incoming().is_done(), "a damaged handshake got through");
        drop((entrance, listener, server));
        before.await_again();
    });
}
