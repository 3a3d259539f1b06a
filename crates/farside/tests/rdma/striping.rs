//! How long transfers are shared out between rails, on the stand-in.

use farside::Piece;

use crate::control;
use crate::pair::*;

const MIB: usize = 1 << 20;

/// The part of a transfer's bytes that the second rail carries, once the rails have been measured.
fn second_share(client: &Side, transfer: impl Fn()) -> f64 {
    let bytes =
        || Vec::from_iter(client.peer.rails().iter().map(|it| it.bytes_sent + it.bytes_received));
    transfer();
    let before = bytes();
    (0..2).for_each(|_| transfer());
    let [first, second] = [0, 1].map(|rail| (bytes()[rail] - before[rail]) as f64);
    second / (first + second)
}

#[test]
#[ignore = "needs tools/stand-in"]
fn stand_in_a_rail_at_a_quarter_of_the_speed_carries_about_a_fifth() {
    const LEN: usize = 32 * MIB;
    if rerun_with("STAND_IN_DEVICES=rail0,rail1") {
        return;
    }
    let (client, server) = pair(&[("devices", "rail0,rail1")]);
    let (region, remote) = share(&client, &server, LEN);
    let (data, registered) = (pattern(LEN, 1), client.context.register(pattern(LEN, 1)));
    let pages = Vec::from_iter((0..LEN).step_by(64 << 10).map(|at| Piece {
        local: at,
        remote: at,
        len: 64 << 10,
    }));
    control::set_rate("rail0", 200_000_000);
    control::set_rate("rail1", 50_000_000);
    let shares = [
        second_share(&client, || remote.put(0, &data).unwrap()),
        second_share(&client, || remote.put_batch(&registered, &pages, None).unwrap()),
        second_share(&client, || {
            assert!(remote.start_get(0, vec![0; LEN]).wait().unwrap() == data)
        }),
        second_share(&client, || {
            let receive = server.peer.start_recv(1, vec![0u8; LEN]);
            client.peer.send(1, &data).unwrap();
            assert!(receive.wait().unwrap().buffer == data);
        }),
    ];
    println!("puts, batches, gets and messages: {shares:?}");
    assert!(shares.iter().all(|share| (0.1..0.35).contains(share)), "{shares:?}");
    assert!(contents(&region, LEN) == data);
}

#[test]
#[ignore = "needs tools/stand-in"]
fn stand_in_a_long_transfer_uses_every_rail_and_queue_pair() {
    const LEN: usize = 32 * MIB;
    let all = "rail0,rail1,rail2,rail3,rail4,rail5,rail6,rail7";
    if rerun_with(&format!("STAND_IN_DEVICES={all}")) {
        return;
    }
    let (client, server) = pair(&[("devices", all), ("queue_pairs", "2")]);
    let send = client.peer.start_send(1, pattern(LEN, 1));
    let received = server.peer.start_recv(1, vec![0u8; LEN]).wait().unwrap();
    assert!(received.buffer == send.wait().unwrap());
    for device in all.split(',') {
        assert!(control::count(device, "read_bytes") >= MIB as u64, "{device} was idle");
        assert_eq!(
            [control::count(device, "queue_pairs"), control::count(device, "flows")],
            [4; 2]
        );
    }
}
