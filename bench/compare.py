#!/usr/bin/env python3
"""Times farside beside Open MPI, UCC, MPICH and UCX, and prints each row's ratio to the fastest of them.

    bench/compare.py shm --tests halo,window --sizes 24,3000
    bench/compare.py bridge --ranks 8 --tests touched_allreduce --rate 1gbit

A ratio above 1 means that farside is ahead. docs/benchmarks.md has the method. The groups veth and
bridge need root. The first run installs the peers from conda-forge. Run nothing else meanwhile.
"""

import argparse
import dataclasses
import sys
from pathlib import Path

from peers.groups import GROUPS, PRIMITIVES, Group, measure
from peers.rows import OURS, Row, number, summary
from peers.systems import MPI_TESTS

RELEASE = Path(__file__).resolve().parent.parent / "target/release/farside"


def words(text: str) -> list[str]:
    return text.split(",")


def numbers(text: str) -> list[int]:
    units = {"K": 10, "M": 20}
    return [int(word.rstrip("KM")) << units.get(word[-1:], 0) for word in words(text.upper())]


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("groups", nargs="+", choices=GROUPS, metavar="GROUP", help=", ".join(GROUPS))
    parser.add_argument("--tests", type=words, help="tests of farside bench, in place of the group's")
    parser.add_argument("--sizes", type=numbers, help="sizes in bytes, as in 40,5000,2M")
    parser.add_argument("--ranks", type=numbers, help="numbers of ranks, as in 3,6")
    parser.add_argument("--peers", type=words, help="only these systems beside farside, as in openmpi,farside-ring")
    parser.add_argument("--rounds", type=int, help="how often each system runs each row")
    parser.add_argument("--seconds", type=float, help="the length of one run")
    parser.add_argument("--rate", help="put each rank in a namespace, behind a link of this speed, as in 1gbit")
    parser.add_argument(
        "--algorithms", action="store_true", help="time farside's forced algorithms too, as bridge does"
    )
    parser.add_argument("--farside", type=Path, default=RELEASE, help="the program [default: target/release/farside]")
    args = parser.parse_args()
    if unknown := set(args.tests or []) - {*MPI_TESTS, *PRIMITIVES}:
        parser.error(
            f"no peer has {', '.join(unknown)} (choose from {', '.join(dict.fromkeys([*MPI_TESTS, *PRIMITIVES]))})"
        )
    if not args.farside.is_file():
        parser.error(f"{args.farside} does not exist (run cargo build --release, or give --farside)")
    return args


def adjusted(group: Group, args: argparse.Namespace) -> Group:
    usual = next(iter(group.tests.values()))
    tests = {test: args.sizes or group.tests.get(test, usual) for test in args.tests or group.tests}
    given = {name: value for name in ("ranks", "rounds", "seconds", "rate") if (value := getattr(args, name))}
    return dataclasses.replace(group, tests=tests, with_algorithms=group.with_algorithms or args.algorithms, **given)


def describe(row: Row) -> str:
    text = f"{row.transport} {row.ranks:2} ranks {row.test:18} {row.size:>8} B"
    if row.peer is None:
        return f"{text}  no ratio"
    ratios = row.ratios(row.peer)
    text += f" {row.ratio:6.2f}x [{min(ratios):5.2f} to {max(ratios):5.2f}]"
    text += f"  farside {number(row.median(OURS)):>7}  {row.peer:13} {number(row.median(row.peer)):>7} {row.unit}"
    return text + "".join(f"  {name} {ratio:.2f}" for name, ratio in row.algorithms.items())


def report(name: str, rows: list[Row]) -> bool:
    """Prints the rows, and says whether each has a ratio and farside never failed."""
    print(*map(describe, rows), *(failure for row in rows for failure in row.failures), sep="\n")
    if any(row.ratio for row in rows):
        median, mean, worst, ahead, count = summary(rows)
        print(
            f"{name}: median {median:.2f}x, geometric mean {mean:.2f}x, worst {worst:.2f}x, ahead in {ahead} of {count}"
        )
    sys.stdout.flush()
    return all(row.ratio and None not in row.runs[OURS] for row in rows)


def main() -> int:
    args = arguments()
    program = args.farside.resolve()
    outcomes = [report(name, list(measure(adjusted(GROUPS[name], args), program, args.peers))) for name in args.groups]
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
