"""The result of a comparison."""

from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Self

from retroopt import _checks
from retroopt._compare import storage, tables, wording
from retroopt._compare.goals import Goal, goal_by_name
from retroopt._compare.labels import label
from retroopt._compare.pairing import parting_step
from retroopt._compare.rows import Entries, Row, make_rows, tuned_entries
from retroopt._compare.rules import JudgeAt, Rules
from retroopt._compare.run import Run
from retroopt._files import File, write_text
from retroopt._rendering import as_html, as_text, element, page, printable


@dataclass(frozen=True, repr=False)
class Comparison:
    """Every run of a comparison, and what follows from them. Print it for the table.

    Attributes:
        runs: All runs, with the failed ones and those that tuning did not choose.
        environment: The versions and the processor that the comparison was started with.

    The other attributes are the arguments of :func:`compare`.
    """

    runs: list[Run]
    metric: str
    goal: Goal
    baseline: str = "plain"
    validation: str | None = None
    validation_goal: Goal = "min"
    confidence: float = 0.95
    environment: dict[str, str] = field(default_factory=dict)
    judge_at: JudgeAt = "best"
    margin: float | None = None
    planned: str | None = None
    goals: dict[str, Goal] = field(default_factory=dict)

    @cached_property
    def rows(self) -> list[Row]:
        """One row for each arm at each point of the grid."""
        return make_rows(self._entries, self._rules)

    @cached_property
    def other_rows(self) -> dict[str, list[Row]]:
        """The rows of each other metric, for the arms that report it as their baseline does."""

        def reports(row: Row) -> bool:
            runs = self.runs_of(row) + self._entries[repr(row.grid), self.baseline].chosen
            return all(row.metric in run.metrics for run in runs if run.status == "finished")

        others = {}
        for metric in (name for name in self._metrics if name != self.metric):
            rules = replace(self._rules, metric=metric, goal=self._goal_of(metric), margin=None)
            rows = list(filter(reports, make_rows(self._entries, rules)))
            if any(row.arm != self.baseline for row in rows):
                others[metric] = rows
        return others

    @property
    def conclusion(self) -> str:
        """What the comparison found, in one sentence."""
        return wording.conclusion(self.rows, self.other_rows, self._rules)

    def row(self, arm: str, **grid: Any) -> Row:
        """The row of one arm, as in ``result.row("retrospective", momentum=0.9)``."""
        found = [row for row in self.rows if row.arm == arm and grid.items() <= row.grid.items()]
        if len(found) != 1:
            raise KeyError(f"{len(found)} rows match arm {arm!r} with {grid}. See .rows for all.")
        return found[0]

    def runs_of(self, row: Row) -> list[Run]:
        """The runs behind a row, one for each seed."""
        return self._entries[repr(row.grid), row.arm].chosen

    def on(self, metric: str, goal: Goal, *, margin: float | None = None) -> Self:
        """The same runs and the same tuning, judged on another metric, with its own margin."""
        if (metric, goal, margin) == (self.metric, self.goal, None):
            return self
        return replace(
            self,
            metric=_checks.one_of("metric", metric, sorted(self._metrics)),
            goal=_checks.one_of("goal", goal, ("min", "max")),
            margin=_checks.positive_or_none("margin", margin),
            goals=self.goals | {self.metric: self.goal},
        )

    def to_csv(self, path: File) -> None:
        """Write the rows. Text that a spreadsheet would run gets a leading apostrophe."""
        write_text(path, tables.as_csv(self.rows), "utf-8-sig")

    def to_json(self, path: File) -> None:
        """Write everything. :meth:`load` reads it back."""
        content = {name: getattr(self, name) for name in self.__dataclass_fields__}
        content |= {"runs": list(map(vars, self.runs)), "rows": list(map(vars, self.rows))}
        storage.write(path, content)

    def to_html(
        self, path: File, *, title: str = "Comparison", curves: list[str] | None = None
    ) -> None:
        """Write a self-contained report. ``curves`` names further metrics to draw over training."""
        from retroopt._compare import report  # matplotlib is slow to import.

        drawn = [_checks.one_of("curves", name, sorted(self._metrics)) for name in curves or []]
        sections = [
            self._summary_html(),
            report.pictures(self.rows, self.runs_of, drawn),
            report.other_metrics(self.other_rows),
            report.settings(self.rows),
            report.crashes(self.runs),
        ]
        write_text(path, page(title, sections, label(self.environment)))

    @classmethod
    def load(cls, path: File) -> Self:
        """Read a file from :meth:`to_json`. It has the rows that it was saved with."""
        content = storage.read(path)
        try:
            saved_rows = content.pop("rows")
            comparison = cls(runs=[Run(**run) for run in content.pop("runs")], **content)
            comparison.rows[:] = (
                replace(row, **saved | {"interval": saved["interval"] and tuple(saved["interval"])})
                for row, saved in zip(comparison.rows, saved_rows, strict=True)
            )
            as_text(tables.result_columns(comparison.rows))  # Fails now, if ever.
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise storage.damaged(path, error) from None
        return comparison

    def __repr__(self) -> str:
        table = as_text(tables.result_columns(self.rows))
        others = map(wording.verdicts_in_brief, self.other_rows.values())
        parts = ([self.conclusion], others, self._notes())
        conclusion, *rest = ("\n".join(map(printable, lines)) for lines in parts)
        return "\n\n".join(filter(None, [conclusion, table, *rest]))

    def _repr_html_(self) -> str:
        others = map(wording.verdicts_in_brief, self.other_rows.values())
        html = self._summary_html() + "".join(element("p", line) for line in others)
        # Notebooks would read a name with dollar signs as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">{html}</div>'

    def _summary_html(self) -> str:
        table = as_html(tables.result_columns(self.rows))
        notes = "\n".join(element("p", note) for note in self._notes())
        return f"<p>{element('strong', self.conclusion)}</p>\n{table}{notes}"

    def _notes(self) -> list[str]:
        parted: dict[str, int] = {}
        for (point, arm), entry in self._entries.items():
            steps = map(parting_step, entry.chosen, self._entries[point, self.baseline].chosen)
            if step := min(filter(None, steps), default=None):
                parted.setdefault(arm, step)
        return [
            *wording.method_notes(self.rows, self._rules),
            *wording.failure_notes(self.runs),
            *wording.parting_notes(parted, self.baseline),
        ]

    def _goal_of(self, metric: str) -> Goal | None:
        if metric == self.validation:
            return self.validation_goal
        return self.goals.get(metric) or goal_by_name(metric, self.metric, self.goal)

    @cached_property
    def _metrics(self) -> list[str]:
        return list(dict.fromkeys(name for run in self.runs for name in run.metrics))

    @cached_property
    def _rules(self) -> Rules:
        return Rules(**{rule.name: getattr(self, rule.name) for rule in fields(Rules)})

    @cached_property
    def _entries(self) -> Entries:
        return tuned_entries(self.runs, self._rules)
