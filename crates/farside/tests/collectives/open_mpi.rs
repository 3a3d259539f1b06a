//! The same inputs through farside and, by `open_mpi.c`, through Open MPI give the same integers.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::Command;

use farside::{Collective, ElementType, Op, Team};

use crate::job::{LAYOUTS, Process, report, team_job, variable};
use crate::launchers::launcher;

const COUNT: usize = 1009;
const ROOT: usize = 1;
const RANKS: usize = 5;

fn report_all(team: &Team) {
    use {ElementType::*, Op::*};
    let rank = team.rank();
    let byte = |at: u64| match (at / 8) >> rank & 1 {
        1 => 0,
        _ => ((at * 8 + rank as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8,
    };
    let input: Vec<_> = (0..(8 * COUNT * RANKS) as u64).map(byte).collect();
    let run = |name: &str, collective: Collective<u8>, reads: usize, writes: usize| {
        let mut output = vec![0; writes];
        team.run(&collective, &input[..reads], &mut output).unwrap();
        let hash =
            output.iter().fold(0u64, |hash, byte| hash.wrapping_mul(1_000_003) ^ u64::from(*byte));
        report(format_args!("{rank} {name} {hash}"));
    };
    let at_root = |len| if rank == ROOT { len } else { 0 };

    for element in [U8, I8, U16, I16, U32, I32, U64, I64] {
        let len = COUNT * element.size();
        for op in [Sum, Product, Min, Max, BitAnd, BitOr, BitXor, And, Or, Xor] {
            for (name, collective, reads, writes) in [
                ("allreduce", Collective::allreduce(op), len, len),
                ("reduce", Collective::reduce(op, ROOT), len, at_root(len)),
                ("reduce_scatter", Collective::reduce_scatter(op), len * RANKS, len),
            ] {
                run(
                    &format!("{name} {element}-{op:?}"),
                    collective.elements(element),
                    reads,
                    writes,
                );
            }
        }
    }

    let each = |count: &dyn Fn(usize) -> usize| {
        (0..RANKS).map(|other| count(other) % 3 * COUNT).collect::<Vec<_>>()
    };
    let (counts, sent, received) =
        (each(&|other| other), each(&|other| rank + 2 * other), each(&|other| other + 2 * rank));
    let (all, total) = (COUNT * RANKS, counts.iter().sum());
    run("broadcast u8", Collective::broadcast(ROOT), COUNT, COUNT);
    run("gather u8", Collective::gather(ROOT), COUNT, at_root(all));
    run("scatter u8", Collective::scatter(ROOT), all, COUNT);
    run("allgather u8", Collective::allgather(), COUNT, all);
    run("alltoall u8", Collective::alltoall(), all, all);
    run("gatherv u8", Collective::gatherv(&counts, ROOT), counts[rank], at_root(total));
    run("scatterv u8", Collective::scatterv(&counts, ROOT), total, counts[rank]);
    run("allgatherv u8", Collective::allgatherv(&counts), counts[rank], total);
    run(
        "alltoallv u8",
        Collective::alltoallv(&sent, &received),
        sent.iter().sum(),
        received.iter().sum(),
    );
}

#[test]
#[ignore = "needs Open MPI"]
fn integer_results_equal_those_of_open_mpi() {
    let job = team_job(|team| report_all(&team));
    let prefix = variable::<PathBuf>("FARSIDE_TEST_MPIRUN")
        .ancestors()
        .nth(2)
        .unwrap()
        .display()
        .to_string();
    let folder = tempfile::tempdir().unwrap();
    let program = folder.path().join("open_mpi");
    let mut compile = Command::new("cc");
    compile
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/collectives/open_mpi.c"))
        .arg("-o")
        .arg(&program);
    compile.args([
        format!("-I{prefix}/include"),
        format!("-L{prefix}/lib"),
        format!("-Wl,-rpath,{prefix}/lib"),
    ]);
    assert!(compile.arg("-lmpi").status().unwrap().success());

    // Its vector code saturates 8- and 16-bit sums, where its plain code wraps.
    let mut mpirun = Command::new("env");
    mpirun
        .args(launcher("MPIRUN", RANKS))
        .args(["--mca", "pml", "ob1", "--mca", "btl", "self,sm", "--mca", "op", "^avx"])
        .arg(&program);
    let theirs = BTreeSet::from_iter(Process::start(mpirun).finish());
    assert_eq!(theirs.len(), RANKS * (8 * 10 * 3 + 9));
    for layout in LAYOUTS {
        let ours = BTreeSet::from_iter(job.on(layout).run(RANKS).concat());
        let differing: Vec<_> = theirs.symmetric_difference(&ours).collect();
        assert!(differing.is_empty(), "{layout:?}: {differing:?}");
    }
}
