"""What a workload is, and the helpers that the training functions share."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.paper.arms import Schedule, paper_arms, planned_arm
from retroopt import Arm, Comparison, compare

Goal = Literal["min", "max"]
Reports = Iterator[dict[str, float]]
Outcome = dict[str, Any]
"""The fields of a ``Run`` that are known once it has ended."""
NEW_SEEDS = 10_000
"""The first seed of the runs that decide something. The pilots had seeds from 0."""
PICTURED_SEEDS = (0, NEW_SEEDS)


@dataclass(frozen=True)
class Workload:
    """One comparison: a data set, a model and the paper's settings for them.

    Attributes:
        train: ``train(data, steps, seed, wrap, **arguments)``.
        classes: Of the output. None for regression, where labels cannot be smoothed.
        pictures: Whether ``train`` takes ``picture=``, a file to draw the first seed's model in.
        beside: The arms that run by default beside plain and the planned one.
        arms: In place of the paper's arms, given the number of steps. None of them is planned.
        tune: Values that every arm chooses among, on the validation data.
        shares: A name for its data and ``train``. Workloads with the same one, or of that name,
            share their saved runs, so that an identical run is made once.
        operations: Counts the floating-point operations of one plain run at full length.
        stacked: As ``train``, but for many seeds at once. It returns an outcome for each.
    """

    load: Callable[[Path], Any]
    generate: Callable[[], Any]
    schedule: Callable[[Any], Schedule]
    train: Callable[..., Reports]
    classes: int | None
    metric: str = "test_error"
    goal: Goal = "min"
    seeds: int = 5
    first_seed: int = NEW_SEEDS
    pictures: bool = False
    beside: tuple[str, ...] = ()
    arms: Callable[[int], Mapping[str, Any]] | None = None
    grid: Mapping[str, Any] = field(default_factory=dict)
    tune: Mapping[str, Any] = field(default_factory=dict)
    shares: str | None = None
    operations: Callable[[], float] | None = None
    stacked: Callable[..., list[Outcome]] | None = None

    @property
    def planned(self) -> str | None:
        return None if self.arms else planned_arm(self.classes)

    def run(
        self,
        data: Any,
        steps: int | None,
        device: str,
        pictures: Path | None,
        only: Sequence[str],
        seeds: range,
        **options: Any,
    ) -> Comparison:
        """``steps`` shortens the paper's schedule, and ``only`` picks the arms to run beside plain.

        Pictures go into the folder ``pictures``.
        """
        paper = self.schedule(data)
        steps = steps or paper.steps
        arms = self.chosen_arms(paper._replace(steps=steps), only)
        if self.pictures and pictures:
            pictures.mkdir(exist_ok=True)
            arms = {
                name: _drawing(arm, pictures / (re.sub(r"\W+", "-", name) + ".png"))
                for name, arm in {"plain": Arm(), **arms}.items()
            }
        if self.tune:
            options |= {"tune": self.tune, "validation": self.metric.replace("test", "validation")}
        result = compare(
            partial(self.train, data, steps, device=device),
            metric=self.metric,
            goal=self.goal,
            seeds=seeds,
            arms=arms,
            planned=self.planned if self.planned in arms else None,
            grid=self.grid,
            **options,
        )
        lengths = {"steps": str(steps), "paper_steps": str(paper.steps), "device": device}
        return replace(result, environment=result.environment | lengths)

    def chosen_arms(self, paper: Schedule, only: Sequence[str]) -> dict[str, Any]:
        known = self.arms(paper.steps) if self.arms else paper_arms(paper, self.classes)
        if unknown := set(only) - {"plain", *known}:
            raise ValueError(f"There is no arm {min(unknown)!r}. Choose from {list(known)}.")
        names = only or ((self.planned, *self.beside) if self.planned else known)
        return {name: arm for name, arm in known.items() if name in names}


def _drawing(arm: Arm, picture: Path) -> Arm:
    return replace(arm, arguments={**arm.arguments, "picture": picture})


def placed[Model: nn.Module](model: Model, device: str) -> Model:
    """On the device, in the layout in which convolutions and pooling run fastest."""
    return model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload,no-any-return]


def operations(model: Callable[[], nn.Module], shape: Sequence[int], samples: int) -> float:
    """Of training on so many inputs of this shape. A backward pass counts as two forward ones."""
    with torch.device("meta"):
        network = model().eval()
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            network(torch.empty(1, *shape))
    return 3 * float(counter.get_total_flops()) * samples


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
