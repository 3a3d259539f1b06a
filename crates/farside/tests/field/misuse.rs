//! Safe code that tries to break the library: it forgets, drops, panics and re-enters.

use std::cell::{Cell, RefCell};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::rc::Rc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use farside::{Access, ErrorKind, Foreign, Message, Shared, Transport, Worker};

use crate::on_every_transport;
use crate::routine::{LONG, connect_within, exercise};
use crate::support::{PATIENCE, Side, Test, assert_error, assert_same, eventually, pattern};

on_every_transport!(
    a_late_answer_reaches_no_buffer_that_was_given_up,
    a_callback_may_drop_every_handle,
    a_waker_that_panics_stops_nothing,
    a_log_subscriber_that_panics_stops_nothing,
    a_log_subscriber_that_uses_a_shared_worker_does_not_deadlock,
    a_sleeping_owner_is_served_after_a_sandbox_has_denied_membarrier,
    the_owner_of_exposed_memory_may_use_the_worker,
);

fn a_late_answer_reaches_no_buffer_that_was_given_up(transport: Transport) {
    Test::on(transport).pair(
        |user| {
            let remote = user.unpack();
            user.stop();
            let (mut borrowed, mut kept) = (vec![0u8; LONG], Vec::new());
            let cancelled = remote.start_get(0, vec![0u8; LONG]).timeout(Duration::from_millis(9));
            kept.extend(cancelled.wait().err().map(|failed| failed.buffer));
            let pooled = [(); 2].map(|()| user.context.buf(LONG).unwrap());
            let [dropped, forgotten] = pooled.map(|buffer| remote.start_get(0, buffer));
            drop(dropped);
            std::mem::forget(forgotten);
            let mut fresh = [(); 2].map(|()| user.context.buf(LONG).unwrap());
            fresh.iter_mut().for_each(|buffer| buffer.fill(0));
            // A callback's panic unwinds through a call that has only borrowed its buffer.
            let soon = user.endpoint.start_recv(9, vec![0u8]).timeout(Duration::from_millis(50));
            soon.on_complete(|_| panic!("on purpose"));
            let wait = || {
                _ = remote.get(0, &mut borrowed);
                while user.worker.wait(PATIENCE).unwrap() {}
            };
            assert!(catch_unwind(AssertUnwindSafe(wait)).is_err());
            kept.push(borrowed);
            kept.iter_mut().for_each(|buffer| buffer.fill(0));
            user.resume();
            // Where an adapter was writing, only the endpoint's end could free the buffer.
            remote
                .flush()
                .unwrap_or_else(|error| assert_eq!(transport, Transport::Verbs, "{error}"));
            for buffer in kept.iter().map(|it| &it[..]).chain(fresh.iter().map(|it| &it[..])) {
                assert_same(buffer, &vec![0; LONG]);
            }
        },
        |owner| {
            let region = owner.context.region_builder(Access::ALL).revocable(true).build(LONG);
            region.as_ref().unwrap().write(0, &pattern(1, LONG)).unwrap();
            owner.offer_region(region.unwrap());
        },
    );
}

fn a_callback_may_drop_every_handle(transport: Transport) {
    Test::on(transport).run(1, |process| {
        let context = process.context();
        let (client, server) = (context.worker().unwrap(), context.worker().unwrap());
        let (near, far) = connect_within(process, &client, &server).unwrap();
        let (ending, calls) = (far.closed(), Rc::new(Cell::new(0)));
        let (pending, own_calls) = (far.start_recv(1, vec![0u8; 8]), calls.clone());
        let handles = Rc::new(RefCell::new(None));
        let own = handles.clone();
        let handler = move |message: Message| {
            let (worker, endpoint, pending): (Worker, farside::Endpoint, _) = own.take().unwrap();
            // It re-enters with a wait, replaces itself, and then lets go of the last `Worker`.
            assert_same(&message.into_vec().unwrap(), &pattern(1, LONG));
            worker.progress().and_then(|_| worker.on_message(1, drop::<Message>)).unwrap();
            endpoint.send(2, "bye").unwrap();
            drop((pending, endpoint, worker));
            own_calls.set(own_calls.get() + 1);
        };
        server.on_message(1, handler).unwrap();
        handles.replace(Some((server, far, pending)));
        let sends = [(); 2].map(|()| near.start_send_active(1, &[], pattern(1, LONG)));
        ending.timeout(PATIENCE).wait().unwrap();
        assert_eq!((calls.get(), Rc::strong_count(&calls)), (1, 1));
        assert_eq!(near.recv(2, &mut [0u8; 8]).unwrap().len, 3);
        assert!(sends.iter().all(|send| send.done_within(PATIENCE)));
    });
}

fn a_waker_that_panics_stops_nothing(transport: Transport) {
    struct Bomb(AtomicUsize);

    impl Wake for Bomb {
        fn wake(self: Arc<Self>) {
            self.0.fetch_add(1, SeqCst);
            panic!("on purpose");
        }

        fn wake_by_ref(self: &Arc<Self>) {}
    }

    let finish = |side: &Side| exercise(&side.context, &side.endpoint);
    Test::on(transport).pair(
        |side| {
            let bomb = Arc::new(Bomb(AtomicUsize::new(0)));
            let waker = Waker::from(bomb.clone());
            let mut receives = [(); 3].map(|()| side.endpoint.start_recv(9, vec![0u8; 8]));
            for receive in &mut receives {
                assert!(Pin::new(receive).poll(&mut Context::from_waker(&waker)).is_pending());
            }
            side.tell(&[]);
            // The service thread wakes them. One panic must not cost the others their wake-up.
            eventually("all three are woken", || bomb.0.load(SeqCst) == 3);
            receives.into_iter().for_each(|receive| drop(receive.wait().unwrap()));
            finish(side);
        },
        |side| {
            side.hear();
            side.worker
                .gather(|| (0..3).for_each(|_| drop(side.endpoint.start_send(9, vec![1u8]))));
            finish(side);
        },
    );
}

fn a_log_subscriber_that_panics_stops_nothing(transport: Transport) {
    Test::on(transport).run(1, |process| {
        let context = process.context();
        let [client, server] = [(); 2].map(|()| context.shared_worker().unwrap());
        let (near, far) = connect_within(process, &client, &server).unwrap();
        let writer = || -> std::io::Sink { panic!("on purpose") };
        tracing_subscriber::fmt().with_max_level(tracing::Level::INFO).with_writer(writer).init();
        let receiving = far.start_recv(1, vec![0u8; 8]);
        near.send_active(7, &[], "nobody handles this").unwrap();
        assert_error(near.flush(), ErrorKind::UnknownHandler, &[]);
        near.abort();
        assert_error(receiving.timeout(PATIENCE).wait(), ErrorKind::PeerLost, &[]);
    });
}

fn a_log_subscriber_that_uses_a_shared_worker_does_not_deadlock(transport: Transport) {
    Test::on(transport).run(1, |process| {
        let context = process.context();
        let [client, server] = [(); 2].map(|()| context.shared_worker().unwrap());
        let (near, far) = connect_within(process, &client, &server).unwrap();
        let (endpoint, (called, calls)) = (far.clone(), mpsc::channel());
        let writer = move || {
            _ = called.send(endpoint.check());
            std::io::sink()
        };
        tracing_subscriber::fmt().with_max_level(tracing::Level::INFO).with_writer(writer).init();
        near.send_active(7, &[], "nobody handles this").unwrap();
        assert_error(near.flush(), ErrorKind::UnknownHandler, &[]);
        if let Err(error) = calls.recv_timeout(PATIENCE).unwrap() {
            assert!(error.to_string().contains("from within one of its own calls"), "{error}");
        }
        near.send(1, "on").unwrap();
        far.recv(1, &mut [0u8; 2]).unwrap();
    });
}

fn a_sleeping_owner_is_served_after_a_sandbox_has_denied_membarrier(transport: Transport) {
    Test::on(transport).run(1, |process| {
        let context = process.context();
        let (client, server) = (context.worker().unwrap(), context.worker().unwrap());
        let (near, _far) = connect_within(process, &client, &server).unwrap();
        let region = context.region_builder(Access::ALL).revocable(true).build(8).unwrap();
        let remote = near.unpack(&region.key()).unwrap();
        crate::seccomp::deny(&[libc::SYS_membarrier]);
        // This gives the owner its bias back. From then on only the service thread can answer.
        server.progress().unwrap();
        remote.start_put(0, vec![7u64]).timeout(PATIENCE).wait().unwrap();
        near.start_flush().timeout(PATIENCE).wait().unwrap();
        assert_eq!(region.load(0).unwrap(), 7);
    });
}

fn the_owner_of_exposed_memory_may_use_the_worker(transport: Transport) {
    struct Owner(#[expect(dead_code)] Vec<u8>, Worker<Shared>, mpsc::Sender<()>);

    impl Drop for Owner {
        fn drop(&mut self) {
            self.1.progress().unwrap();
            self.2.send(()).unwrap();
        }
    }

    Test::on(transport).run(1, |process| {
        let context = process.context();
        let [client, server] = [(); 2].map(|()| context.shared_worker().unwrap());
        let (near, _far) = connect_within(process, &client, &server).unwrap();
        let (mut bytes, (dropped, hears)) = (vec![0u8; 64], mpsc::channel());
        // SAFETY: the owner keeps the vector, and never looks into it.
        let memory = unsafe { Foreign::new(bytes.as_mut_ptr(), 64, Owner(bytes, server, dropped)) };
        let region = context.region_builder(Access::ALL).expose(memory).unwrap();
        // The peer's hold is the last thing to keep the memory.
        let _remote = near.unpack(&region.key()).unwrap();
        drop(region);
        hears.recv_timeout(PATIENCE).unwrap();
    });
}
