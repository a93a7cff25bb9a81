"""What the audit adds to a training step, and the memory that ten million samples take."""

import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, islice
from statistics import median
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.speed import timing
from retroopt import LabelAudit

_SHAPES = [(32, 10), (128, 10), (128, 100)]
"""Batch sizes and classes."""
_STEP_SECONDS, _SAMPLES = 0.005, 50_000
_BLOCK = 64  # The audit does most of its work once in this many steps, at the most.
_CPU = torch.device("cpu")


def measure(*, quick: bool) -> dict[str, Any]:
    # A new process, so that its peak is the audit's.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        memory = process.submit(_memory, 20_000 if quick else 10_000_000).result()
    steps = [_overhead(*_SHAPES[0], 0)] if quick else [_overhead(*s, 20) for s in _SHAPES]
    return {"hardware": timing.hardware(_CPU), "steps": steps, "memory": memory}


def _overhead(batch: int, classes: int, budget: float) -> dict[str, Any]:
    """Blocks of steps with and without the audit, in turn, on a network sized to the target."""
    torch.manual_seed(0)
    width = 32
    while budget and _seconds_a_step(batch, classes, width) < _STEP_SECONDS:
        width += 32
    train, audit = _trainer(batch, classes, width), LabelAudit(_SAMPLES)
    inside: list[float] = []

    def timed_update(*arguments: Any) -> None:
        began = time.perf_counter()
        audit.update(*arguments)
        inside.append(time.perf_counter() - began)

    arms = {"plain": lambda: train(_BLOCK, None), "audit": lambda: train(_BLOCK, timed_update)}
    times = timing.interleaved(arms, _CPU, budget)
    del inside[: 2 * _BLOCK]  # The warm-up.
    return {
        "batch": batch,
        "classes": classes,
        "step_seconds": median(times["plain"]) / _BLOCK,
        "update_seconds": sum(inside) / len(inside),
        "ratio": timing.paired_ratio(times["audit"], times["plain"]),
    }


def _seconds_a_step(batch: int, classes: int, width: int) -> float:
    train = _trainer(batch, classes, width)
    return min(timing.seconds(lambda: train(2, None), _CPU) for _ in range(3)) / 2


def _trainer(
    batch: int, classes: int, width: int
) -> Callable[[int, Callable[..., None] | None], None]:
    hidden = (layer for _ in range(3) for layer in (nn.Linear(width, width), nn.ReLU()))
    model = nn.Sequential(*hidden, nn.Linear(width, classes))
    optimizer = torch.optim.SGD(model.parameters(), 0.001, momentum=0.9)
    x, labels = torch.randn(batch, width), torch.randint(classes, (_SAMPLES,))
    order = cycle(torch.randperm(_SAMPLES).split(batch)[:-1])

    def train(steps: int, update: Callable[..., None] | None) -> None:
        for index in islice(order, steps):
            output, y = model(x), labels[index]
            if update:
                update(output, y, index)
            optimizer.zero_grad()
            F.cross_entropy(output, y).backward()
            optimizer.step()

    return train


def _memory(samples: int, classes: int = 20, batch: int = 10_000) -> dict[str, float]:
    """The rise in the process's peak, over two epochs and then over the result."""

    def peak() -> int:
        unit = 1 if sys.platform == "darwin" else 1024
        return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    torch.set_num_threads(1)
    true = torch.arange(batch) % classes
    output = torch.randn(batch, classes) + 8 * F.one_hot(true)

    def recorded(size: int) -> LabelAudit:
        audit = LabelAudit(size)
        for start in [*range(0, size, batch)] * 2:
            wrong = torch.rand(batch, generator=torch.Generator().manual_seed(start)) < 0.1
            audit.update(output, true.roll(start // batch).where(wrong, true), rows + start)
        return audit

    rows = torch.arange(batch)
    str(recorded(batch).compute())  # Imports are not the audit's memory.
    before = peak()
    audit = recorded(samples)
    training, began = peak() - before, time.perf_counter()
    str(audit.compute())
    return {
        "samples": samples,
        "classes": classes,
        "training_bytes": training,
        "result_bytes": peak() - before,
        "result_seconds": time.perf_counter() - began,
    }
