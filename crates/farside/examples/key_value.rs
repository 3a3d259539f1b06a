//! A key-value server whose clients read with one-sided gets alone, and never see a torn value.
//!
//! ```text
//! cargo run -p farside --example key_value -- serve 127.0.0.1:7000
//! cargo run -p farside --example key_value -- set 127.0.0.1:7000 colour teal
//! cargo run -p farside --example key_value -- get 127.0.0.1:7000 colour
//! ```
//!
//! The table is a region that clients may only read. A write is a call to the server,
//! which alone changes the table. A get that races with it can bring any mix of old and new bytes,
//! in no particular order, so each slot carries a checksum and the reader tries again until it fits.

use std::error::Error;
use std::time::{Duration, Instant};

use farside::{Access, Context, Endpoint, Key, Listener, Message, Region, RemoteRegion, Worker};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const SLOTS: usize = 1024;
/// A checksum, the lengths of a name and of its value, and then those two.
const SLOT: usize = 4096;
const CHECKSUM: usize = 16;
const CAPACITY: usize = SLOT - CHECKSUM - 4;

/// The handler of writes. A call's header is the name, and its payload the value. The reply is empty,
/// or says what went wrong.
const SET: u16 = 1;
/// The handler that replies with the table's key, as its header.
const TABLE: u16 = 2;

/// How long either side waits for the other.
const PATIENCE: Duration = Duration::from_secs(10);

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let worker = Context::new()?.worker()?;
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["serve", address] => {
            let listener = worker.listen(address)?;
            println!("listening on {}", listener.local_addr());
            serve(&worker, &listener)
        }
        ["set", address, name, value] => {
            Client::connect(&worker, address)?.set(name, value.as_bytes())
        }
        ["get", address, name] => {
            let value = Client::connect(&worker, address)?.get(name)?.ok_or("no such name")?;
            println!("{}", String::from_utf8_lossy(&value));
            Ok(())
        }
        _ => Err("usage: serve ADDRESS | set ADDRESS NAME VALUE | get ADDRESS NAME".into()),
    }
}

pub(crate) fn serve(worker: &Worker, listener: &Listener) -> Result<()> {
    let table = worker.context().region(SLOTS * SLOT, Access::READ)?;
    for index in 0..SLOTS {
        table.write(index * SLOT, &seal(b"", b""))?;
    }
    let key = table.key().to_bytes();
    worker.on_message(TABLE, move |mut message: Message| {
        drop(message.responder().map(|responder| responder.start_reply(&key, &b""[..])));
    })?;
    worker.on_message(SET, move |mut message: Message| {
        let Some(responder) = message.responder() else { return };
        let answer = store(&table, message).err().map(|error| error.to_string());
        // The server does not wait for a client to take its answer.
        drop(responder.start_reply(&[], answer.unwrap_or_default().into_bytes()));
    })?;
    loop {
        // Handlers and callbacks run inside this wait.
        let client = listener.accept()?;
        // The callback keeps the endpoint open until its client leaves.
        client.closed().on_complete(move |end| {
            if let Err(error) = end {
                eprintln!("{error}");
            }
            drop(client);
        });
    }
}

fn store(table: &Region, message: Message) -> Result<()> {
    let name = message.header().to_vec();
    if name.is_empty() || name.len() + message.len() > CAPACITY {
        return Err(format!("a name needs a byte, and may have {CAPACITY} with its value").into());
    }
    let buffer = vec![0u8; message.len()];
    let value = message.start_recv(buffer).timeout(PATIENCE).wait()?.buffer;
    let (offset, _) = find(&name, |offset, slot| table.read(offset, slot))?;
    Ok(table.write(offset.ok_or("the table is full")?, &seal(&name, &value))?)
}

pub(crate) struct Client {
    server: Endpoint,
    table: RemoteRegion,
}

impl Client {
    pub(crate) fn connect(worker: &Worker, address: &str) -> Result<Self> {
        let server = worker.connect(address)?;
        let key = Key::from_bytes(server.call(TABLE, &[], "", PATIENCE)?.header())?;
        let table = server.unpack(&key)?;
        Ok(Self { server, table })
    }

    /// Needs nothing of the server's thread.
    pub(crate) fn get(&self, name: &str) -> Result<Option<Vec<u8>>> {
        Ok(find(name.as_bytes(), |offset, slot| self.table.get(offset, slot))?.1)
    }

    pub(crate) fn set(&self, name: &str, value: &[u8]) -> Result<()> {
        let reply = self.server.call(SET, name.as_bytes(), value, PATIENCE)?;
        match String::from_utf8(reply.into_vec()?)? {
            answer if answer.is_empty() => Ok(()),
            answer => Err(answer.into()),
        }
    }
}

/// The offset of the slot that has `name` or would get it, and its value. Names are never removed,
/// so the search ends at the first empty slot.
fn find(
    name: &[u8],
    read: impl Fn(usize, &mut [u8; SLOT]) -> farside::Result<()>,
) -> Result<(Option<usize>, Option<Vec<u8>>)> {
    let [low, high, ..] = *blake3::hash(name).as_bytes();
    let mut index = usize::from(u16::from_le_bytes([low, high])) % SLOTS;
    let (mut slot, mut searched, deadline) = ([0; SLOT], 0, Instant::now() + PATIENCE);
    while searched < SLOTS {
        read(index * SLOT, &mut slot)?;
        match unseal(&slot) {
            Some(([], _)) => return Ok((Some(index * SLOT), None)),
            Some((found, value)) if found == name => {
                return Ok((Some(index * SLOT), Some(value.to_vec())));
            }
            Some(_) => (index, searched) = ((index + 1) % SLOTS, searched + 1),
            None if Instant::now() > deadline => return Err("a slot stays half written".into()),
            None => std::thread::yield_now(),
        }
    }
    Ok((None, None))
}

fn seal(name: &[u8], value: &[u8]) -> Vec<u8> {
    let lens = [name.len(), value.len()].map(|len| (len as u16).to_le_bytes());
    let entry = [lens.as_flattened(), name, value].concat();
    [&blake3::hash(&entry).as_bytes()[..CHECKSUM], &entry].concat()
}

/// A slot's name and value, unless it is torn.
fn unseal(slot: &[u8; SLOT]) -> Option<(&[u8], &[u8])> {
    let (checksum, entry) = slot.split_at(CHECKSUM);
    let len_at = |at: usize| usize::from(u16::from_le_bytes([entry[at], entry[at + 1]]));
    let entry = entry.get(..4 + len_at(0) + len_at(2))?;
    (blake3::hash(entry).as_bytes()[..CHECKSUM] == *checksum)
        .then(|| entry[4..].split_at(len_at(0)))
}
