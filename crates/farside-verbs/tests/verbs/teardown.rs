//! Objects dropped in every order, with work outstanding.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use farside_verbs::cm::{Connection, Listener, Options};
use farside_verbs::*;

use crate::link::*;

/// Drops `objects` in the `number`th of their orders, and says how many orders there are.
fn drop_in_order(mut objects: Vec<Box<dyn Any>>, mut number: usize, unwinding: bool) -> usize {
    let orders = (1..=objects.len()).product();
    let mut ordered = Vec::new();
    for left in (1..=objects.len()).rev() {
        ordered.push(objects.remove(number % left));
        number /= left;
    }
    let outcome = catch_unwind(AssertUnwindSafe(move || {
        let _dropped_first_to_last = ordered;
        if unwinding {
            resume_unwind(Box::new(()));
        }
    }));
    assert_eq!(outcome.is_err(), unwinding);
    orders
}

/// A queue pair that is its own peer, with a receive posted, completions unpolled and an event untaken.
fn busy_objects(device: &Device) -> Vec<Box<dyn Any>> {
    let context = device.open().unwrap();
    let domain = context.protection_domain().unwrap();
    let channel = context.completion_channel().unwrap();
    let completions = channel.completion_queue(8).unwrap();
    let shared = domain.shared_receive_queue(2).unwrap();
    let memory = domain.expose(8, Access::REMOTE_WRITE).unwrap();
    let builder = domain.queue_pair(&completions).sends(2);
    let pair = builder.shared_receive_queue(&shared).build().unwrap();
    pair.connect(&path(&pair, &pair), 0, pair.number(), 0).unwrap();
    shared.post_receive(0, domain.buffer(8).unwrap()).unwrap();
    completions.arm().unwrap();
    let write = Work::write(domain.buffer(8).unwrap(), memory.remote_address());
    pair.post(write).unwrap();
    vec![
        Box::new((context, domain)),
        Box::new(channel),
        Box::new(completions),
        Box::new(shared),
        Box::new(memory),
        Box::new(pair),
    ]
}

fn drop_busy_objects_in_every_order() {
    let device = &devices()[0];
    for number in 0..720 {
        let orders = drop_in_order(busy_objects(device), number, number % 7 < 3);
        assert_eq!(orders, 720);
    }
}

#[test]
#[ignore = "needs the lab"]
fn verbs_objects_leave_nothing_in_the_kernel() {
    drop(busy_objects(&devices()[0]));
    let before = Resources::now();
    drop_busy_objects_in_every_order();
    assert_eq!(Resources::now(), before);
}

/// The stand-in aborts if an object is destroyed before one that was made from it.
#[test]
#[ignore = "needs tools/stand-in"]
fn stand_in_sees_children_destroyed_first() {
    assert_eq!(first_device().attributes().firmware, "stand-in");
    drop_busy_objects_in_every_order();
}

#[test]
#[ignore = "needs the lab"]
fn connections_leave_nothing_in_the_kernel() {
    let connected = || -> Vec<Box<dyn Any>> {
        let mut listener = Listener::bind("203.0.113.1:0".parse().unwrap()).unwrap();
        let (a, b) = (Side::new(&first_device()), Side::new(&first_device()));
        let client = Connection::resolve(listener.local_address(), &Options::default());
        let mut client = client.unwrap();
        client.start_connect(&a.pair, b"").unwrap();
        let request = listener.wait(PATIENCE).unwrap();
        let server = request.start_accept(&b.pair, b"").unwrap();
        client.wait(PATIENCE).unwrap().unwrap();
        a.pair.post(Work::send(a.empty(1))).unwrap();
        vec![Box::new(listener), Box::new(client), Box::new(server), Box::new(a), Box::new(b)]
    };
    drop(connected());
    let before = Resources::now();
    for number in 0..120 {
        assert_eq!(drop_in_order(connected(), number, number % 7 < 3), 120);
    }
    assert_eq!(Resources::now(), before);
}
