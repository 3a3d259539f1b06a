//! Tagged messages.

use std::time::Duration;

use farside::ErrorKind::{Closed, Truncated};
use farside::{Tag, Transport};
use rustix::time::{ClockId, clock_gettime};

use crate::cases::{KIB, LONG, MIB, rounds, sizes};
use crate::on_every_transport;
use crate::support::{Side, Test, assert_error, assert_same, eventually, in_lab, pattern};

on_every_transport!(
    any_size_arrives_whether_or_not_its_receive_came_first,
    order_holds_for_a_tag_across_sizes,
    a_try_sends_a_message_in_its_turn_or_not_at_all,
    a_long_stream_of_mixed_sizes_arrives_whole,
    tags_and_masks_select_the_oldest_message,
    a_message_goes_to_the_oldest_receive_that_fits,
    a_receive_takes_from_one_peer_or_any,
    peers_that_talk_at_length_by_turns_are_all_heard,
    a_message_that_is_too_long_harms_no_other,
    matching_does_not_slow_with_many_waiting,
);

fn any_size_arrives_whether_or_not_its_receive_came_first(transport: Transport) {
    Test::on(transport).pair(
        |receiver| {
            for len in sizes() {
                let expected = [pattern(len, len), vec![0]].concat();
                let early = receiver.endpoint.start_recv(1, vec![0u8; len + 1]);
                receiver.sync();
                let early = early.wait().unwrap();
                assert_eq!((early.envelope.tag, early.envelope.len), (1, len));
                assert_same(&early.buffer, &expected);

                let mut late = vec![0; len + 1];
                eventually("it waits", || receiver.worker.probe(2).unwrap().is_some());
                let probed = receiver.endpoint.probe(2).unwrap();
                assert_eq!(Some(receiver.endpoint.recv(2, &mut late).unwrap()), probed);
                assert_same(&late, &expected);
            }
            assert_eq!(receiver.worker.probe(Tag::ANY).unwrap(), None);
        },
        |sender| {
            for len in sizes() {
                let mut data = pattern(len, len);
                sender.sync();
                let second = sender.endpoint.start_send(2, data.clone());
                sender.endpoint.send(1, &data).unwrap();
                data.fill(0);
                second.wait().unwrap();
            }
        },
    );
}

fn a_try_sends_a_message_in_its_turn_or_not_at_all(transport: Transport) {
    Test::on(transport).pair(
        |receiver| {
            for number in 0.. {
                let mut last = [0u8; 1];
                let envelope = receiver.endpoint.recv(Tag::ANY, &mut last).unwrap();
                assert_eq!((envelope.tag, envelope.immediate), (number, Some(!number)));
                if last == [1] {
                    break;
                }
            }
        },
        |sender| {
            let (endpoint, mut tries) = (&sender.endpoint, 0);
            assert!(!endpoint.try_send(0, None, &vec![0u8; 4 * MIB]).unwrap());
            let mut numbers = 0..;
            for number in numbers.by_ref() {
                match endpoint.try_send(number, Some(!number), &[0u8]).unwrap() {
                    true => tries += 1,
                    false => endpoint.send_with(number, !number, &[0u8]).unwrap(),
                }
                assert!(number < 1000, "only {tries} tries have sent anything");
                if tries == 100 {
                    break;
                }
            }
            endpoint.send_with(numbers.start, !numbers.start, &[1u8]).unwrap();
            endpoint.close().unwrap();
            assert_error(endpoint.try_send(0, None, &[0u8]), Closed, &[]);
        },
    );
}

/// Long enough for a ring to go wide, and for its writer to try both ways of copying.
fn a_long_stream_of_mixed_sizes_arrives_whole(transport: Transport) {
    let (lens, all) = ([8, 3000, 20 * KIB, 300 * KIB, 3 * MIB, 9 * MIB], || pattern(1, 10 * MIB));
    let parts = || {
        let mut random = fastrand::Rng::with_seed(5);
        (0..rounds(120)).map(move |index| {
            let start = random.usize(..100);
            start..start + lens[index * 5 % 7 % 6] + random.usize(..100)
        })
    };
    Test::on(transport).pair(
        |receiver| {
            let (all, mut buffer) = (all(), vec![0; 10 * MIB]);
            for part in parts() {
                let buffer = &mut buffer[part.end % 64..];
                let len = receiver.endpoint.recv(1, buffer).unwrap().len;
                assert_same(&buffer[..len], &all[part]);
            }
        },
        |sender| {
            let all = all();
            parts().for_each(|part| sender.endpoint.send(1, &all[part]).unwrap());
        },
    );
}

fn order_holds_for_a_tag_across_sizes(transport: Transport) {
    let lens =
        || (0..rounds(4000)).map(|i| if i % 97 == 0 { LONG } else { [8, 0, 2000, 30][i % 4] });
    let part = |side: &Side| {
        let sends: Vec<_> =
            lens().zip(0..).map(|(len, i)| side.endpoint.start_send(7, pattern(i, len))).collect();
        let mut buffer = vec![0; LONG];
        for (len, i) in lens().zip(0..) {
            let envelope = match i % 3 {
                0 => side.worker.recv(Tag::ANY, &mut buffer),
                _ => side.endpoint.recv(7, &mut buffer),
            };
            assert_same(&buffer[..envelope.unwrap().len], &pattern(i, len));
        }
        sends.into_iter().for_each(|send| drop(send.wait().unwrap()));
        let (counters, count) = (side.endpoint.counters(), lens().count() as u64);
        assert_eq!((counters.messages_sent, counters.messages_received), (count, count));
    };
    Test::on(transport).pair(part, part);
}

fn tags_and_masks_select_the_oldest_message(transport: Transport) {
    const TAGS: [u64; 6] = [0x1a, 0x2b, 0x1c, 0x2b, 0, u64::MAX];
    Test::on(transport).pair(
        |receiver| {
            let take = |tag: Tag| {
                let (probed, mut place) = (receiver.worker.probe(tag).unwrap(), [0usize]);
                let envelope = receiver.endpoint.recv(tag, &mut place).unwrap();
                assert_eq!((Some(envelope), envelope.tag), (probed, TAGS[place[0]]));
                place[0]
            };
            eventually("all wait", || receiver.endpoint.probe(u64::MAX).unwrap().is_some());
            assert_eq!(receiver.endpoint.probe(Tag::masked(0x30, 0xf0)).unwrap(), None);
            assert_eq!(take(0.into()), 4);
            assert_eq!(take(Tag::masked(0xf2f, 0xf0)), 1);
            assert_eq!(take(Tag::masked(1 << 63, 1 << 63)), 5);
            assert_eq!(take(0x1c.into()), 2);
            assert_eq!([take(Tag::ANY), take(Tag::ANY)], [0, 3]);
        },
        |sender| (0..6).for_each(|place| sender.endpoint.send(TAGS[place], &[place]).unwrap()),
    );
}

fn a_message_goes_to_the_oldest_receive_that_fits(transport: Transport) {
    Test::on(transport).pair(
        |receiver| {
            let (worker, endpoint, word) = (&receiver.worker, &receiver.endpoint, || vec![0u64]);
            let unfit = endpoint.start_recv(Tag::masked(2, 2), word());
            let receives = [
                worker.start_recv(5, word()),
                endpoint.start_recv(Tag::masked(1, 1), word()),
                endpoint.start_recv(5, word()),
                worker.start_recv(Tag::ANY, word()),
                worker.start_recv(5, word()),
            ];
            receiver.sync();
            let mut last = [0u64];
            endpoint.recv(5, &mut last).unwrap();
            assert_eq!(receives.map(|receive| receive.wait().unwrap().buffer[0]), [0, 1, 2, 3, 4]);
            assert!(last == [5] && !unfit.is_done());
        },
        |sender| {
            sender.sync();
            (0..6u64).for_each(|number| sender.endpoint.send(5, &[number]).unwrap());
        },
    );
}

fn a_receive_takes_from_one_peer_or_any(transport: Transport) {
    Test::on(transport).run(3, |process| {
        let (worker, mut word) = (process.context().worker().unwrap(), [0usize]);
        if process.rank > 0 {
            let endpoint = process.connect(&worker);
            (0..3).for_each(|_| endpoint.send(1, &[process.rank]).unwrap());
            endpoint.recv(2, &mut word).unwrap();
            return assert_eq!(word, [process.rank]);
        }
        let listener = process.listen(&worker);
        let endpoints = [listener.accept().unwrap(), listener.accept().unwrap()];
        eventually("the first has sent", || endpoints[0].probe(1).unwrap().is_some());
        assert_eq!(endpoints[1].recv(1, &mut word).unwrap().source, endpoints[1].id());
        let ranks = [3 - word[0], word[0]];
        let mut sources = Vec::new();
        for _ in 0..5 {
            let source = worker.recv(1, &mut word).unwrap().source;
            assert_eq!(word[0], ranks[usize::from(source == endpoints[1].id())]);
            sources.push((word[0], source));
        }
        sources.sort();
        sources.dedup();
        for (rank, source) in sources {
            worker.endpoint(source).unwrap().send(2, &[rank]).unwrap();
        }
    });
}

/// A peer that does all the talking is polled in a way of its own, which must end when another
/// speaks or the worker sleeps. Were only heartbeats to wake it, the turns would outlast the test.
fn peers_that_talk_at_length_by_turns_are_all_heard(transport: Transport) {
    const PAUSE_AT: usize = 40;
    const WORDS: usize = 2 * PAUSE_AT;
    let turns = rounds(100);
    Test::on(transport).run(3, |process| {
        let (worker, mut word) = (process.context().worker().unwrap(), [0usize]);
        if process.rank > 0 {
            let endpoint = process.connect(&worker);
            for count in 0..turns * WORDS {
                endpoint.recv(1, &mut word).unwrap();
                if count % WORDS == PAUSE_AT {
                    std::thread::sleep(Duration::from_millis(3));
                }
                endpoint.send(1, &word).unwrap();
            }
            return endpoint.close().unwrap();
        }
        let listener = process.listen(&worker);
        let endpoints = [listener.accept().unwrap(), listener.accept().unwrap()];
        for count in 0..2 * turns * WORDS {
            let endpoint = &endpoints[count / WORDS % 2];
            endpoint.send(1, &[count]).unwrap();
            endpoint.recv(1, &mut word).unwrap();
            assert_eq!(word, [count]);
        }
        endpoints.iter().for_each(|endpoint| endpoint.close().unwrap());
    });
}

fn a_message_that_is_too_long_harms_no_other(transport: Transport) {
    const LENS: [usize; 4] = [11, 3 * KIB, 50 * KIB, LONG];
    Test::on(transport).pair(
        |receiver| {
            for len in LENS {
                let words = [&*format!("{len} bytes"), &format!("only {}", len - 1)];
                let early = receiver.endpoint.start_recv(1, vec![0u8; len - 1]);
                receiver.sync();
                let failed = early.wait().unwrap_err();
                assert_error(Err::<(), _>(failed.error), Truncated, &words);
                let mut buffer = failed.buffer;
                eventually("the second waits", || receiver.endpoint.probe(1).unwrap().is_some());
                assert_error(receiver.endpoint.recv(1, &mut buffer), Truncated, &words);
                receiver.endpoint.recv(1, &mut buffer).unwrap();
                assert_same(&buffer, &pattern(2, len - 1));
            }
        },
        |sender| {
            for len in LENS {
                sender.sync();
                (0..2).for_each(|_| sender.endpoint.send(1, &pattern(1, len)).unwrap());
                sender.endpoint.send(1, &pattern(2, len - 1)).unwrap();
            }
        },
    );
}

fn cpu_time_of(work: impl FnOnce()) -> Duration {
    let now = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap();
    let start = now();
    work();
    now() - start
}

/// A search would take thousands of times as long to find the newest entry as the oldest.
fn matching_does_not_slow_with_many_waiting(transport: Transport) {
    let count = if in_lab() { 1000 } else { 100_000 };
    let tag = |newest_first: bool, i: u64| if newest_first { count - 1 - i } else { i };
    Test::on(transport).pair(
        |receiver| {
            let (worker, endpoint) = (&receiver.worker, &receiver.endpoint);
            let times = [false, true].map(|newest_first| {
                let start = |i| match i % 2 {
                    0 => worker.start_recv(i, vec![0u64]),
                    _ => endpoint.start_recv(i, vec![0u64]),
                };
                let receives: Vec<_> = (0..count).map(start).collect();
                let with_receives = cpu_time_of(|| {
                    receiver.sync();
                    for (receive, i) in receives.into_iter().zip(0..) {
                        assert_eq!(receive.wait().unwrap().buffer, [i]);
                    }
                });
                receiver.sync();
                eventually("all messages wait", || endpoint.probe(count - 1).unwrap().is_some());
                let with_messages = cpu_time_of(|| {
                    for i in (0..count).map(|i| tag(newest_first, i)) {
                        assert_eq!(start(i).wait().unwrap().buffer, [i]);
                    }
                });
                [with_receives, with_messages]
            });
            for (oldest, newest) in times[0].into_iter().zip(times[1]) {
                assert!(newest < 50 * oldest + Duration::from_millis(500), "{times:?}");
            }
        },
        |sender| {
            for newest_first in [false, false, true, false] {
                sender.sync();
                for i in (0..count).map(|i| tag(newest_first, i)) {
                    sender.endpoint.send(i, &[i]).unwrap();
                }
            }
        },
    );
}
