//! Runs the examples as a user would. `cargo test` builds them, unless it is told to build only this test.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};

struct Server {
    name: &'static str,
    process: Child,
    address: String,
}

fn example(name: &str) -> Command {
    let test = std::env::current_exe().unwrap();
    let program = test.parent().unwrap().with_file_name("examples").join(name);
    assert!(program.exists(), "build it first: cargo build -p farside --example {name}");
    let mut command = Command::new(program);
    command.env("FARSIDE_SECRET", test).env_remove("FARSIDE_TRANSPORTS");
    command
}

impl Server {
    fn start(name: &'static str) -> Self {
        let mut command = example(name);
        let process = command.args(["serve", "127.0.0.1:0"]).stdout(Stdio::piped()).spawn();
        let mut server = Self { name, process: process.unwrap(), address: String::new() };
        let line = BufReader::new(server.process.stdout.as_mut().unwrap()).lines().next();
        server.address = line.unwrap().unwrap().replace("listening on ", "");
        server
    }

    /// What the client prints, or its complaint. Each of its waits has a limit.
    fn ask(&self, transport: &str, verb: &str, arguments: &[&str]) -> Result<String, String> {
        let mut client = example(self.name);
        client.env("FARSIDE_TRANSPORTS", transport).args([verb, &self.address]).args(arguments);
        let output = client.output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

#[test]
fn key_value_gets_what_was_set() {
    let server = Server::start("key_value");
    assert!(server.ask("shm", "get", &["colour"]).unwrap_err().contains("no such name"));
    for (writer, reader, value) in [("shm", "tcp", "teal"), ("tcp", "shm", "red")] {
        server.ask(writer, "set", &["colour", value]).unwrap();
        assert_eq!(server.ask(reader, "get", &["colour"]).unwrap().trim_end(), value);
    }
    assert!(server.ask("shm", "remove", &[]).unwrap_err().contains("usage"));
}

#[test]
fn page_transfer_moves_4096_pages() {
    let server = Server::start("page_transfer");
    for transport in ["shm", "tcp"] {
        let report = server.ask(transport, "fetch", &[]).unwrap();
        assert!(report.starts_with(&format!("4096 pages arrived intact over {transport}")));
    }
}

#[test]
fn rpc_answers_a_call() {
    let server = Server::start("rpc");
    for transport in ["shm", "tcp"] {
        assert_eq!(server.ask(transport, "call", &["hello"]).unwrap(), "HELLO\n");
    }
}

#[test]
fn metrics_are_served_in_the_text_format_of_prometheus() {
    let server = Server::start("metrics");
    let page = server.ask("tcp", "ask", &[]).unwrap();
    let mut stream = TcpStream::connect(
        page.trim_end().trim_start_matches("http://").trim_end_matches("/metrics"),
    )
    .unwrap();
    let mut answer = String::new();
    stream.write_all(b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n").unwrap();
    stream.read_to_string(&mut answer).unwrap();
    let (head, body) = answer.split_once("\r\n\r\n").unwrap();
    assert!(head.starts_with("HTTP/1.1 200 ") && head.contains(&format!("Length: {}", body.len())));
    assert!(body.contains("\nfarside_messages_received_total 1\n"), "{body}");

    let mut declared = Vec::new();
    for line in body.lines() {
        match line.split(' ').collect::<Vec<_>>()[..] {
            ["#", "TYPE", name, "counter" | "gauge"] if !declared.contains(&name) => {
                declared.push(name)
            }
            [series, value] if series.split('{').next().as_ref() == declared.last() => {
                value.parse::<u64>().unwrap();
            }
            _ => panic!("{line}"),
        }
    }
}
