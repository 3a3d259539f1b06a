//! Counts that differ from rank to rank and from call to call.

use std::time::Duration;

use farside::{Access, Collective, Op, Team};
use fastrand::Rng;

use crate::job::{Layout, team_job};

/// Where blocks of `counts` start in a buffer, in any order and with gaps, and that buffer's length.
fn displace(random: &mut Rng, counts: &[usize]) -> (Vec<usize>, usize) {
    let (mut order, mut starts, mut end) = (Vec::from_iter(0..counts.len()), counts.to_vec(), 0);
    random.shuffle(&mut order);
    for rank in order {
        starts[rank] = end + random.usize(..3);
        end = starts[rank] + counts[rank];
    }
    (starts, end)
}

/// A buffer of `blocks`, with their displacements if it has any.
fn lay_out(random: &mut Rng, blocks: &[&[u8]], displaces: bool) -> (Vec<u8>, Option<Vec<usize>>) {
    if !displaces {
        return (blocks.concat(), None);
    }
    let (starts, len) = displace(random, &Vec::from_iter(blocks.iter().map(|block| block.len())));
    let mut buffer = vec![0; len];
    for (start, block) in starts.iter().zip(blocks) {
        buffer[*start..][..block.len()].copy_from_slice(block);
    }
    (buffer, Some(starts))
}

/// Makes a call that follows from `shared`, in a form and a layout that follow from `own`.
fn check_call(team: &Team, pool: &[u8], shared: &mut Rng, own: &mut Rng) {
    let (me, size, root) = (team.rank(), team.size(), shared.usize(..team.size()));
    // Around what fits a slot's head, the direct path and a slot; and more than all of a rank's slots.
    let limits = [1, 4, 12, 60, 300, 17_000 / size, 17_000, 66_000 / (size - 1), 140_000, 700_000];
    let scales = if shared.u8(..8) == 0 { limits.len() } else { shared.usize(1..6) };
    let mut block = || {
        let limit = limits[shared.usize(..scales)];
        let len = if shared.bool() {
            shared.usize(..limit)
        } else {
            limit - shared.usize(..limit.min(9))
        };
        &pool[shared.usize(..1000)..][..len]
    };
    // By sender, and then by receiver.
    let blocks: Vec<Vec<_>> = (0..size).map(|_| (0..size).map(|_| block()).collect()).collect();
    let lens = |blocks: &[&[u8]]| Vec::from_iter(blocks.iter().map(|block| block.len()));
    let (first, incoming) = (&blocks[0], Vec::from_iter(blocks.iter().map(|row| row[me])));
    let (one, at_root) = (vec![first[me]], if me == root { first.clone() } else { Vec::new() });
    let kind = shared.usize(..6);
    let (mut collective, sent, received) = match kind {
        0 => (Collective::gatherv(&lens(first), root), one, at_root),
        1 => (Collective::scatterv(&lens(first), root), at_root, one),
        2 => (Collective::allgatherv(&lens(first)), one, first.clone()),
        _ => (
            Collective::alltoallv(&lens(&blocks[me]), &lens(&incoming)),
            blocks[me].clone(),
            incoming,
        ),
    };
    let [from, to] = [&sent, &received].map(|blocks| blocks.len() == size && own.bool());
    let ((input, from), (expected, to)) = (lay_out(own, &sent, from), lay_out(own, &received, to));
    if let Some(starts) = &from {
        collective = collective.input_displacements(starts);
    }
    if let Some(starts) = &to {
        collective = collective.output_displacements(starts);
    }
    if own.u8(..100) == 0 {
        std::thread::sleep(Duration::from_millis(3));
    }
    let mut output = vec![0; expected.len()];
    match own.usize(..4) {
        0 if kind > 2 && from.is_none() && to.is_none() => {
            output = input;
            output.resize(output.len().max(expected.len()), 0);
            team.run_in_place(&collective, &mut output).unwrap();
            output.truncate(expected.len());
        }
        1 => {
            let pending = team.start(&collective, input, output);
            // The service thread takes some over.
            std::thread::sleep(Duration::from_millis(if own.u8(..20) == 0 { 3 } else { 0 }));
            output = pending.wait().unwrap().1;
        }
        _ => team.run(&collective, &input, &mut output).unwrap(),
    }
    assert!(output == expected, "{collective:?} on {team:?}");
}

#[test]
fn any_counts_displacements_forms_and_pace_give_the_serial_result() {
    let job = team_job(|team| {
        let (mut shared, mut own) = (Rng::with_seed(11), Rng::with_seed(team.rank() as u64));
        let mut pool = vec![0; 701_000];
        shared.fill(&mut pool);
        (0..600).for_each(|_| check_call(&team, &pool, &mut shared, &mut own));
    });
    for size in [2, 3, 5] {
        job.on(Layout::Shm).run(size);
    }
    job.on(Layout::Mixed).run(5);
}

#[test]
fn a_rank_whose_unused_buffer_overlaps_the_other_keeps_in_step() {
    let job = team_job(|team| {
        for len in [1, 30, 57, 3000] {
            let data = vec![len as u8; 3 * len];
            let rooted =
                [Collective::reduce(Op::Max, 0), Collective::gather(0), Collective::scatter(0)];
            for (collective, (from, to)) in rooted.iter().zip([(1, 1), (1, 3), (3, 1)]) {
                let mut output = vec![0; to * len];
                if team.rank() == 0 {
                    team.run(collective, &data[..from * len], &mut output).unwrap();
                } else {
                    let region = team.context().region(len, Access::READ_WRITE).unwrap();
                    region.write(0, &data[..if from == 1 { len } else { 0 }]).unwrap();
                    team.start(collective, region.clone(), region.clone()).wait().unwrap();
                    output.truncate(len);
                    region.read(0, &mut output).unwrap();
                }
                assert!(output == data[..output.len()], "{collective:?} of {len}");
            }
        }
    });
    job.on(Layout::Shm).run(3);
}
