"""The result of a comparison."""

import os
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from retroopt import _checks
from retroopt._compare import storage, tables
from retroopt._compare.run import Run
from retroopt._compare.statistics import Goal, Row, choose, summarise

File = str | os.PathLike[str]


@dataclass(frozen=True, repr=False)
class Comparison:
    """Every run of a comparison, and what follows from them. Print it for the table.

    Attributes:
        runs: All runs, with the failed ones and those that tuning did not choose.
        environment: The versions and the processor that the comparison was started with.
    """

    runs: list[Run]
    metric: str
    goal: Goal
    baseline: str = "plain"
    validation: str | None = None
    validation_goal: Goal = "min"
    confidence: float = 0.95
    environment: dict[str, str] = field(default_factory=dict)

    @cached_property
    def rows(self) -> list[Row]:
        """One row for each arm at each point of the grid."""
        groups = self._groups
        # Bonferroni's correction: the chance of any false verdict stays under the stated level.
        alpha = (1 - self.confidence) / max(1, sum(arm != self.baseline for _, arm in groups))
        return [
            summarise(
                chosen,
                groups[point, self.baseline][0],
                metric=self.metric,
                goal=self.goal,
                alpha=alpha,
                failed_in_tuning=sum(run.final(self.metric) is None for run in others),
            )
            for (point, _), (chosen, others) in groups.items()
        ]

    def row(self, arm: str, **grid: Any) -> Row:
        """The row of one arm, as in ``result.row("retrospective", momentum=0.9)``."""
        found = [row for row in self.rows if row.arm == arm and grid.items() <= row.grid.items()]
        if len(found) != 1:
            raise KeyError(f"{len(found)} rows match arm {arm!r} with {grid}. See .rows for all.")
        return found[0]

    def runs_of(self, row: Row) -> list[Run]:
        """The runs behind a row, one for each seed."""
        return self._groups[repr(row.grid), row.arm][0]

    def on(self, metric: str, goal: Goal) -> "Comparison":
        """The same runs and the same tuning, judged on another metric."""
        reported = {name for run in self.runs for report in run.history for name in report}
        _checks.one_of("metric", metric, sorted(reported))
        return replace(self, metric=metric, goal=_checks.one_of("goal", goal, ("min", "max")))

    def to_csv(self, path: File) -> None:
        """Write the rows."""
        Path(path).write_text(tables.as_csv(self), encoding="utf-8-sig", newline="")

    def to_json(self, path: File) -> None:
        """Write everything. :meth:`load` reads it back; the rows are there for other programs."""
        content = {name: getattr(self, name) for name in self.__dataclass_fields__}
        content |= {"runs": list(map(vars, self.runs)), "rows": list(map(vars, self.rows))}
        storage.write(Path(path), content)

    def to_html(
        self, path: File, *, title: str = "Comparison", curves: list[str] | None = None
    ) -> None:
        """Write a self-contained report. ``curves`` names further metrics to draw over training."""
        from retroopt._compare.report import page  # matplotlib is slow to import.

        Path(path).write_text(page(self, title, curves or []), encoding="utf-8")

    @classmethod
    def load(cls, path: File) -> "Comparison":
        """Read a file from :meth:`to_json`."""
        content = storage.read(Path(path))
        try:
            content.pop("rows")
            comparison = cls(runs=[Run(**run) for run in content.pop("runs")], **content)
            _ = comparison.rows
        except (KeyError, TypeError, ValueError) as error:
            raise storage.damaged(Path(path), error) from None
        return comparison

    def __repr__(self) -> str:
        return tables.as_text(self)

    def _repr_html_(self) -> str:
        return tables.as_html(self)

    @cached_property
    def _groups(self) -> dict[tuple[str, str], tuple[list[Run], list[Run]]]:
        """(point of the grid, arm) -> (the runs that tuning chose, the others)."""
        grouped: dict[tuple[str, str], list[Run]] = {}
        for run in self.runs:
            grouped.setdefault((repr(run.grid), run.arm), []).append(run)
        split = {}
        for key, runs in grouped.items():
            chosen = choose(runs, self.validation, self.validation_goal)
            split[key] = chosen, [run for run in runs if run.tuned != chosen[0].tuned]
        return split
