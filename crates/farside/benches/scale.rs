//! What it costs to form, split and use a team on this machine: `cargo bench -p farside --bench scale`.
//! Arguments are numbers of ranks. Each is a process, and a row of the table that this prints.

use std::io::Read;
use std::process::{Command, Stdio};
use std::time::Instant;

use farside::{Collective, Op, Result, Team};

const MIB: f64 = (1 << 20) as f64;

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    if arguments == ["rank"] {
        return rank();
    } else if !arguments.iter().any(|argument| argument == "--bench") {
        eprintln!("run this through cargo bench");
        return Ok(());
    }
    let sizes: Vec<usize> = arguments.iter().filter_map(|size| size.parse().ok()).collect();
    println!(
        "| Ranks | Form, ms | Split, ms | Allreduce of 1 MiB, ms | Threads | Descriptors: most, mean \
         | Private MiB a rank | Shared MiB: formed, split, after long calls |"
    );
    println!("|--:|--:|--:|--:|--:|--:|--:|--:|");
    for size in if sizes.is_empty() { vec![16, 64, 256] } else { sizes } {
        job(size).expect("cannot run the ranks");
    }
    Ok(())
}

fn job(size: usize) -> std::io::Result<()> {
    let (input, input_end) = std::io::pipe()?;
    let start = |rank: usize| {
        let mut command = Command::new(std::env::current_exe()?);
        command
            .arg("rank")
            .env("FARSIDE_RANK", rank.to_string())
            .env("FARSIDE_SIZE", size.to_string());
        command.env("FARSIDE_JOB", format!("scale {} {size}", std::process::id()));
        command.env("FARSIDE_SECRET", "a secret for this benchmark");
        command.stdin(Stdio::from(input.try_clone()?)).spawn()
    };
    let ranks = (0..size).map(start).collect::<std::io::Result<Vec<_>>>()?;
    // All begin together, so that starting the processes is not timed.
    drop(input_end);
    for mut rank in ranks {
        assert!(rank.wait()?.success(), "a rank failed");
    }
    Ok(())
}

fn rank() -> Result<()> {
    _ = std::io::stdin().read(&mut [0]);
    let start = Instant::now();
    let team = Team::from_env()?;
    let form = slowest(&team, start)?;
    let formed = shared(&team)?;

    let start = Instant::now();
    let half = team.split(team.rank() as u32 % 2, 0)?;
    let split = slowest(&team, start)?;
    let mut ones = [1u64];
    half.allreduce(&mut ones, Op::Sum)?;
    assert_eq!(ones[0] as usize, half.size());
    let with_split = shared(&team)?;
    let (threads, descriptors) = (entries("/proc/self/task"), entries("/proc/self/fd"));
    let private = combined(&team, memory("Pss_Anon:"), Op::Average)?;

    let mut data = vec![1u32; 1 << 18];
    team.allreduce(&mut data, Op::Max)?;
    let start = Instant::now();
    team.allreduce(&mut data, Op::Sum)?;
    let reduce = slowest(&team, start)?;
    assert!(data.iter().all(|sum| *sum as usize == team.size()));
    let counts = vec![data.len() / team.size(); team.size()];
    team.run_in_place(
        &Collective::alltoallv(&counts, &counts),
        &mut data[..counts[0] * team.size()],
    )?;
    let used = shared(&team)?;

    let threads = combined(&team, threads, Op::Max)?;
    let (most, mean) =
        (combined(&team, descriptors, Op::Max)?, combined(&team, descriptors, Op::Average)?);
    if team.rank() == 0 {
        println!(
            "| {} | {form:.0} | {split:.0} | {reduce:.0} | {threads} | {most}, {mean:.0} | {private:.2} \
             | {formed:.1}, {with_split:.1}, {used:.1} |",
            team.size()
        );
    }
    Ok(())
}

fn combined(team: &Team, own: f64, op: Op) -> Result<f64> {
    let mut all = [own];
    team.allreduce(&mut all, op).map(|()| all[0])
}

fn slowest(team: &Team, start: Instant) -> Result<f64> {
    combined(team, start.elapsed().as_secs_f64() * 1e3, Op::Max)
}

/// The resident shared memory of the whole job. Each page counts once.
fn shared(team: &Team) -> Result<f64> {
    team.barrier()?;
    combined(team, memory("Pss_Shmem:"), Op::Sum)
}

fn memory(field: &str) -> f64 {
    let text = std::fs::read_to_string("/proc/self/smaps_rollup").expect("this needs /proc");
    let kib = text
        .split_once(field)
        .and_then(|(_, rest)| rest.split_whitespace().next()?.parse::<f64>().ok());
    kib.expect("this needs Linux 5.3") * 1024.0 / MIB
}

fn entries(folder: &str) -> f64 {
    std::fs::read_dir(folder).expect("this needs /proc").count() as f64
}
