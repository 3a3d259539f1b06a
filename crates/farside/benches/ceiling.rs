//! Streams puts, gets or messages between registered buffers, for `bench/ceiling`. Both ends are on this
//! thread, and only the function `counted` is measured.

use std::collections::VecDeque;
use std::hint::black_box;
use std::time::Instant;

use farside::{Access, Buf, Context, Endpoint, Request, Result};

/// Operations in flight.
const WINDOW: usize = 16;

#[inline(never)]
fn counted(work: &mut dyn FnMut() -> Result<()>) -> Result<()> {
    black_box(work)()
}

/// The work requests and doorbells of both ends.
fn costs(ends: [&Endpoint; 2]) -> [u64; 2] {
    let [first, second] = ends.map(Endpoint::counters);
    [first.work_requests + second.work_requests, first.posts + second.posts]
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let numbers: Vec<usize> = arguments.iter().filter_map(|text| text.parse().ok()).collect();
    let ([operation, ..], &[len, count]) = (&arguments[..], &numbers[..]) else {
        eprintln!("run this through bench/ceiling");
        return Ok(());
    };
    let context = Context::new()?;
    let (server, client) = (context.worker()?, context.worker()?);
    let listener = server.listen("127.0.0.1:0")?;
    let connecting = client.start_connect(listener.local_addr(), &[]);
    let (receiver, sender) = (listener.accept()?, connecting.wait()?);
    let region = context.region(len, Access::READ_WRITE)?;
    let remote = sender.unpack(&region.key())?;
    let mut buffers = (0..2 * WINDOW).map(|_| context.buf(len)).collect::<Result<Vec<Buf>>>()?;

    let mut stream = |count: usize| {
        let (mut flights, mut started) = (VecDeque::<(Request<Buf>, _)>::new(), 0);
        while started < count || !flights.is_empty() {
            while started < count && flights.len() < WINDOW {
                let mut next = || buffers.pop().expect("each flight has two buffers");
                flights.push_back(match operation.as_str() {
                    "put" => (remote.start_put(0, next()), None),
                    "get" => (remote.start_get(0, next()), None),
                    _ => {
                        let receive = receiver.start_recv(0, next());
                        (sender.start_send(0, next()), Some(receive))
                    }
                });
                started += 1;
            }
            for (request, receive) in flights.drain(..) {
                while !(receive.as_ref().is_none_or(Request::is_done) & request.is_done()) {
                    server.progress()?;
                }
                buffers.push(request.wait()?);
                buffers.extend(receive.map(Request::wait).transpose()?.map(|it| it.buffer));
            }
        }
        sender.flush()
    };
    // The first rounds register the buffers, and borrow room and credit.
    stream(32 * WINDOW)?;
    let (before, start) = (costs([&sender, &receiver]), Instant::now());
    counted(&mut || stream(count))?;
    let (seconds, after) = (start.elapsed().as_secs_f64(), costs([&sender, &receiver]));
    let [requests, doorbells] =
        [0, 1].map(|index| (after[index] - before[index]) as f64 / count as f64);
    println!("{:.2} {requests:.1} {doorbells:.1}", (len * count) as f64 / seconds / 1e9);
    Ok(())
}
