//! Forms jobs of thousands in one process. Each rank is a thread that runs the real all-gathers over
//! channels, and counts its bytes and steps.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;

use super::meeting::{Hello, Welcome};
use super::tree::{Links, Tree};
use crate::config::Config;
use crate::context::Context;
use crate::error::Result;
use crate::memory::access::Access;
use crate::team::contact::Contact;
use crate::team::form::hosts;
use crate::team::wire::Writer;

const RANKS_A_HOST: usize = 8;

/// With the number of messages in a row that led to it.
type Message = (Arc<[u8]>, usize);

#[derive(Default)]
struct Rank {
    inboxes: HashMap<usize, Receiver<Message>>,
    outboxes: HashMap<usize, Sender<Message>>,
    bytes: usize,
    steps: usize,
}

impl Links for Rank {
    fn send(&mut self, ranks: &[usize], bytes: Arc<[u8]>) -> Result<()> {
        for rank in ranks {
            self.bytes += bytes.len();
            self.outboxes[rank].send((bytes.clone(), self.steps + 1)).unwrap();
        }
        Ok(())
    }

    fn receive(&mut self, rank: usize) -> Result<Arc<[u8]>> {
        let (bytes, steps) = self.inboxes[&rank].recv().unwrap();
        (self.bytes, self.steps) = (self.bytes + bytes.len(), self.steps.max(steps));
        Ok(bytes)
    }
}

/// Returns the most bytes that a rank has sent and received, and the most steps.
fn form(size: usize) -> (usize, usize) {
    let context = Context::with_config(Config::default()).unwrap();
    let key = &context.region(8, Access::READ_WRITE).unwrap().key().to_bytes();
    let contact = |rank| Contact::simulated(rank, rank / RANKS_A_HOST);
    let mut ranks: Vec<_> = (0..size).map(|_| Rank::default()).collect();
    for rank in 1..size {
        let parent = Tree::new(rank, size).parent.unwrap();
        let hello =
            Hello { job: b"a job", rank, size, contact: Ok(&contact(rank).encode()) }.encode();
        let welcome = Welcome { token: 0, parent: contact(parent).encode() }.encode();
        [0, rank].into_iter().for_each(|end| ranks[end].bytes += hello.len() + welcome.len());
        for (from, to) in [(rank, parent), (parent, rank)] {
            let (outbox, inbox) = channel();
            ranks[from].outboxes.insert(to, outbox);
            ranks[to].inboxes.insert(from, inbox);
        }
    }
    thread::scope(|scope| {
        for (rank, links) in ranks.iter_mut().enumerate() {
            let work = move || {
                let (tree, own) = (Tree::new(rank, size), contact(rank));
                let contacts = tree.all_gather(links, &own.encode()).unwrap();
                let keys = tree
                    .all_gather(links, if rank % RANKS_A_HOST == 0 { key } else { &[] })
                    .unwrap();
                tree.all_gather(links, &Writer::default().outcome(Ok(vec![1])).0).unwrap();
                // All ranks get the very same bytes, so a few read them for all.
                if rank % 509 == 0 {
                    let directory = own.directory(&tree.entries(&contacts).unwrap(), None).unwrap();
                    let leader = hosts(&directory).neighbours(rank)[0];
                    assert_eq!(leader, rank - rank % RANKS_A_HOST);
                    assert_eq!(tree.entries(&keys).unwrap()[leader], *key);
                    assert_eq!(directory.addresses(size - 1)[0].port(), (size - 1) as u16);
                }
            };
            thread::Builder::new().stack_size(256 << 10).spawn_scoped(scope, work).unwrap();
        }
    });
    ranks.iter().fold((0, 0), |(bytes, steps), rank| (bytes.max(rank.bytes), steps.max(rank.steps)))
}

#[test]
fn up_to_4096_ranks_form_in_log_n_steps_with_no_rank_handling_over_1_kib_for_each() {
    for size in [1, 2, 3, 7, 100, 512, 4096] {
        let (bytes, steps) = form(size);
        println!("{size} ranks: {} bytes for each, {steps} steps", bytes / size);
        assert!(bytes <= 1024 * size && steps <= 6 * size.ilog2() as usize);
    }
}
