//! A tokio service that moves 4,096 scattered pages of 32 KiB with one batch and a signal, as
//! inference servers move an attention cache from the host that made it to the host that uses it.
//!
//! ```text
//! cargo run --release -p farside --example page_transfer -- serve 127.0.0.1:7000
//! cargo run --release -p farside --example page_transfer -- fetch 127.0.0.1:7000
//! ```
//!
//! The client calls with a key to its cache, and a list of which page it wants where. The server puts
//! them straight from its own cache, and replies whether it could. A reply can overtake puts, so the
//! client then waits for the signal that says that all have landed.

use std::error::Error;
use std::time::{Duration, Instant};

use farside::{
    Access, Answered, Context, Key, Listener, Message, Piece, Region, Shared, Signal, Until, Worker,
};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const PAGE: usize = 32 << 10;
/// Pages in one transfer.
const PAGES: usize = 4096;

/// The handler. A call's header is the key, and its payload the list. The reply is empty, or says what went wrong.
const FETCH: u16 = 1;

const PATIENCE: Duration = Duration::from_secs(60);

#[tokio::main]
async fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let worker = Context::new()?.tokio_worker()?;
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["serve", address] => {
            let listener = worker.listen(address)?;
            println!("listening on {}", listener.local_addr());
            serve(&worker, &listener, PAGES).await
        }
        ["fetch", address] => fetch(&worker, address, PAGES).await,
        _ => Err("usage: serve ADDRESS | fetch ADDRESS".into()),
    }
}

/// A cache has more pages than one transfer moves.
fn cache_pages(pages: usize) -> usize {
    pages + pages / 4 + 1
}

/// Stands in for what a model would have computed.
fn contents(page: usize) -> Vec<u64> {
    (0..PAGE / 8).map(|word| (page * PAGE + word + 1) as u64).collect()
}

pub(crate) async fn serve(
    worker: &Worker<Shared>,
    listener: &Listener<Shared>,
    pages: usize,
) -> Result<()> {
    // An adapter reads a region in place, and any number of transfers may share it.
    let cache = worker.context().region(cache_pages(pages) * PAGE, Access::NONE)?;
    for page in 0..cache_pages(pages) {
        cache.write(page * PAGE, &contents(page))?;
    }
    worker.on_message(FETCH, move |mut call: Message<Shared>| {
        let (Some(responder), cache) = (call.responder(), cache.clone()) else { return };
        tokio::spawn(async move {
            let complaint = put_pages(call, cache).await.err().map(|error| error.to_string());
            let reply = complaint.unwrap_or_default().into_bytes();
            _ = responder.start_reply(&[], reply).timeout(PATIENCE).await;
        });
    })?;
    loop {
        let client = listener.start_accept().await?;
        // The task keeps the endpoint open until its client leaves.
        tokio::spawn(async move {
            if let Err(error) = client.closed().await {
                eprintln!("{error}");
            }
        });
    }
}

async fn put_pages(call: Message<Shared>, cache: Region) -> Result<()> {
    let (client, key) = (call.endpoint()?, Key::from_bytes(call.header())?);
    let moves = call.start_recv(vec![[0u32; 2]; PAGES]).timeout(PATIENCE).await?;
    let target = client.start_unpack(&key).timeout(PATIENCE).await?;
    let pieces: Vec<_> = moves.buffer[..moves.envelope.len / size_of::<[u32; 2]>()]
        .iter()
        .map(|&[from, to]| Piece {
            local: from as usize * PAGE,
            remote: to as usize * PAGE,
            len: PAGE,
        })
        .collect();
    // A page that is out of range on either side fails the whole batch, before any byte moves.
    let signal = Signal::set(target.len().saturating_sub(8), 1);
    target.start_put_batch(cache, &pieces, Some(signal)).timeout(PATIENCE).await?;
    Ok(())
}

pub(crate) async fn fetch(worker: &Worker<Shared>, address: &str, pages: usize) -> Result<()> {
    // The signal's word follows the pages. A service that reuses its pages after a timeout should
    // make this region revocable, and revoke the key first.
    let signal = cache_pages(pages) * PAGE;
    let cache = worker.context().region(signal + 8, Access::WRITE)?;
    let scatter = |index: usize, stride: usize| (index * stride % cache_pages(pages)) as u32;
    let moves: Vec<_> = (0..pages).map(|i| [scatter(i, 7919), scatter(i, 104_729)]).collect();

    let server = worker.start_connect(address, &[]).await?;
    let start = Instant::now();
    let Answered { buffer: moves, reply, .. } =
        server.start_call(FETCH, &cache.key().to_bytes(), moves, PATIENCE).await?;
    if !reply.is_empty() {
        let text = reply.truncating().start_recv(vec![0u8; 1024]).timeout(PATIENCE).await?;
        return Err(String::from_utf8_lossy(&text.buffer).trim_end_matches('\0').into());
    }
    server.start_wait_until(&cache, signal, Until::Equal(1)).timeout(PATIENCE).await?;
    let elapsed = start.elapsed();

    let mut page = vec![0u64; PAGE / 8];
    for [from, to] in moves {
        cache.read(to as usize * PAGE, &mut page)?;
        if page != contents(from as usize) {
            return Err(format!("page {from} did not arrive whole").into());
        }
    }
    println!("{pages} pages arrived intact over {} in {elapsed:.1?}", server.transport());
    Ok(())
}
