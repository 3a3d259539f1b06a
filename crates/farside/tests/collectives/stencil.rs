//! The stencil example against a solver that is one plain loop.

#[expect(dead_code, reason = "its main is not needed here")]
#[path = "../../examples/stencil.rs"]
mod example;

use example::{SIDE, TOLERANCE};

use crate::job::{Layout, team_job};

fn serial() -> (u64, Vec<[f64; SIDE + 2]>) {
    let mut plate = [[0.0; SIDE + 2]; SIDE + 2];
    plate[0] = [1.0; SIDE + 2];
    let mut steps = 0;
    loop {
        let (old, mut is_steady) = (plate, true);
        for (y, x) in (1..=SIDE).flat_map(|y| (1..=SIDE).map(move |x| (y, x))) {
            plate[y][x] = 0.25 * (old[y - 1][x] + old[y + 1][x] + old[y][x - 1] + old[y][x + 1]);
            is_steady &= f64::abs(plate[y][x] - old[y][x]) <= TOLERANCE;
        }
        steps += 1;
        if is_steady {
            return (steps, plate[1..=SIDE].to_vec());
        }
    }
}

#[test]
fn the_example_gives_the_serial_answer_bit_for_bit() {
    let job = team_job(|team| {
        let ((steps, plate), (serial_steps, serial_plate)) =
            (example::solve(&team).unwrap(), serial());
        assert!(steps == serial_steps && steps > 100, "{steps} steps, not {serial_steps}");
        assert!(team.rank() > 0 || plate == serial_plate);
    });
    for (layout, size) in [(Layout::Shm, 1), (Layout::Shm, 3), (Layout::Tcp, 2), (Layout::Mixed, 5)]
    {
        job.on(layout).run(size);
    }
}
