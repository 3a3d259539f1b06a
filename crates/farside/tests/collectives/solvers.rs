//! Displacements, locations, `usize`, regions as buffers, and a send and a receive in one call.

use farside::{Access, Collective, ElementType, ErrorKind, Located, Op, Team, f16};

use crate::job::{LAYOUTS, Layout, team_job};

const GAP: u32 = 0xbad;

fn block(from: usize, to: usize, count: usize) -> Vec<u32> {
    (0..count).map(|at| (at * 64 + from * 8 + to) as u32).collect()
}

/// Lays the blocks out backwards, with gaps before, between and after. An empty one's place is absurd.
fn spread(blocks: &[Vec<u32>]) -> (Vec<usize>, Vec<u32>) {
    let (mut starts, mut buffer) = (vec![usize::MAX; blocks.len()], vec![GAP]);
    for (rank, block) in blocks.iter().enumerate().rev().filter(|(_, block)| !block.is_empty()) {
        starts[rank] = buffer.len();
        buffer.extend(block.iter().chain(&[GAP; 3]));
    }
    (starts, buffer)
}

fn check_displacements(team: &Team, scale: usize) {
    let (me, root) = (team.rank(), team.size() / 2);
    let each = |part: &dyn Fn(usize) -> Vec<u32>| (0..team.size()).map(part).collect::<Vec<_>>();
    let lens = |blocks: &[Vec<u32>]| blocks.iter().map(Vec::len).collect::<Vec<_>>();
    let run = |collective: &Collective<u32>, input: &[u32], expected: &[u32]| {
        let mut output = vec![GAP; expected.len()];
        team.run(collective, input, &mut output).unwrap();
        assert!(output == expected, "{collective:?} on {team:?}");
    };

    let blocks = each(&|rank| block(rank, 0, (rank + 1) % 4 * scale));
    let (counts, (starts, all), own) = (lens(&blocks), spread(&blocks), &blocks[me]);
    let (at_root, root_starts) =
        if me == root { (&all[..], &starts[..]) } else { (&[][..], &[][..]) };
    let allgather = Collective::allgatherv(&counts).output_displacements(&starts);
    run(&allgather, own, &all);
    run(&Collective::gatherv(&counts, root).output_displacements(root_starts), own, at_root);
    run(&Collective::scatterv(&counts, root).input_displacements(root_starts), at_root, own);
    let mut data = vec![GAP; all.len()];
    data.iter_mut().skip(starts[me]).zip(own).for_each(|(to, from)| *to = *from);
    team.run_in_place(&allgather, &mut data).unwrap();
    assert!(data == all);

    let between = |from, to| block(from, to, (from + 2 * to + 1) % 4 * scale);
    let (sent, received) = (each(&|to| between(me, to)), each(&|from| between(from, me)));
    let ((from, input), (to, output)) = (spread(&sent), spread(&received));
    let plain = Collective::alltoallv(&lens(&sent), &lens(&received));
    run(&plain.clone().input_displacements(&from), &input, &received.concat());
    run(&plain.clone().output_displacements(&to), &sent.concat(), &output);
    let both = plain.input_displacements(&from).output_displacements(&to);
    run(&both, &input, &output);
    let mut data = input;
    data.resize(data.len().max(output.len()), GAP);
    team.run_in_place(&both, &mut data).unwrap();
    assert!(
        received
            .iter()
            .zip(to)
            .all(|(block, at)| block.is_empty() || data[at..].starts_with(block))
    );
}

#[test]
fn displaced_blocks_land_in_their_places_and_leave_the_gaps_alone() {
    let job = team_job(|team| [1, 20_011].map(|scale| check_displacements(&team, scale))[0]);
    job.run(1);
    LAYOUTS.into_iter().for_each(|layout| drop(job.on(layout).run(5)));
}

#[test]
fn minima_and_maxima_come_with_the_lowest_location_that_has_them() {
    let job = team_job(|team| {
        let me = team.rank();
        let at = |values: [f64; 4]| Located::new(values[me], 10 - me as u64);
        let nan = f64::from_bits(u64::MAX);
        let own = [[3., 1., 1., 3.], [0., -0., 0., 0.], [1., nan, f64::NAN, 2.]].map(at);
        let shown = |op| {
            let mut all = own.repeat(3000);
            team.allreduce(&mut all, op).unwrap();
            format!("{:?}", &all[all.len() - 3..])
        };
        assert_eq!(shown(Op::Min), "[1.0 at 8, -0.0 at 9, NaN at 8]");
        assert_eq!(shown(Op::Max), "[3.0 at 7, 0.0 at 7, NaN at 8]");

        let mut least = [Located::new([5i8, -7, 2, -9][me], me as u64)];
        team.scan(&mut least, Op::Min).unwrap();
        assert_eq!(
            (least[0].value(), least[0].location()),
            [(5, 0), (-7, 1), (-7, 1), (-9, 3)][me]
        );

        let record = |value: f32, location: u64| {
            [&f16::from_f32(value).to_ne_bytes()[..], &[0; 6], &location.to_ne_bytes()].concat()
        };
        let mut bytes = record([1., 4., -8., 2.][me], me as u64);
        let greatest = Collective::allreduce(Op::Max).located_elements(ElementType::F16);
        team.run_in_place(&greatest, &mut bytes).unwrap();
        assert_eq!(bytes, record(4., 1));
    });
    job.on(Layout::Mixed).run(4);
}

#[test]
fn sizes_add_up_to_offsets_and_a_region_is_a_buffer() {
    let job = team_job(|team| {
        let me = team.rank();
        let (mut offset, mut least) = ([0usize], [-(me as isize)]);
        team.exclusive_scan(&[me + 1], &mut offset, Op::Sum).unwrap();
        team.allreduce(&mut least, Op::Min).unwrap();
        assert_eq!((offset, least), ([[0, 1, 3][me]], [-2]));

        let region = team.context().region(32, Access::READ).unwrap();
        region.write(0, &[me as u64 + 1]).unwrap();
        let (own, all) = (region.range(..8).unwrap(), region.range(8..).unwrap());
        team.start(&Collective::<u64>::allgather(), own, all).wait().unwrap();
        let sum = Collective::<u64>::allreduce(Op::Sum);
        let mut words = [0u64; 4];
        team.start_in_place(&sum, region.clone()).wait().unwrap().read(0, &mut words).unwrap();
        assert_eq!(words, [6, 3, 6, 9]);
        let failed = team.start(&sum, region.clone(), region).wait().unwrap_err();
        assert!(failed.to_string().contains("overlap"), "{failed}");
    });
    job.on(Layout::Mixed).run(3);
}

#[test]
fn ranks_that_all_send_and_receive_at_once_do_not_deadlock() {
    let job = team_job(|team| {
        let (me, size) = (team.rank(), team.size());
        let (next, previous) = ((me + 1) % size, (me + size - 1) % size);
        for count in [0, 1, 1 << 19] {
            let mut halo = vec![usize::MAX; count];
            assert_eq!(
                team.send_recv(1, next, &vec![me; count], previous, &mut halo).unwrap(),
                8 * count
            );
            assert!(halo == vec![previous; count]);
        }
        let (above, below, mut halo) = ((next > 0).then_some(next), me.checked_sub(1), [77]);
        let len = team.send_recv(2, above, &[me], below, &mut halo).unwrap();
        assert_eq!((len, halo), below.map_or((0, [77]), |below| (8, [below])));

        let error = team.send_recv(3, next, &[me; 2], previous, &mut halo).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Truncated);
        let error = team.send_recv(4, next, &[me], size, &mut halo).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        team.barrier().unwrap();
    });
    job.run(1);
    job.on(Layout::Shm).run(2);
    job.on(Layout::Mixed).run(4);
}

#[test]
fn bad_displacements_and_operators_are_refused() {
    let job = team_job(|team| {
        let refused = |outcome: farside::Result<()>, words: &str| {
            let error = outcome.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidInput);
            assert!(error.to_string().contains(words), "{error}");
        };
        let run = |collective: Collective<u32>| team.run(&collective, &[0; 2], &mut [0; 5]);
        let gather = || Collective::allgatherv(&[2, 2]);
        refused(run(gather().output_displacements(&[1, 0])), "blocks 1 and 0 overlap");
        refused(run(gather().output_displacements(&[0, 4])), "must have 6");
        refused(run(gather().output_displacements(&[0, usize::MAX])), "must have");
        refused(run(gather().output_displacements(&[0])), "1 displacements");
        refused(run(gather().input_displacements(&[0, 2])), "takes no displacements");
        refused(run(Collective::allgather().output_displacements(&[0, 2])), "takes no");
        refused(team.allreduce(&mut [Located::new(1u8, 0)], Op::Sum), "take Min or Max");
        refused(team.scan(&mut [1u8], Op::Average), "no Average");
        team.barrier().unwrap();
    });
    job.run(2);
}
