"""The one training loop of the contest."""

import math
from collections.abc import Iterator
from copy import deepcopy
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import nn

from benchmarks.contest.methods import Plain, Setting
from benchmarks.contest.problems import Problem
from benchmarks.contest.scores import scores
from benchmarks.contest.tasks import Task
from benchmarks.paper.workload import placed
from retroopt import Wrap
from retroopt._studies.data import Split
from retroopt._studies.training import batches, predict, report_steps

_OPTIMIZERS = {
    "sgd": partial(torch.optim.SGD, momentum=0.9),
    "adamw": torch.optim.AdamW,
}
_WARM_UP = 0.05  # The share of a run over which the learning rate rises.


def train(
    task: Task, problem: Problem, part: str, seed: int, wrap: Wrap, **settings: Any
) -> dict[str, float]:
    """The scores on one ``part`` of the data, at the best report. Tuning never sees the test."""

    def scored(model: nn.Module, split: Split) -> dict[str, float]:
        return scores(predict(model, split), split.labels)

    least, best = math.inf, None
    for step, method in enumerate(steps(task, problem, seed, wrap, **settings), 1):
        if step in report_steps(method.setting.steps):
            error = scored(method.trained(), problem.data.validation)["error"]
            if best is None or error <= least:
                least, best = error, deepcopy(method.trained())
    assert best is not None
    found = scored(best, getattr(problem.data, part))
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
    device: str = "cpu",
) -> Iterator[Plain]:
    """Train, and yield the method after each step."""
    data, model = problem.data.train, placed(problem.model(), device)
    samples = len(data.labels)
    count = task.epochs * max(1, samples // task.batch_size)
    optimizer = _OPTIMIZERS[task.optimizer](model.parameters(), lr, weight_decay=weight_decay)  # type: ignore[operator]
    method = wrap(optimizer, model, setting=Setting(task.activation, samples, count, strength))
    for step, index in enumerate(islice(batches(samples, task.batch_size, seed), count)):
        fall = (1 + math.cos(math.pi * step / count)) / 2 if schedule == "cosine" else 1
        optimizer.param_groups[0]["lr"] = lr * fall * min(1, (step + 1) / (_WARM_UP * count))
        batch = data.batch(index, device)
        method.step(*(problem.augment(*batch) if problem.augment else batch), index)
        yield method
