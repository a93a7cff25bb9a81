"""``python -m benchmarks.audit PART...``: the figures of ``docs/wrong-labels.md``."""

import argparse
import json
import tempfile
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from benchmarks.audit import cost, inputs, suspects
from benchmarks.audit.tasks import HELD_OUT, TASKS
from benchmarks.data import images
from benchmarks.options import DOCS, loading, parse_with_names, results_folder
from benchmarks.options import RESULTS as PUBLISHED
from benchmarks.speed.timing import hardware
from retroopt._studies.data import Split

_SEEDS = 3
_WORK = Path("retroopt-results", "audit")
"""Runs resume from here. After a change to the recipe or the data, delete it."""


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.audit", description=__doc__)
    options = parse_with_names(parser, arguments, _PARTS, PUBLISHED / "audit")
    if options.device != "cpu":
        parser.error("this benchmark runs on the CPU")
    torch.set_num_threads(1)
    for name in options.names:
        with tempfile.TemporaryDirectory() as scratch:
            figures = _PARTS[name](options, Path(scratch) if options.quick else _WORK)
        path = results_folder(options) / "audit" / f"{name}.json"
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(figures, allow_nan=False) + "\n")
        print(f"Wrote {path}")


def _detection(options: argparse.Namespace, work: Path, names: list[str]) -> dict[str, Any]:
    from benchmarks.audit.detection import measured  # The other parts need no rival installed.

    tasks = {}
    for name in names[:1] if options.quick else names:
        task, seeds = TASKS[name], range(options.seeds or (1 if options.quick else _SEEDS))
        with loading(name):
            data = (
                inputs.generated()
                if options.quick
                else inputs.load(task.data, options.data_dir, work)
            )
        tasks[name] = [measured(task, data, seed, work) for seed in seeds]
        print(name, flush=True)
    rivals = {name: version(name) for name in ("cleanlab", "aum")}
    return {"hardware": hardware(torch.device("cpu")), "versions": rivals, "tasks": tasks}


def _suspects(options: argparse.Namespace, work: Path) -> dict[str, Any]:
    with loading("suspects"):
        splits = (
            images.generated((1, 28, 28), samples=60)
            if options.quick
            else images.fashion_mnist(options.data_dir)
        )
    train = Split(*map(torch.cat, zip(splits.train, splits.validation, strict=True)))
    result = suspects.audited(train)
    print(result)
    result.to_html(work / "fashion-mnist.html", lambda i: train.inputs[i], title="Fashion-MNIST")
    folder = results_folder(options)
    folder = DOCS / "figures" if folder == PUBLISHED else folder
    suspects.picture(result, train).savefig(folder / "fashion-mnist-suspects.png", dpi=100)
    return suspects.figures(result)


_PARTS: dict[str, Callable[[argparse.Namespace, Path], dict[str, Any]]] = {
    "development": partial(_detection, names=[name for name in TASKS if name not in HELD_OUT]),
    "held-out": partial(_detection, names=[name for name in TASKS if name in HELD_OUT]),
    "suspects": _suspects,
    "cost": lambda options, _: cost.measure(quick=options.quick),
}

if __name__ == "__main__":
    main()
