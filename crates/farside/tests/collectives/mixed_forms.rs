//! Ranks make the same calls, of many kinds and lengths, each in a form of its own choosing.

use farside::{Collective, Op, Plain, Team};
use fastrand::Rng;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::job::{Layout, team_job};

/// Makes a call whose kind and length follow from `shared`, in a form that follows from `own`.
fn check_call<T: Plain + Default + Unpin + FromBytes + IntoBytes + Immutable>(
    team: &Team,
    [shared, own]: &mut [Rng; 2],
    [allreduce, reduce_scatter]: [Collective<T>; 2],
    add: fn(T, T) -> T,
) {
    let least = if shared.usize(..40) == 0 {
        shared.choice([20_000, 140_000]).unwrap()
    } else {
        shared.choice([0, 990, 3000, 8150]).unwrap()
    };
    let spread = shared.choice([10, 80, 600]).unwrap();
    let (me, count) = (team.rank(), (least + shared.usize(..spread)) / size_of::<T>());
    let mut inputs = [(); 2].map(|()| vec![T::default(); 2 * count]);
    inputs.iter_mut().for_each(|input| shared.fill(input.as_mut_bytes()));
    let sums: Vec<_> = inputs[0].iter().zip(&inputs[1]).map(|(a, b)| add(*a, *b)).collect();
    let blocks =
        |index: usize| inputs.each_ref().map(|all| &all[index * count..][..count]).concat();
    let (short, long) = (&inputs[me][..count], &inputs[me][..]);
    let (collective, input, expected) = match shared.usize(..6) {
        0 => (reduce_scatter, long, sums[me * count..][..count].to_vec()),
        1 => (Collective::allgather(), short, blocks(0)),
        2 => (Collective::alltoall(), long, blocks(me)),
        _ => (allreduce, short, sums[..count].to_vec()),
    };
    let mut output = vec![T::default(); expected.len()];
    match own.usize(..4) {
        0 if input.len() == output.len() => {
            output.copy_from_slice(input);
            team.run_in_place(&collective, &mut output).unwrap();
        }
        1 => output = team.start(&collective, input.to_vec(), output).wait().unwrap().1,
        _ => team.run(&collective, input, &mut output).unwrap(),
    }
    assert!(output.as_bytes() == expected.as_bytes(), "{collective:?} of {count} elements");
}

fn check_calls(team: &Team) {
    macro_rules! reductions {
        ($op:expr) => {
            [Collective::allreduce($op), Collective::reduce_scatter($op)]
        };
    }
    let random = &mut [Rng::with_seed(5), Rng::with_seed(team.rank() as u64)];
    for _ in 0..300 {
        check_call(team, random, reductions!(Op::Sum), u8::wrapping_add);
        check_call(team, random, reductions!(Op::Max), i64::max);
        // One of these sizes divides a slot. Either gives a wrong result if it is split.
        check_call(team, random, reductions!(<[u8; 16]>::max), Ord::max);
        check_call(team, random, reductions!(<[u8; 24]>::max), Ord::max);
    }
}

#[test]
fn two_ranks_get_the_serial_results_in_any_mix_of_forms() {
    team_job(|team| check_calls(&team)).on(Layout::Shm).run(2);
}
