"""A comparison's rows as text, HTML and CSV."""

import csv
import io
import math
from collections import Counter
from collections.abc import Mapping
from html import escape
from typing import TYPE_CHECKING, Any

from retroopt._compare.statistics import Row

if TYPE_CHECKING:
    from retroopt._compare.comparison import Comparison

_MISSING = "-"


def label(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in values.items())


def failure_note(row: Row) -> str:
    return f" ({row.failed} failed)" if row.failed else ""


def as_text(comparison: "Comparison") -> str:
    columns = [[_printable(cell) for cell in column] for column in _columns(comparison)]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    head, *body = ("  ".join(cells).rstrip() for cells in zip(*padded, strict=True))
    rule = "  ".join("-" * len(column[0]) for column in padded)
    return "\n".join([head, rule, *body, "", *map(_printable, _notes(comparison))])


def as_html(comparison: "Comparison") -> str:
    def line(tag: str, cells: tuple[str, ...]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>\n"

    head, *body = zip(*_columns(comparison), strict=True)
    rows = "".join(line("td", cells) for cells in body)
    notes = "".join(f"<p>{escape(note)}</p>\n" for note in _notes(comparison))
    table = f"<table>\n<thead>{line('th', head)}</thead>\n<tbody>\n{rows}</tbody></table>\n"
    # Notebooks would read a name with dollar signs as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{table}{notes}</div>'


def as_csv(comparison: "Comparison") -> str:
    records = []
    for row in comparison.rows:
        figures = {k: v for k, v in vars(row).items() if k not in ("grid", "tuned", "interval")}
        low, high = row.interval or (None, None)
        records.append(
            {"arm": row.arm, "metric": comparison.metric}
            | {f"grid.{name}": value for name, value in row.grid.items()}
            | {f"tuned.{name}": value for name, value in row.tuned.items()}
            | figures
            | {"interval_low": low, "interval_high": high}
        )
    text = io.StringIO()
    writer = csv.DictWriter(text, dict.fromkeys(name for record in records for name in record))
    writer.writeheader()
    writer.writerows({k: _inert(v) for k, v in record.items()} for record in records)
    return text.getvalue()


def _columns(comparison: "Comparison") -> list[list[str]]:
    rows = comparison.rows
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
    if any(row.tuned for row in rows):
        columns.append(["tuned", *(label(row.tuned) for row in rows)])
    columns += [
        [comparison.metric, *(f"{number(r.mean)} ± {number(r.deviation)}" for r in rows)],
        ["difference", *(number(r.difference, "+") + interval(r.interval) for r in rows)],
        ["failed", *(f"{row.failed}/{row.seeds}" for row in rows)],
        ["time", *(seconds(row.seconds) for row in rows)],
        ["to match", *(seconds(row.seconds_to_baseline) for row in rows)],
        ["verdict", *(row.verdict for row in rows)],
    ]
    return columns


def _notes(comparison: "Comparison") -> list[str]:
    baseline, direction = comparison.baseline, "Lower" if comparison.goal == "min" else "Higher"
    notes = [
        f"{direction} is better. Mean ± standard deviation over seeds. Differences from {baseline} "
        f"are paired by seed; their intervals hold jointly at {comparison.confidence * 100:g}%.",
        f"Times are medians. 'to match' is the time to reach the final score of {baseline}.",
    ]
    if comparison.validation is not None:
        notes.append(f"Each arm was tuned on {comparison.validation}, with the same budget.")
    failures = Counter(
        (run.arm, label(run.grid | run.tuned), run.cause)
        for run in comparison.runs
        if run.status != "finished"
    )
    notes += [
        f"Failed: {count} of {arm}{f' ({setting})' if setting else ''}: {cause}"
        for (arm, setting, cause), count in failures.items()
    ]
    if any(row.failed for row in comparison.rows):
        notes.append("Means leave failed runs out. Verdicts count each as a loss, in a sign test.")
    return notes


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _inert(value: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value
