//! Callers that are not peers, and peers that do not fit.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use farside::{ErrorKind, Transport};

use crate::gauges::{Holdings, await_warning, keep_warnings, status};
use crate::on_every_transport;
use crate::routine::{assert_within, connect_within, exercise};
use crate::support::{PATIENCE, Process, Test, assert_error, in_lab};

on_every_transport!(strays_hold_up_no_work_and_time_out);

/// What a farside that speaks only protocol version 9 begins with.
fn hello_of_version_9() -> Vec<u8> {
    [&b"farside\0\x09\0\x09\0"[..], &[0; 8], &[1], &[0; 32]].concat()
}

fn call(address: impl std::net::ToSocketAddrs, words: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).and_then(|()| stream.write_all(words)).unwrap();
    stream
}

/// Returns all that the listener said.
fn await_hang_up(mut stream: TcpStream) -> Vec<u8> {
    let mut said = Vec::new();
    if let Err(cause) = stream.read_to_end(&mut said) {
        assert_eq!(cause.kind(), std::io::ErrorKind::ConnectionReset);
    }
    said
}

fn strays_hold_up_no_work_and_time_out(transport: Transport) {
    let timeout = Duration::from_secs(if in_lab() { 6 } else { 2 });
    Test::on(transport).set("connect_timeout", &format!("{timeout:?}")).run(2, |process| {
        let context = process.context();
        let worker = context.worker().unwrap();
        if process.rank == 0 {
            keep_warnings();
            let listener = process.listen(&worker);
            let peers = [(); 2].map(|()| listener.accept().unwrap());
            peers.iter().for_each(|peer| exercise(&context, peer));
            await_warning(r#"it began with "GET /\u{1b}[2J"#);
            process.barrier();
            assert!(!listener.start_accept().is_done());
        } else {
            let (address, start) = (process.peer(0).hear_text(), Instant::now());
            let early = worker.connect(&address).unwrap();
            drop(call(&address, b""));
            let words: [&[u8]; 4] = [b"", b"fars", b"GET /\x1b[2J HTTP/1.1\r\n\r\n", &[0xff; 9000]];
            let strays = words.map(|words| call(&address, words));
            let late = worker.connect(&address).unwrap();
            [early, late].iter().for_each(|peer| exercise(&context, peer));
            for stray in strays {
                assert!(await_hang_up(stray).len() <= hello_of_version_9().len());
            }
            assert_within(timeout, start);
            process.barrier();
        }
    });
}

#[test]
fn a_crowd_of_silent_strangers_makes_way_for_a_peer() {
    Test::on(Transport::Tcp).set("connect_timeout", "60s").run(2, |process| {
        let worker = process.context().worker().unwrap();
        if process.rank == 0 {
            let (before, listener) = (Holdings::now(), process.listen(&worker));
            let peer = listener.accept().unwrap();
            assert!(status("self", "Threads") < 8);
            process.barrier();
            drop((peer, listener));
            before.await_again();
            process.barrier();
        } else {
            let address = process.peer(0).hear_text();
            let _crowd: Vec<_> = (0..400).map(|_| call(&address, b"")).collect();
            let (start, _server) = (Instant::now(), worker.connect(&address).unwrap());
            assert_within(Duration::from_secs(1), start);
            process.barrier();
            process.barrier();
        }
    });
}

#[test]
fn both_sides_say_why_their_secrets_do_not_fit() {
    Test::on(Transport::Tcp).run(1, |process| {
        keep_warnings();
        let server = process.context().worker().unwrap();
        for (setting, caller_says, listener_says) in [
            (("secret", "another"), "FARSIDE_SECRET", "the peer has another secret"),
            (("auth", "off"), "this side has FARSIDE_AUTH=off", "the peer has FARSIDE_AUTH=off"),
        ] {
            let client = process.context_with(&[setting]).worker().unwrap();
            let outcome = connect_within(process, &client, &server);
            assert_error(outcome, ErrorKind::Authentication, &[caller_says]);
            await_warning(listener_says);
        }
    });
}

#[test]
fn a_secret_file_in_utf16_matches_its_copy_and_is_blamed_for_a_mismatch() {
    Test::on(Transport::Tcp).run(1, |process| {
        keep_warnings();
        let worker_with = |name: &str, bytes: &[u8]| {
            let file = process.folder().join(name);
            std::fs::write(&file, bytes).unwrap();
            let settings = [("secret", ""), ("secret_file", file.to_str().unwrap())];
            process.context_with(&settings).worker().unwrap()
        };
        let plain = worker_with("plain", b"open sesame\r\n");
        for (name, text, unit) in [
            ("little", "\u{feff}open sesame\r\n", u16::to_le_bytes as fn(u16) -> [u8; 2]),
            ("big", "\u{feff}open sesame", u16::to_be_bytes),
            ("unmarked", "open sesame\n", u16::to_le_bytes),
        ] {
            let bytes: Vec<_> = text.encode_utf16().flat_map(unit).collect();
            let (wide, copy) = (worker_with(name, &bytes), worker_with("copy", &bytes));
            connect_within(process, &wide, &copy).unwrap();
            let words = format!("{name} is saved as UTF-16");
            let kind = ErrorKind::Authentication;
            assert_error(connect_within(process, &wide, &plain), kind, &[&words, "as UTF-8"]);
            assert_error(
                connect_within(process, &plain, &wide),
                kind,
                &["plain to the other side"],
            );
            await_warning(&words);
        }
    });
}

/// Calls something that is not this farside, and that answers with `words`.
fn call_impostor(process: &Process, words: &[u8]) -> farside::Result<farside::Endpoint> {
    let impostor = TcpListener::bind((process.ip(), 0)).unwrap();
    let worker = process.context().worker().unwrap();
    let calling = worker.start_connect(impostor.local_addr().unwrap(), b"private");
    let (mut stream, _) = impostor.accept().unwrap();
    stream.write_all(words).unwrap();
    let heard = await_hang_up(stream);
    assert!(!heard.windows(7).any(|bytes| bytes == b"private"));
    calling.wait()
}

#[test]
fn both_sides_say_which_versions_they_speak() {
    Test::on(Transport::Tcp).run(1, |process| {
        keep_warnings();
        let words = "version 9, and this side version 2 (upgrade farside on this side)";
        let worker = process.context().worker().unwrap();
        let listener = worker.listen(SocketAddr::new(process.ip(), 0)).unwrap();
        await_hang_up(call(listener.local_addr(), &hello_of_version_9()));
        await_warning(words);
        assert_error(call_impostor(process, &hello_of_version_9()), ErrorKind::Protocol, &[words]);
    });
}

#[test]
fn a_caller_learns_what_it_has_reached_instead() {
    Test::on(Transport::Tcp).set("connect_timeout", "500ms").run(1, |process| {
        let outcome = call_impostor(process, b"SSH-2.0\x1b[2J\r\n");
        assert_error(outcome, ErrorKind::Protocol, &[r"SSH-2.0\u{1b}[2J\r\n"]);
        assert_error(call_impostor(process, b""), ErrorKind::TimedOut, &["CONNECT_TIMEOUT"]);
        let mut forged = [hello_of_version_9(), vec![1; 32]].concat();
        forged[8] = 1;
        assert_error(call_impostor(process, &forged), ErrorKind::Authentication, &[]);
    });
}
