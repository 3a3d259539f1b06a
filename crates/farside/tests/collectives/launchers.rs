//! Jobs under the real launchers. `FARSIDE_TEST_<LAUNCHER>` is the path of each.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;

use farside::{Op, Team, Transport};

use crate::hosts::check_two_hosts;
use crate::job::{Job, Process, report, team_job, variable};
use crate::namespaces::{Host, two_hosts};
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

/// Hosts named `first` and `second`.
fn named_hosts() -> [Host; 2] {
    let names = "printf '127.0.0.1 localhost\\n203.0.113.2 second\\n' >> /etc/hosts";
    let hosts = two_hosts(["203.0.113.1"; 2], names);
    hosts[0].run("hostname first");
    hosts[1].run("hostname second");
    hosts
}

fn report_from_two_hosts(team: Team) {
    check_two_hosts(&team, Transport::Tcp);
    report(team.rank());
}

/// Starts `job` on `host`, by the launcher of this name with `options`.
fn start_on(host: &Host, job: &Job, name: &str, options: &str) -> Process {
    let program: String = variable(&format!("FARSIDE_TEST_{name}"));
    let words = host.entry().into_iter().chain([program]);
    let words: Vec<_> = words.chain(options.split_whitespace().map(String::from)).collect();
    Process::start(job.env("FARSIDE_TRANSPORTS", "shm,tcp").command(&words))
}

fn assert_all_report(launchers: impl IntoIterator<Item = Process>) {
    let mut reports: Vec<_> = launchers.into_iter().flat_map(Process::finish).collect();
    reports.sort();
    assert_eq!(reports, ["0", "1", "2", "3"]);
}

#[test]
#[ignore = "needs the launcher, and root for namespaces"]
fn torchrun_needs_no_setting_across_hosts() {
    let job = team_job(|team| report_from_two_hosts(team));
    let hosts = named_hosts();
    assert_all_report([0, 1].map(|node| {
        let options = format!(
            "--nnodes=2 --node-rank={node} --master-addr=first --nproc-per-node=2 --no-python"
        );
        start_on(&hosts[node], &job, "TORCHRUN", &options)
    }));
}

#[test]
#[ignore = "needs the launchers, and root for namespaces"]
fn mpirun_and_mpiexec_need_only_the_root_across_hosts() {
    let job = team_job(|team| report_from_two_hosts(team)).env("FARSIDE_ROOT", "first:7000");
    let (hosts, folder) = (named_hosts(), tempfile::tempdir().unwrap());
    // It takes the place of ssh, and passes the environment on.
    let shell = folder.path().join("enter");
    let entry = hosts[1].entry().join(" ");
    let script = format!(
        "#!/bin/sh\nwhile [ \"$1\" != second ]; do shift; done\nshift\nexec {entry} sh -c \"$*\"\n"
    );
    std::fs::write(&shell, script).unwrap();
    std::fs::set_permissions(&shell, Permissions::from_mode(0o755)).unwrap();
    let shell = shell.display();
    for (name, options) in [
        (
            "MPIRUN",
            format!("--allow-run-as-root --bind-to none --prtemca plm_ssh_agent {shell} -H"),
        ),
        ("MPIEXEC", format!("-launcher ssh -launcher-exec {shell} -hosts")),
    ] {
        let options = format!("{options} first:2,second:2 -n 4");
        assert_all_report([start_on(&hosts[0], &job, name, &options)]);
    }
}
