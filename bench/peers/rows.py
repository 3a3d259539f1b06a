"""The figures of a row, and the ratios that follow from them."""

import dataclasses
import math
import statistics

OURS = "farside"


@dataclasses.dataclass
class Row:
    transport: str
    ranks: int
    test: str
    size: int
    unit: str = "us"
    # Each system's figure in each round, or None where the run failed.
    runs: dict[str, list[float | None]] = dataclasses.field(default_factory=dict)

    def median(self, system: str) -> float:
        return statistics.median(value for value in self.runs[system] if value is not None)

    def ratios(self, system: str) -> list[float]:
        """How many times faster than `system` farside was, in each round in which both ran."""
        pairs = zip(self.runs.get(OURS, []), self.runs[system], strict=False)
        return [theirs / ours if self.unit == "us" else ours / theirs for ours, theirs in pairs if ours and theirs]

    def ratio_to(self, system: str) -> float:
        return statistics.median(self.ratios(system))

    @property
    def peer(self) -> str | None:
        """The peer against which farside's median ratio is lowest."""
        peers = [name for name in self.runs if not name.startswith(OURS) and self.ratios(name)]
        return min(peers, key=self.ratio_to, default=None)

    @property
    def ratio(self) -> float | None:
        return self.ratio_to(self.peer) if self.peer else None

    @property
    def algorithms(self) -> dict[str, float]:
        """The time with each forced algorithm, as a multiple of the time with the default choice."""
        forced = [name for name in self.runs if name.startswith(f"{OURS}-") and self.ratios(name)]
        return {name.removeprefix(f"{OURS}-"): self.ratio_to(name) for name in forced}

    @property
    def failures(self) -> list[str]:
        return [
            f"{system} failed in {runs.count(None)} of {len(runs)} runs of {self.label}"
            for system, runs in self.runs.items()
            if None in runs
        ]

    @property
    def label(self) -> str:
        return f"{self.test} at {size_name(self.size)} on {self.ranks} ranks over {self.transport}"


def summary(rows: list[Row]) -> tuple[float, float, float, int, int]:
    """The median, geometric mean and lowest of the ratios, how many are above 1, and how many there are."""
    ratios = [row.ratio for row in rows if row.ratio]
    ahead = sum(ratio > 1 for ratio in ratios)
    return statistics.median(ratios), statistics.geometric_mean(ratios), min(ratios), ahead, len(ratios)


def size_name(size: int) -> str:
    units = [(10**6, "MB"), (10**3, "kB"), (1 << 20, "MiB"), (1 << 10, "KiB")]
    return next((f"{size // unit} {name}" for unit, name in units if size and size % unit == 0), f"{size} B")


def number(value: float) -> str:
    """At least three significant digits."""
    return f"{value:,.{max(0, 2 - math.floor(math.log10(value)))}f}"
