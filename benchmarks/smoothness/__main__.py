"""``python -m benchmarks.smoothness``: tune each loss, then measure error and robustness."""

import argparse
import json
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks import options as shared
from benchmarks.data import images
from benchmarks.smoothness import corruptions
from benchmarks.smoothness.losses import (
    COMBINATORIAL,
    CONTRASTIVE,
    CROSS_ENTROPY,
    DEFAULT_ALPHA,
    RANDOM_WALK,
)
from benchmarks.smoothness.training import BATCH_SIZE, TUNING_SEED, Experiment, unwrapped
from retroopt import Arm, Comparison, compare
from retroopt._studies.data import Split, Splits
from retroopt._studies.training import predict

DATA: dict[str, Callable[[Path], Splits]] = {
    "fashion-mnist": images.fashion_mnist,
    "cifar-10": partial(images.cifar, 10),
    "cifar-100": partial(images.cifar, 100),
    "svhn": images.svhn,
}
_SIX_RATES = [0.001, 0.003, 0.006, 0.01, 0.02, 0.03]
TUNE: dict[str, dict[str, list[float]]] = {
    CROSS_ENTROPY: {"lr": _SIX_RATES},
    COMBINATORIAL: {"lr": [0.001, 0.003, 0.01], "shape": [1.0, 2.0]},
    RANDOM_WALK: {"lr": _SIX_RATES, "shape": [DEFAULT_ALPHA]},
    CONTRASTIVE: {"lr": [0.003, 0.01, 0.03], "shape": [0.1, 0.3]},
    "triplet": {"lr": [0.003, 0.01, 0.03], "shape": [0.05, 0.2]},
}
# The ResNet prefers higher rates, and these losses did best at the edge of the grids above.
TUNE_FOR_RESNET = {
    CROSS_ENTROPY: {"lr": [0.006, 0.01, 0.02, 0.03, 0.06, 0.1]},
    COMBINATORIAL: {"lr": [0.01, 0.03, 0.1], "shape": [0.5, 1.0]},
}
SIZES = (2, 4, 10, 256)
EPOCHS = 6
PARTS = ("robustness", "sizes")


def main(arguments: list[str] | None = None) -> None:
    options = _parse(arguments)
    data = (
        images.generated((1, 28, 28), samples=60)
        if options.quick
        else DATA[options.data](options.data_dir)
    )
    steps = 3 if options.quick else options.epochs * len(data.train.labels) // BATCH_SIZE
    experiment = Experiment(data, steps, options.device, corrupted={}, bfloat16=options.bfloat16)
    stem = _stem(options, options.epochs)

    def run(
        part: str, train: Experiment, arms: dict[str, Arm], usual_seeds: int = 5, **more: Any
    ) -> None:
        variant = "-corrupted" * bool(train.corrupted) + "-bfloat16" * train.bfloat16
        saved = f"{stem.name}-{steps}-{part}{variant}"
        more = shared.compare_options(options, usual_seeds, saved) | more
        result = compare(
            train, metric="test_error", goal="min", arms=arms, baseline=next(iter(arms)), **more
        )
        result.to_json(f"{stem}-{part}.json")
        print(result)

    chosen = [loss for loss in TUNE if loss in (CROSS_ENTROPY, COMBINATORIAL, *options.losses)]
    if options.tuned_at in (None, options.epochs):
        grids = TUNE if options.data == "fashion-mnist" else TUNE | TUNE_FOR_RESNET
        arms = {loss: Arm(unwrapped, {"loss": loss}, grids[loss]) for loss in chosen}
        run("tuning", experiment, arms, validation="validation_error", seeds=[TUNING_SEED])
    tuned_at = options.tuned_at or options.epochs
    with shared.loading(f"run --epochs {tuned_at} first"):
        tuning = Comparison.load(f"{_stem(options, tuned_at)}-tuning.json")
    best = {row.arm: {"loss": row.arm, **row.tuned} for row in tuning.rows if row.arm in chosen}
    if untuned := [loss for loss in chosen if loss not in best]:
        sys.exit(f"{untuned[0]} was not tuned at {tuned_at} epochs. Leave it out of --losses.")
    corrupted = _corrupted(data.test, options) if "robustness" in options.parts else {}
    tuned = {loss: Arm(unwrapped, settings) for loss, settings in best.items()}
    run("losses", replace(experiment, corrupted=corrupted), tuned)
    if "sizes" not in options.parts:
        return
    sized = {f"size {n}": Arm(unwrapped, best[COMBINATORIAL] | {"size": n}) for n in SIZES}
    run("sizes", experiment, sized, usual_seeds=3)

    torch.manual_seed(0)
    shown = data.test.take(slice(2000))
    plane = predict(experiment.trained(0, unwrapped, **best[COMBINATORIAL], size=2), shown)
    picture = {"points": plane.double().round(decimals=3).tolist(), "labels": shown.labels.tolist()}
    Path(f"{stem}-plane.json").write_text(json.dumps(picture) + "\n")


def _stem(options: argparse.Namespace, epochs: int) -> Path:
    length = "" if (options.data, epochs) == ("fashion-mnist", EPOCHS) else f"-{epochs}-epochs"
    return shared.results_folder(options) / f"smoothness-{options.data}{length}"


def _parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.smoothness", description=__doc__)
    parser.add_argument("--data", choices=DATA, default="fashion-mnist")
    parser.add_argument("--epochs", type=int, default=EPOCHS, help="each length has its own files")
    parser.add_argument(
        "--tuned-at", type=int, metavar="EPOCHS", help="reuse the settings that won at this length"
    )
    parser.add_argument("--bfloat16", action="store_true", help="faster, if the processor has it")
    parser.add_argument(
        "--losses",
        nargs="*",
        choices=TUNE,
        default=TUNE,
        help=f"beside {CROSS_ENTROPY} and {COMBINATORIAL} (default: all)",
    )
    parser.add_argument(
        "--parts", nargs="*", choices=PARTS, default=PARTS, help="beside the error (default: all)"
    )
    shared.add_run_options(parser)
    return parser.parse_args(arguments)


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
