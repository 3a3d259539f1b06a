//! Speaks the protocol of rdma-core's `rping`: RDMA-CM, messages, reads and writes, all in safe code.
//!
//! ```text
//! rping server 192.0.2.1:7174         with: rping -c -a 192.0.2.1 -C 10 -V
//! rping client 192.0.2.1:7174 10      with: rping -s -a 192.0.2.1
//! ```
//!
//! The client names a text, which the server reads, and then a place, which the server writes it to.

#![forbid(unsafe_code)]

use std::net::SocketAddr;
use std::time::Duration;

use farside_verbs::cm::{Connection, Listener, Options};
use farside_verbs::{
    Access, Completion, CompletionQueue, Context, QueuePair, RemoteAddress, Status, Work,
};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const PATIENCE: Duration = Duration::from_secs(60);
/// Every message is a big-endian address, key and length, though the server's mean nothing.
const MESSAGE: usize = 16;
const TEXT: usize = 64;
const LONGEST_TEXT: u32 = 65535;

fn main() -> Result {
    let words: Vec<String> = std::env::args().skip(1).collect();
    let rounds = match &words[..] {
        [role, address] if role == "server" => serve(Listener::bind(address.parse()?)?)?,
        [role, address, rounds] if role == "client" => ping(address.parse()?, rounds.parse()?)?,
        _ => return Err("usage: rping server IP:PORT | rping client IP:PORT ROUNDS".into()),
    };
    println!("{rounds} pings");
    Ok(())
}

/// Has a server copy `rounds` texts, and checks each.
pub fn ping(server: SocketAddr, rounds: u32) -> Result<u32> {
    let mut connection = Connection::resolve(server, &Options::default())?;
    let link = Link::open(&connection.route()?.device)?;
    let source = link.pair.domain().expose(TEXT, Access::REMOTE_READ)?;
    let sink = link.pair.domain().expose(TEXT, Access::REMOTE_WRITE)?;
    connection.connect(&link.pair, &[])?;

    for round in 0..rounds {
        let text = format!("{:.<1$}\0", format!("ping {round}"), TEXT - 1);
        source.write(0, text.as_bytes())?;
        for place in [source.remote_address(), sink.remote_address()] {
            let (address, key) = (place.address.to_be_bytes(), place.key.to_be_bytes());
            link.send(&[&address[..], &key, &(TEXT as u32).to_be_bytes()].concat())?;
            link.receive()?.ok_or("the server left")?;
        }
        let mut echo = [0; TEXT];
        sink.read(0, &mut echo)?;
        if echo != text.as_bytes() {
            return Err(format!("ping {round} came back changed").into());
        }
    }
    connection.disconnect()?;
    Ok(rounds)
}

/// Serves one client until it leaves, and counts its pings.
pub fn serve(mut listener: Listener) -> Result<u32> {
    let request = listener.wait(Duration::MAX)?;
    let link = Link::open(&request.route().device)?;
    let mut connection = request.accept(&link.pair, &[])?;
    // Seeing the disconnect flushes the queue pair, which ends the loop below.
    std::thread::spawn(move || connection.wait(Duration::MAX));

    let mut rounds = 0;
    while let Some((source, len)) = link.receive()? {
        let room = link.pair.domain().buffer(len.min(LONGEST_TEXT) as usize)?;
        let text = link.run(Work::read(room, source))?.into_buffer();
        link.send(&[0; MESSAGE])?;
        let (sink, _) = link.receive()?.ok_or("the client left in mid-ping")?;
        link.run(Work::write(text, sink))?;
        link.send(&[0; MESSAGE])?;
        rounds += 1;
    }
    Ok(rounds)
}

/// A queue pair that always has a receive posted.
struct Link {
    pair: QueuePair,
    sent: CompletionQueue,
    received: CompletionQueue,
}

impl Link {
    fn open(device: &str) -> Result<Self> {
        let context = Context::open(device)?;
        let domain = context.protection_domain()?;
        let queue = || context.completion_channel()?.completion_queue(4);
        let (sent, received) = (queue()?, queue()?);
        let builder = domain.queue_pair(&sent).receive_completions(&received);
        let pair = builder.build()?;
        pair.post_receive(0, domain.buffer(MESSAGE)?)?;
        Ok(Self { pair, sent, received })
    }

    fn run(&self, work: Work) -> Result<Completion> {
        self.pair.post(work)?;
        let done = self.sent.wait(PATIENCE)?;
        // A peer that has its last message may disconnect before it acknowledges that.
        if done.status() != Status::FLUSHED {
            done.check()?;
        }
        Ok(done)
    }

    fn send(&self, message: &[u8]) -> Result {
        let mut buffer = self.pair.domain().buffer(message.len())?;
        buffer.copy_from_slice(message);
        self.run(Work::send(buffer)).map(drop)
    }

    /// The place and length in the next message, or `None` once the connection has ended.
    fn receive(&self) -> Result<Option<(RemoteAddress, u32)>> {
        let done = self.received.wait(PATIENCE)?;
        if done.status() == Status::FLUSHED {
            return Ok(None);
        }
        done.check()?;
        let message = u128::from_be_bytes(done.bytes().try_into()?);
        self.pair.post_receive(0, done.into_buffer())?;
        let (address, key) = ((message >> 64) as u64, (message >> 32) as u32);
        Ok(Some((RemoteAddress { address, key }, message as u32)))
    }
}
