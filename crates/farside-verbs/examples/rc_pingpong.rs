//! Speaks the protocol of rdma-core's `ibv_rc_pingpong`: queue pairs connected without RDMA-CM,
//! all in safe code.
//!
//! ```text
//! rc_pingpong server mlx5_0 0.0.0.0:18515 1000      with: ibv_rc_pingpong -g INDEX HOST
//! rc_pingpong client mlx5_0 192.0.2.1:18515 1000    with: ibv_rc_pingpong -g INDEX
//! ```

#![forbid(unsafe_code)]

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use farside_verbs::{
    Buffer, CompletionQueue, Context, Gid, Mtu, Path, PortAddress, QueuePair, Work,
};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const PATIENCE: Duration = Duration::from_secs(60);
/// The stock program's defaults.
const SIZE: usize = 4096;
const MTU: Mtu = Mtu::BYTES_1024;
const PSN: u32 = 0x12_3456;

fn main() -> Result {
    let words: Vec<String> = std::env::args().skip(1).collect();
    let usage = "usage: rc_pingpong server|client DEVICE HOST:PORT ROUNDS";
    let [role, device, address, rounds] = &words[..] else {
        return Err(usage.into());
    };
    let rounds = rounds.parse()?;
    match role.as_str() {
        "server" => serve(device, TcpListener::bind(address)?.accept()?.0, rounds)?,
        "client" => ping(device, TcpStream::connect(address)?, rounds)?,
        _ => return Err(usage.into()),
    }
    println!("{rounds} round trips of {SIZE} bytes");
    Ok(())
}

/// Sends `rounds` messages, and checks that each comes back.
pub fn ping(device: &str, mut socket: TcpStream, rounds: u32) -> Result {
    let link = Link::open(device)?;
    link.introduce(&mut socket)?;
    link.connect(&mut socket)?;
    socket.write_all(b"done\0")?;

    let mut message = link.pair.domain().buffer(SIZE)?;
    for round in 0..rounds {
        message.fill(round as u8);
        link.pair.post_receive(0, link.send(message)?)?;
        message = next(&link.received)?;
        if message.iter().any(|&byte| byte != round as u8) {
            return Err(format!("message {round} came back changed").into());
        }
    }
    Ok(())
}

/// Sends `rounds` messages back.
pub fn serve(device: &str, mut socket: TcpStream, rounds: u32) -> Result {
    let link = Link::open(device)?;
    link.connect(&mut socket)?;
    link.introduce(&mut socket)?;
    socket.read_exact(&mut [0; b"done\0".len()])?;

    link.pair.post_receive(0, link.pair.domain().buffer(SIZE)?)?;
    for _ in 0..rounds {
        let message = next(&link.received)?;
        link.pair.post_receive(0, link.send(message)?)?;
    }
    Ok(())
}

/// A queue pair that starts with a receive posted.
struct Link {
    pair: QueuePair,
    sent: CompletionQueue,
    received: CompletionQueue,
    address: PortAddress,
}

impl Link {
    fn open(device: &str) -> Result<Self> {
        let context = Context::open(device)?;
        let address = context.address(1, None)?;
        let domain = context.protection_domain()?;
        let sent = context.completion_channel()?.completion_queue(1)?;
        let received = context.completion_channel()?.completion_queue(2)?;
        let pair = domain.queue_pair(&sent).receive_completions(&received).build()?;
        pair.post_receive(0, domain.buffer(SIZE)?)?;
        Ok(Self { pair, sent, received, address })
    }

    fn introduce(&self, socket: &mut TcpStream) -> Result {
        let (lid, gid) = (self.address.lid, u128::from_be_bytes(self.address.gid.0));
        let words = format!("{lid:04x}:{:06x}:{PSN:06x}:{gid:032x}\0", self.pair.number());
        Ok(socket.write_all(words.as_bytes())?)
    }

    /// Reads the peer's introduction, and connects to the queue pair that it names.
    fn connect(&self, socket: &mut TcpStream) -> Result {
        let mut words = [0; 52];
        socket.read_exact(&mut words)?;
        let fields = str::from_utf8(&words[..51])?.split(':');
        let fields = fields.map(|field| Ok(u128::from_str_radix(field, 16)?));
        let [lid, number, psn, gid] = fields.collect::<Result<Vec<_>>>()?[..] else {
            return Err("the peer speaks another protocol".into());
        };
        let mut peer = self.address;
        (peer.lid, peer.gid, peer.mtu) = (lid.try_into()?, Gid(gid.to_be_bytes()), MTU);
        let path = Path::between(&self.address, &peer)?;
        Ok(self.pair.connect(&path, PSN, number.try_into()?, psn.try_into()?)?)
    }

    fn send(&self, message: Buffer) -> Result<Buffer> {
        self.pair.post(Work::send(message))?;
        next(&self.sent)
    }
}

fn next(queue: &CompletionQueue) -> Result<Buffer> {
    let done = queue.wait(PATIENCE)?;
    done.check()?;
    Ok(done.into_buffer())
}
