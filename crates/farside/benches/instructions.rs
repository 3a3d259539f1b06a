//! Runs small operations for `bench/instructions` to count. Both ends are on this thread, and only
//! the function `counted` is measured.

use std::hint::black_box;

use farside::{Access, Collective, Context, Op, Piece, Result, Team};

/// Few enough to fit every queue, so that no operation waits.
const BURST: usize = 32;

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
    if ["barrier", "allreduce"].contains(&&*operation) {
        return collectives(&context, &operation, count);
    }
    let (server, client) = (context.worker()?, context.worker()?);
    let listener = server.listen("127.0.0.1:0")?;
    let connecting = client.start_connect(listener.local_addr(), &[]);
    let (receiver, sender) = (listener.accept()?, connecting.wait()?);
    let region = context.region(8 * BURST, Access::ALL)?;
    let remote = sender.unpack(&region.key())?;
    let (data, mut buffer) = (black_box(vec![1u8; 8]), black_box(vec![0u8; 8]));
    let pieces: Vec<_> =
        (0..BURST).map(|index| Piece { local: 0, remote: 8 * index, len: 8 }).collect();

    for burst in 0..8 + count / BURST {
        // The first bursts make the queues and get credit.
        let run = |name: &str, work: &mut dyn FnMut() -> Result<()>| {
            if burst >= 8 && name == operation { counted(work) } else { work() }
        };
        run("put", &mut || (0..BURST).try_for_each(|_| remote.put(0, &data)))?;
        run("batched_put", &mut || remote.put_batch(&data, &pieces, None))?;
        run("send", &mut || (0..BURST).try_for_each(|_| sender.send(0, &data)))?;
        client.progress()?;
        run("recv", &mut || (0..BURST).try_for_each(|_| receiver.recv(0, &mut buffer).map(drop)))?;
        server.progress()?;
        client.progress()?;
    }
    Ok(())
}

/// Counts one of two ranks. The other has started its call by then, so nothing waits.
fn collectives(context: &Context, operation: &str, count: usize) -> Result<()> {
    let root = std::net::TcpListener::bind("127.0.0.1:0").and_then(|free| free.local_addr());
    let root = &root.expect("loopback has a free port").to_string();
    let [team, other] = std::thread::scope(|scope| {
        let joining = [0, 1].map(|rank| scope.spawn(move || Team::join(context, rank, 2, root)));
        joining.map(|rank| rank.join().expect("joining does not panic"))
    });
    let (team, other) = (team?, other?);
    for call in 0..1000 + count {
        let run = |work: &mut dyn FnMut() -> Result<()>| {
            if call >= 1000 { counted(work) } else { work() }
        };
        if operation == "barrier" {
            let started = other.start_in_place(&Collective::barrier(), ());
            run(&mut || team.barrier())?;
            started.wait()?;
        } else {
            let started = other.start_in_place(&Collective::allreduce(Op::Sum), vec![1.0f64]);
            run(&mut || team.allreduce(black_box(&mut [1.0f64]), Op::Sum))?;
            started.wait()?;
        }
    }
    Ok(())
}
