"""``python -m benchmarks.smoothness.retrieval``: tune each loss, then search unseen classes."""

import argparse
import json
from functools import partial
from typing import Any

from benchmarks import options as shared
from benchmarks.smoothness.losses import COMBINATORIAL, CONTRASTIVE, DEFAULT_ALPHA, RANDOM_WALK
from benchmarks.smoothness.training import TUNING_SEED, unwrapped
from benchmarks.smoothness.unseen import GENERATED, TASKS, UNTRAINED, Experiment
from retroopt import Arm, Comparison, Run, compare

SHAPES = {
    RANDOM_WALK: [8.0, 16.0, 32.0, 64.0],
    COMBINATORIAL: [1.0, 2.0, 4.0, 8.0],
    CONTRASTIVE: [0.025, 0.05, 0.1, 0.2],
    "multi-similarity": [0.25, 0.5, 0.75, 1.0],
    "NCA": [4.0, 8.0, 16.0, 32.0],
}
CHOSEN_BY = "map_at_r"  # It is less noisy than precision@1.
PARTS = ("tuning", "test", "neighbors")
RESULTS = shared.RESULTS / "retrieval"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.smoothness.retrieval")
    parser.description = __doc__
    parser.add_argument("--steps", type=int, default=300, help="default: %(default)s")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS[:2])
    options = shared.parse_with_names(parser, arguments, TASKS, RESULTS)
    if "neighbors" in options.parts and not all(TASKS[name].random_start for name in options.names):
        parser.error("--parts neighbors needs a model that starts at random; use omniglot")
    for name in options.names:
        _measure(name, options)


def _measure(name: str, options: argparse.Namespace) -> None:
    task, steps = (GENERATED, 2) if options.quick else (TASKS[name], options.steps)
    with shared.loading(name):
        data = task.load(options.data_dir)
    folder = shared.results_folder(options) / RESULTS.name
    folder.mkdir(exist_ok=True)
    on = partial(Experiment, task.model, data.train, steps=steps, device=options.device)

    def run(part: str, train: Experiment, arms: dict[str, Arm], usual: int, **more: Any) -> None:
        more = shared.compare_options(options, usual, f"retrieval-{name}-{steps}-{part}") | more
        baseline = next(iter(arms))
        result = compare(
            train, metric="precision_at_1", goal="max", arms=arms, baseline=baseline, **more
        )
        result.to_json(folder / f"{name}{'' if part == 'test' else '-' + part}.json")
        print(result)

    rates = dict.fromkeys(SHAPES, task.learning_rates)
    rates[COMBINATORIAL] = [rate / 4 for rate in task.learning_rates]  # It prefers lower ones.
    grids = {
        loss: Arm(unwrapped, {"loss": loss}, {"lr": rates[loss], "shape": shapes})
        for loss, shapes in SHAPES.items()
    }
    choice = {"validation": CHOSEN_BY, "validation_goal": "max", "seeds": [TUNING_SEED]}
    if "tuning" in options.parts:
        run("tuning", on(data.validation), grids, 1, **choice)
    with shared.loading(f"{name} needs --parts tuning first"):
        tuning = Comparison.load(folder / f"{name}-tuning.json")
    best = best_settings(tuning)
    if "test" in options.parts:
        arms = _arms(best)
        if not task.random_start:  # Every seed would then give the same untrained model.
            scores = on(data.test)(0, unwrapped, **arms.pop(UNTRAINED).arguments)
            (folder / f"{name}-untrained.json").write_text(json.dumps(scores) + "\n")
        run("test", on(data.test), arms, 5)
    if "neighbors" in options.parts:
        run("neighbors", on(data.validation), _arms(_sparse(best)), 6)


def best_settings(tuning: Comparison) -> dict[str, dict[str, Any]]:
    """The rivals keep their best settings. The random-walk form must do with its default alpha."""
    best = {row.arm: {"loss": row.arm, **row.tuned} for row in tuning.rows}
    best[RANDOM_WALK] |= best_at_alpha(tuning, DEFAULT_ALPHA).tuned
    return best | {UNTRAINED: {"loss": UNTRAINED}}


def best_at_alpha(tuning: Comparison, alpha: float) -> Run:
    runs = (run for run in tuning.runs if run.arm == RANDOM_WALK and run.tuned["shape"] == alpha)
    return max((run for run in runs if run.history), key=lambda r: r.history[-1][CHOSEN_BY] or 0)


def _sparse(best: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Both forms at their default alpha, on the whole graph and on that of ten neighbours."""
    forms = {COMBINATORIAL: best[COMBINATORIAL] | {"shape": 1.0}, RANDOM_WALK: best[RANDOM_WALK]}
    sparse = {f"{form}, neighbors=10": own | {"neighbors": 10} for form, own in forms.items()}
    name = f"{COMBINATORIAL}, neighbors=10"
    control = {f"{name}, without labels": sparse[name] | {"blind": True}}
    return {UNTRAINED: best[UNTRAINED]} | dict(sorted((forms | sparse | control).items()))


def _arms(settings: dict[str, dict[str, Any]]) -> dict[str, Arm]:
    return {name: Arm(unwrapped, own) for name, own in settings.items()}


if __name__ == "__main__":
    main()
