"""``python -m benchmarks.speed``: time on an idle machine. Each part is saved as it ends."""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.options import results_folder
from benchmarks.speed import arms, averages, smoothness, steps, timing, upkeep
from benchmarks.speed.workloads import FOR_GPU, WORKLOADS

_SMOOTHNESS_SHAPES = (
    (100, 128),
    (256, 128),
    (1024, 128),
    (4096, 128),
    (65536, 128),
    (256, 16),
    (2500, 512),
)
_AVERAGED = ("lenet", "resnet-110", "encoder", "mobilenet")
_LONG_RUNS = ("retro step()", "distill memory loss()")


def parts(device: torch.device, budget: float, quick: bool) -> dict[str, Callable[[], Any]]:
    names = arms.QUICK_TO_BUILD if quick else list(arms.ARMS)
    shapes, length = (_SMOOTHNESS_SHAPES[:1], 20) if quick else (_SMOOTHNESS_SHAPES, 100_000)
    return {
        **{name: partial(steps.measure, name, names, device, budget) for name in WORKLOADS},
        "logits": partial(steps.large_logits, device, *(8, 50) if quick else (4096, 50257)),
        "smoothness": lambda: {
            f"{rows} x {width}": smoothness.measure(rows, width, device, budget / 8)
            for rows, width in shapes
        },
        "average": lambda: {
            name: averages.measure(name, device, budget / 8) for name in _AVERAGED[: quick or None]
        },
        "long-run": lambda: {arm: upkeep.long_run(arm, device, length) for arm in _LONG_RUNS},
        "compare": partial(upkeep.comparison_tool, min(length, 300)),
        "import": partial(upkeep.import_seconds, 1 if quick else 5),
    }


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: all for this device")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--seconds", type=float, default=30, help="for each workload (default: 30)")
    parser.add_argument("--quick", action="store_true", help="small sizes, to check that it runs")
    parser.add_argument("--out", type=Path, help="default: benchmarks/results, unless --quick")
    options = parser.parse_args(arguments)
    known = parts(options.device, 0 if options.quick else options.seconds, options.quick)
    if unknown := set(options.parts) - set(known):
        parser.error(f"unknown parts {sorted(unknown)}; choose from {', '.join(known)}")

    file = results_folder(options) / f"speed-{options.device.type}.json"
    results = json.loads(file.read_text()) if file.exists() else {}
    hardware = timing.hardware(options.device)
    if results.setdefault("hardware", hardware) != hardware:
        parser.error(f"{file} is from {results['hardware']}; remove it, or pass --out")
    default = [name for name in known if options.device.type != "cpu" or name not in FOR_GPU]
    for name in options.parts or default:
        results[name] = known[name]()
        file.write_text(json.dumps(results) + "\n")
        print(name, json.dumps(results[name]), flush=True)


if __name__ == "__main__":
    main()
