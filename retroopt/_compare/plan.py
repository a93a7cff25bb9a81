"""Check a comparison's arguments, and list the runs that it needs."""

import itertools
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any, NamedTuple

from retroopt import _checks
from retroopt._compare.arms import Arm, Grid, Wrap
from retroopt._compare.labels import all_shown, shown
from retroopt._compare.run import Job, Train
from retroopt._signatures import signature


class Planned(NamedTuple):
    job: Job
    labels: dict[str, Any]
    """The fields of a run that are known beforehand."""


def plan(
    train: Train,
    arms: Mapping[str, Wrap | Arm],
    seeds: int | Iterable[int],
    grid: Grid | None,
    tune: Grid | None,
    threads: int,
    metric: str,
) -> list[Planned]:
    """In the order of the table: by point of the grid, arm, tuned values and seed."""
    if not callable(train):
        raise TypeError(f"train must be a function of (seed, wrap), got {type(train).__name__}.")
    full_arms = {name: _arm(name, arm) for name, arm in arms.items()}
    candidates = {name: _points("tune", arm.tune or tune) for name, arm in full_arms.items()}
    budgets = {name: len(points) for name, points in candidates.items()}
    if len(set(budgets.values())) > 1:
        raise ValueError(
            f"The arms' tuning budgets differ: {budgets}. Give each as many points, or the winner "
            "may only be the arm that was tried most."
        )
    planned, seed_list = [], _seeds(seeds)
    for point, (name, arm) in itertools.product(_points("grid", grid), full_arms.items()):
        for tuned in candidates[name]:
            arguments = _arguments(train, point, tuned, arm.arguments)
            values = {"grid": point, "tuned": tuned, "arguments": arm.arguments}
            labels: dict[str, Any] = {"arm": name}
            labels |= {kind: all_shown(part) for kind, part in values.items()}
            planned += [
                Planned(Job(arm.wrap, seed, arguments, threads, metric), labels | {"seed": seed})
                for seed in seed_list
            ]
    return planned


def _arm(name: str, arm: Wrap | Arm) -> Arm:
    full = arm if isinstance(arm, Arm) else Arm(arm)
    if not isinstance(name, str) or not callable(full.wrap):
        raise TypeError(
            f"arms must map names to functions of (optimizer, model), got {name!r}: {arm!r}. For "
            "example {'kappa 4': functools.partial(RetroWrapper, kappa=4)}."
        )
    return full


def _seeds(seeds: int | Iterable[int]) -> list[int]:
    if not isinstance(seeds, Iterable) or isinstance(seeds, Integral):
        return list(range(_checks.count("seeds", seeds, minimum=1)))
    listed = [_checks.count("Each of seeds", seed) for seed in seeds]
    if not listed or len(set(listed)) < len(listed) or max(listed) >= 1 << 32:
        raise ValueError(f"seeds must be a count, or distinct 32-bit integers, got {listed}.")
    return listed


def _points(name: str, grid: Grid | None) -> list[dict[str, Any]]:
    if not isinstance(grid, Mapping | None):
        raise TypeError(f"{name} must be a dict such as {{'lr': [0.01, 0.1]}}, got {grid!r}.")
    axes = {}
    for key, values in (grid or {}).items():
        is_list = isinstance(values, Iterable) and not isinstance(values, str)
        axes[key] = list(values) if is_list else []
        names = [shown(value) for value in axes[key]]
        if not names or len(set(names)) < len(names):
            raise ValueError(
                f"{name}[{key!r}] must be a list of distinct values, or of functions with "
                f"distinct names, got {values!r}."
            )
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def _arguments(train: Train, *parts: Mapping[str, Any]) -> dict[str, Any]:
    arguments = {name: value for part in parts for name, value in part.items()}
    if len(arguments) < sum(map(len, parts)):
        raise ValueError(
            f"A name is in more than one of grid, tune and an arm's arguments: "
            f"{[list(part) for part in parts]}. Keep it in one."
        )
    try:
        signature(train).bind(0, None, **arguments)
    except TypeError as error:
        call = ", ".join(["seed", "wrap", *(f"{name}=..." for name in arguments)])
        raise TypeError(f"train must accept the call train({call}), but: {error}.") from None
    return arguments
