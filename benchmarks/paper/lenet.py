"""LeNet on Fashion-MNIST: the search for the paper's baseline, and its ablations."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from benchmarks.models.lenets import lenet
from benchmarks.paper.arms import Schedule, paper_arms
from benchmarks.paper.classification import FASHION, fashion_workload
from benchmarks.paper.workload import Workload
from retroopt import Arm
from retroopt._studies.catalogue import ABLATIONS
from retroopt._studies.data import digits
from retroopt._studies.models import mlp
from retroopt._studies.training import Recipe, train


class _Dampened(Recipe):
    """Momentum as a moving average, so that more of it does not lengthen the steps."""

    def build_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        if self.optimizer != "sgd":
            return super().build_optimizer(model)
        momentum = float(self.momentum)
        return torch.optim.SGD(model.parameters(), self.lr, momentum, dampening=momentum)


READINGS = {
    "relu": Recipe(lenet, 0),
    "standardised": Recipe(partial(lenet, standardise=True), 0),
    "tanh": Recipe(partial(lenet, nn.Tanh), 0),
    "sigmoid": Recipe(partial(lenet, nn.Sigmoid), 0),
    "dropout": Recipe(partial(lenet, dropout=0.5), 0),
    "batch-norm": Recipe(partial(lenet, batch_norm=True), 0),
    "softmax-twice": Recipe(partial(lenet, softmax=True), 0),
    "dampening": _Dampened(lenet, 0),
}
"""What the paper's "LeNet, SGD, lr=0.1" may have been."""
READING = "dampening"
"""The one whose plain training matches the paper's, and that its rows are run with."""


def _row(seeds: int, schedule: Schedule = FASHION, momentum: float = 0.5, **more: Any) -> Workload:
    recipe = replace(READINGS[READING], momentum=momentum)
    shares = f"lenet-{READING}-momentum-{momentum}"
    return fashion_workload(recipe, schedule, seeds=seeds, shares=shares, **more)


def _baselines(reading: str) -> Workload:
    """Plain training at the momenta of Table 6. The arm "plain" has 0.5."""
    arms = {f"momentum {m}": Arm(arguments={"momentum": m}) for m in (0.7, 0.9)}
    return fashion_workload(READINGS[reading], arms=lambda _: arms, seeds=1, first_seed=0)


def _screen() -> Workload:
    """A few epochs at momentum 0.9. That can rule a reading out, but not confirm one."""

    def train_reading(*run: Any, reading: str = "relu", **changes: Any) -> Any:
        return fashion_workload(READINGS[reading]).train(*run, momentum=0.9, **changes)

    arms = {name: Arm(arguments={"reading": name}) for name in READINGS if name != "relu"}
    return replace(
        fashion_workload(READINGS["relu"], Schedule(3500), arms=lambda _: arms),
        train=train_reading,
        metric="latest_validation_error",
        seeds=2,
        first_seed=0,
        operations=None,
        stacked=None,
    )


def _in_place_of_momentum(steps: int) -> dict[str, Arm]:
    """Figure 10. The arm "plain" has momentum."""
    term, none = paper_arms(FASHION._replace(steps=steps), 10)["paper, mean"], {"momentum": 0.0}
    return {"neither": Arm(arguments=none), "term alone": replace(term, arguments=none)}


def _ablation(name: str) -> Workload:
    study = ABLATIONS[name](READINGS[READING])
    return _row(10, arms=lambda _: study.arms, grid=study.grid or {})


def _digits_momentum() -> Workload:
    """The package's momentum study, which is small enough to run in full."""
    recipe = Recipe(mlp, 300, reports=5, angles=True)
    study = ABLATIONS["momentum"](recipe)
    return Workload(
        lambda _: digits(),
        digits,
        lambda _: Schedule(recipe.steps),
        lambda data, steps, *run, **changes: train(data, recipe, *run, steps=steps, **changes),
        classes=10,
        seeds=10,
        first_seed=0,
        arms=lambda _: study.arms,
        grid=study.grid or {},
    )


# The seeds of the tables' rows are those of power.seeds_for, on the pilot of fashion-mnist-lenet.
WORKLOADS = {
    "lenet-screen": _screen(),
    **{f"lenet-baselines-{reading}": _baselines(reading) for reading in READINGS},
    "lenet-relu": fashion_workload(READINGS["relu"], seeds=3, first_seed=0, pictures=True),
    "fashion-mnist-lenet": _row(6, pictures=True, beside=("paper, clamped",)),
    "lenet-momentum-0.7": _row(21, momentum=0.7),
    "lenet-momentum-0.9": _row(9, momentum=0.9),
    # Table 7's baseline is Table 6's at momentum 0.9.
    **{
        f"lenet-warmup-{steps}": _row(seeds, FASHION._replace(warmup_share=steps / 70_000), 0.9)
        for steps, seeds in ((10_000, 13), (15_000, 14), (20_000, 9))
    },
    "lenet-l2": _row(8, FASHION._replace(norm="l2")),
    "lenet-without-momentum": _row(10, arms=_in_place_of_momentum),
    **{
        f"ablation-{name}": _ablation(name)
        for name in ("batch-size", "optimizer", "period", "kappa")
    },
    "digits-momentum": _digits_momentum(),
}
