//! Long broadcasts and reductions, whose pieces flow through two binary trees by turns.
//!
//! The root is at position 0, above both trees. The second tree is the first in reverse, so a rank
//! has children in at most one. Each rank then sends and receives the data once, and a piece takes
//! log N steps.

use crate::collective::schedule::{Builder, Extent};
use crate::collective::tuning::{PIECES_AHEAD, pipelined_piece};

/// How many pieces, of both trees, a rank posts receives for beyond the one that it works on.
const AHEAD: usize = 2 * PIECES_AHEAD;

/// A rank's place in one tree.
struct Node {
    depth: usize,
    parent: Option<usize>,
    children: Vec<usize>,
}

/// What a rank does with its pieces, and in which order.
struct Pipeline {
    nodes: [Node; 2],
    size: usize,
    /// The pieces' numbers. An even one takes the first tree.
    order: Vec<usize>,
}

impl Pipeline {
    /// Pieces move a level in each step, and a rank takes them in the order of those steps. So it
    /// never waits for a late piece of one tree while an earlier one of the other is due.
    fn new(b: &Builder, len: usize, is_upward: bool) -> Self {
        let last = b.size() - 1;
        let nodes = [false, true].map(|is_reversed| {
            // It turns a position into its number in a heap, and back.
            let turn = |at: usize| if is_reversed && at > 0 { last + 1 - at } else { at };
            let number = turn(b.me);
            let children = (2 * number).max(1)..=(2 * number + 1).min(last);
            Node {
                depth: number.checked_ilog2().map_or(0, |level| level as usize + 1),
                parent: (number > 0).then(|| turn(number / 2)),
                children: children.map(turn).collect(),
            }
        });
        let size = b.whole(pipelined_piece(len, b.size()));
        let mut order: Vec<_> = (0..len.div_ceil(size).max(1)).collect();
        order.sort_by_key(|piece| {
            let depth = nodes[piece % 2].depth as isize;
            (piece / 2) as isize + if is_upward { -depth } else { depth }
        });
        Self { nodes, size, order }
    }

    /// Has `receive` post each piece's receives some time before `pass_on` takes it. The first also
    /// gets the piece's place in the order, and the second gets what the first gave.
    fn run<T>(
        &self,
        b: &mut Builder,
        receive: impl Fn(&mut Builder, &Node, usize, usize) -> T,
        pass_on: impl Fn(&mut Builder, &Node, usize, T),
    ) {
        let mut posted = std::collections::VecDeque::new();
        for time in 0..self.order.len() + AHEAD {
            if let Some(&piece) = self.order.get(time) {
                posted.push_back((piece, receive(b, &self.nodes[piece % 2], piece, time)));
            }
            if let Some((piece, received)) = (time >= AHEAD).then(|| posted.pop_front()).flatten() {
                pass_on(b, &self.nodes[piece % 2], piece, received);
            }
        }
    }
}

pub(super) fn broadcast(b: &mut Builder, data: Extent) {
    let pipeline = Pipeline::new(b, data.len, false);
    let part = |piece| data.piece(piece, pipeline.size);
    pipeline.run(
        b,
        |b, node, piece, _| node.parent.map_or(0, |parent| b.recv(parent, part(piece))),
        |b, node, piece, arrival| {
            for &child in &node.children {
                b.await_recvs(arrival);
                b.send(child, part(piece));
            }
        },
    );
}

/// Only the root's `output` is written.
pub(super) fn reduce(b: &mut Builder, input: Extent, output: Extent) {
    // A piece's room is free again only once its sum has been sent.
    const DEPTH: usize = AHEAD + 2;
    let pipeline = Pipeline::new(b, input.len, true);
    let (size, room) = (pipeline.size, pipeline.size.min(input.len));
    let most = pipeline.nodes.iter().map(|node| node.children.len()).max().unwrap_or(0);
    let ring = b.scratch(DEPTH.min(pipeline.order.len()) * most * room);
    let receive = |b: &mut Builder, node: &Node, piece, time: usize| {
        let post = |(index, &child): (usize, &usize)| {
            let staged = ring.piece(time % DEPTH * most + index, room);
            let staged = staged.first(input.piece(piece, size).len);
            (b.recv(child, staged), staged)
        };
        node.children.iter().enumerate().map(post).collect::<Vec<_>>()
    };
    pipeline.run(b, receive, |b, node, piece, arrivals| {
        let mut sum = input.piece(piece, size);
        for &(arrival, staged) in &arrivals {
            let to = if node.parent.is_some() { arrivals[0].1 } else { output.piece(piece, size) };
            b.await_recvs(arrival);
            b.reduce(to, sum, staged, false);
            sum = to;
        }
        node.parent.inspect(|parent| b.send(*parent, sum));
    });
}
