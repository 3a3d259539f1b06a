//! A worker that is dropped delivers what was sent, or logs what it gives up.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use farside::Transport;

use crate::cases::{KIB, LONG};
use crate::on_every_transport;
use crate::support::{Test, assert_same, pattern};

on_every_transport!(
    a_paused_peer_gets_what_was_sent,
    a_late_receive_gets_a_dropped_send,
    what_is_given_up_is_logged,
);

/// Longer than a worker waits for a peer to which it has sent nothing.
const LATE: Duration = Duration::from_millis(3500);

fn a_paused_peer_gets_what_was_sent(transport: Transport) {
    let (count, len) = (64, 16 * KIB);
    Test::on(transport).run(2, |process| {
        let worker = process.context().worker().unwrap();
        if process.rank == 0 {
            let endpoint = process.listen(&worker).accept().unwrap();
            let receives: Vec<_> =
                (0..count).map(|_| endpoint.start_recv(1, vec![0u8; len])).collect();
            process.barrier();
            for (seed, receive) in receives.into_iter().enumerate() {
                assert_same(&receive.wait().unwrap().buffer, &pattern(seed, len));
            }
            return endpoint.closed().wait().unwrap();
        }
        let endpoint = process.connect(&worker);
        process.barrier();
        process.peer(0).stop();
        (0..count).for_each(|seed| drop(endpoint.start_send(1, pattern(seed, len))));
        thread::scope(|scope| {
            scope.spawn(|| {
                thread::sleep(LATE);
                process.peer(0).resume();
            });
            drop((endpoint, worker));
        });
    });
}

fn a_late_receive_gets_a_dropped_send(transport: Transport) {
    Test::on(transport).run(2, |process| {
        let worker = process.context().worker().unwrap();
        if process.rank == 1 {
            return drop(process.connect(&worker).start_send(1, pattern(1, LONG)));
        }
        let endpoint = process.listen(&worker).accept().unwrap();
        thread::sleep(LATE);
        let received = endpoint.start_recv(1, vec![0u8; LONG]).wait().unwrap();
        assert_same(&received.buffer, &pattern(1, LONG));
    });
}

/// Passes one connection on to `server`, and its bytes in that direction at 40 KiB a second.
fn slow_link(server: String) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    rustix::net::sockopt::set_socket_recv_buffer_size(&listener, 2 * KIB).unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        let (client, server) = (listener.accept().unwrap().0, TcpStream::connect(server).unwrap());
        thread::scope(|scope| {
            // As a network would, it loses what it has not passed on once the sender has gone.
            scope.spawn(|| (io::copy(&mut &server, &mut &client), server.shutdown(Shutdown::Both)));
            let mut bytes = [0; 2 * KIB];
            while let Ok(len @ 1..) = (&client).read(&mut bytes) {
                _ = (&server).write_all(&bytes[..len]);
                thread::sleep(Duration::from_millis(50 * len as u64 / bytes.len() as u64));
            }
        });
    });
    address
}

/// The socket's buffer alone takes longer to drain than the peer timeout.
#[test]
fn a_slow_link_delivers_what_was_sent() {
    let len = 160 * KIB;
    Test::on(Transport::Tcp).set("peer_timeout", "2s").run(2, |process| {
        let worker = process.context().worker().unwrap();
        if process.rank == 1 {
            return process.connect(&worker).send(1, &pattern(1, len)).unwrap();
        }
        let listener = worker.listen("127.0.0.1:0").unwrap();
        process.peer(1).tell_text(slow_link(listener.local_addr().to_string()));
        let endpoint = listener.accept().unwrap();
        let received = endpoint.start_recv(1, vec![0u8; len]).wait().unwrap();
        assert_same(&received.buffer, &pattern(1, len));
        endpoint.closed().wait().unwrap();
    });
}

#[derive(Clone, Default)]
struct Log(Arc<Mutex<String>>);

impl Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap().push_str(&String::from_utf8_lossy(bytes));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn what_is_given_up_is_logged(transport: Transport) {
    Test::on(transport).run(2, |process| {
        let Some(line) = (process.rank == 1).then(|| process.peer(0)) else {
            let worker = process.context().worker().unwrap();
            let listener = process.listen(&worker);
            let _endpoints = [(); 3].map(|()| listener.accept().unwrap());
            return drop(process.peer(1).hear());
        };
        let (log, address) = (Log::default(), line.hear_text());
        let writer = log.clone();
        let warnings = tracing_subscriber::fmt().with_max_level(tracing::Level::WARN);
        warnings.with_writer(move || writer.clone()).init();
        let take_log = || std::mem::take(&mut *log.0.lock().unwrap());
        let connect = |timeout| {
            let context = process.context_with(&[("peer_timeout", timeout)]);
            context.worker().unwrap().connect(&address).unwrap()
        };
        let short = if crate::support::in_lab() { "5s" } else { "1s" };

        connect("30s").send(1, "delivered").unwrap();
        assert!(!take_log().contains("gave up"));

        drop(connect(short).start_send(1, pattern(1, LONG)));
        let text = take_log();
        assert!(text.contains("gave up 1 messages") && text.contains(&address), "{text}");

        let endpoint = connect(short);
        endpoint.send(1, "first").unwrap();
        endpoint.flush().unwrap();
        line.stop();
        drop(endpoint.start_send(1, &b"last"[..]));
        drop(endpoint);
        let text = take_log();
        assert!(text.contains("gave up") && text.contains(&address), "{text}");
        line.kill();
    });
}
