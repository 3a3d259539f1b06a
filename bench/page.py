#!/usr/bin/env python3
"""Rewrites the comparison in docs/benchmarks.md, its plots, and the README's headline.

    bench/page.py             builds farside and runs 15 rounds of bench/peers/run, and 24 paired
    bench/page.py ROUNDS.txt  takes the output of rounds that have just run on this machine

Run nothing else meanwhile.
"""

import json
import math
import os
import platform
import re
import statistics
import subprocess
import sys
from pathlib import Path

from compare import Row, groups, read

ROOT = Path(__file__).resolve().parent.parent
ROUNDS = 15
PAIRED_ROUNDS = 24
PLACEMENTS = {"near": "shared cache", "far": "no shared cache"}
TITLES = {"shm": "Shared memory, 2 ranks", "tcp": "TCP on loopback, 2 ranks", "crowded": "4 and 8 ranks on 2 cores"}


def output(*command: str | Path) -> str:
    environment = os.environ | {"FARSIDE": str(ROOT / "target/release/farside")}
    return subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout


def measure() -> str:
    output("cargo", "build", "--release")
    parts: list[list[str]] = [[]] * ROUNDS + [["paired"]] * PAIRED_ROUNDS
    return "".join(output(ROOT / "bench/peers/run", *part) for part in parts)


def setting(rows: list[Row]) -> str:
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "rdma-peers"
    metas = sorted(Path(os.environ.get("PEERS_CACHE", cache)).glob("*/conda-meta/*.json"))
    versions = {meta["name"]: meta["version"] for meta in (json.loads(path.read_text()) for path in metas)}
    names = {"ucx": "UCX", "ucc": "UCC", "openmpi": "Open MPI", "mpich": "MPICH"}
    peers = ", ".join(f"{name} {versions[package]}" for package, name in names.items())
    model = re.search(r"Model name:\s*(.*)", output("lscpu"))
    rounds = max(len(row.samples.get("farside", [])) for row in rows)
    return (
        f"Medians of {rounds} alternating rounds on two CPUs of: {model[1] if model else platform.machine()}, "
        f"Linux {platform.release().split('-')[0]}.\nPeers: {peers}. Built with Rust {output('rustc', '-V').split()[1]}."
    )


def size_name(size: int) -> str:
    units = [(shift, unit) for shift, unit in [(20, "MiB"), (10, "KiB")] if size and size % (1 << shift) == 0]
    return f"{size >> units[0][0]} {units[0][1]}" if units else f"{size} B"


def label(row: Row) -> str:
    return (
        row.test + (f" {size_name(row.size)}" if row.size else "") + (f", {row.ranks} ranks" if row.ranks > 2 else "")
    )


def number(value: float) -> str:
    return f"{value:,.{max(0, 2 - math.floor(math.log10(value)))}f}"


def summary(rows: list[Row]) -> str:
    titles = TITLES | {"tcp without rates": "TCP, without its two rate rows"}
    ratios = groups(rows)
    lines = ["| Against the fastest peer of each row | Geometric mean | Worst row | Rows |", "|---|--:|--:|--:|"]
    for group, title in titles.items():
        mean = statistics.geometric_mean(ratios[group])
        lines.append(f"| {title} | {mean:.2f}x | {min(ratios[group]):.2f}x | {len(ratios[group])} |")
    return "\n".join(lines)


def table(rows: list[Row]) -> str:
    lines = [
        "| Row | Unit | farside | Its range | Fastest peer | | Ratio | Plain loop |",
        "|---|---|--:|--:|--:|---|--:|--:|",
    ]
    for row in rows:
        ours, peer = row.samples["farside"], row.peer or ""
        limit = number(row.median("limit")) if "limit" in row.samples else ""
        spread = f"{number(min(ours))} to {number(max(ours))}"
        figures = [number(row.median("farside")), spread, number(row.median(peer)), peer, f"{row.ratio:.2f}x", limit]
        lines.append("| " + " | ".join([label(row), row.unit, *figures]) + " |")
    return "\n".join(lines)


def paired_table(rows: list[Row]) -> str:
    """A ratio is left out if a system was never timed in that placement, since that one may be the fastest."""
    columns = [(transport, place) for transport in ("shm", "tcp") for place in PLACEMENTS]
    found = {(row.transport, row.test, row.size): row for row in rows}

    def cell(transport: str, place: str, test: str, size: int) -> str:
        systems = {name for other in rows if other.transport.startswith(transport) for name in other.samples}
        row = found.get((f"{transport}-{place}", test, size))
        if row is None or row.peer is None or set(row.samples) != systems:
            return "too few"
        return f"{row.ratio:.2f}x ({len(row.samples['farside'])}, {len(row.samples[row.peer])})"

    titles = [f"{transport}, {PLACEMENTS[place]}" for transport, place in columns]
    lines = ["| Row | " + " | ".join(titles) + " |", "|---|" + "--:|" * len(columns)]
    for (test, size), name in sorted({(row.test, row.size): label(row) for row in rows}.items()):
        lines.append("| " + " | ".join([name, *(cell(*column, test, size) for column in columns)]) + " |")
    return "\n".join(lines)


def plot(title: str, rows: list[Row]) -> str:
    """A bar for each ratio, on a logarithmic axis that is anchored at 1."""
    ratios = [row.ratio or 1 for row in rows]
    low, high = math.floor(math.log2(min(*ratios, 0.5))), math.ceil(math.log2(max(*ratios, 2)))
    height = 20 * len(rows) + 70

    def x(ratio: float) -> float:
        return round(220 + 470 * (math.log2(ratio) - low) / (high - low), 1)

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="760" height="{height}" font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="10" y="22" font-weight="bold">{title}: farside\'s speed over the fastest peer\'s</text>',
    ]
    for tick in (2.0**power for power in range(low, high + 1)):
        parts.append(f'<path d="M{x(tick)} 36V{height - 28}" stroke="{"black" if tick == 1 else "#ddd"}"/>')
        parts.append(f'<text x="{x(tick)}" y="{height - 12}" text-anchor="middle">{tick:g}x</text>')
    for index, (row, ratio) in enumerate(zip(rows, ratios, strict=True)):
        y, colour = 48 + 20 * index, "#2a78b5" if ratio >= 1 else "#d1603d"
        parts.append(f'<text x="210" y="{y + 4}" text-anchor="end">{label(row)}</text>')
        parts.append(f'<path d="M{x(1)} {y}H{x(ratio)}" stroke="{colour}" stroke-width="14"/>')
        parts.append(f'<text x="{x(max(ratio, 1)) + 5}" y="{y + 4}">{ratio:.2f}x</text>')
    return "\n".join([*parts, "</svg>\n"])


def replace(path: Path, text: str) -> None:
    start, end = "<!-- bench/page.py writes from here -->", "<!-- to here -->"
    before, rest = path.read_text().split(start)
    path.write_text(f"{before}{start}\n{text}\n{end}{rest.split(end)[1]}")


def main() -> None:
    rows, failed = read((Path(sys.argv[1]).read_text() if sys.argv[1:] else measure()).splitlines())
    paired = [row for row in rows if "-" in row.transport]
    rows = [row for row in rows if row.peer and row not in paired]
    if lacking := [label(row) for row in rows if row.ratio is None]:
        sys.exit(f"farside gave no figure for: {', '.join(lacking)}")
    parts = [setting(rows), summary(rows)]
    if failed:
        parts.append("Runs that gave no figure: " + ", ".join(f"`{line}`" for line in sorted(set(failed))))
    for group, title in TITLES.items():
        chosen = [row for row in rows if row.group == group]
        (ROOT / f"docs/plots/{group}.svg").write_text(plot(title, chosen))
        parts += [f"### {title}", f"![{title}](plots/{group}.svg)", table(chosen)]
    if paired:
        legend = "Each cell has the ratio of medians, and how many runs of farside and of the fastest peer it rests on."
        parts += ["### Collectives of 2 ranks, in like placements", legend, paired_table(paired)]
    replace(ROOT / "docs/benchmarks.md", "\n\n".join(parts))
    replace(ROOT / "README.md", summary(rows))


if __name__ == "__main__":
    main()
