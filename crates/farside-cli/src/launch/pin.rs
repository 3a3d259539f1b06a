//! Shares this process's CPUs among the ranks.

use std::collections::BTreeMap;
use std::fs;

use rustix::thread::{CpuSet, sched_getaffinity};

/// A set of CPUs for each rank, or none if there are too few.
pub fn places(ranks: usize) -> Vec<CpuSet> {
    let set = |cpus: Vec<usize>| {
        let mut set = CpuSet::new();
        cpus.into_iter().for_each(|cpu| set.set(cpu));
        set
    };
    share(cores(), ranks).into_iter().map(set).collect()
}

/// The allowed CPUs, grouped by core, with a socket's cores together.
fn cores() -> Vec<Vec<usize>> {
    let allowed = sched_getaffinity(None).unwrap_or_default();
    let mut cores = BTreeMap::<_, Vec<_>>::new();
    for cpu in (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)) {
        let first_number = |file: &str| {
            let path = format!("/sys/devices/system/cpu/cpu{cpu}/topology/{file}");
            let text = fs::read_to_string(path).ok()?;
            text.split([',', '-', '\n']).next()?.parse::<usize>().ok()
        };
        let core = first_number("thread_siblings_list").unwrap_or(cpu);
        let socket = first_number("physical_package_id");
        cores.entry((socket, core)).or_default().push(cpu);
    }
    cores.into_values().collect()
}

/// Equal shares of neighbouring cores, so that a rank with threads keeps its part of the machine.
/// Cores are split into their hardware threads only if that gives every rank one.
fn share(mut cores: Vec<Vec<usize>>, ranks: usize) -> Vec<Vec<usize>> {
    if cores.len() < ranks {
        cores = cores.concat().into_iter().map(|cpu| vec![cpu]).collect();
    }
    match cores.len().checked_div(ranks) {
        None | Some(0) => Vec::new(),
        Some(each) => cores.chunks(each).take(ranks).map(<[_]>::concat).collect(),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn ranks_get_whole_cores_then_hardware_threads_then_nothing() {
        let share = |ranks| super::share((0..4).map(|c| vec![c, c + 4]).collect(), ranks);
        assert_eq!(share(2), [[0, 4, 1, 5], [2, 6, 3, 7]]);
        assert_eq!(share(3), [[0, 4], [1, 5], [2, 6]]);
        assert_eq!(share(5), [[0], [4], [1], [5], [2]]);
        assert!(share(9).is_empty());
    }
}
