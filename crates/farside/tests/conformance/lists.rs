//! Operations whose local bytes lie in several buffers, and the kinds of buffer that Rust has.

use bytes::{Bytes, BytesMut};
use farside::ErrorKind::{OutOfRange, Truncated};
use farside::{Access, List, Sink, Source, Tag, Transport};

use crate::cases::{KIB, LONG, MIB, contents};
use crate::on_every_transport;
use crate::support::{Test, assert_error, assert_same, pattern};

on_every_transport!(
    lists_need_not_be_cut_alike,
    a_list_may_mix_kinds_of_buffer,
    lists_are_put_and_got,
    boxes_strings_and_bytes_are_buffers,
);

/// The lengths of the buffers of a list.
fn cuts(len: usize) -> [Vec<usize>; 4] {
    let in_steps = |step: usize| (0..len).step_by(step).map(|at| step.min(len - at)).collect();
    [vec![len], vec![0, len / 3, 0, len - len / 3], in_steps(len / 7 + 1), in_steps(len / 500 + 1)]
}

fn cut(bytes: &[u8], lens: &[usize]) -> Vec<Vec<u8>> {
    lens.iter().scan(bytes, |rest, &len| rest.split_off(..len).map(<[u8]>::to_vec)).collect()
}

fn lists_need_not_be_cut_alike(transport: Transport) {
    let cases = || {
        let pairs = |len| {
            [(0, 1), (1, 0), (1, 2), (2, 3), (3, 2)]
                .map(|(from, to): (usize, usize)| (len, from, to))
        };
        [0, 100, 40 * KIB, 3 * MIB + 1].into_iter().flat_map(pairs).enumerate()
    };
    Test::on(transport).pair(
        |receiver| {
            for (seed, (len, _, to)) in cases() {
                let empty = || cut(&vec![0; len], &cuts(len)[to]);
                let posted = receiver.worker.start_recv_vectored(1, List(empty()));
                receiver.sync();
                let (posted, mut late) = (posted.wait().unwrap(), empty());
                let claimed = receiver.endpoint.claim(1).unwrap().recv_vectored(&mut late).unwrap();
                assert_eq!((posted.envelope.len, claimed.len), (len, len));
                assert_same(&posted.buffer.0.concat(), &pattern(seed, len));
                assert_same(&late.concat(), &pattern(seed, len));
            }
            let mut short = [[0u8; 3]; 2];
            assert_error(receiver.endpoint.recv_vectored(2, &mut short), Truncated, &["only 6"]);
            receiver.endpoint.recv_vectored(Tag::ANY.truncating(), &mut short).unwrap();
            assert_same(short.as_flattened(), &pattern(2, 6));
        },
        |sender| {
            for (seed, (len, from, _)) in cases() {
                sender.sync();
                let list = List(cut(&pattern(seed, len), &cuts(len)[from]));
                let list = sender.endpoint.start_send_vectored(1, list).wait().unwrap();
                sender.endpoint.send_vectored(1, &list.0).unwrap();
            }
            let list = cut(&pattern(2, 2 * LONG), &[LONG, LONG]);
            (0..2).for_each(|_| sender.endpoint.send_vectored(2, &list).unwrap());
        },
    );
}

fn a_list_may_mix_kinds_of_buffer(transport: Transport) {
    Test::on(transport).pair(
        |receiver| {
            let (mut length, mut region) =
                ([0u64], receiver.context.region(LONG, Access::ALL).unwrap());
            let mut list: [&mut dyn Sink; 2] = [&mut length, &mut region];
            receiver.worker.recv_vectored(1, &mut list).unwrap();
            assert_eq!(length, [LONG as u64]);
            assert_same(&contents(&region), &pattern(1, LONG));
        },
        |sender| {
            let mut buf = sender.context.buf(LONG).unwrap();
            buf.copy_from_slice(&pattern(1, LONG));
            let list: [&dyn Source; 2] = [&[LONG as u64], &buf];
            sender.endpoint.send_vectored(1, &list).unwrap();
        },
    );
}

fn lists_are_put_and_got(transport: Transport) {
    Test::on(transport).pair(
        |owner| {
            owner.offer_each(LONG + 3);
            owner.sync();
        },
        |user| {
            for remote in user.unpack_each() {
                for (seed, len) in [100, LONG].into_iter().enumerate() {
                    let ([_, two, few, many], data) = (cuts(len), pattern(seed, len));
                    remote.put_vectored(3, &cut(&vec![1; len], &few)).unwrap();
                    remote.fence().unwrap();
                    remote.start_put_vectored(3, List(cut(&data, &many))).wait().unwrap();
                    remote.flush().unwrap();
                    let mut list = cut(&vec![0; len], &two);
                    remote.get_vectored(3, &mut list).unwrap();
                    assert_same(&list.concat(), &data);
                    let list = List(cut(&vec![0; len], &many));
                    assert_same(
                        &remote.start_get_vectored(3, list).wait().unwrap().0.concat(),
                        &data,
                    );
                }
                assert_error(remote.put_vectored(LONG, &["ab", "cd"]), OutOfRange, &[]);
                assert_eq!(
                    remote.start_get(LONG, vec![0u8; 3]).wait().unwrap(),
                    pattern(1, LONG)[LONG - 3..]
                );
            }
            user.sync();
        },
    );
}

fn boxes_strings_and_bytes_are_buffers(transport: Transport) {
    Test::on(transport).pair(
        |receiver| {
            let boxed = receiver.endpoint.start_recv(1, Box::<[u8]>::from([0; 4]));
            assert_eq!(*boxed.wait().unwrap().buffer, *b"text");
            for seed in 0..2 {
                let received =
                    receiver.endpoint.start_recv(1, BytesMut::zeroed(LONG)).wait().unwrap();
                assert_same(&received.buffer, &pattern(seed, LONG));
            }
        },
        |sender| {
            assert_eq!(sender.endpoint.start_send(1, String::from("text")).wait().unwrap(), "text");
            sender.endpoint.start_send(1, Bytes::from(pattern(0, LONG))).wait().unwrap();
            sender.endpoint.start_send(1, pattern(1, LONG).into_boxed_slice()).wait().unwrap();
        },
    );
}
