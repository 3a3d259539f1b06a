#!/usr/bin/env python3
"""Rewrites the comparison in docs/benchmarks.md, its plots, and the README's headline.

    bench/page.py            builds farside and measures every group, in about 10 minutes
    bench/page.py shm veth   measures those groups again, and takes the others from their saved runs
    bench/page.py --saved    measures nothing

Each group's runs are saved in target/comparison. It needs root. Run nothing else meanwhile.
"""

import argparse
import dataclasses
import json
import math
import platform
import re
import subprocess
import sys
import time
from pathlib import Path

from compare import RELEASE, report
from peers.groups import GROUPS, measure
from peers.rows import OURS, Row, number, size_name, summary
from peers.systems import versions

ROOT = Path(__file__).resolve().parent.parent
SAVED = ROOT / "target/comparison"
HEADLINE = ["shm", "tcp", "crowded"]
COLOURS = ["#2a78b5", "#3a9d5d", "#e0a030", "#b5432a"]


def output(*command: str) -> str:
    return subprocess.check_output(command, cwd=ROOT, text=True)


def machine() -> str:
    model = re.search(r"Model name:\s*(.*)", output("lscpu"))
    return (
        f"two CPUs of {model[1] if model else platform.machine()}, with Linux {platform.release().split('-')[0]} "
        f"and Rust {output('rustc', '-V').split()[1]}. The peers were {versions()}"
    )


def save(name: str) -> None:
    start = time.monotonic()
    rows = list(measure(GROUPS[name], RELEASE))
    report(name, rows)
    print(f"{name} took {time.monotonic() - start:.0f} s", flush=True)
    SAVED.mkdir(parents=True, exist_ok=True)
    saved = {"machine": machine(), "rows": [dataclasses.asdict(row) for row in rows]}
    (SAVED / f"{name}.json").write_text(json.dumps(saved))


def load() -> tuple[str, dict[str, list[Row]]]:
    """The machine, and each group's rows."""
    if missing := [name for name in GROUPS if not (SAVED / f"{name}.json").exists()]:
        sys.exit(f"the page is unchanged, since some groups have no runs (run bench/page.py {' '.join(missing)})")
    saved = {name: json.loads((SAVED / f"{name}.json").read_text()) for name in GROUPS}
    groups = {name: [Row(**row) for row in group["rows"]] for name, group in saved.items()}
    if lacking := [row.label for rows in groups.values() for row in rows if row.ratio is None]:
        sys.exit(f"the page is unchanged, since there is no ratio for: {', '.join(lacking)}")
    machines = {group["machine"] for group in saved.values()}
    if len(machines) > 1:
        sys.exit("the page is unchanged, since the groups ran on different machines (measure them all again)")
    return machines.pop(), groups


def table(head: list[str], lines: list[list[str]]) -> str:
    rule = ["---", *["--:"] * (len(head) - 1)]
    return "\n".join("| " + " | ".join(cells) + " |" for cells in [head, rule, *lines])


def overview(groups: dict[str, list[Row]], names: list[str]) -> str:
    def line(name: str) -> list[str]:
        median, mean, worst, ahead, count = summary(groups[name])
        return [GROUPS[name].title, f"{median:.2f}x", f"{mean:.2f}x", f"{worst:.2f}x", f"{ahead} of {count}"]

    head = ["farside's speed over the fastest peer's", "Median", "Geometric mean", "Worst row", "Rows ahead"]
    return table(head, [line(name) for name in names])


def cell(row: Row) -> str:
    peer = row.peer or ""
    return f"**{row.ratio:.2f}x** {number(row.median(OURS))} / {number(row.median(peer))} {peer}"


def by_test(rows: list[Row]) -> dict[str, list[Row]]:
    lines: dict[str, list[Row]] = {}
    for row in rows:
        lines.setdefault(row.test + (f", {row.ranks} ranks" if row.ranks > 2 else ""), []).append(row)
    return lines


def patterns(rows: list[Row]) -> str:
    sizes = sorted({row.size for row in rows})
    lines = [
        [name, *(next((cell(row) for row in line if row.size == size), "") for size in sizes)]
        for name, line in by_test(rows).items()
    ]
    return table(["Pattern", *map(size_name, sizes)], lines)


def algorithms(rows: list[Row]) -> str:
    names = list(dict.fromkeys(name for row in rows for name in row.algorithms))
    lines = [
        [f"{test}, {size_name(row.size)}", *(f"{row.algorithms[n]:.2f}" if n in row.algorithms else "" for n in names)]
        for test, line in by_test(rows).items()
        for row in line
    ]
    return table(["Row", *names], lines)


def primitives(rows: list[Row]) -> str:
    lines: dict[str, list[str]] = {}
    for row in rows:
        lines.setdefault(f"{row.test}, {size_name(row.size)}, in {row.unit}", []).append(cell(row))
    return table(["Test", "Shared memory", "TCP on loopback"], [[name, *cells] for name, cells in lines.items()])


def plot(title: str, rows: list[Row]) -> str:
    """A line for each pattern with a dot for each size, on a logarithmic axis of ratios."""
    ratios, lines = [row.ratio or 1 for row in rows], by_test(rows)
    colours = dict(zip(sorted({row.size for row in rows}), COLOURS, strict=False))
    low, high = math.floor(math.log2(min(*ratios, 0.5))), math.ceil(math.log2(max(*ratios, 2)))
    height = 20 * len(lines) + 90

    def x(ratio: float) -> float:
        return round(220 + 510 * (math.log2(ratio) - low) / (high - low), 1)

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="760" height="{height}" font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="10" y="22" font-weight="bold">{title}: farside\'s speed over the fastest peer\'s</text>',
    ]
    for index, (size, colour) in enumerate(colours.items()):
        parts.append(f'<circle cx="{225 + 90 * index}" cy="40" r="5" fill="{colour}"/>')
        parts.append(f'<text x="{235 + 90 * index}" y="44">{size_name(size)}</text>')
    for tick in (2.0**power for power in range(low, high + 1)):
        parts.append(f'<path d="M{x(tick)} 56V{height - 28}" stroke="{"black" if tick == 1 else "#ddd"}"/>')
        parts.append(f'<text x="{x(tick)}" y="{height - 12}" text-anchor="middle">{tick:g}x</text>')
    for index, (name, line) in enumerate(lines.items()):
        y = 68 + 20 * index
        parts.append(f'<text x="210" y="{y + 4}" text-anchor="end">{name}</text>')
        parts.append(f'<path d="M220 {y}H730" stroke="#eee"/>')
        parts += [f'<circle cx="{x(row.ratio or 1)}" cy="{y}" r="5" fill="{colours[row.size]}"/>' for row in line]
    return "\n".join([*parts, "</svg>\n"])


def replace(path: Path, text: str) -> None:
    start, end = "<!-- bench/page.py writes from here -->", "<!-- to here -->"
    before, rest = path.read_text().split(start)
    path.write_text(f"{before}{start}\n{text}\n{end}{rest.split(end, 1)[1]}")


def write() -> None:
    setting, groups = load()
    parts = [
        f"These figures are from {setting}.",
        overview(groups, [name for name in GROUPS if name != "primitives"]),
        "Each cell below has the row's ratio, then farside's median, and then the median and the name of the fastest "
        "peer. A pattern's medians are microseconds a round. The ratio is a median of its own, so it need not equal "
        "the quotient of the other two.",
    ]
    if failures := [failure for rows in groups.values() for row in rows for failure in row.failures]:
        parts += ["Some runs gave no figure:", "\n".join(f"- {failure}" for failure in failures)]
    for name, rows in groups.items():
        title = GROUPS[name].title
        parts.append(f"### {title}")
        if name in HEADLINE:
            (ROOT / f"docs/plots/{name}.svg").write_text(plot(title, rows))
            parts.append(f"![{title}](plots/{name}.svg)")
        parts.append(primitives(rows) if name == "primitives" else patterns(rows))
        if GROUPS[name].with_algorithms:
            legend = (
                "The next table checks farside's choice of algorithm. It gives the time with each algorithm forced, "
                "divided by the time with default settings. A figure well below 1 means that the default chose badly."
            )
            parts += [legend, algorithms(rows)]
    replace(ROOT / "docs/benchmarks.md", "\n\n".join(parts))
    replace(ROOT / "README.md", overview(groups, HEADLINE))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=", ".join(GROUPS))
    parser.add_argument("--saved", action="store_true", help="measure nothing")
    args = parser.parse_args()
    if unknown := set(args.groups) - set(GROUPS):
        parser.error(f"there is no group {', '.join(unknown)} (choose from {', '.join(GROUPS)})")
    if not args.saved:
        output("cargo", "build", "--release", "--package", "farside-cli")
        for name in args.groups or GROUPS:
            save(name)
    write()


if __name__ == "__main__":
    main()
