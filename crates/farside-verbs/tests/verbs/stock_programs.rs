//! The examples against rdma-core's own programs, in the lab.

use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};

use farside_verbs::cm::Listener;

use crate::link::*;

#[expect(dead_code, reason = "its `main` is not called")]
#[path = "../../examples/rc_pingpong.rs"]
mod rc_pingpong;
#[expect(dead_code, reason = "its `main` is not called")]
#[path = "../../examples/rping.rs"]
mod rping;

fn start(command: &str) -> Child {
    let mut limited = Command::new("timeout");
    limited.arg("60").args(command.split(' '));
    limited.stdout(Stdio::piped()).spawn().unwrap()
}

fn finish(program: Child) -> String {
    let output = program.wait_with_output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8_lossy(&output.stdout).into_owned()
}

#[test]
#[ignore = "needs the lab"]
fn stock_rping_validates_our_server() {
    let listener = Listener::bind("203.0.113.1:7174".parse().unwrap()).unwrap();
    let client = start("rping -c -a 203.0.113.1 -C 20 -S 5000 -V -v");
    let server = std::thread::spawn(|| rping::serve(listener).unwrap());
    assert!(finish(client).contains("ping data: rdma-ping-19: "));
    assert_eq!(server.join().unwrap(), 20);
}

#[test]
#[ignore = "needs the lab"]
fn stock_rping_serves_our_client() {
    let server = start("rping -s -a 203.0.113.1 -p 7175 -v");
    eventually(|| shell("rdma resource show cm_id").contains("LISTEN").then_some(()));
    rping::ping("203.0.113.1:7175".parse().unwrap(), 20).unwrap();
    assert!(finish(server).contains("server ping data: ping 19..."));
}

#[test]
#[ignore = "needs the lab"]
fn stock_rc_pingpong_is_our_servers_client() {
    let listener = TcpListener::bind("127.0.0.1:18516").unwrap();
    let client = start("ibv_rc_pingpong -d rxe0 -g 1 -e -n 50 -p 18516 127.0.0.1");
    rc_pingpong::serve("rxe0", listener.accept().unwrap().0, 50).unwrap();
    assert!(finish(client).contains("50 iters"));
}

#[test]
#[ignore = "needs the lab"]
fn stock_rc_pingpong_serves_our_client() {
    let server = start("ibv_rc_pingpong -d rxe0 -g 1 -e -n 50");
    let socket = eventually(|| TcpStream::connect("127.0.0.1:18515").ok());
    rc_pingpong::ping("rxe0", socket, 50).unwrap();
    assert!(finish(server).contains("50 iters"));
}
