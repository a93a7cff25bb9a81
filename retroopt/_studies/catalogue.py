"""The main job, and the studies of the paper's sections 5 and 6."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from retroopt._compare.arms import DEFAULT_ARMS, RIVAL_ARMS, Arm, Grid, Wrap, memory_arms
from retroopt._compare.comparison import Comparison
from retroopt._compare.runner import compare
from retroopt._studies.data import Splits
from retroopt._studies.training import NESTEROV, PRESETS, Recipe, train
from retroopt._wrappers.retro import RetroWrapper

_WITH_AND_WITHOUT = {name: DEFAULT_ARMS[name] for name in ("retrospective", "control")}


@dataclass(frozen=True)
class Study:
    title: str
    arms: Mapping[str, Wrap | Arm]
    grid: Grid | None = None
    margin: float | None = None
    changes: Mapping[str, Any] = field(default_factory=dict)
    """To the recipe."""

    def run(self, data: Splits, recipe: Recipe, **options: Any) -> Comparison:
        return compare(
            partial(train, data, replace(recipe, **self.changes)),
            metric="test_error",
            goal="min",
            arms=self.arms,
            grid=self.grid,
            margin=self.margin,
            **options,
        )


def overview(samples: int) -> Study:
    return Study(
        "Plain training against wrappers and rivals",
        {**DEFAULT_ARMS, **memory_arms(samples), **RIVAL_ARMS},
        margin=0.25,  # In points of error: about a tenth of plain's.
        changes={"optimizer": "adam", "lr": 0.03, "cosine": True, "batch_size": 64, "nll": True},
    )


def _momentum(recipe: Recipe) -> Study:
    return Study(
        "Momentum by kappa (the paper's Table 6 and Figure 10)",
        _sweep("kappa", [1, 2, 4]) | {"control": DEFAULT_ARMS["control"]},
        grid={"matched": [False, True], "momentum": [0.0, 0.5, 0.7, 0.9, NESTEROV]},
        changes={"angles": True},
    )


def _warmup(recipe: Recipe) -> Study:
    # The paper waits 0, 10,000, 15,000 and 20,000 of its 70,000 steps.
    steps = dict.fromkeys(recipe.steps * share // 70 for share in (0, 10, 15, 20))
    return Study("Warm-up (the paper's Table 7)", _sweep("warmup", list(steps)))


def _sweep(name: str, values: list[Any]) -> dict[str, Wrap]:
    return {f"{name} {value}": partial(RetroWrapper, **{name: value}) for value in values}


ABLATIONS: dict[str, Callable[[Recipe], Study]] = {
    "momentum": _momentum,
    "optimizer": lambda _: Study(
        "Optimizer (the paper's Figure 8)", _WITH_AND_WITHOUT, {"preset": list(PRESETS)}
    ),
    "period": lambda _: Study(
        "Period (the paper's Figure 9)", _sweep("period", [2, 10, 50, 150, 200, 250])
    ),
    "warmup": _warmup,
    "norm": lambda _: Study("Norm (the paper's Table 8)", _sweep("norm", ["l1", "l2"])),
    "batch-size": lambda _: Study(
        "Batch size (the paper's Figure 7)", _WITH_AND_WITHOUT, {"batch_size": [32, 64, 128]}
    ),
    "kappa": lambda _: Study("Kappa", _sweep("kappa", [0, 0.5, 1, 2, 4, 8])),
}
