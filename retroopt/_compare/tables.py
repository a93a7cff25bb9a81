"""Rows as the columns of a table, and as CSV."""

import csv
import io
import math
from collections.abc import Iterable, Sequence

from retroopt._compare.labels import label
from retroopt._compare.rows import Row
from retroopt._compare.wording import verdict_in_full
from retroopt._rendering import Columns, inert

_MISSING = "-"
_FIGURES = (
    *("seeds", "failed", "failed_in_tuning", "mean", "deviation", "difference", "seconds"),
    *("seconds_to_baseline", "verdict"),
)


def result_columns(rows: Sequence[Row], *, costs: bool = True) -> Columns:
    """``costs`` adds the columns that describe the runs, and not only the metric."""
    scales = [row.deviation for row in rows if row.deviation] or [abs(rows[0].mean or 1) / 100]
    digits = min(10, max(1, 1 - math.floor(math.log10(min(scales)))))

    def number(value: float | None, sign: str = "") -> str:
        if value is None:
            return _MISSING
        return f"{value:{sign}.{digits}f}" if abs(value) < 1e6 else f"{value:{sign}.2e}"

    def seconds(value: float | None) -> str:
        return _MISSING if value is None else f"{value:.2f} s" if value < 10 else f"{value:.0f} s"

    def interval(bounds: tuple[float, float] | None) -> str:
        return f" [{number(bounds[0], '+')}, {number(bounds[1], '+')}]" if bounds else ""

    columns = [[name, *(str(row.grid[name]) for row in rows)] for name in rows[0].grid]
    columns.append(["arm", *(row.arm for row in rows)])
    if costs and any(row.tuned for row in rows):
        columns.append(["tuned", *(label(row.tuned) for row in rows)])
    columns += [
        [rows[0].metric, *(f"{number(r.mean)} ± {number(r.deviation)}" for r in rows)],
        ["difference", *(number(r.difference, "+") + interval(r.interval) for r in rows)],
    ]
    if costs:
        columns += [
            ["failed", *(f"{row.failed}/{row.seeds}" for row in rows)],
            ["time", *(seconds(row.seconds) for row in rows)],
            ["to match", *(seconds(row.seconds_to_baseline) for row in rows)],
        ]
    return [*columns, ["verdict", *map(verdict_in_full, rows)]]


def settings_columns(rows: Sequence[Row]) -> Columns:
    lines = dict.fromkeys((row.arm, label(row.settings) or "not recorded") for row in rows)
    return [list(column) for column in zip(("arm", "settings"), *lines, strict=True)]


def as_csv(rows: Iterable[Row]) -> str:
    records = []
    for row in rows:
        low, high = row.interval or (None, None)
        records.append(
            {"arm": row.arm, "metric": row.metric}
            | {f"grid.{name}": value for name, value in row.grid.items()}
            | {f"tuned.{name}": value for name, value in row.tuned.items()}
            | {name: getattr(row, name) for name in _FIGURES}
            | {"interval_low": low, "interval_high": high, "seeds_needed": row.seeds_needed}
            | {"interrupted": row.interrupted, "settings": label(row.settings)}
        )
    text = io.StringIO()
    writer = csv.DictWriter(text, dict.fromkeys(name for record in records for name in record))
    writer.writeheader()
    writer.writerows({k: inert(v) for k, v in record.items()} for record in records)
    return text.getvalue()
