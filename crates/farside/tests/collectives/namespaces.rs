//! Two hosts, which are namespaces joined by a virtual cable and linked to nothing else.

use std::process::{Child, Command, Stdio};

use tempfile::NamedTempFile;

/// Its namespaces last as long as a process that waits for its input to end.
pub struct Host {
    keeper: Child,
    names: NamedTempFile,
}

impl Host {
    fn new(names: &str) -> Self {
        let mut keeper = Command::new("unshare");
        keeper.args(["--net", "--mount", "--uts", "sh", "-c", "echo && exec cat"]);
        let mut keeper = keeper.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        // Until it speaks, it may still be in this machine's namespaces.
        std::io::Read::read_exact(keeper.stdout.as_mut().unwrap(), &mut [0])
            .expect("this needs root");
        let host = Self { keeper, names: NamedTempFile::new().unwrap() };
        std::fs::write(&host.names, names).unwrap();
        host.run(&format!(
            "ip link set lo up; mount --bind {} /etc/hosts",
            host.names.path().display()
        ));
        host
    }

    pub fn entry(&self) -> [String; 5] {
        ["nsenter", &format!("--target={}", self.keeper.id()), "--net", "--mount", "--uts"]
            .map(String::from)
    }

    pub fn run(&self, script: &str) {
        let status = Command::new("env").args(self.entry()).args(["sh", "-ec", script]).status();
        assert!(status.unwrap().success(), "{script}");
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        self.keeper.stdin.take();
        _ = self.keeper.wait();
    }
}

/// `first` is what the first host's name means on each. `before` runs on both before the cable is
/// made, with `$n` the host's number.
pub fn two_hosts(first: [&str; 2], before: &str) -> [Host; 2] {
    let hosts = first.map(|addresses| {
        Host::new(
            &addresses.split(' ').map(|address| format!("{address} first\n")).collect::<String>(),
        )
    });
    (1..).zip(&hosts).for_each(|(n, host)| host.run(&format!("n={n}; {before}")));
    hosts[0].run(&format!(
        "ip link add cable type veth peer name cable netns {}",
        hosts[1].keeper.id()
    ));
    for (n, host) in (1..).zip(&hosts) {
        host.run(&format!("ip address add 203.0.113.{n}/24 dev cable; ip link set cable up"));
    }
    hosts
}
