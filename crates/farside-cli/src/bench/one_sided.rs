//! Puts, gets and atomics.

use std::hint::black_box;
use std::ops::Range;

use farside::{Signal, Until};

use super::buffer::Buffer;
use super::pair::{Pair, Window};
use super::pattern::{check, expect, fill};
use super::timing::Timing;
use crate::failure::Result;

pub fn put_latency<B: Buffer>(pair: &Pair<'_>, len: usize) -> Result<Timing> {
    let word = len.next_multiple_of(8);
    let (mut data, verify) = (pair.buffer::<B>(len)?, pair.options.verify);
    let (region, remote) = pair.regions(word + 8, &data)?;
    let mut round = 0;
    let timing = pair.measure_each(|| {
        round += 1;
        for is_my_turn in [pair.is_leader, !pair.is_leader] {
            if is_my_turn {
                verify.then(|| fill(&mut data, round));
                remote.put_signal(0, data.lend(), Signal::set(word, round))?;
            } else {
                pair.endpoint.wait_until(&region, word, Until::Equal(round))?;
                if verify {
                    region.read(0, data.lend())?;
                    check(&data, round)?;
                }
            }
        }
        Ok(())
    });
    timing.map(Timing::halved)
}

pub fn put_stream<B: Buffer>(pair: &Pair<'_>, len: usize) -> Result<Timing> {
    let (mut data, verify) = (pair.buffer::<B>(len)?, pair.options.verify);
    // To be checked, each put of a window needs a place of its own.
    let places = if verify { u64::from(pair.options.depth) } else { 1 };
    let place = |round: u64| if verify { (round % places) as usize * len } else { 0 };
    let (region, remote) = pair.regions(len * places as usize, &data)?;
    let mut window = Window::new(pair, || B::owned(pair.context(), len))?;
    let mut put = |data: &mut B, rounds: Range<u64>| -> Result {
        if !window.is_empty() {
            let start = |round, mut data: B::Owned| {
                verify.then(|| fill(&mut data, round));
                remote.start_put(place(round), data)
            };
            window.run(&pair.worker, rounds, start, |_, data| Ok(data))?;
        } else if verify {
            fill(data, rounds.start);
            remote.put(0, data.lend())?;
        } else {
            let data = data.lend();
            rounds.into_iter().try_for_each(|_| remote.put(0, data))?;
        }
        Ok(remote.flush()?)
    };
    let mut next = 0;
    pair.measure(|count| {
        if !verify {
            return if pair.is_leader { put(&mut data, 0..count) } else { Ok(()) };
        }
        let end = next + count;
        while next < end {
            let rounds = next..end.min(next + places);
            next = rounds.end;
            if pair.is_leader {
                put(&mut data, rounds)?;
                pair.tell(0)?;
                pair.hear()?;
            } else {
                pair.hear()?;
                for round in rounds {
                    region.read(place(round), data.lend())?;
                    check(&data, round)?;
                }
                pair.tell(0)?;
            }
        }
        Ok(())
    })
}

pub fn get<B: Buffer>(pair: &Pair<'_>, len: usize, one_by_one: bool) -> Result<Timing> {
    let (mut data, verify) = (pair.buffer::<B>(len)?, pair.options.verify);
    fill(&mut data, 0);
    let (_region, remote) = pair.regions(len, &data)?;
    // What has been checked is spoilt, so that the next get must write it again.
    let examine =
        |data: &mut [u8]| if verify { check(data, 0).map(|()| fill(data, 1)) } else { Ok(()) };
    fill(&mut data, 1);
    let mut get = || {
        if pair.is_leader {
            remote.get(0, data.lend())?;
            examine(black_box(&mut data))?;
        }
        Ok(())
    };
    if one_by_one {
        return pair.measure_each(get);
    }
    let mut window = Window::new(pair, || B::owned(pair.context(), len))?;
    pair.measure(|count| match window.is_empty() {
        _ if !pair.is_leader => Ok(()),
        true => (0..count).try_for_each(|_| get()),
        false => window.run(
            &pair.worker,
            0..count,
            |_, data| remote.start_get(0, data),
            |_, mut data: B::Owned| examine(&mut data).map(|()| data),
        ),
    })
}

pub fn fetch_add(pair: &Pair<'_>) -> Result<Timing> {
    let (_region, remote) = pair.regions(8, &[])?;
    let mut sum = 0;
    pair.measure_each(|| {
        if pair.is_leader {
            let old = remote.fetch_add(0, 1)?;
            if old != sum {
                expect(&[old], |_| sum)?;
            }
            sum += 1;
        }
        Ok(())
    })
}
