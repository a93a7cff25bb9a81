"""One training run: what to do, and what came of it."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from retroopt._compare.arms import Wrap

Train = Callable[..., Any]
Metrics = dict[str, float | None]
"""A value that was not finite is None."""
Outcome = dict[str, Any]
"""The fields of a run that are known only afterwards."""


class UsageError(ValueError):
    """The training function does not keep its side of the contract, so no verdict could hold."""


@dataclass(frozen=True)
class Job:
    wrap: Wrap
    seed: int
    arguments: dict[str, Any]
    threads: int
    metric: str


@dataclass(frozen=True)
class Run:
    """One arm, trained once.

    Attributes:
        grid: The values of ``grid`` that it got.
        tuned: The values of ``tune`` that it got.
        status: An ``"interrupted"`` run died of the machine, as by running out of memory.
        history: Every report of metrics, in order.
        times: Seconds from the start to each report.
        start: A digest of the initial weights.
        error: The traceback, if it crashed or was interrupted.
        arguments: Those of its arm, for the training function.
        settings: The class of its wrapper, and the wrapper's options.
        batches: A digest of the model's input at steps 1, 2, 4, 8 and so on, by step.
        end: A digest of the final weights.
        torch_seed: What torch's global generator had last been seeded with at the end.
    """

    arm: str
    seed: int
    grid: dict[str, Any]
    tuned: dict[str, Any]
    status: Literal["finished", "diverged", "crashed", "interrupted"]
    history: list[Metrics]
    times: list[float]
    seconds: float
    start: str | None = None
    error: str | None = None
    arguments: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    batches: dict[str, str] = field(default_factory=dict)
    end: str | None = None
    torch_seed: int | None = None

    def final(self, metric: str) -> float | None:
        """The last reported value, or None if the run failed."""
        curve = self.curve(metric)
        return curve[-1][1] if curve and self.status == "finished" else None

    @property
    def cause(self) -> str:
        """Of a failure, in one line."""
        if self.error is None:
            return self.status
        places = re.findall(r'File "(?:.*[/\\])?(.*)", line (\d+)', self.error)
        return self.error.splitlines()[-1] + "".join(f" ({f}:{n})" for f, n in places[-1:])

    @property
    def metrics(self) -> list[str]:
        """The names that it reported."""
        return list(dict.fromkeys(name for report in self.history for name in report))

    def curve(self, metric: str) -> list[tuple[float, float | None]]:
        """(seconds, value) at each report of this metric."""
        reports = zip(self.times, self.history, strict=True)
        return [(seconds, metrics[metric]) for seconds, metrics in reports if metric in metrics]
