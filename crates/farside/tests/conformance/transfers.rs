//! Puts and gets.

use farside::Transport;

use crate::on_every_transport;
use crate::support::{Test, assert_same, pattern};

on_every_transport!(a_put_can_be_got_back);

fn a_put_can_be_got_back(transport: Transport) {
    Test::on(transport).pair(
        |owner| drop(owner.offer(4096)),
        |user| {
            let (remote, mut back) = (user.unpack(), [0; 100]);
            remote.put(8, &pattern(1, 100)).unwrap();
            remote.flush().unwrap();
            remote.get(8, &mut back).unwrap();
            assert_same(&back, &pattern(1, 100));
        },
    );
}
