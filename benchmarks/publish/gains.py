"""An arm's gain over plain training, as ``docs/results.md`` states it."""

from functools import cache
from pathlib import Path
from statistics import fmean
from typing import NamedTuple, Self

from scipy import stats

from benchmarks.options import RESULTS
from benchmarks.publish.markdown import with_interval
from retroopt import Comparison, Row

PILOTS = RESULTS / "pilots"


class Gain(NamedTuple):
    """Positive is better, whatever the metric. The 95% interval holds for this row alone."""

    mean: float
    low: float
    high: float

    @classmethod
    def of(cls, row: Row) -> Self | None:
        """None with one seed, or if a run failed: the others would flatter its arm."""
        gains = [d if row.goal == "max" else -d for d in row.differences]
        if len(gains) < max(2, row.seeds):
            return None
        half = float(stats.t.ppf(0.975, len(gains) - 1) * stats.sem(gains))
        return cls(fmean(gains), fmean(gains) - half, fmean(gains) + half)

    def __str__(self) -> str:
        return format(self)

    def __format__(self, style: str) -> str:
        text = with_interval(self.mean, (self.low, self.high), style or "+.2f")
        return text if self.low <= 0 <= self.high else f"**{text}**"


def gain_cell(row: Row) -> str:
    failed = 0 if row.verdict == "baseline" else row.seeds - len(row.differences)
    return str(Gain.of(row) or (f"{failed} of {row.seeds} pairs failed" if failed else "-"))


def plain_cell(result: Comparison, row: Row) -> str:
    return with_interval(result.row("plain", **row.grid).mean, None, ".2f")


@cache
def load(name: str, folder: Path = RESULTS) -> Comparison:
    return Comparison.load(folder / f"{name}.json")


def exists(name: str | None) -> bool:
    return (RESULTS / f"{name}.json").exists()
