#!/usr/bin/env python3
"""Reduces rounds of bench/peers/run to medians: farside beside the fastest peer of each row.

    for i in 1 2 3 4 5; do FARSIDE=target/release/farside bench/peers/run; done | bench/compare.py

A ratio above 1 means that farside is ahead. Plain loops ("limit") and UCX's bare
transport layer ("uct": no tags, keys or bounds checks) are shown, but are not peers.
"""

import collections
import dataclasses
import fileinput
import statistics
import sys
from collections.abc import Iterable

REFERENCES = ("limit", "uct")


@dataclasses.dataclass
class Row:
    transport: str
    ranks: int
    test: str
    size: int
    unit: str
    samples: dict[str, list[float]]

    def median(self, system: str) -> float:
        return statistics.median(self.samples[system])

    @property
    def peer(self) -> str | None:
        peers = [name for name in self.samples if name not in ("farside", *REFERENCES)]
        return (min if self.unit == "us" else max)(peers, key=self.median) if peers else None

    @property
    def ratio(self) -> float | None:
        if self.peer is None or "farside" not in self.samples:
            return None
        ratio = self.median("farside") / self.median(self.peer)
        return 1 / ratio if self.unit == "us" else ratio

    @property
    def group(self) -> str:
        return self.transport if self.ranks == 2 else "crowded"


def read(lines: Iterable[str]) -> tuple[list[Row], list[str]]:
    """The rows, and the lines of runs that gave no figure."""
    rows: dict[tuple[str, int, str, int, str], dict[str, list[float]]] = {}
    failed = []
    for fields in map(str.split, lines):
        if len(fields) == 7:
            system, transport, test, ranks, size, value, unit = fields
            samples = rows.setdefault((transport, int(ranks), test, int(size), unit), {})
            samples.setdefault(system, []).append(float(value))
        elif fields[-1:] == ["failed"]:
            failed.append(" ".join(fields))
    return [Row(*key, samples) for key, samples in sorted(rows.items())], failed


def groups(rows: list[Row]) -> dict[str, list[float]]:
    """The ratios of each group. Gathering makes TCP's rate rows so large that they would hide the rest."""
    ratios = collections.defaultdict(list)
    for row in rows:
        if row.ratio is not None:
            ratios[row.group].append(row.ratio)
            if row.group == "tcp" and row.unit != "M/s":
                ratios["tcp without rates"].append(row.ratio)
    return dict(sorted(ratios.items()))


def describe(row: Row) -> str:
    text = f"{row.transport:4} {row.test:18} {row.ranks} ranks {row.size:>9} B {row.unit:4}"
    if row.peer:
        text += f" {row.median(row.peer):10.3f} {row.peer:13}"
    if row.ratio:
        ours = row.samples["farside"]
        text += f"  farside {row.median('farside'):.3f}  {row.ratio:.2f}x  [{min(ours):.3f}..{max(ours):.3f}]"
    return text + "".join(f"  ({name} {row.median(name):.3f})" for name in REFERENCES if name in row.samples)


def main() -> int:
    rows, failed = read(fileinput.input())
    print(*failed, *map(describe, rows), sep="\n")
    for group, ratios in groups(rows).items():
        mean = statistics.geometric_mean(ratios)
        print(f"{group}: geometric mean {mean:.2f}x, worst {min(ratios):.2f}x, {len(ratios)} rows")
    missing = sum(row.peer is not None and row.ratio is None for row in rows)
    if missing:
        print(f"rows without a farside figure, and so in no mean: {missing}")
    return 1 if missing else 0


if __name__ == "__main__":
    sys.exit(main())
