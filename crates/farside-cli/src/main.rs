//! The `farside` program. Each command has a module, with its `Args` and its `run`.

mod config;
mod failure;
mod log;
mod output;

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
    /// Show every setting, its value and where the value came from
    Config(config::Args),
}

fn main() -> ExitCode {
    let command = Cli::parse().command;
    log::start();
    let outcome = match command {
        Command::Config(args) => config::run(&args),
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
