//! What the operators do to each type, at the edges.

use std::fmt::Debug;
use std::time::{Duration, SystemTime};

use farside::{Collective, Element, ElementType, ErrorKind, Op, Team, bf16, f16};

use crate::job::{LAYOUTS, Layout, report, team_job};

/// Longer than a vector of any type, with a tail.
const COUNT: usize = 101;

/// Reduces what `value` gives for each rank and place, and compares how the results print.
fn check<T: Element + Debug>(
    team: &Team,
    op: Op,
    value: impl Fn(usize, usize) -> T,
    serial: impl Fn(Vec<T>) -> T,
) {
    let mut data: Vec<_> = (0..COUNT).map(|at| value(team.rank(), at)).collect();
    team.allreduce(&mut data, op).unwrap();
    let expected: Vec<_> = (0..COUNT)
        .map(|at| serial((0..team.size()).map(|rank| value(rank, at)).collect()))
        .collect();
    assert_eq!(
        format!("{data:?}"),
        format!("{expected:?}"),
        "{op:?} on {}",
        std::any::type_name::<T>()
    );
}

fn fold<T>(combine: impl Fn(T, T) -> T) -> impl Fn(Vec<T>) -> T {
    move |all| all.into_iter().reduce(&combine).unwrap()
}

#[test]
fn integers_wrap_and_compare_by_their_own_sign() {
    let job = team_job(|team| {
        macro_rules! integers {
            ($($type:ty),*) => {$({
                let value = |rank: usize, at: usize| match at >> rank & 1 {
                    0 => 0,
                    _ => ((rank + 7 * at) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) as $type,
                };
                check(&team, Op::Sum, value, fold(<$type>::wrapping_add));
                check(&team, Op::Product, value, fold(<$type>::wrapping_mul));
                check(&team, Op::Min, value, fold(<$type>::min));
                check(&team, Op::Max, value, fold(<$type>::max));
                check(&team, Op::Average, value, |all| fold(<$type>::wrapping_add)(all) / 3);
                check(&team, Op::BitAnd, value, fold(|a, b| a & b));
                check(&team, Op::BitOr, value, fold(|a, b| a | b));
                check(&team, Op::BitXor, value, fold(|a, b| a ^ b));
                check(&team, Op::And, value, fold(|a, b| (a != 0 && b != 0).into()));
                check(&team, Op::Or, value, fold(|a, b| (a != 0 || b != 0).into()));
                check(&team, Op::Xor, value, fold(|a, b| ((a != 0) != (b != 0)).into()));
            })*};
        }
        integers!(u8, i8, u16, i16, u32, i32, u64, i64);
    });
    job.run(3);
}

#[test]
fn a_nan_on_any_rank_wins_and_negative_zero_is_the_lesser() {
    let job = team_job(|team| {
        macro_rules! floats {
            ($($type:ty: $from:expr),*) => {$({
                let from: fn(f32) -> $type = $from;
                let small = |rank: usize, at: usize| from((at % 9) as f32 - (rank * 2) as f32);
                check(&team, Op::Sum, small, fold(|a, b| a + b));
                check(&team, Op::Product, small, fold(|a, b| a * b));
                check(&team, Op::Average, small, |all| fold(|a, b| a + b)(all) / from(3.0));
                check(&team, Op::Min, small, fold(<$type>::min));
                check(&team, Op::Max, small, fold(<$type>::max));
                for odd_rank in 0..team.size() {
                    let one = |odd: f32, rest: f32| move |rank, _| from(if rank == odd_rank { odd } else { rest });
                    check(&team, Op::Min, one(-0.0, 0.0), |_| from(-0.0));
                    check(&team, Op::Max, one(0.0, -0.0), |_| from(0.0));
                    for op in [Op::Min, Op::Max, Op::Sum, Op::Product, Op::Average] {
                        let mut data = [one(-f32::NAN, f32::INFINITY)(team.rank(), 0); COUNT];
                        team.allreduce(&mut data, op).unwrap();
                        assert_eq!(data.map(<$type>::to_bits), [<$type>::NAN.to_bits(); COUNT], "{op:?}");
                    }
                }
            })*};
        }
        floats!(f16: f16::from_f32, bf16: bf16::from_f32, f32: |value| value, f64: f64::from);
    });
    job.on(Layout::Shm).run(3);
    job.on(Layout::Tcp).run(3);
}

#[test]
fn two_ranks_get_the_same_bits_from_a_few_elements_as_from_many() {
    let job = team_job(|team| {
        use {ElementType::*, Op::*};
        let mut rng = fastrand::Rng::with_seed(team.rank() as u64);
        let ops = [Sum, Product, Min, Max, Average, BitAnd, BitOr, BitXor, And, Or, Xor];
        let integers = [U8, I8, U16, I16, U32, I32, U64, I64].map(|element| (element, &ops[..]));
        let floats = [F16, Bf16, F32, F64].map(|element| (element, &ops[..5]));
        for (element, ops) in integers.into_iter().chain(floats) {
            // As floats, these are zeros of both signs, NaNs, and any number.
            let mut word = || [0, 1 << 63, u64::MAX, rng.u64(..)][rng.usize(..6).min(3)];
            let input: Vec<u8> = (0..60).flat_map(|_| word().to_ne_bytes()).collect();
            for &op in ops {
                let allreduce = Collective::allreduce(op).elements(element);
                let mut whole = input.clone();
                team.run_in_place(&allreduce, &mut whole).unwrap();
                for len in (element.size()..=8).step_by(element.size()) {
                    let mut pieces = input.clone();
                    for piece in pieces.chunks_mut(len) {
                        team.run_in_place(&allreduce, piece).unwrap();
                    }
                    assert_eq!(pieces, whole, "{op:?} on {element}, {len} bytes at a time");
                }
            }
        }
    });
    job.on(Layout::Shm).run(2);
}

#[test]
fn floats_that_nearly_cancel_give_the_same_bits_on_all_ranks_in_all_runs() {
    let job = team_job(|team| {
        for count in [3, 3000, 100_000] {
            let value = |at: usize| {
                [1e8f32, 0.7, -1e8, 3e-4, -0.9][(at + team.rank()) % 5] * (1.0 + at as f32 / 7.0)
            };
            let mut data: Vec<_> = (0..count).map(value).collect();
            let noise = SystemTime::UNIX_EPOCH.elapsed().unwrap().subsec_nanos();
            std::thread::sleep(Duration::from_micros(u64::from(noise % 4999)));
            match noise / 10 % 2 {
                0 => team.allreduce(&mut data, Op::Sum).unwrap(),
                _ => {
                    data = team
                        .start(&Collective::allreduce(Op::Sum), data.clone(), data)
                        .wait()
                        .unwrap()
                        .1
                }
            }
            report(
                data.iter().fold(0u64, |hash, sum| {
                    hash.wrapping_mul(1_000_003) ^ u64::from(sum.to_bits())
                }),
            );
        }
    });
    for layout in LAYOUTS {
        let all: Vec<_> = (0..3).flat_map(|_| job.on(layout).run(5)).collect();
        assert!(
            all.iter().all(|hashes| hashes.len() == 3 && *hashes == all[0]),
            "{layout:?}: {all:?}"
        );
    }
}

#[test]
fn a_function_reduces_a_type_of_the_users_own() {
    let job = team_job(|team| {
        // A value with the rank that holds it, and a type too large for a slot's slice.
        for count in [1, 30_011] {
            let mut best: Vec<_> =
                (0..count).map(|at| [(at + team.rank()) % 3, team.rank(), at]).collect();
            team.allreduce(&mut best, |a: [usize; 3], b: [usize; 3]| a.max(b)).unwrap();
            assert!((0..count).all(|at| best[at] == [2, (5 - at % 3) % 3, at]));
        }
        let mut wide = [[team.rank() as u32; 1500]; 7];
        team.allreduce(&mut wide, |a: [u32; 1500], b: [u32; 1500]| {
            std::array::from_fn(|at| a[at] + b[at])
        })
        .unwrap();
        assert!(wide == [[3; 1500]; 7]);

        let error = team
            .allreduce(&mut [0u8], |_: u8, _: u8| -> u8 { std::panic::resume_unwind(Box::new(())) })
            .unwrap_err();
        assert!(
            error.kind() == ErrorKind::Cancelled && error.to_string().contains("panicked"),
            "{error}"
        );
    });
    job.on(Layout::Shm).run(3);
    job.on(Layout::Tcp).run(3);
}

#[test]
fn a_type_chosen_at_run_time_meets_the_same_type_chosen_at_compile_time() {
    let job = team_job(|team| {
        if team.rank() == 0 {
            let mut data = [1.5f64, 4.0];
            team.allreduce(&mut data, Op::Average).unwrap();
            assert_eq!(data, [2.0, 5.0]);
        } else {
            let mut bytes = [&[0][..], &2.5f64.to_ne_bytes(), &6f64.to_ne_bytes()].concat();
            team.run_in_place(
                &Collective::allreduce(Op::Average).elements(ElementType::F64),
                &mut bytes[1..],
            )
            .unwrap();
            assert_eq!(bytes[1..], [2f64.to_ne_bytes(), 5f64.to_ne_bytes()].concat());
        }
    });
    job.run(2);
}
