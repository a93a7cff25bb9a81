"""What a workload is, and the arms that every workload is run with."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from retroopt import DEFAULT_ARMS, Arm, Comparison, RetroWrapper, compare
from retroopt._compare.goals import Goal

Reports = Iterator[dict[str, float]]
Model = TypeVar("Model", bound=nn.Module)
LABEL_SMOOTHING = 0.1
PICTURED_ARMS = ("plain", "retrospective", "paper, sum")


class Schedule(NamedTuple):
    """The paper's settings for one data set."""

    steps: int
    period: int = 50
    warmup_share: float = 0.0
    kappa: float = 2.0


@dataclass(frozen=True)
class Workload:
    """One row of the paper's tables: a data set, a model and the paper's settings for them.

    Attributes:
        train: ``train(data, steps, seed, wrap, **arguments)``.
        classes: Of the output. None for regression, where labels cannot be smoothed.
        pictures: Whether ``train`` takes ``picture=``, a file to draw seed 0's model in.
        arms: In place of the usual ones, given the number of steps.
    """

    load: Callable[[Path], Any]
    generate: Callable[[], Any]
    schedule: Callable[[Any], Schedule]
    train: Callable[..., Reports]
    classes: int | None
    metric: str = "test_error"
    goal: Goal = "min"
    seeds: int = 5
    pictures: bool = False
    arms: Callable[[int], Mapping[str, Any]] | None = None
    grid: Mapping[str, Any] = field(default_factory=dict)

    def run(
        self,
        data: Any,
        steps: int | None,
        device: str,
        out: Path,
        only: Collection[str] = (),
        **options: Any,
    ) -> Comparison:
        """``steps`` shortens the paper's schedule, and ``only`` picks the arms to run beside plain.

        Pictures go into the folder ``out``.
        """
        paper = self.schedule(data)
        steps = steps or paper.steps
        arms = self.arms(steps) if self.arms else self._usual_arms(paper._replace(steps=steps))
        if only and not self.arms:
            # The target half of "paper, sum". Worth its time only where that arm gains.
            control = partial(RetroWrapper, kappa=0.0, weight=paper.kappa + 1)
            arms = {**arms, "paper, control": Arm(control)}
        if unknown := set(only) - {"plain", *arms}:
            raise ValueError(f"There is no arm {min(unknown)!r}. Choose from {list(arms)}.")
        arms = {name: arm for name, arm in arms.items() if not only or name in ("plain", *only)}
        if self.pictures:
            out.mkdir(exist_ok=True)
            arms = {
                name: replace(arm, arguments={**arm.arguments, "picture": out / f"{name}.png"})
                if name in PICTURED_ARMS
                else arm
                for name, arm in arms.items()
            }
        train = partial(self.train, data, steps, device=device)
        result = compare(
            train, metric=self.metric, goal=self.goal, arms=arms, grid=self.grid, **options
        )
        lengths = {"steps": str(steps), "paper_steps": str(paper.steps), "device": device}
        return replace(result, environment=result.environment | lengths)

    def _usual_arms(self, paper: Schedule) -> dict[str, Arm]:
        warmup = round(paper.warmup_share * paper.steps)
        settings: dict[str, Any] = {"kappa": paper.kappa, "period": paper.period, "warmup": warmup}
        arms = {name: Arm(wrap) for name, wrap in DEFAULT_ARMS.items()}
        # The paper does not say whether its norm sums over the classes, as Eq. 1 reads, or takes
        # their mean, as nn.L1Loss does. Both readings get an arm, unless one is our default.
        arms["paper, sum"] = Arm(partial(RetroWrapper, weight=1.0, **settings))
        if self.classes is None:
            return arms
        if self.classes > 1 and (self.classes, *paper[1:]) != (10, *Schedule(0)[1:]):
            arms["paper, mean"] = Arm(partial(RetroWrapper, weight=1 / self.classes, **settings))
        return arms | {"label smoothing": Arm(arguments={"label_smoothing": LABEL_SMOOTHING})}


def placed(model: Model, device: str) -> Model:
    """On the device, in the layout in which convolutions and pooling run fastest."""
    return model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload,no-any-return]


def report_count(steps: int) -> int:
    """Few enough that a short run on images is not mostly evaluation."""
    return min(10, 1 + steps // 1000)


def at_best_validation(reports: Iterable[dict[str, float]], metric: str, goal: Goal) -> Reports:
    """Each report as it was at the best ``validation_<metric>`` so far, with ``latest_`` beside."""
    best: dict[str, float] = {}
    sign, key = 1 if goal == "min" else -1, f"validation_{metric}"
    for report in reports:
        if not best or sign * report[key] < sign * best[key]:
            best = report
        both = best | {f"latest_{name}": value for name, value in report.items()}
        yield {name: round(value, 6) for name, value in both.items()}
