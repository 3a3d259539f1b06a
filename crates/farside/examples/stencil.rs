//! Finds the steady temperatures of a square plate whose top edge is hot, by Jacobi iteration.
//!
//! Each rank owns a band of rows. In a step it puts its edge rows into its neighbours' halos, with a
//! signal, and an allreduce of the largest change tells all ranks whether to go on.
//!
//! ```sh
//! cargo build --release --workspace --bins --example stencil
//! target/release/farside run -n 4 -- target/release/examples/stencil
//! ```

use farside::{Access, Collective, Op, Result, Signal, Team, Until};

/// Cells along an edge of the plate, without the border, whose temperature is fixed.
pub const SIDE: usize = 32;
/// The iteration ends when no cell changes by more than this.
pub const TOLERANCE: f64 = 1e-4;

/// A row, with a cell of the border at each end.
type Row = [f64; SIDE + 2];

/// A region has a halo for the row above and one for the row below: a step's number, then the row.
const HALO: usize = 8 + size_of::<Row>();
const ABOVE: usize = 0;
const BELOW: usize = HALO;

/// Returns the number of steps and, on rank 0, the plate's rows.
pub fn solve(team: &Team) -> Result<(u64, Vec<Row>)> {
    let (rank, size) = (team.rank(), team.size());
    let counts: Vec<_> =
        (0..size).map(|rank| SIDE / size + usize::from(rank < SIDE % size)).collect();
    let rows = counts[rank];
    let halos = team.context().region(2 * HALO, Access::READ_WRITE)?;
    let remotes = team.share(&halos)?;

    // Each neighbour, its halo for our edge row, that row, our halo for its row, and where that belongs.
    let mut neighbours = Vec::new();
    if rank > 0 && rows > 0 {
        neighbours.push((&remotes[rank - 1], BELOW, 1, ABOVE, 0));
    }
    if counts.get(rank + 1).is_some_and(|rows| *rows > 0) {
        neighbours.push((&remotes[rank + 1], ABOVE, rows, BELOW, rows + 1));
    }

    let mut band: Vec<Row> = vec![[0.0; SIDE + 2]; rows + 2];
    if rank == 0 {
        band[0].fill(1.0);
    }
    let (mut next, mut step) = (band.clone(), 0);
    loop {
        step += 1;
        for &(remote, theirs, edge, ..) in &neighbours {
            remote.put_signal(theirs + 8, &band[edge], Signal::set(theirs, step))?;
        }
        for &(remote, _, _, ours, ghost) in &neighbours {
            remote.endpoint().wait_until(&halos, ours, Until::AtLeast(step))?;
            halos.read(ours + 8, &mut band[ghost])?;
        }

        let mut change = [0f64];
        for y in 1..=rows {
            for x in 1..=SIDE {
                next[y][x] =
                    (band[y - 1][x] + band[y + 1][x] + band[y][x - 1] + band[y][x + 1]) / 4.0;
                change[0] = change[0].max((next[y][x] - band[y][x]).abs());
            }
        }
        std::mem::swap(&mut band, &mut next);

        // No rank gets past this before all have read their halos, so the next puts overwrite nothing unread.
        team.allreduce(&mut change, Op::Max)?;
        if change[0] <= TOLERANCE {
            break;
        }
    }

    let mut plate = vec![[0.0; SIDE + 2]; if rank == 0 { SIDE } else { 0 }];
    team.run(&Collective::gatherv(&counts, 0), &band[1..=rows], &mut plate)?;
    Ok((step, plate))
}

fn main() -> Result<()> {
    let team = Team::from_env()?;
    let (steps, plate) = solve(&team)?;
    if team.rank() == 0 {
        let centre = plate[SIDE / 2][SIDE / 2];
        println!("{} ranks took {steps} steps; the centre is at {centre:.6}", team.size());
    }
    Ok(())
}
