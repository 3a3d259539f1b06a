//! Orders of events that real threads and clocks reach only by chance.

use std::io::Read;

use super::{Node, stream};
use crate::memory::access::Access;
use crate::memory::shared::Span;
use crate::protocol::frame::{HEADER, Header, Kind, MOST_UNPACKS};
use crate::transport::Link;
use crate::transport::link::Driver;
use crate::transport::shm::ShmLink;

fn settle(nodes: &[&Node]) {
    for _ in 0..20 {
        nodes.iter().for_each(|node| _ = node.take_turn());
    }
}

#[test]
fn a_flush_waits_although_an_earlier_one_was_cancelled_in_the_queue() {
    const MORE_THAN_A_RING: usize = 300 << 10;
    let [user, owner] = <[_; 2]>::from(ShmLink::pair()).map(|link| Node::new(Link::Shm(link), 0));
    let builder = owner.worker.context().region_builder(Access::ALL).revocable(true);
    let region = builder.build(MORE_THAN_A_RING).unwrap();
    let unpacking = user.endpoint.start_unpack(&region.key());
    settle(&[&user, &owner]);
    let remote = unpacking.wait().unwrap();
    let put = remote.start_put(0, vec![1u8; MORE_THAN_A_RING]);
    user.endpoint.start_flush().cancel();
    settle(&[&owner]);
    settle(&[&user]);
    assert!(put.is_done() && region.load(MORE_THAN_A_RING - 8).unwrap() == 0);
    let flush = user.endpoint.start_flush();
    assert!(!flush.is_done());
    settle(&[&user, &owner]);
    assert!(flush.is_done() && region.load(MORE_THAN_A_RING - 8).unwrap() != 0);
}

#[test]
fn a_notification_without_a_doorbell_on_an_empty_ring_hides_no_later_frame() {
    let (link, mut writer) = ShmLink::pair();
    let reader = Node::new(Link::Shm(link), 0);
    settle(&[&reader]);
    writer.confirm();
    settle(&[&reader]);
    assert!(writer.send_whole(Header::with(Kind::Flush, 0), Span::EMPTY));
    writer.confirm();
    settle(&[&reader]);
    assert!(writer.has_piece(), "the flush was not answered");
}

#[test]
fn a_stream_whose_requests_wait_for_replies_still_pings() {
    let (link, mut far) = stream(64 << 10);
    let node = Node::new(link, 0);
    let key = node.worker.context().region(0, Access::READ).unwrap().key();
    let _held: Vec<_> = (0..=MOST_UNPACKS).map(|_| node.endpoint.start_unpack(&key)).collect();
    settle(&[&node]);
    _ = far.read_to_end(&mut Vec::new());
    node.beat();
    settle(&[&node]);
    let mut frame = [0; HEADER];
    far.read_exact(&mut frame).unwrap();
    assert_eq!(frame[0], Kind::Ping as u8);
}
