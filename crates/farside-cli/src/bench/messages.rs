//! Tagged messages.

use std::hint::black_box;

use farside::Received;

use super::buffer::Buffer;
use super::pair::{DATA, Pair, Window};
use super::pattern::{check, fill};
use super::timing::Timing;
use crate::failure::Result;

pub fn latency<B: Buffer>(pair: &Pair<'_>, len: usize) -> Result<Timing> {
    let (mut input, mut output) = (pair.buffer::<B>(len)?, pair.buffer::<B>(len)?);
    let (verify, mut round) = (pair.options.verify, 0);
    let timing = pair.measure_each(|| {
        round += 1;
        for is_my_turn in [pair.is_leader, !pair.is_leader] {
            if is_my_turn {
                verify.then(|| fill(&mut input, round));
                pair.endpoint.send(DATA, input.lend())?;
            } else {
                pair.endpoint.recv(DATA, output.lend())?;
                verify.then(|| check(&output, round)).transpose()?;
            }
        }
        Ok(())
    });
    timing.map(Timing::halved)
}

/// With `touch`, the sender writes every byte and the receiver reads it.
pub fn stream<B: Buffer>(pair: &Pair<'_>, len: usize, touch: bool) -> Result<Timing> {
    let (mut data, verify, endpoint) =
        (pair.buffer::<B>(len)?, pair.options.verify, &pair.endpoint);
    let prepare = |data: &mut [u8], round: u64| {
        if verify { fill(data, round) } else { data.fill(round as u8) }
    };
    let examine = |data: &[u8], round| {
        let words = data.as_chunks().0.iter().map(|word| u64::from_ne_bytes(*word));
        black_box(words.fold(0, u64::wrapping_add));
        if verify { check(data, round) } else { Ok(()) }
    };
    let (is_handled, owned, mut next) = (touch || verify, || B::owned(pair.context(), len), 0);
    let mut rounds = |count| {
        next += count;
        next - count..next
    };
    if pair.is_leader {
        let mut window = Window::new(pair, owned)?;
        pair.measure(|count| {
            if window.is_empty() {
                for round in rounds(count) {
                    is_handled.then(|| prepare(&mut data, round));
                    endpoint.send(DATA, data.lend())?;
                }
            } else {
                let start = |round, mut data: B::Owned| {
                    is_handled.then(|| prepare(&mut data, round));
                    endpoint.start_send(DATA, data)
                };
                window.run(&pair.worker, rounds(count), start, |_, data| Ok(data))?;
            }
            pair.hear().map(drop)
        })
    } else {
        let mut window = Window::new(pair, owned)?;
        pair.measure(|count| {
            if window.is_empty() {
                for round in rounds(count) {
                    endpoint.recv(DATA, data.lend())?;
                    is_handled.then(|| examine(&data, round)).transpose()?;
                }
            } else {
                let end = |round, Received { buffer, .. }: Received<B::Owned>| {
                    is_handled.then(|| examine(&buffer, round)).transpose().map(|_| buffer)
                };
                window.run(
                    &pair.worker,
                    rounds(count),
                    |_, data| endpoint.start_recv(DATA, data),
                    end,
                )?;
            }
            pair.tell(0)
        })
    }
}
