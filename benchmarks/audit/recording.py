"""Train once for each method and keep the outputs, so that scoring needs no new training."""

import math
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from aum import AUMCalculator  # type: ignore[import-untyped]
from sklearn.model_selection import StratifiedKFold
from torch import Tensor

from benchmarks.audit import training
from benchmarks.audit.inputs import Inputs
from benchmarks.audit.tasks import EPOCHS, Task
from retroopt._studies.data import Split

Recording = dict[str, Any]
_FOLDS, _PATIENCE = 5, 3


def recording(task: Task, inputs: Inputs, seed: int, cache: Path) -> Recording:
    path = cache / f"{task.name}-{seed}.pt"
    if not path.exists():
        train = Split(inputs.train.inputs, task.labels(inputs.train, inputs.published, seed))
        run = train, int(inputs.train.labels.max()) + 1, EPOCHS[task.length], seed
        made = {"labels": train.labels, **_own_run(*run, inputs.test), **_folds(*run)}
        torch.save(made | _threshold_runs(*run), path.with_suffix(".part"))
        path.with_suffix(".part").replace(path)
    saved: Recording = torch.load(path, weights_only=True)
    return saved


def _own_run(train: Split, classes: int, epochs: int, seed: int, test: Split) -> Recording:
    """The run that the user makes anyway."""
    batches: list[tuple[Tensor, Tensor]] = []
    model = training.trained(
        train, classes, epochs, seed, lambda output, _, index: batches.append((output, index))
    )
    outputs, index = map(torch.cat, zip(*batches, strict=True))
    error = training.error_percent(model, test)
    return {"outputs": outputs.half(), "index": index.int(), "test_error": error}


def _folds(train: Split, classes: int, epochs: int, seed: int) -> Recording:
    """cleanlab's out-of-sample probabilities. Each fold stops at its lowest held-out loss."""
    probabilities, spent = torch.empty(len(train.labels), classes), 0
    folds = StratifiedKFold(_FOLDS, shuffle=True, random_state=seed)
    for rest, held in folds.split(train.labels, train.labels):
        held_out, lowest, waited = train.take(held), math.inf, 0
        for model in training.epochs_of(train.take(rest), classes, epochs, seed):
            output = training.outputs(model, held_out)
            spent, waited = spent + 1, waited + 1
            if (loss := F.cross_entropy(output, held_out.labels).item()) < lowest:
                probabilities[held], lowest, waited = output.softmax(1), loss, 0
            if waited == _PATIENCE:
                break
    return {"probabilities": probabilities, "fold_runs": spent * (1 - 1 / _FOLDS) / epochs}


def _threshold_runs(train: Split, classes: int, epochs: int, seed: int) -> Recording:
    """The two runs of Pleiss et al., each with other samples moved to an extra class.

    They stop at the first drop in the learning rate, which is half-way; so do these. The area is
    also noted earlier, so that the stop can be tuned.
    """
    size = len(train.labels)
    place = torch.randperm(size, generator=torch.Generator().manual_seed(seed + 1_000))
    moved = torch.stack([place // (size // (classes + 1)) == run for run in range(2)])
    stops = {"eighth": math.ceil(epochs / 8), "quarter": math.ceil(epochs / 4)}
    stops["half"] = math.ceil(epochs / 2)
    areas = {name: torch.empty(2, size) for name in stops}
    for run in range(2):
        with tempfile.TemporaryDirectory() as folder:
            calculator = AUMCalculator(folder, compressed=True)
        data = Split(train.inputs, train.labels.where(~moved[run], classes))
        models = training.epochs_of(
            data, classes + 1, epochs, seed, lambda o, y, i: calculator.update(o, y, i.tolist())
        )
        for epoch, _ in zip(range(1, stops["half"] + 1), models, strict=False):
            for name in (name for name, stop in stops.items() if stop == epoch):
                areas[name][run] = torch.tensor([calculator.sums[i] / epoch for i in range(size)])
    return {"areas": areas, "moved": moved}
