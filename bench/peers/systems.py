"""How farside and each configuration of a peer are installed and started."""

import dataclasses
import functools
import json
import os
import re
import secrets
import shlex
import subprocess
from pathlib import Path

from .job import Job, System, UcxPerftest
from .network import INTERFACE, Host
from .rows import OURS

HERE = Path(__file__).resolve().parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rdma-peers"
PACKAGES = {"openmpi": ["openmpi", "ucx", "ucc"], "mpich": ["mpich"]}

MESSAGES = ["halo", "window", "request_reply"]
BLOCKING = ["touched_allreduce", "touched_broadcast", "touched_allgather", "touched_alltoall"]
PATTERNS = [
    *MESSAGES,
    *BLOCKING,
    *"reduce gather scatter reduce_scatter allgatherv alltoallv started_allreduce started_alltoall".split(),
]
MPI_TESTS = [*PATTERNS, "latency", "rate", "bandwidth", "barrier"]

AS_ROOT = "OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1"
UCC = (
    "--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any --mca coll_ucc_enable 1 --mca coll_ucc_priority 100"
)


@functools.cache
def installed(name: str) -> Path:
    """The folder of an MPI from conda-forge. mpi_bench.c is compiled beside it."""
    prefix, program, source = CACHE / name, CACHE / f"bench_{name}", HERE / "mpi_bench.c"
    subprocess.run([HERE.parents[1] / ".ci/conda", f"{CACHE.name}/{name}", *PACKAGES[name]], check=True)
    if not program.exists() or program.stat().st_mtime < source.stat().st_mtime:
        library = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lmpi"]
        subprocess.run(["gcc", "-O3", "-Wall", "-Wextra", str(source), *library, "-o", str(program)], check=True)
    return prefix


def versions() -> str:
    metas = [json.loads(path.read_text()) for path in sorted(CACHE.glob("*/conda-meta/*.json"))]
    found = {meta["name"]: meta["version"] for meta in metas}
    names = {"openmpi": "Open MPI", "mpich": "MPICH", "ucx": "UCX", "ucc": "UCC"}
    return ", ".join(f"{name} {found[package]}" for package, name in names.items() if package in found)


@dataclasses.dataclass
class Placement:
    """Where the ranks run: on this host, or each on one of `hosts`."""

    farside: Path
    transport: str
    ranks: int
    seconds: float
    cpus: list[int]
    hosts: list[Host]

    @property
    def is_crowded(self) -> bool:
        return self.ranks > len(self.cpus)

    def systems(self, with_algorithms: bool) -> dict[str, System]:
        """Nothing is started until it is first asked for a row."""
        systems: dict[str, System] = {OURS: self.ours([*MPI_TESTS, *UcxPerftest.NAMES])}
        interface = INTERFACE if self.hosts else "lo"
        if self.transport == "shm":
            own = {"": "--mca btl self,sm", "-nocma": "--mca btl self,sm --mca smsc ^cma"}
            layers = {"": "sm,self", "-nocma": "posix,self"}
        else:
            own = {"": f"--mca btl self,tcp --mca btl_tcp_if_include {interface}"}
            layers = {"": "tcp,self"}
        for suffix, options in own.items():
            systems[f"openmpi{suffix}"] = self.mpi("openmpi", "", f"--mca pml ob1 {options}")
        # The others spin while they wait, which is hopeless with more ranks than cores.
        if not self.is_crowded:
            ucx = f"UCX_LOG_LEVEL=error UCX_NET_DEVICES={interface} UCX_TLS="
            for suffix, layer in layers.items():
                systems[f"ucc{suffix}"] = self.mpi("openmpi", ucx + layer, UCC)
                if not self.hosts:
                    command = ["env", *(ucx + layer).split(), f"{installed('openmpi')}/bin/ucx_perftest"]
                    systems[f"ucx{suffix}"] = UcxPerftest(command, self.cpus, self.seconds)
            if self.transport == "shm":
                systems["mpich"] = self.mpi("mpich", ucx + layers[""], "")
        if with_algorithms:
            for algorithm, kinds in self.algorithms().items():
                forced = ",".join(f"{kind}={algorithm}" for kind in kinds)
                systems[f"{OURS}-{algorithm}"] = self.ours([f"touched_{kind}" for kind in kinds], forced)
        return systems

    def algorithms(self) -> dict[str, list[str]]:
        """Each algorithm that farside lists for the blocking patterns, with the collectives that have it."""
        setting = subprocess.check_output([self.farside, "config", "algorithms", "--json"])
        found: dict[str, list[str]] = {}
        for kinds, names in re.findall(r"([\w, ]+): ([\w, ]+)", json.loads(setting)["forms"]):
            for kind in re.findall(r"\w+", kinds):
                for name in names.split(", ") if f"touched_{kind}" in BLOCKING else []:
                    found.setdefault(name, []).append(kind)
        return found

    def entry(self, rank: int) -> list[str]:
        """What runs a command on a rank's host, and on its own CPU if there are enough."""
        return self.hosts[rank].entry + ([] if self.is_crowded else ["taskset", "-c", str(self.cpus[rank])])

    def ours(self, tests: list[str], algorithms: str = "") -> Job:
        def commands(folder: Path) -> list[list[str]]:
            options = f"bench --json --seconds {self.seconds} --transport {self.transport} --ranks {self.ranks}"
            forced = [f"FARSIDE_ALGORITHMS={algorithms}"] if algorithms else []
            command = [*forced, str(self.farside), *options.split(), "--rows-from", str(folder)]
            if not self.hosts:
                return [["env", *command]]
            # Rank 0 listens only until all have come, and jobs start one after another.
            job = f"FARSIDE_SIZE={self.ranks} FARSIDE_ROOT={self.hosts[0].address}:7000"
            (folder / "secret").write_text(secrets.token_hex())
            job_settings = [*job.split(), f"FARSIDE_SECRET_FILE={folder}/secret"]
            return [
                [*self.entry(rank), "env", f"FARSIDE_RANK={rank}", *job_settings, *command]
                for rank in range(self.ranks)
            ]

        return Job(self.ranks, tests, commands)

    def mpi(self, name: str, variables: str, options: str) -> Job:
        def commands(folder: Path) -> list[list[str]]:
            programs = installed(name) / "bin"
            command = ["env", f"PATH={programs}:{os.environ['PATH']}", *AS_ROOT.split(), *variables.split()]
            command += ["mpiexec", "-n", str(self.ranks), *options.split()]
            command += ["--bind-to", "none" if self.is_crowded or self.hosts else "core"]
            if self.is_crowded:
                command += "--oversubscribe --mca mpi_yield_when_idle 1".split()
            if self.hosts:
                command = [*self.entry(0), *command, "-H", ",".join(host.address for host in self.hosts)]
                command += ["--prtemca", "plm_ssh_agent", str(self.remote_shell(folder))]
                command += ["--prtemca", "plm_ssh_no_tree_spawn", "1"]
            return [[*command, str(CACHE / f"bench_{name}"), str(self.seconds), str(folder)]]

        return Job(self.ranks, MPI_TESTS, commands)

    def remote_shell(self, folder: Path) -> Path:
        """A script that enters a host's namespaces, for Open MPI to call as it would ssh."""
        cases = "".join(
            f'    {host.address}) shift; exec {shlex.join(self.entry(rank))} sh -c "$*" ;;\n'
            for rank, host in enumerate(self.hosts)
        )
        script = folder / "remote"
        script.write_text(f'#!/bin/sh\nwhile [ $# -gt 0 ]; do case "$1" in\n{cases}esac; shift; done\nexit 1\n')
        script.chmod(0o700)
        return script
