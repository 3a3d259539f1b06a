//! Receives that end or change while an adapter reads their messages, on a slow port of the stand-in.

use farside::{Access, Tag};

use crate::control;
use crate::pair::*;

const LEN: usize = 12 << 20;

fn slow_pair() -> Option<(Side, Side)> {
    (!rerun_with("STAND_IN_DEVICES=rail0")).then(|| {
        let sides = pair(&[("devices", "rail0")]);
        control::set_rate("rail0", 100_000_000);
        sides
    })
}

#[test]
#[ignore = "needs tools/stand-in"]
fn stand_in_no_read_lands_in_the_region_of_a_dropped_receive() {
    let Some((client, server)) = slow_pair() else { return };
    let region = server.context.region(LEN, Access::NONE).unwrap();
    let (receive, send) =
        (server.peer.start_recv(1, region.clone()), client.peer.start_send(1, pattern(LEN, 1)));
    eventually(|| region.load(8).unwrap() != 0);
    drop(receive);
    region.write(0, &pattern(LEN, 2)).unwrap();
    assert!(
        server.peer.start_recv(1, vec![0u8; LEN]).wait().unwrap().buffer == send.wait().unwrap()
    );
    assert!(contents(&region, LEN) == pattern(LEN, 2));
}

#[test]
#[ignore = "needs tools/stand-in"]
fn stand_in_a_truncating_receive_reads_no_more_than_fits() {
    let Some((client, server)) = slow_pair() else { return };
    let data = client.context.register(pattern(LEN, 1));
    let region = server.context.region(LEN, Access::NONE).unwrap();
    for room in [1, 300_000, LEN / 2] {
        let receive = server.peer.start_recv(Tag::ANY.truncating(), region.range(..room).unwrap());
        client.peer.send(1, &data).unwrap();
        assert_eq!(receive.wait().unwrap().envelope.len, LEN);
        let found = contents(&region, LEN);
        assert!(found[..room] == data[..room] && found[room..].iter().all(|&byte| byte == 0));
    }
}
