//! The `farside` program. Each command has a module, with its `Args` and its `run`.

mod bench;
mod check;
mod config;
mod devices;
mod doctor;
mod echo;
mod failure;
mod launch;
mod log;
mod manual;
mod mpi;
mod output;
mod ping;
mod run;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use failure::Result;

/// Moves data between processes over RDMA verbs, shared memory or TCP.
#[derive(Debug, Parser)]
#[command(name = "farside", version, max_term_width = 100)]
#[command(after_help = "Exit status: 0 done, 1 failed, 2 bad usage or setting.")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Measure latency, rate and bandwidth between processes
    ///
    /// It starts its own processes, or joins the job that a launcher started it in, or pairs up
    /// across hosts with --listen and --connect.
    Bench(bench::Args),
    /// List the RDMA devices, with their limits, ports and GIDs
    Devices(devices::Args),
    /// Find what is wrong with this host, and say how to fix it
    ///
    /// Checks the settings, the secret, limits, RDMA libraries, devices, ports and GIDs, and moves
    /// data on each transport. Warnings exit with 0, and having no RDMA is only a warning.
    Doctor(doctor::Args),
    /// Connect to a listener, move checked data, and explain the choice of transport
    Ping(ping::Args),
    /// Check a pair of hosts and their adapters, and write a report
    ///
    /// Run it with --listen on one host, and with that host's address on the other. It runs doctor on
    /// both, moves checked data over TCP and over every rail, and measures speed beside perftest.
    Check(check::Args),
    /// Show every setting, its value and where the value came from
    Config(config::Args),
    /// Start the ranks of a job on this machine
    ///
    /// Each rank gets FARSIDE_RANK, FARSIDE_SIZE, FARSIDE_JOB and the job's own secret, and its own
    /// cores if there are enough. Rank 0 reads the input. If a rank fails, the others are ended.
    Run(run::Args),
    /// Run an MPI job on farside, as in: farside mpi -- mpirun -n 4 ./app
    ///
    /// Messages and one-sided operations go through farside's libfabric provider, and blocking
    /// collectives to its teams. The program needs no recompiling. The exit status is the launcher's.
    Mpi(mpi::Args),
    /// Print a script that completes commands and options in a shell
    Completions(manual::Args),
    /// Print the man page, as in: farside man | man -l -
    Man,
    #[command(hide = true)]
    Supervise(launch::supervisor::Args),
}

fn main() -> ExitCode {
    let command = Cli::parse().command;
    match command {
        Command::Supervise(_) => {}
        Command::Doctor(_) => log::start_if_asked(),
        _ => log::start(),
    }
    let outcome = match command {
        Command::Bench(args) => bench::run(&args),
        Command::Devices(args) => devices::run(&args),
        Command::Doctor(args) => doctor::run(&args),
        Command::Ping(args) => ping::run(&args),
        Command::Check(args) => check::run(&args),
        Command::Config(args) => config::run(&args),
        Command::Run(args) => run::run(&args),
        Command::Mpi(args) => mpi::run(&args),
        Command::Completions(args) => manual::completions(&args),
        Command::Man => manual::man(),
        Command::Supervise(args) => launch::supervisor::run(&args),
    };
    outcome.map_or_else(failure::Failure::report, |()| ExitCode::SUCCESS)
}

/// The settings of the environment, with a command's options on top.
fn settings(overrides: &[(&str, Option<&str>)]) -> Result<farside::Config> {
    let mut config = farside::Config::from_env()?;
    for &(name, value) in overrides {
        if let Some(value) = value {
            config.set(name, value)?;
        }
    }
    Ok(config)
}
