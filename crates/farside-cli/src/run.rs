//! `farside run`

use std::ffi::OsString;
use std::time::Duration;

use clap::ValueHint;

use crate::failure::Result;
use crate::launch::Job;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// How many ranks to start
    #[arg(short = 'n', long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    ranks: u16,
    /// Let every rank run on any core
    #[arg(long)]
    no_pin: bool,
    /// Let the other ranks go on when one fails, for programs that shrink their team
    #[arg(long)]
    keep_going: bool,
    /// How long ranks have to end after a signal or a failure, before they are killed
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = farside::parse_duration)]
    grace: Duration,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    program: Vec<OsString>,
}

pub fn run(args: &Args) -> Result {
    // A bad setting is reported once here, and not by every rank.
    crate::settings(&[])?;
    let mut job = Job::new(args.ranks.into(), &args.program[0], &args.program[1..]);
    if args.no_pin {
        job = job.unpinned();
    }
    if args.keep_going {
        job = job.keep_going();
    }
    // A lone rank has nobody to mix its lines with, and a debugger's prompt has to show.
    if args.ranks == 1 {
        job = job.direct_output();
    }
    job.grace(args.grace).run()
}
