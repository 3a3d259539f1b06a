//! Counts the primes below a million, and finishes although ranks die. Those that are named as
//! arguments kill themselves halfway.
//!
//! ```sh
//! farside run -n 4 --keep-going -- target/debug/examples/survivors 1 2
//! ```

use farside::{Op, Result, Team};

const ROUNDS: u64 = 100;
const NUMBERS_A_ROUND: u64 = 10_000;

fn is_prime(number: u64) -> bool {
    number > 1 && (2..=number.isqrt()).all(|divisor| !number.is_multiple_of(divisor))
}

/// Goes on from `progress`, which is the rounds that are done and the primes found in them.
fn count(team: &Team, progress: &mut [u64; 2], is_doomed: bool) -> Result<()> {
    // A call can succeed on some ranks and fail on others, so survivors may be a round apart.
    team.allreduce(std::slice::from_mut(progress), |a: [u64; 2], b: [u64; 2]| a.max(b))?;
    while let [round @ ..ROUNDS, primes] = *progress {
        if is_doomed && round >= ROUNDS / 2 {
            std::process::abort();
        }
        let numbers = round * NUMBERS_A_ROUND..(round + 1) * NUMBERS_A_ROUND;
        let own = numbers.skip(team.rank()).step_by(team.size());
        let mut found = [own.filter(|number| is_prime(*number)).count() as u64];
        team.allreduce(&mut found, Op::Sum)?;
        *progress = [round + 1, primes + found[0]];
    }
    Ok(())
}

fn main() -> Result<()> {
    let (mut team, mut progress) = (Team::from_env()?, [0, 0]);
    let is_doomed = std::env::args().skip(1).any(|rank| rank == team.rank().to_string());
    while let Err(error) = count(&team, &mut progress, is_doomed) {
        let (smaller, lost) = team.shrink()?;
        // All get the same list, so all decide alike.
        if lost.is_empty() {
            return Err(error);
        } else if smaller.rank() == 0 {
            eprintln!("going on without ranks {lost:?} of {}", team.size());
        }
        team = smaller;
    }
    if team.rank() == 0 {
        println!("{} ranks counted {} primes", team.size(), progress[1]);
    }
    Ok(())
}
