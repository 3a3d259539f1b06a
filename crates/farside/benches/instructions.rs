//! Runs small operations for `bench/instructions` to count. Both ends are on this thread, and only
//! the function `counted` is measured.

use std::hint::black_box;

use farside::{Access, Context, Mode, Outcome, Piece, Request, Result, Worker};

/// Few enough to fit every queue, so that no operation waits.
const BURST: usize = 32;
/// The first bursts make the queues and get credit.
const WARM_UP: usize = 16;

#[inline(never)]
fn counted(work: &mut dyn FnMut() -> Result<()>) -> Result<()> {
    black_box(work)()
}

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let (operation, count) =
        (arguments.next(), arguments.next().and_then(|count| count.parse::<usize>().ok()));
    let (Some(operation), Some(count)) = (operation, count) else {
        eprintln!("run this through bench/instructions");
        return Ok(());
    };
    let context = Context::new()?;
    match arguments.next().as_deref() {
        Some("shared") => {
            pair(context.shared_worker()?, context.shared_worker()?, &operation, count)
        }
        _ => pair(context.worker()?, context.worker()?, &operation, count),
    }
}

/// Requests in flight, and the buffers of those that are not.
struct Window<T: Outcome<M>, M: Mode> {
    buffers: Vec<Vec<u8>>,
    requests: Vec<Request<T, M>>,
}

impl<T: Outcome<M>, M: Mode> Window<T, M> {
    fn new() -> Self {
        Self { buffers: vec![vec![0; 8]; BURST], requests: Vec::new() }
    }

    fn start(&mut self, start: impl FnMut(Vec<u8>) -> Request<T, M>) -> Result<()> {
        self.requests.extend(self.buffers.drain(..).map(start));
        Ok(())
    }

    fn wait(&mut self, buffer_of: impl Fn(T) -> Vec<u8>) -> Result<()> {
        for request in self.requests.drain(..) {
            self.buffers.push(buffer_of(request.wait().map_err(Into::into)?));
        }
        Ok(())
    }
}

fn pair<M: Mode>(
    server: Worker<M>,
    client: Worker<M>,
    operation: &str,
    count: usize,
) -> Result<()> {
    let listener = server.listen("127.0.0.1:0")?;
    let connecting = client.start_connect(listener.local_addr(), &[]);
    let (receiver, sender) = (listener.accept()?, connecting.wait()?);
    let region = server.context().region(8 * BURST, Access::ALL)?;
    let remote = sender.unpack(&region.key())?;
    let (data, mut buffer) = (black_box(vec![1u8; 8]), black_box(vec![0u8; 8]));
    let pieces: Vec<_> =
        (0..BURST).map(|index| Piece { local: 0, remote: 8 * index, len: 8 }).collect();
    let (mut sends, mut receives) = (Window::new(), Window::new());

    for burst in 0..WARM_UP + count / BURST {
        let run = |name: &str, work: &mut dyn FnMut() -> Result<()>| {
            if burst >= WARM_UP && name == operation { counted(work) } else { work() }
        };
        run("put", &mut || (0..BURST).try_for_each(|_| remote.put(0, &data)))?;
        run("batched_put", &mut || remote.put_batch(&data, &pieces, None))?;
        run("send", &mut || (0..BURST).try_for_each(|_| sender.send(0, &data)))?;
        client.progress()?;
        run("recv", &mut || (0..BURST).try_for_each(|_| receiver.recv(0, &mut buffer).map(drop)))?;
        server.progress()?;
        client.progress()?;

        run("started_put", &mut || sends.start(|data| remote.start_put(0, data)))?;
        run("started_put", &mut || sends.wait(|data| data))?;
        run("started_recv", &mut || receives.start(|buffer| receiver.start_recv(0, buffer)))?;
        run("started_send", &mut || sends.start(|data| sender.start_send(0, data)))?;
        run("started_send", &mut || sends.wait(|data| data))?;
        client.progress()?;
        run("started_recv", &mut || receives.wait(|received| received.buffer))?;
        server.progress()?;
        client.progress()?;
    }
    Ok(())
}
