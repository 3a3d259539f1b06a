//! Requests as futures on any executor, the descriptor for epoll, and workers that threads share.

use std::future::Future;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use farside::ErrorKind::TimedOut;
use farside::{Atomic, Signal, Transport, Until, Worker};
use rustix::event::epoll;

use crate::cases::{LONG, MOMENT, rounds};
use crate::on_every_transport;
use crate::support::{PATIENCE, Side, Test, assert_error, assert_same, pattern};

on_every_transport!(
    every_request_is_a_future,
    a_future_wakes_its_latest_waker,
    the_descriptor_loses_no_wake_up,
    threads_share_a_worker,
);

/// Polls only when it is woken, so a lost wake-up hangs.
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    struct Unpark(Thread);

    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }

    let (waker, mut future) = (Waker::from(Arc::new(Unpark(thread::current()))), pin!(future));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(outcome) => return outcome,
            Poll::Pending => thread::park(),
        }
    }
}

fn every_request_is_a_future(transport: Transport) {
    Test::on(transport).run(2, |process| {
        let context = process.context();
        let worker = context.worker().unwrap();
        let server = async || -> farside::Result<()> {
            let region =
                context.region_builder(farside::Access::ALL).revocable(true).build(8 + LONG)?;
            let endpoint = process.listen(&worker).start_accept().await?;
            endpoint.start_send(1, region.key().to_bytes()).await?;
            endpoint.start_wait_until(&region, 0, Until::AtLeast(1)).await?;
            endpoint.start_send(2, region.range(8..)?).await?;
            endpoint.closed().await
        };
        let client = async || -> farside::Result<()> {
            let endpoint = worker.start_connect(process.peer(0).hear_text(), &[]).await?;
            let key = endpoint.start_recv(1, vec![0u8; 100]).await?;
            let key = farside::Key::from_bytes(&key.buffer[..key.envelope.len])?;
            let remote = endpoint.start_unpack(&key).await?;
            remote.start_put_signal(8, pattern(1, LONG), Signal::set(0, 1)).await?;
            endpoint.start_flush().await?;
            assert_eq!(remote.start_fetch(0, Atomic::Add(1u64)).await?, 1);
            assert_same(&remote.start_get(8, vec![0u8; LONG]).await?, &pattern(1, LONG));
            assert_same(&endpoint.start_recv(2, vec![0u8; LONG]).await?.buffer, &pattern(1, LONG));
            assert_error(endpoint.start_recv(3, vec![0u8]).timeout(MOMENT).await, TimedOut, &[]);
            endpoint.start_close().await
        };
        if process.rank == 0 { block_on(server()) } else { block_on(client()) }.unwrap();
    });
}

/// Answers each number after a pause that varies, to catch the other side at each step of falling asleep.
fn echo(side: &Side, count: usize) {
    for round in 0..count {
        let mut word = [0usize];
        side.endpoint.recv(1, &mut word).unwrap();
        let (start, pause) =
            (Instant::now(), Duration::from_micros([0, 3, 10, 30, 100, 1500][round % 6]));
        while start.elapsed() < pause {}
        side.endpoint.send(1, &word).unwrap();
    }
}

fn a_future_wakes_its_latest_waker(transport: Transport) {
    let count = rounds(1200);
    Test::on(transport).pair(
        |server| echo(server, count),
        |client| {
            for round in 0..count {
                let mut reply = client.endpoint.start_recv(1, vec![0usize]);
                assert!(
                    Pin::new(&mut reply).poll(&mut Context::from_waker(Waker::noop())).is_pending()
                );
                client.endpoint.send(1, &[round]).unwrap();
                assert_eq!(block_on(reply).unwrap().buffer, [round]);
            }
        },
    );
}

fn the_descriptor_loses_no_wake_up(transport: Transport) {
    let count = rounds(1200);
    Test::on(transport).pair(
        |server| echo(server, count),
        |client| {
            let (worker, poller) =
                (&client.worker, epoll::create(epoll::CreateFlags::CLOEXEC).unwrap());
            let (data, flags) = (epoll::EventData::new_u64(0), epoll::EventFlags::IN);
            epoll::add(&poller, worker.descriptor().unwrap(), data, flags).unwrap();
            let is_readable_within = |timeout: Duration| {
                let mut events = [epoll::Event { flags, data }];
                epoll::wait(&poller, &mut events, Some(&timeout.try_into().unwrap())).unwrap() == 1
            };
            let turn = |worker: &Worker| {
                assert!(!worker.arm().unwrap() || is_readable_within(PATIENCE), "no wake-up came");
                worker.progress().unwrap();
            };
            for round in 0..count {
                let reply = client.endpoint.start_recv(1, vec![0usize]);
                client.endpoint.send(1, &[round]).unwrap();
                while !reply.is_done() {
                    turn(worker);
                }
                assert_eq!(reply.wait().unwrap().buffer, [round]);
            }

            let never = client.endpoint.start_recv(2, vec![0u8]);
            while worker.progress().unwrap() || !worker.arm().unwrap() {}
            assert!(!is_readable_within(MOMENT), "it is readable with nothing to report");
            let never = never.timeout(MOMENT);
            while !never.is_done() {
                turn(worker);
            }
        },
    );
}

fn threads_share_a_worker(transport: Transport) {
    const THREADS: u64 = 4;
    let count = rounds(1000) as u64;
    Test::on(transport).run(2, |process| {
        let (context, line) = (process.context(), process.peer(1 - process.rank));
        let worker = context.shared_worker().unwrap();
        let endpoint = match process.rank {
            0 => process.listen(&worker).accept().unwrap(),
            _ => process.connect(&worker),
        };
        let region = context.region(8, farside::Access::ATOMIC).unwrap();
        line.tell_key(&region.key());
        let remote = endpoint.unpack(&line.hear_key()).unwrap();
        let exchange = |tag| {
            for round in 0..count {
                let reply = endpoint.start_recv(tag, vec![0u64; 2]);
                remote.fetch_add(0, 1).unwrap();
                endpoint.send(tag, &[tag, round]).unwrap();
                let reply = if tag % 2 == 0 { reply.wait() } else { block_on(reply) };
                assert_eq!(reply.unwrap().buffer, [tag, round]);
            }
        };
        thread::scope(|scope| {
            (0..THREADS).for_each(|tag| drop(scope.spawn(move || exchange(tag))))
        });
        assert_eq!(region.load(0).unwrap(), THREADS * count);
        line.sync();
    });
}
