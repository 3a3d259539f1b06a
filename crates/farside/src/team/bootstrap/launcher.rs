//! Learns a process's rank, and where to meet the others, from the launcher that started it.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::sync::OnceLock;
use std::time::Duration;

use crate::address::{self, Address};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::calls::{inherited_socket, socket_peer};

/// What a launcher says about this process.
#[derive(Debug, Default, PartialEq, Eq)]
pub(in crate::team) struct Launch {
    pub rank: usize,
    pub size: usize,
    /// The same on every rank, and different for jobs that run at the same time.
    pub job: String,
    /// Where rank 0 listens, or `None` if all ranks are on this host.
    pub root: Option<String>,
    /// Whether the launcher chose `root`, and says that there are ranks on other hosts.
    pub spans_hosts: bool,
}

impl Launch {
    /// Whether ranks may come from another host.
    pub fn reaches_outside(&self) -> bool {
        let is_loopback = |Address { host, .. }| {
            host == "localhost" || host.parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback())
        };
        let is_outside = |root: &String| !address::parse(root).is_ok_and(is_loopback);
        self.size > 1 && (self.spans_hosts || self.root.as_ref().is_some_and(is_outside))
    }

    /// Where the ranks meet, for an error.
    pub fn place(&self) -> String {
        self.root.as_ref().map_or("on this job's local socket".into(), |root| format!("at {root}"))
    }
}

struct Launcher {
    name: &'static str,
    /// The variables of the rank, the size, and one more that tells this launcher from others.
    variables: [&'static str; 3],
    /// What its processes are called.
    programs: &'static [&'static str],
    place: fn(Variables, usize) -> Place,
}

#[derive(Default)]
struct Place {
    job: String,
    one_host: bool,
    /// Where the launcher puts rank 0, if this process has no reason to doubt it.
    first_host: Option<String>,
    spans_hosts: bool,
}

type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

/// In the order in which they usually nest, innermost first.
const LAUNCHERS: [Launcher; 5] = [
    Launcher {
        name: "farside",
        variables: ["FARSIDE_RANK", "FARSIDE_SIZE", "FARSIDE_RANK"],
        programs: &["farside"],
        place: |get, _| {
            let job = get("FARSIDE_JOB");
            Place { one_host: job.is_some(), job: job.unwrap_or_default(), ..Place::default() }
        },
    },
    Launcher {
        name: "torchrun",
        variables: ["RANK", "WORLD_SIZE", "MASTER_ADDR"],
        programs: &["torchrun", "pt_elastic"],
        place: |get, size| {
            let one_host = equals(get, "LOCAL_WORLD_SIZE", size);
            // Hosts may spell the address differently, and each counts only its own restarts.
            let names = ["MASTER_PORT", "MASTER_ADDR", "TORCHELASTIC_RESTART_COUNT"];
            Place {
                job: joined(get, if one_host { &names } else { &names[..1] }),
                one_host,
                first_host: get("MASTER_ADDR"),
                spans_hosts: !one_host && get("LOCAL_WORLD_SIZE").is_some(),
            }
        },
    },
    Launcher {
        name: "mpirun",
        variables: ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"],
        programs: &["prterun", "prted", "mpirun", "orterun", "orted"],
        place: |get, size| Place {
            job: joined(get, &["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"]),
            one_host: equals(get, "OMPI_COMM_WORLD_LOCAL_SIZE", size),
            ..Place::default()
        },
    },
    Launcher {
        name: "mpiexec",
        variables: ["PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"],
        programs: &["hydra_pmi_proxy"],
        place: |get, size| {
            let job = equals(get, "MPI_LOCALNRANKS", size).then(|| hydra_job(get)).flatten();
            Place { one_host: job.is_some(), job: job.unwrap_or_default(), ..Place::default() }
        },
    },
    Launcher {
        name: "srun",
        // A batch script has a rank too, but it is no step.
        variables: ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_ID"],
        programs: &["slurmstepd", "slurmstepd-wlm"],
        place: |get, _| Place {
            job: joined(get, &["SLURM_JOB_ID", "SLURM_STEP_ID"]),
            one_host: equals(get, "SLURM_STEP_NUM_NODES", 1),
            // As under `-m arbitrary`, rank 0 may be on another node than the first.
            first_host: get("SLURM_STEP_NODELIST").map(|nodes| first_node(&nodes)).filter(|_| {
                !equals(get, "SLURM_PROCID", 0) || number(get, "SLURM_NODEID").unwrap_or(0) == 0
            }),
            spans_hosts: !equals(get, "SLURM_STEP_NUM_NODES", 1),
        },
    },
];

fn environment(name: &str) -> Option<String> {
    std::env::var_os(name)
        .map(|value| value.to_string_lossy().into_owned())
        .filter(|value| !value.is_empty())
}

pub(in crate::team) fn is_launched() -> bool {
    !present(&environment).is_empty()
}

/// `None` if no launcher started this process. `root` is the setting, which overrides the launcher.
pub(in crate::team) fn detect(root: Option<&str>) -> Result<Option<Launch>> {
    read(&environment, ancestors(), root)
}

fn present(get: Variables) -> Vec<&'static Launcher> {
    LAUNCHERS
        .iter()
        .filter(|launcher| get(launcher.variables[0]).and(get(launcher.variables[2])).is_some())
        .collect()
}

pub(super) fn read(
    get: Variables,
    mut ancestors: impl Iterator<Item = String>,
    root: Option<&str>,
) -> Result<Option<Launch>> {
    let launcher = match present(get)[..] {
        [] => return Ok(None),
        [only] => only,
        // Variables are inherited, so the nearest launcher among the ancestors is the one that counts.
        ref several => {
            let named =
                |name: String| several.iter().find(|launcher| launcher.programs.contains(&&*name));
            *ancestors.find_map(named).unwrap_or(&several[0])
        }
    };
    let [rank, size, _] = launcher.variables;
    let (rank, size) = (number(get, rank)?, number(get, size)?);
    let place = (launcher.place)(get, size);
    let job = format!("{} {}", launcher.name, place.job);
    let spans_hosts = root.is_none() && place.spans_hosts;
    let root = match (root, place.first_host) {
        (Some(root), _) => Some(root.to_owned()),
        _ if place.one_host || size <= 1 => None,
        (None, Some(host)) => Some(Address { host, port: port_for(&job) }.to_string()),
        (None, None) => {
            let text = format!(
                "cannot find the other ranks: {} does not show that all {size} are on this host, or where rank 0 is \
                 (set FARSIDE_ROOT on every rank to the host of rank 0, as in node1 or node1:7000)",
                launcher.name
            );
            return Err(Error::new(ErrorKind::InvalidSetting, text));
        }
    };
    Ok(Some(Launch { rank, size, job, root, spans_hosts }))
}

fn number(get: Variables, name: &str) -> Result<usize> {
    let text = get(name).unwrap_or_default();
    text.trim().parse().map_err(|_| {
        Error::new(
            ErrorKind::InvalidSetting,
            format!("{name} is {text:?}, but must be a whole number"),
        )
    })
}

fn equals(get: Variables, name: &str, value: usize) -> bool {
    number(get, name).is_ok_and(|number| number == value)
}

fn joined(get: Variables, names: &[&str]) -> String {
    names.iter().filter_map(|name| get(name)).collect::<Vec<_>>().join(" ")
}

/// A port of the job's own, below those that the kernel hands out and clear of torchrun's defaults.
fn port_for(job: &str) -> u16 {
    let [low, high, ..] = *blake3::hash(job.as_bytes()).as_bytes();
    20000 + u16::from_le_bytes([low, high]) % 9000
}

/// The first name in a list such as `rack[2-3]-node[07,09-12],login`.
fn first_node(nodes: &str) -> String {
    let mut name = String::new();
    let mut rest = nodes;
    while let Some((before, inside)) =
        rest.split_once('[').filter(|(before, _)| !before.contains(','))
    {
        name.extend(before.chars().chain(inside.chars().take_while(char::is_ascii_digit)));
        rest = inside.split_once(']').map_or("", |(_, after)| after);
    }
    name + rest.split(',').next().unwrap_or_default()
}

/// The names of this process's parent, its parent, and so on.
fn ancestors() -> impl Iterator<Item = String> {
    let mut pid = std::os::unix::process::parent_id();
    std::iter::from_fn(move || {
        let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
        let (name, rest) = stat.split_once('(')?.1.rsplit_once(')')?;
        pid = rest.split_whitespace().nth(1)?.parse().ok()?;
        Some(name.to_owned())
    })
}

/// Hydra names a job only on its PMI socket, and whoever speaks there must also close it, which
/// an MPI library in this process would not survive. So the job is known by the proxy that made the
/// socket, and Hydra is asked only when a pid namespace hides that.
fn hydra_job(get: Variables) -> Option<String> {
    static JOB: OnceLock<Option<String>> = OnceLock::new();
    let find = || {
        let mut socket = inherited_socket(get("PMI_FD")?.parse().ok()?)?;
        if let Some((proxy, _)) = socket_peer(socket.as_fd()) {
            let namespace =
                std::fs::metadata("/proc/self/ns/pid").map_or(0, |namespace| namespace.ino());
            return Some(format!("{namespace} {proxy}"));
        }
        socket.set_read_timeout(Some(Duration::from_secs(10))).ok()?;
        let mut ask = |command: &str| {
            socket.write_all(format!("cmd={command}\n").as_bytes()).ok()?;
            BufReader::new((&socket).take(1024)).lines().next()?.ok()
        };
        let answer = ask("get_my_kvsname")?;
        ask("finalize");
        Some(answer.split_once("kvsname=")?.1.to_owned())
    };
    JOB.get_or_init(find).clone()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn launch(variables: &str, ancestors: &[&str]) -> Result<Option<Launch>> {
        let get = |name: &str| {
            let mut pairs = variables.split_whitespace().filter_map(|pair| pair.split_once('='));
            pairs.find(|pair| pair.0 == name).map(|pair| pair.1.to_owned())
        };
        read(&get, ancestors.iter().map(|name| name.to_string()), None)
    }

    const SRUN: &str = "SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8 SLURM_JOB_ID=7 SLURM_STEP_ID=0 \
        SLURM_STEP_NUM_NODES=2 SLURM_STEP_NODELIST=rack[2-3]-node[07,09-12],login";
    const MPIRUN: &str =
        "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=2";

    #[test]
    fn the_innermost_launcher_wins() {
        let all = format!("{SRUN} {MPIRUN} FARSIDE_RANK=0 FARSIDE_SIZE=1");
        for (ancestors, rank) in [
            (&["sh", "prterun", "farside", "slurmstepd"][..], 1),
            (&["slurmstepd", "prterun"], 5),
            (&["farside", "prterun"], 0),
            (&[], 0),
        ] {
            assert_eq!(launch(&all, ancestors).unwrap().unwrap().rank, rank, "{ancestors:?}");
        }
    }

    #[test]
    fn a_batch_script_is_not_a_rank() {
        assert_eq!(launch("SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_JOB_ID=7", &[]).unwrap(), None);
    }

    #[test]
    fn ranks_on_several_hosts_meet_where_the_launcher_says_or_fail_at_once() {
        let root = |variables| launch(variables, &[]).map(|launch| launch.unwrap().root.unwrap());
        assert!(root(SRUN).unwrap().starts_with("rack2-node07:2"));
        let torch =
            root("RANK=3 WORLD_SIZE=4 LOCAL_WORLD_SIZE=2 MASTER_ADDR=fd00::1 MASTER_PORT=29500")
                .unwrap();
        assert!(torch.starts_with("[fd00::1]:2") && !torch.ends_with(":29500"), "{torch}");
        let error =
            root("OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=1")
                .unwrap_err();
        assert!(error.to_string().contains("FARSIDE_ROOT"), "{error}");
        assert_eq!(first_node("a1,b[1-2]"), "a1");
    }

    #[test]
    fn a_rank_0_that_srun_has_not_put_on_the_first_node_says_what_to_set() {
        let first = launch(&format!("SLURM_PROCID=0 SLURM_NODEID=0 {SRUN}"), &[]);
        assert_eq!(first.unwrap().unwrap().root, launch(SRUN, &[]).unwrap().unwrap().root);
        let error = launch(&format!("SLURM_PROCID=0 SLURM_NODEID=1 {SRUN}"), &[]).unwrap_err();
        assert!(error.to_string().contains("set FARSIDE_ROOT"), "{error}");
    }
}
