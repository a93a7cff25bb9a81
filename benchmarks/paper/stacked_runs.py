"""``--stack``: plan the workloads' arms as stacks of seeds, run each once, and save it."""

import hashlib
import json
import platform
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import joblib
import torch

import retroopt
from benchmarks.paper.workload import Outcome, Workload
from benchmarks.speed.timing import hardware
from retroopt import Arm, Comparison, Run
from retroopt._compare.labels import all_shown, call_label


@dataclass(frozen=True)
class Order:
    """A workload, as the command line asks for it."""

    workload: Workload
    saved_as: str
    data: Any
    steps: int | None
    only: Sequence[str]
    seeds: range

    @property
    def length(self) -> int:
        return self.steps or self.workload.schedule(self.data).steps


class _Row(NamedTuple):
    order: Order
    name: str
    arm: Arm
    grid: dict[str, Any]

    @property
    def key(self) -> str:
        """Rows with the same key train alike, whichever workload they are in."""
        arguments = sorted({**self.grid, **self.arm.arguments}.items())
        label = f"{self.order.saved_as} {call_label(self.arm.wrap)} {arguments}"
        return hashlib.sha256(label.encode()).hexdigest()[:24]


def run(
    orders: Mapping[str, Order], device: str, jobs: int, folder: Path
) -> Iterator[tuple[str, Comparison]]:
    """Each workload's result, as soon as its stacks are in ``folder``."""
    rows = {name: list(_rows(name, order)) for name, order in orders.items()}
    folder.mkdir(parents=True, exist_ok=True)
    missing: dict[str, tuple[_Row, set[int]]] = {}
    for row in (row for own in rows.values() for row in own):
        if seeds := set(row.order.seeds) - _saved(folder, row).keys():
            missing.setdefault(row.key, (row, set()))[1].update(seeds)

    parallel = joblib.Parallel(jobs, return_as="generator_unordered")
    calls = [joblib.delayed(_train)(*stack, device, folder) for stack in missing.values()]
    finished = parallel(calls)
    while rows:
        for name in [name for name in rows if all(row.key not in missing for row in rows[name])]:
            yield name, _comparison(rows.pop(name), folder)
        missing.pop(next(finished, ""), None)


def _rows(name: str, order: Order) -> Iterator[_Row]:
    workload = order.workload
    if workload.stacked is None or workload.tune:
        raise ValueError(f"{name} cannot be stacked. Run it without --stack.")
    arms = workload.chosen_arms(
        workload.schedule(order.data)._replace(steps=order.length), order.only
    )
    for values in product(*workload.grid.values()):
        grid = dict(zip(workload.grid, values, strict=True))
        for arm_name, arm in {"plain": Arm(), **arms}.items():
            yield _Row(order, arm_name, arm if isinstance(arm, Arm) else Arm(arm), grid)


def _train(row: _Row, seeds: set[int], device: str, folder: Path) -> str:
    order, arguments = row.order, {**row.grid, **row.arm.arguments, "device": device}
    assert order.workload.stacked is not None
    if torch.device(device).type == "cuda":
        torch.cuda.set_device(torch.device(device).index or 0)  # Graphs are captured there.
        torch.backends.cudnn.benchmark = True
        torch.set_float32_matmul_precision("high")  # TF32, as torch's convolutions have anyway.
    outcomes = order.workload.stacked(
        order.data, order.length, sorted(seeds), row.arm.wrap, **arguments
    )
    environment = {
        "retroopt": retroopt.__version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "machine": hardware(torch.device(device)),
        "device": device,
    }
    runs = zip(sorted(seeds), outcomes, strict=True)
    saved = _saved(folder, row) | {seed: run | {"environment": environment} for seed, run in runs}
    unfinished = folder / f"{row.key}.part"
    unfinished.write_text(json.dumps(saved))
    unfinished.replace(unfinished.with_suffix(".json"))
    return row.key


def _saved(folder: Path, row: _Row) -> dict[int, Outcome]:
    file = folder / f"{row.key}.json"
    runs = json.loads(file.read_text()) if file.exists() else {}
    return {int(seed): outcome for seed, outcome in runs.items()}


def _comparison(rows: list[_Row], folder: Path) -> Comparison:
    order, runs, places = rows[0].order, [], []
    for row in rows:
        saved, arguments = _saved(folder, row), all_shown(row.arm.arguments)
        for seed in order.seeds:
            places.append(saved[seed].pop("environment"))
            runs.append(
                Run(row.name, seed, all_shown(row.grid), {}, **saved[seed], arguments=arguments)
            )
    # Resumed runs may come from several releases or machines.
    environment = {key: "; ".join(sorted({place[key] for place in places})) for key in places[0]}
    workload = order.workload
    lengths = {"steps": str(order.length), "paper_steps": str(workload.schedule(order.data).steps)}
    return Comparison(
        runs,
        workload.metric,
        workload.goal,
        validation_goal=workload.goal,
        planned=workload.planned if any(row.name == workload.planned for row in rows) else None,
        environment=environment | lengths | {"seeds": "stacked"},
    )
