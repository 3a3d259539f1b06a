//! Shared workers on tokio's multi-threaded runtime.

use std::time::Duration;

use farside::{Access, Atomic, Endpoint, ErrorKind, Message, Result, Shared, Transport, Worker};
use tokio::runtime::Builder;
use tokio::task::JoinSet;

use crate::cases::{KIB, LONG, MOMENT, rounds};
use crate::event_loops::block_on;
use crate::on_every_transport;
use crate::support::{Process, Test, assert_error, assert_same, eventually, pattern};

on_every_transport!(
    spawned_tasks_share_an_endpoint,
    a_receive_that_loses_a_select_loses_no_message,
    handlers_run_while_no_task_awaits,
    requests_end_wherever_they_are_awaited,
    an_idle_service_sleeps,
);

/// Runs `part` on each end of a connection that spawned tasks have made.
fn on_tokio(
    transport: Transport,
    part: impl AsyncFnOnce(&Process, Worker<Shared>, Endpoint<Shared>) -> Result<()>,
) {
    Test::on(transport).run(2, |process| {
        let mut runtime = Builder::new_multi_thread();
        runtime.worker_threads(3).enable_all().build().unwrap().block_on(async {
            let worker = process.context().tokio_worker().unwrap();
            let listener = (process.rank == 0).then(|| process.listen(&worker));
            let connecting = match &listener {
                Some(listener) => listener.start_accept(),
                None => worker.start_connect(process.peer(0).hear_text(), &[]),
            };
            let endpoint = tokio::spawn(connecting).await.unwrap().unwrap();
            part(process, worker.clone(), endpoint.clone()).await.unwrap();
            process.barrier();
        });
    });
}

#[test]
fn a_tokio_worker_needs_a_runtime() {
    Test::on(Transport::Tcp).run(1, |process| {
        assert_error(process.context().tokio_worker(), ErrorKind::InvalidInput, &["runtime"]);
    });
}

fn spawned_tasks_share_an_endpoint(transport: Transport) {
    const TASKS: usize = 16;
    const LEN: usize = 5 * KIB;
    let count = rounds(100);
    on_tokio(transport, async |process, worker, endpoint| {
        let region = worker.context().region(8 + TASKS * LEN, Access::ALL)?;
        let line = process.peer(1 - process.rank);
        line.tell_key(&region.key());
        let (key, mut tasks) = (line.hear_key(), JoinSet::<Result<()>>::new());
        for task in 0..TASKS {
            let (endpoint, key, place) = (endpoint.clone(), key.clone(), 8 + task * LEN);
            tasks.spawn(async move {
                let remote = endpoint.start_unpack(&key).await?;
                for seed in (0..count).map(|round| round * TASKS + task) {
                    remote.start_put(place, pattern(seed, LEN)).await?;
                    endpoint.start_flush().await?;
                    let back = remote.start_get(place, vec![0u8; LEN]).await?;
                    remote.start_fetch(0, Atomic::Add(1u64)).await?;
                    endpoint.start_send(task as u64, back).await?;
                    let theirs = endpoint.start_recv(task as u64, vec![0u8; LEN]).await?;
                    assert_same(&theirs.buffer, &pattern(seed, LEN));
                }
                Ok(())
            });
        }
        tasks.join_all().await.into_iter().collect::<Result<()>>()?;
        assert_eq!(region.load(0)?, (TASKS * count) as u64);
        Ok(())
    });
}

fn a_receive_that_loses_a_select_loses_no_message(transport: Transport) {
    let lens = || (0..rounds(400)).map(|i| if i % 10 == 9 { LONG } else { [8, 20 * KIB][i % 2] });
    on_tokio(transport, async |process, _, endpoint| {
        if process.rank == 1 {
            process.barrier();
            for (seed, len) in lens().enumerate() {
                endpoint.start_send(1, pattern(seed, len)).await?;
            }
            return Ok(());
        }
        tokio::select! {
            _ = endpoint.start_recv(1, vec![0u8; 8]) => panic!("nothing has been sent"),
            () = tokio::time::sleep(Duration::from_millis(5)) => process.barrier(),
        }
        let receiving = tokio::spawn(async move {
            for (seed, len) in lens().enumerate() {
                // The rival wins a few times, also when both are ready, and at last gives way.
                for turns in 0.. {
                    let rival = async {
                        for _ in 0..turns {
                            tokio::task::yield_now().await;
                        }
                    };
                    tokio::select! {
                        biased;
                        () = rival, if turns < 5 => {}
                        received = endpoint.start_recv(1, vec![0u8; len]) => {
                            assert_same(&received.unwrap().buffer, &pattern(seed, len));
                            break;
                        }
                    }
                }
            }
        });
        receiving.await.unwrap();
        Ok(())
    });
}

fn handlers_run_while_no_task_awaits(transport: Transport) {
    on_tokio(transport, async |process, worker, endpoint| {
        let echo = |message: Message<Shared>| {
            tokio::spawn(async move {
                let (client, buffer) = (message.endpoint().unwrap(), vec![0u8; message.len()]);
                let payload = message.start_recv(buffer).await.unwrap().buffer;
                client.start_send(1, payload).await.unwrap();
            });
        };
        worker.on_message(1, echo)?;
        process.barrier();
        if process.rank == 1 {
            for len in [0, 8, LONG] {
                endpoint.start_send_active(1, &[], pattern(1, len)).await?;
                assert_same(
                    &endpoint.start_recv(1, vec![0u8; len]).await?.buffer,
                    &pattern(1, len),
                );
            }
        }
        Ok(())
    });
}

/// The answers come after pauses that find each way of polling at each step of giving up.
fn requests_end_wherever_they_are_awaited(transport: Transport) {
    let count = rounds(240);
    let ask = move |endpoint: Endpoint<Shared>| async move {
        for round in 0..count {
            let pause = [0u64, 10, 100, 190, 210, 1500][round % 6];
            let word = endpoint.start_send(1, vec![pause]).await.unwrap();
            assert_eq!(endpoint.start_recv(1, word).await.unwrap().buffer, [pause]);
        }
    };
    Test::on(transport).run(2, |process| {
        if process.rank == 0 {
            let listener = process.listen(&process.context().worker().unwrap());
            for _ in 0..2 {
                let (endpoint, mut pause) = (listener.accept().unwrap(), [0u64]);
                while endpoint.recv(1, &mut pause).is_ok() {
                    let start = std::time::Instant::now();
                    while start.elapsed() < Duration::from_micros(pause[0]) {}
                    endpoint.send(1, &pause).unwrap();
                }
            }
            return;
        }
        let address = process.peer(0).hear_text();
        for mut builder in [Builder::new_current_thread(), Builder::new_multi_thread()] {
            let runtime = builder.build().unwrap();
            let worker = runtime.block_on(async { process.context().tokio_worker().unwrap() });
            let endpoint = worker.connect(&address).unwrap();
            runtime.block_on(ask(endpoint.clone()));
            runtime.block_on(runtime.spawn(ask(endpoint.clone()))).unwrap();
            block_on(ask(endpoint.clone()));
            drop(runtime);
            block_on(ask(endpoint));
        }
    });
}

fn an_idle_service_sleeps(transport: Transport) {
    on_tokio(transport, async |_, worker, endpoint| {
        worker.on_message(1, drop)?;
        let idle = tokio::spawn(endpoint.start_recv(2, vec![0u8]));
        endpoint.start_send(1, vec![0u8]).await?;
        endpoint.start_recv(1, vec![0u8]).await?;
        let clock = || rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime);
        let cpu_time = || Duration::try_from(clock()).unwrap();
        eventually("no thread polls", || {
            let before = cpu_time();
            std::thread::sleep(4 * MOMENT);
            cpu_time() - before < 4 * MOMENT / 100
        });
        idle.abort();
        Ok(())
    });
}
