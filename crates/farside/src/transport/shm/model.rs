//! Runs the real ring and doorbell under loom, through the interleavings and reorderings that it knows.
//!
//! A thread that would sleep ends instead. Once all have, whoever was woken runs again, and nothing
//! may then be left undone.

#![allow(unsafe_code, reason = "models shared bytes")]

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::atomic::Ordering::{self, Relaxed, SeqCst};

use loom::cell::UnsafeCell;
use loom::sync::atomic::{AtomicBool, AtomicU64, fence};
use loom::thread;

use super::doorbell;
use super::ring::{Reader, Shape, Words, Writer};

const CELLS: usize = 2;
const BULK: usize = 256;

/// The start of a ring or a doorbell, and the places of payloads.
struct Page {
    words: Vec<AtomicU64>,
    payloads: BTreeMap<usize, UnsafeCell<u64>>,
    has_fences: bool,
}

impl Page {
    fn new(has_fences: bool) -> Self {
        let bulk = Shape::<CELLS, BULK>::BULK_START;
        let places = [552, 616].into_iter().chain((bulk..bulk + BULK).step_by(64));
        Self {
            words: (0..80).map(|_| AtomicU64::new(0)).collect(),
            payloads: places.map(|place| (place, UnsafeCell::new(0))).collect(),
            has_fences,
        }
    }
}

impl Words for Page {
    fn load(&self, at: usize, order: Ordering) -> u64 {
        self.words[at / 8].load(order)
    }

    // loom lets a swap overwrite a plain store that it did not read, which no CPU does.
    fn store(&self, at: usize, value: u64, order: Ordering) {
        self.words[at / 8].swap(value, order);
    }

    fn swap(&self, at: usize, value: u64, order: Ordering) -> u64 {
        self.words[at / 8].swap(value, order)
    }

    fn fetch_or(&self, at: usize, value: u64, order: Ordering) -> u64 {
        self.words[at / 8].fetch_or(value, order)
    }

    fn fence(&self) {
        if self.has_fences {
            fence(SeqCst);
        }
    }
}

/// One worker's doorbell, and the socket that wakes it.
struct Porch {
    doorbell: Option<Page>,
    is_woken: AtomicBool,
}

impl Porch {
    fn new(doorbell: Option<Page>) -> Self {
        Self { doorbell, is_woken: AtomicBool::new(false) }
    }

    fn notify(&self, number: usize) {
        if self.doorbell.as_ref().is_none_or(|doorbell| doorbell::notify(doorbell, number)) {
            self.is_woken.swap(true, Ordering::Release);
        }
    }

    fn take_wake_up(&self) -> bool {
        self.is_woken.swap(false, Ordering::Acquire)
    }

    /// The numbers that were notified, or `None` once the worker sleeps.
    fn sleep(&self) -> Option<Vec<usize>> {
        let (doorbell, mut numbers) = (self.doorbell.as_ref()?, Vec::new());
        (!doorbell::fall_asleep(doorbell)).then_some(())?;
        doorbell::wake_up(doorbell);
        doorbell::answer(doorbell, |number| numbers.push(number));
        Some(numbers)
    }
}

struct Link {
    ring: Page,
    of_reader: Porch,
    of_writer: Porch,
    /// The length of each piece to send.
    lens: &'static [usize],
}

#[derive(Default)]
struct Sender {
    writer: Writer<CELLS, BULK>,
    sent: usize,
}

impl Sender {
    /// Sends until it is done, or must sleep until there is room.
    fn run(&mut self, link: &Link) {
        let ring = &link.ring;
        while let Some(&len) = link.lens.get(self.sent) {
            let number = self.sent as u64 + 1;
            // SAFETY: loom checks that nobody else is using the cell.
            let fill = |at| ring.payloads[&at].with_mut(|payload| unsafe { *payload = number });
            if self.writer.push(ring, [number; 4], len, fill) {
                self.sent += 1;
            } else if self.writer.await_room(ring) {
                break;
            }
        }
        ring.fence();
        if self.writer.owes_notification(ring) {
            link.of_reader.notify(0);
        }
    }
}

#[derive(Default)]
struct Receiver {
    reader: Reader<CELLS, BULK>,
    received: usize,
}

impl Receiver {
    /// Polls the ring, and then sleeps.
    fn run(&mut self, link: &Link) {
        let ring = &link.ring;
        loop {
            self.reader.start_polling(ring);
            while let Some(cell) = self.reader.peek(ring).unwrap() {
                let number = self.received as u64 + 1;
                // SAFETY: as in `Sender::run`.
                let payload = ring.payloads[&cell.offset].with(|payload| unsafe { *payload });
                assert_eq!((cell.header, payload), ([number; 4], number));
                assert_eq!(cell.len, link.lens[self.received]);
                self.received += 1;
                if self.reader.consume(ring, cell.len) {
                    link.of_writer.notify(0);
                }
            }
            if self.reader.stop_polling(ring) && link.of_reader.sleep().is_none() {
                return;
            }
        }
    }
}

fn check(model: impl Fn() + Send + Sync + 'static) {
    let mut checker = loom::model::Builder::new();
    checker.preemption_bound.get_or_insert(4);
    checker.check(model);
}

fn deliver(lens: &'static [usize], has_doorbell: bool, has_fences: bool) {
    check(move || {
        let link = Rc::new(Link {
            ring: Page::new(has_fences),
            of_reader: Porch::new(has_doorbell.then(|| Page::new(has_fences))),
            of_writer: Porch::new(None),
            lens,
        });
        let (mut sender, mut receiver, own) =
            (Sender::default(), Receiver::default(), link.clone());
        let sending = thread::spawn(move || {
            sender.run(&own);
            sender
        });
        receiver.run(&link);
        let mut sender = sending.join().unwrap();
        loop {
            if link.of_reader.take_wake_up() {
                receiver.run(&link);
            } else if link.of_writer.take_wake_up() {
                sender.run(&link);
            } else {
                break;
            }
        }
        assert!(receiver.received == lens.len(), "a wake-up was lost");
    });
}

#[test]
fn a_reader_that_falls_asleep_is_woken_through_its_doorbell() {
    deliver(&[8, 64], true, true);
}

#[test]
fn a_reader_that_falls_asleep_is_woken_through_its_socket() {
    deliver(&[8, 64], false, true);
}

#[test]
fn a_writer_waits_for_room_and_overwrites_nothing() {
    deliver(&[8, 8, 8], false, true);
    deliver(&[64; 5], false, true);
}

#[test]
#[should_panic = "a wake-up was lost"]
fn the_model_notices_a_ring_without_fences() {
    deliver(&[8], false, false);
}

fn notify_together(numbers: [usize; 2], has_fences: bool) {
    check(move || {
        let doorbell = Rc::new(Porch::new(Some(Page::new(has_fences))));
        let notifiers = numbers.map(|number| {
            let doorbell = doorbell.clone();
            thread::spawn(move || doorbell.notify(number))
        });
        let mut answered: Vec<_> = std::iter::from_fn(|| doorbell.sleep()).flatten().collect();
        notifiers.into_iter().for_each(|notifier| notifier.join().unwrap());
        if doorbell.is_woken.load(Relaxed) {
            answered.extend(std::iter::from_fn(|| doorbell.sleep()).flatten());
        }
        answered.sort();
        assert!(answered == numbers, "a notification was lost");
    });
}

#[test]
fn every_notification_is_answered_once() {
    notify_together([3, 5], true);
    notify_together([3, 70], true);
}

#[test]
#[should_panic = "a notification was lost"]
fn the_model_notices_a_door_without_fences() {
    notify_together([3, 5], false);
}
