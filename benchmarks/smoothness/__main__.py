"""``python -m benchmarks.smoothness``: tune each loss, then measure error and robustness."""

import argparse
import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks import options as shared
from benchmarks.data import images
from benchmarks.smoothness import corruptions
from benchmarks.smoothness.training import BASELINE, BATCH_SIZE, Experiment, unwrapped
from retroopt import Arm, Comparison, compare
from retroopt._studies.data import Split, Splits
from retroopt._studies.training import predict

DATA: dict[str, Callable[[Path], Splits]] = {
    "fashion-mnist": images.fashion_mnist,
    "cifar-10": partial(images.cifar, 10),
    "cifar-100": partial(images.cifar, 100),
    "svhn": images.svhn,
}
TUNE: dict[str, dict[str, list[float]]] = {
    BASELINE: {"lr": [0.001, 0.003, 0.006, 0.01, 0.02, 0.03]},
    "smoothness": {"lr": [0.001, 0.003, 0.01], "shape": [1.0, 2.0]},
    "supervised contrastive": {"lr": [0.003, 0.01, 0.03], "shape": [0.1, 0.3]},
    "triplet": {"lr": [0.003, 0.01, 0.03], "shape": [0.05, 0.2]},
}
SIZES = (2, 4, 10, 256)
TUNING_SEED = 100  # Not one of those that are reported.


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.smoothness", description=__doc__)
    parser.add_argument("--data", choices=DATA, default="fashion-mnist")
    parser.add_argument("--epochs", type=int, default=6)
    shared.add_run_options(parser)
    options = parser.parse_args(arguments)
    data = (
        images.generated((1, 28, 28), samples=60)
        if options.quick
        else DATA[options.data](options.data_dir)
    )
    steps = 3 if options.quick else options.epochs * len(data.train.labels) // BATCH_SIZE
    experiment = Experiment(data, steps, options.device, corrupted={})
    stem = shared.results_folder(options) / f"smoothness-{options.data}"

    def run(
        part: str, train: Experiment, arms: dict[str, Arm], usual_seeds: int = 5, **more: Any
    ) -> Comparison:
        more = shared.compare_options(options, usual_seeds, f"{stem.name}-{steps}-{part}") | more
        result = compare(
            train, metric="test_error", goal="min", arms=arms, baseline=next(iter(arms)), **more
        )
        result.to_json(f"{stem}-{part}.json")
        print(result)
        return result

    arms = {loss: Arm(unwrapped, {"loss": loss}, tune) for loss, tune in TUNE.items()}
    tuning = run("tuning", experiment, arms, validation="validation_error", seeds=[TUNING_SEED])
    best = {row.arm: {"loss": row.arm, **row.tuned} for row in tuning.rows}
    robust = replace(experiment, corrupted=_corrupted(data.test, options))
    run("losses", robust, {loss: Arm(unwrapped, settings) for loss, settings in best.items()})
    sized = {f"size {n}": Arm(unwrapped, best["smoothness"] | {"size": n}) for n in SIZES}
    run("sizes", experiment, sized, usual_seeds=3)

    torch.manual_seed(0)
    shown = data.test.take(slice(2000))
    plane = predict(experiment.trained(0, unwrapped, **best["smoothness"], size=2), shown)
    picture = {"points": plane.double().round(decimals=3).tolist(), "labels": shown.labels.tolist()}
    Path(f"{stem}-plane.json").write_text(json.dumps(picture) + "\n")


def _corrupted(test: Split, options: argparse.Namespace) -> dict[str, Split]:
    if options.data == "cifar-10" and not options.quick:
        clean, severities = test, partial(images.cifar10_c, options.data_dir)
    else:
        clean = test.take(slice(2 if options.quick else 1000))
        severities = partial(corruptions.corrupted, clean)
    parts = {name: zip(*severities(name), strict=True) for name in corruptions.NAMES}
    return {"clean": clean} | {name: Split(*map(torch.cat, part)) for name, part in parts.items()}


if __name__ == "__main__":
    main()
