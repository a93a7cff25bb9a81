"""Costs outside a single step: a long run, the comparison tool, and the import."""

import compileall
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from statistics import median
from typing import Any

import psutil
import torch
import torch.nn.functional as F

import retroopt
from benchmarks.speed import arms, steps, timing, workloads
from retroopt import DEFAULT_ARMS, ShortPeriodWarning, Wrap, compare


def long_run(arm: str, device: torch.device, length: int) -> dict[str, float]:
    """The second tenth of a run beside the last. Plain steps between show the machine's drift."""
    warnings.simplefilter("ignore", ShortPeriodWarning)
    bench = steps.bench_for("mlp", device)
    (step, refresh), plain = arms.ARMS[arm](bench), arms.ARMS["plain"](bench).step
    ratios, sizes = [], []
    for _ in range(max(10, length // steps.PERIOD)):
        if refresh:
            refresh()
        ratios.append(timing.seconds(step, device, steps.PERIOD) / timing.seconds(plain, device, 5))
        sizes.append(psutil.Process().memory_info().rss)
    tenth = len(ratios) // 10
    return {
        "steps": length,
        "time_ratio": median(ratios[-tenth:]) / median(ratios[tenth : 2 * tenth]),
        "grown_bytes": sizes[-1] - sizes[tenth],
    }


def comparison_tool(length: int) -> dict[str, Any]:
    """The share of a serial comparison, saved to disk, that is not the training function."""
    inputs, labels = torch.randn(1500, 64), torch.randint(10, (1500,))

    def train(seed: int, wrap: Wrap) -> Iterator[dict[str, float]]:
        model = workloads.mlp()
        opt = wrap(torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5), model)
        for epoch in torch.randint(len(labels), (10, length // 10, 32)):
            for index in epoch:
                x = inputs[index]
                opt.step(lambda net: net(x), target=labels[index], criterion=F.cross_entropy)
            with torch.no_grad():
                yield {"test_error": (model(inputs).argmax(1) != labels).float().mean().item()}

    list(train(0, DEFAULT_ARMS["retrospective"]))  # First-use imports are the training's too.
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        result = compare(train, metric="test_error", goal="min", directory=folder, progress=False)
        str(result)
        total = time.perf_counter() - began
    training_seconds = sum(run.seconds for run in result.runs)
    return {"runs": len(result.runs), "training_seconds": training_seconds, "seconds": total}


def import_seconds(repeats: int) -> float:
    """On top of importing torch, and byte-compiled as pip leaves it."""
    compileall.compile_dir(retroopt.__path__[0], quiet=1)
    script = "import torch, time; t = time.time(); import retroopt; print(time.time() - t)"
    return median(
        float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(repeats)
    )
