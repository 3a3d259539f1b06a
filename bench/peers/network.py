"""Hosts that are network namespaces, joined to each other and to nothing else. It needs root."""

import contextlib
import subprocess
import sys
from collections.abc import Iterator

INTERFACE = "cable"
# A burst holds one packet of 64 KiB that the kernel has not yet cut to the MTU. The queue drops nothing.
SHAPE = "tc qdisc add dev {} root tbf rate {} burst 96kb limit 16mb"


class Host:
    """Its namespaces last as long as a process that waits for its input to end, so none outlives this program."""

    def __init__(self, number: int, stack: contextlib.ExitStack) -> None:
        self.address = f"192.0.2.{number}"
        # UCX looks for interfaces in /sys, which shows those of the namespace that mounted it.
        script = f"hostname host{number} && mount -t sysfs sysfs /sys && ip link set lo up && echo && exec cat"
        command = ["unshare", "--net", "--uts", "--mount", "sh", "-c", script]
        keeper = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        # Until it speaks, it may still be in this machine's namespaces.
        if not (keeper.stdout and keeper.stdout.read(1)):
            sys.exit("cannot make a network namespace (run this group as root, with iproute2 installed)")
        self.pid = keeper.pid
        self.entry = ["nsenter", f"--target={self.pid}", "--net", "--uts", "--mount"]

    def run(self, *commands: str) -> None:
        subprocess.run([*self.entry, "sh", "-ec", "\n".join(commands)], check=True)


@contextlib.contextmanager
def hosts(count: int, rate: str) -> Iterator[list[Host]]:
    """Two hosts share a veth pair, and more a bridge. Each sends and receives at no more than `rate`."""
    with contextlib.ExitStack() as stack:
        made = [Host(number + 1, stack) for number in range(count)]
        if count == 2:
            made[0].run(f"ip link add {INTERFACE} type veth peer name {INTERFACE} netns {made[1].pid}")
        else:
            switch = Host(0, stack)
            switch.run("ip link add switch up type bridge")
            for number, host in enumerate(made):
                switch.run(
                    f"ip link add port{number} type veth peer name {INTERFACE} netns {host.pid}",
                    f"ip link set port{number} master switch up",
                    SHAPE.format(f"port{number}", rate),
                )
        for host in made:
            host.run(
                f"ip address add {host.address}/24 dev {INTERFACE}",
                f"ip link set {INTERFACE} mtu 1500 up",
                SHAPE.format(INTERFACE, rate),
            )
        yield made
