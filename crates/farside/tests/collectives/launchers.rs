//! Jobs under the real launchers. `FARSIDE_TEST_<LAUNCHER>` is the path of each.

use farside::{Op, Team};

use crate::job::{Job, Process, report, team_job, variable};
use crate::reference::check_all;

/// The words that start `size` ranks of a program.
pub fn launcher(name: &str, size: usize) -> Vec<String> {
    let options = match name {
        "RUN" => "run -n # --",
        "MPIRUN" => "--allow-run-as-root --oversubscribe -n #",
        "MPIEXEC" => "-n #",
        "SRUN" => "--overlap --overcommit -n #",
        "TORCHRUN" => {
            "--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1 --nproc-per-node=# --no-python"
        }
        _ => unreachable!("no launcher is named {name}"),
    };
    let options = options.split(' ').map(|word| word.replace('#', &size.to_string()));
    [variable(&format!("FARSIDE_TEST_{name}"))].into_iter().chain(options).collect()
}

fn sum_marks(team: Team) {
    assert!(Team::is_launched());
    // Ranks that come at different times give two jobs the chance to mix.
    std::thread::sleep(std::time::Duration::from_millis(100 * team.rank() as u64));
    let again = Team::from_env().unwrap();
    let mut sum: [usize; 1] = [variable("FARSIDE_TEST_MARK")];
    again.allreduce(&mut sum, |a: usize, b: usize| a + b).unwrap();
    check_all(&team, 5, 0..1);
    let mut last = [team.rank() as u64];
    team.allreduce(&mut last, Op::Max).unwrap();
    report(format_args!("{} of {} has {}", team.rank(), last[0] + 1, sum[0]));
}

/// Runs two jobs of three ranks side by side, with no setting but the secret.
fn two_jobs(job: &Job, launcher: &[String]) {
    let start = |mark| (mark, Process::start(job.env("FARSIDE_TEST_MARK", mark).command(launcher)));
    for (mark, process) in [1, 100].map(start) {
        let mut reports = process.finish();
        reports.sort();
        assert_eq!(reports, [0, 1, 2].map(|rank| format!("{rank} of 3 has {}", 3 * mark)));
    }
}

macro_rules! under {
    ($($test:ident: $outer:expr, $name:literal;)*) => {$(
        #[test]
        #[ignore = "needs the launcher"]
        fn $test() {
            let job = team_job(|team| sum_marks(team));
            let outer: Option<&str> = $outer;
            let outer = outer.map(|outer| launcher(outer, 1)).unwrap_or_default();
            two_jobs(&job, &[outer, launcher($name, 3)].concat());
        }
    )*};
}

under! {
    two_jobs_under_farside_run_never_mix: None, "RUN";
    two_jobs_under_mpirun_never_mix: None, "MPIRUN";
    two_jobs_under_mpiexec_never_mix: None, "MPIEXEC";
    two_jobs_under_torchrun_never_mix: None, "TORCHRUN";
    two_jobs_under_srun_never_mix: None, "SRUN";
    mpiexec_wins_inside_farside_run: Some("RUN"), "MPIEXEC";
    farside_run_wins_inside_mpirun: Some("MPIRUN"), "RUN";
    farside_run_wins_inside_srun: Some("SRUN"), "RUN";
}
