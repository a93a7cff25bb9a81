"""The one training loop of the contest."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import islice

import torch

from benchmarks.contest.methods import Plain, Setting
from benchmarks.contest.problems import Problem
from benchmarks.contest.scores import scores
from benchmarks.contest.tasks import Task
from benchmarks.paper.workload import placed
from retroopt._compare.arms import Wrap
from retroopt._studies.data import Split
from retroopt._studies.training import batches, predict, report_steps

_OPTIMIZERS = {
    "sgd": partial(torch.optim.SGD, momentum=0.9),
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
}
_WARM_UP = 0.05  # The share of a run over which the learning rate rises.


def train(
    task: Task, problem: Problem, part: str, seed: int, wrap: Wrap, **settings: float | str
) -> dict[str, float]:
    """The scores on one ``part`` of the data, at the best report. Tuning never sees the test."""

    def scored(method: Plain, split: Split) -> dict[str, float]:
        return scores(predict(method.trained(), split), split.labels, task.activation)

    best = math.inf
    found: dict[str, float] = {}
    for step, method in enumerate(steps(task, problem, seed, wrap, **settings), 1):  # type: ignore[arg-type]
        if step in report_steps(method.setting.steps, task.reports):
            validation = scored(method, problem.data.validation)
            if not found or validation["error"] <= best:
                best = validation["error"]
                found = validation if part == "validation" else scored(method, problem.data.test)
    return {f"{part}_{name}": round(value, 6) for name, value in found.items()}


def steps(
    task: Task,
    problem: Problem,
    seed: int,
    wrap: Wrap,
    *,
    lr: float,
    schedule: str,
    weight_decay: float,
    strength: float = 0.0,
    length: float = 1.0,
    device: str = "cpu",
) -> Iterator[Plain]:
    """Train, and yield the method after each step. ``length`` shortens the whole schedule."""
    data, model = problem.data.train, placed(problem.model(), device)
    samples = len(data.labels)
    count = math.ceil(length * task.epochs * max(1, samples // task.batch_size))
    optimizer = _OPTIMIZERS[task.optimizer](model.parameters(), lr, weight_decay=weight_decay)  # type: ignore[operator]
    method = wrap(optimizer, model, setting=Setting(task.activation, samples, count, strength))
    for step, index in enumerate(islice(batches(samples, task.batch_size, seed), count)):
        fall = (1 + math.cos(math.pi * step / count)) / 2 if schedule == "cosine" else 1
        optimizer.param_groups[0]["lr"] = lr * fall * min(1, (step + 1) / (_WARM_UP * count))
        batch = data.batch(index, device)
        method.step(*(problem.augment(*batch) if problem.augment else batch), index)
        yield method
