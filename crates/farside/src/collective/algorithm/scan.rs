//! Scans by messages. Lower ranks' data is always the left operand.

use super::reduce::{Intake, Staging};
use crate::collective::schedule::{Builder, Extent};
use crate::collective::tuning::piece_for;

/// log N steps, each with all the data: a rank takes in the total of twice as many ranks each time.
pub(super) fn doubling(b: &mut Builder, input: Extent, output: Extent, is_exclusive: bool) {
    if is_exclusive {
        return of_shifted(b, input, output);
    }
    let (mut staging, mut own) = (Staging::new(b, input.len, input.len), input);
    for distance in (0..b.size().next_power_of_two().ilog2()).map(|bit| 1 << bit) {
        let send = (b.me + distance < b.size()).then_some((b.me + distance, own));
        let intake =
            b.me.checked_sub(distance).map(|position| Intake { position, own, to: output });
        staging.exchange(b, send, intake);
        own = intake.map_or(own, |intake| intake.to);
    }
    b.copy(output, own);
}

/// An exclusive scan is a scan of the previous ranks' inputs, without the first rank.
fn of_shifted(b: &mut Builder, input: Extent, output: Extent) {
    if b.me + 1 < b.size() {
        b.send(b.me + 1, input);
    }
    if b.me > 0 {
        let previous = b.scratch(input.len);
        b.recv_now(b.me - 1, previous);
        let rest = (1..b.size()).map(|position| b.rank(position)).collect();
        b.among(rest, b.me - 1, |b| doubling(b, previous, output, false));
    }
}

/// The running total passes from each rank to the next, in pieces. A rank sends the data once.
pub(super) fn ring(b: &mut Builder, input: Extent, output: Extent, is_exclusive: bool) {
    const DEPTH: usize = 2;
    let size = b.whole(piece_for(input.len));
    let (has_next, room) = (b.me + 1 < b.size(), input.len.min(DEPTH * size));
    let (arrivals, totals) = (b.scratch(room), b.scratch(if is_exclusive { room } else { 0 }));
    let count = input.len.div_ceil(size).max(1);
    let place =
        |ring: Extent, index| ring.piece(index % DEPTH, size).first(input.piece(index, size).len);
    let mut next_arrival = (b.me > 0).then(|| b.recv(b.me - 1, place(arrivals, 0)));
    for index in 0..count {
        let (own, result) = (input.piece(index, size), output.piece(index, size));
        let mut total = own;
        if let Some(arrival) = next_arrival {
            if index + 1 < count {
                next_arrival = Some(b.recv(b.me - 1, place(arrivals, index + 1)));
            }
            b.await_recvs(arrival);
            total = if is_exclusive { place(totals, index) } else { result };
            if has_next || !is_exclusive {
                b.reduce(total, place(arrivals, index), own, false);
            }
        }
        if has_next {
            b.send(b.me + 1, total);
        }
        match is_exclusive {
            true if b.me > 0 => b.copy_result(result, place(arrivals, index)),
            true => {}
            false => b.copy_result(result, total),
        }
    }
}
