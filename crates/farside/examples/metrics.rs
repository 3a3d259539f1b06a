//! Serves a worker's metrics on loopback, in the text format of Prometheus.
//!
//! ```text
//! cargo run -p farside --example metrics -- serve 127.0.0.1:7000
//! curl "$(cargo run -p farside --example metrics -- ask 127.0.0.1:7000)"
//! ```
//!
//! The service has one call, which tells where its metrics are.

use std::error::Error;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use farside::{Context, Counters, EndpointMetrics, Message, Metrics, RailCounters, Shared, Worker};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const WHERE: u16 = 1;
const PATIENCE: Duration = Duration::from_secs(10);

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    // It is shared, so that another thread can read its metrics.
    let worker = Context::new()?.shared_worker()?;
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["serve", address] => serve(&worker, address),
        ["ask", address] => {
            let reply = worker.connect(address)?.call(WHERE, &[], "", PATIENCE)?;
            println!("{}", String::from_utf8_lossy(reply.header()));
            Ok(())
        }
        _ => Err("usage: serve ADDRESS | ask ADDRESS".into()),
    }
}

fn serve(worker: &Worker<Shared>, address: &str) -> Result<()> {
    let (http, watched) = (TcpListener::bind("127.0.0.1:0")?, worker.clone());
    let url = format!("http://{}/metrics", http.local_addr()?);
    std::thread::spawn(move || {
        for stream in http.incoming().flatten() {
            if let Err(error) = answer_scrape(&stream, &watched) {
                eprintln!("{error}");
            }
        }
    });
    worker.on_message(WHERE, move |mut call: Message<Shared>| {
        drop(call.responder().map(|responder| responder.start_reply(url.as_bytes(), &b""[..])));
    })?;
    let listener = worker.listen(address)?;
    println!("listening on {}", listener.local_addr());
    loop {
        // The callback keeps the endpoint open until its client leaves.
        let client = listener.accept()?;
        client.closed().on_complete(move |_| drop(client));
    }
}

/// Gives the same page for every path.
fn answer_scrape(mut stream: &TcpStream, worker: &Worker<Shared>) -> Result<()> {
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.set_write_timeout(Some(PATIENCE))?;
    for line in BufReader::new(stream.take(16 << 10)).lines() {
        if line?.is_empty() {
            break;
        }
    }
    let page = page(&worker.metrics()?);
    let head = "HTTP/1.1 200 OK\r\nContent-Type: text/plain; version=0.0.4\r\nConnection: close";
    Ok(write!(stream, "{head}\r\nContent-Length: {}\r\n\r\n{page}", page.len())?)
}

/// Names, and how to read each. One that ends in `_total` is a counter, and any other a gauge.
type Table<T> = [(&'static str, fn(&T) -> u64)];

const COUNTERS: &Table<Counters> = &[
    ("messages_sent_total", |it| it.messages_sent),
    ("messages_received_total", |it| it.messages_received),
    ("puts_total", |it| it.puts),
    ("gets_total", |it| it.gets),
    ("atomics_total", |it| it.atomics),
    ("sent_bytes_total", |it| it.bytes_sent),
    ("received_bytes_total", |it| it.bytes_received),
    ("served_puts_total", |it| it.puts_served),
    ("served_gets_total", |it| it.gets_served),
    ("served_atomics_total", |it| it.atomics_served),
    ("served_put_bytes_total", |it| it.bytes_written),
    ("served_get_bytes_total", |it| it.bytes_read),
    ("credit_stalls_total", |it| it.credit_stalls),
];
const WORKER: &Table<Metrics> = &[
    ("endpoints", |it| it.endpoints.len() as u64),
    ("unfinished_operations", |it| it.unfinished as u64),
    ("posted_receives", |it| it.posted_receives as u64),
    ("unexpected_messages", |it| it.unexpected_messages as u64),
    ("unexpected_bytes", |it| it.unexpected_bytes as u64),
    ("unexpected_limit_bytes", |it| it.unexpected_limit as u64),
    ("pinned_bytes", |it| it.pinned_bytes),
];
const ENDPOINT: &Table<EndpointMetrics> = &[
    ("unexpected_bytes", |it| it.unexpected_bytes as u64),
    ("peer_holds_back", |it| it.peer_holds_back.into()),
    ("sends_awaiting_credit", |it| it.sends_awaiting_credit as u64),
    ("sends_announced", |it| it.sends_announced as u64),
    ("queued_frames", |it| it.queued_frames as u64),
    ("queued_bytes", |it| it.queued_bytes as u64),
];
const RAIL: &Table<RailCounters> = &[
    ("up", |it| it.failure.is_none().into()),
    ("losses_total", |it| it.losses),
    ("sent_bytes_total", |it| it.bytes_sent),
    ("received_bytes_total", |it| it.bytes_received),
];

fn page(metrics: &Metrics) -> String {
    let (mut endpoints, mut counters, mut rails) = (Vec::new(), Vec::new(), Vec::new());
    for endpoint in &metrics.endpoints {
        let (id, peer, transport) =
            (u64::from(endpoint.id), endpoint.peer_addr, endpoint.transport);
        let labels = format!(r#"endpoint="{id}",peer="{peer}",transport="{transport}""#);
        endpoints.push((format!("{{{labels}}}"), endpoint));
        counters.push((format!("{{{labels}}}"), &endpoint.counters));
        for (number, rail) in endpoint.rails.iter().enumerate() {
            rails.push((format!(r#"{{{labels},rail="{number}"}}"#), rail));
        }
    }
    [
        families("farside", WORKER, &[(String::new(), metrics)]),
        families("farside", COUNTERS, &[(String::new(), &metrics.counters)]),
        families("farside_endpoint", ENDPOINT, &endpoints),
        families("farside_endpoint", COUNTERS, &counters),
        families("farside_rail", RAIL, &rails),
    ]
    .concat()
}

/// For each name, its type and a line for each of the labelled `sources`.
fn families<T>(prefix: &str, table: &Table<T>, sources: &[(String, &T)]) -> String {
    let mut text = String::new();
    for (name, read) in table {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        text += &format!("# TYPE {prefix}_{name} {kind}\n");
        for (labels, source) in sources {
            text += &format!("{prefix}_{name}{labels} {}\n", read(source));
        }
    }
    text
}
