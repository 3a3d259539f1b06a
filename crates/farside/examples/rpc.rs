//! A tokio service that answers calls, and stays healthy whatever its clients do.
//!
//! ```text
//! cargo run -p farside --example rpc -- serve 127.0.0.1:7000
//! cargo run -p farside --example rpc -- call 127.0.0.1:7000 hello
//! ```
//!
//! It bounds what a client can make it hold: the length of a call, the calls in progress, the time
//! for which a reply waits to be taken, and the age of messages that nobody receives.

use std::collections::HashMap;
use std::error::Error;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use farside::{Context, Discard, EndpointId, Listener, Message, Shared, Worker};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// The handler. It replies with the payload in capitals, after as many milliseconds of work as the
/// header's first byte says.
pub(crate) const SHOUT: u16 = 1;

pub(crate) const LONGEST: usize = 2 << 20;
/// For each client. A further call is turned down.
const MOST_CALLS: usize = 16;
/// How long either side waits for the other.
const PATIENCE: Duration = Duration::from_secs(10);
/// This service receives no tagged messages, so any that a client sends would stay for good.
const OLDEST_MESSAGE: Duration = Duration::from_secs(1);

#[tokio::main]
async fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let worker = Context::new()?.tokio_worker()?;
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["serve", address] => {
            let listener = worker.listen(address)?;
            println!("listening on {}", listener.local_addr());
            serve(&worker, &listener).await
        }
        ["call", address, text] => {
            let server = worker.start_connect(address, &[]).await?;
            let answered =
                server.start_call(SHOUT, &[], text.as_bytes().to_vec(), PATIENCE).await?;
            // The call's buffer takes the reply.
            let reply = answered.reply.start_recv(answered.buffer).timeout(PATIENCE).await?;
            println!("{}", String::from_utf8_lossy(&reply.buffer[..reply.envelope.len]));
            Ok(server.start_close().await?)
        }
        _ => Err("usage: serve ADDRESS | call ADDRESS TEXT".into()),
    }
}

pub(crate) async fn serve(worker: &Worker<Shared>, listener: &Listener<Shared>) -> Result<()> {
    let calls = Calls::default();
    worker.on_message(SHOUT, move |message: Message<Shared>| {
        // Dropping a message tells its caller that no reply will come.
        if message.len() <= LONGEST
            && let Some(permit) = calls.admit(message.source())
        {
            tokio::spawn(async move {
                // A failure is the client's, and its endpoint's end is reported below.
                _ = answer(message).await;
                drop(permit);
            });
        }
    })?;
    let mut sweeps = tokio::time::interval(OLDEST_MESSAGE / 10);
    loop {
        tokio::select! {
            _ = sweeps.tick() => {
                worker.discard(Discard::all().older_than(OLDEST_MESSAGE))?;
            }
            accepted = listener.start_accept() => match accepted {
                // The task keeps the endpoint open until its client leaves.
                Ok(client) => drop(tokio::spawn(async move {
                    if let Err(error) = client.closed().await {
                        eprintln!("{error}");
                    }
                })),
                // A caller can go away while it is being accepted.
                Err(error) => eprintln!("{error}"),
            },
        }
    }
}

async fn answer(mut message: Message<Shared>) -> Result<()> {
    let responder = message.responder().ok_or("it is no call")?;
    let (work, buffer) = (message.header().first().copied(), vec![0u8; message.len()]);
    let mut text = message.start_recv(buffer).timeout(PATIENCE).await?.buffer;
    if let Some(milliseconds) = work {
        tokio::time::sleep(Duration::from_millis(milliseconds.into())).await;
    }
    text.make_ascii_uppercase();
    responder.start_reply(&[], text).timeout(PATIENCE).await?;
    Ok(())
}

/// How many calls of each client are in progress.
#[derive(Clone, Default)]
struct Calls(Arc<Mutex<HashMap<EndpointId, usize>>>);

struct Permit(Calls, EndpointId);

impl Calls {
    fn admit(&self, client: EndpointId) -> Option<Permit> {
        let mut calls = self.0.lock().unwrap();
        let count = calls.entry(client).or_default();
        (*count < MOST_CALLS).then(|| {
            *count += 1;
            Permit(self.clone(), client)
        })
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut calls = self.0.0.lock().unwrap();
        if let Some(count @ 2..) = calls.remove(&self.1) {
            calls.insert(self.1, count - 1);
        }
    }
}
