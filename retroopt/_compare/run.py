"""One training run: what to do, what came of it, and doing it."""

import hashlib
import math
import random
import re
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import nn
from torch.nn.parameter import is_lazy

from retroopt._compare.arms import Wrap
from retroopt._replay import randomness

Train = Callable[..., Any]
Metrics = dict[str, float | None]
"""A value that was not finite is None."""

# Runs seed the global generators, so those that share a process must take turns.
_ONE_AT_A_TIME = threading.RLock()


class UsageError(ValueError):
    """The training function does not keep its side of the contract. No run could succeed."""


@dataclass(frozen=True)
class Job:
    wrap: Wrap
    seed: int
    arguments: dict[str, Any]
    threads: int


@dataclass(frozen=True)
class Run:
    """One arm, trained once.

    Attributes:
        grid: The values of ``grid`` that it got.
        tuned: The values of ``tune`` that it got.
        history: Every report of metrics, in order.
        times: Seconds from the start to each report.
        start: A digest of the initial weights.
        error: The traceback, if it crashed.
    """

    arm: str
    seed: int
    grid: dict[str, Any]
    tuned: dict[str, Any]
    status: Literal["finished", "diverged", "crashed"]
    history: list[Metrics]
    times: list[float]
    seconds: float
    start: str | None = None
    error: str | None = None

    def final(self, metric: str) -> float | None:
        """The last reported value, or None if the run failed."""
        curve = self.curve(metric)
        return curve[-1][1] if curve and self.status == "finished" else None

    @property
    def cause(self) -> str:
        """Of a failure, in one line."""
        if self.error is None:
            return self.status
        places = re.findall(r'File "(?:.*[/\\])?(.*)", line (\d+)', self.error)
        return self.error.splitlines()[-1] + "".join(f" ({f}:{n})" for f, n in places[-1:])

    def curve(self, metric: str) -> list[tuple[float, float | None]]:
        """(seconds, value) at each report of this metric."""
        reports = zip(self.times, self.history, strict=True)
        return [(seconds, metrics[metric]) for seconds, metrics in reports if metric in metrics]


def execute(train: Train, job: Job) -> dict[str, Any]:
    """Train once, and return the fields of a :class:`Run` that depend on the outcome."""
    models: list[nn.Module] = []
    outcome: dict[str, Any] = {"history": [], "times": []}

    def wrap(optimizer: torch.optim.Optimizer, model: nn.Module, **options: Any) -> Any:
        if clash := sorted(options.keys() & getattr(job.wrap, "keywords", {}).keys()):
            raise UsageError(
                f"train passes {clash} to wrap, which would override an arm's own value. Set it in "
                "arms= instead, with functools.partial."
            )
        wrapper = job.wrap(optimizer, model, **options)
        outcome.setdefault("start", _digest(model))
        models.append(model)
        return wrapper

    torch.optim.SGD([torch.empty(0)])  # The first optimizer's imports are no arm's time.
    with _ONE_AT_A_TIME, _seeded(job.seed, job.threads):
        began = time.perf_counter()
        try:
            result = train(job.seed, wrap, **job.arguments)
            for report in result if isinstance(result, Iterator | list) else [result]:
                outcome["history"].append(_metrics(report))
                outcome["times"].append(time.perf_counter() - began)
        except UsageError:
            raise
        except Exception:
            outcome |= {"status": "crashed", "error": traceback.format_exc()}
        outcome["seconds"] = time.perf_counter() - began
    if "error" in outcome:
        return outcome
    if not models:
        raise UsageError(
            "train never called wrap, so all arms would be the same. Write "
            "`opt = wrap(optimizer, model)` and train with opt."
        )
    # A model full of NaN still predicts a class, and so has a finite error rate.
    weights = (p for model in models for p in model.parameters() if not is_lazy(p))
    healthy = all(weight.isfinite().all() for weight in weights)
    return outcome | {"status": "finished" if healthy else "diverged"}


@contextmanager
def _seeded(seed: int, threads: int) -> Iterator[None]:
    states = randomness.save([randomness.TORCH_CPU, randomness.PYTHON, randomness.NUMPY])
    own_threads = torch.get_num_threads()
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)
    torch.set_num_threads(threads)  # Sums are rounded differently with other thread counts.
    try:
        yield
    finally:
        torch.set_num_threads(own_threads)
        randomness.rewind(states)


def _metrics(report: Any) -> Metrics:
    named = report if isinstance(report, Mapping) else {"score": report}
    try:
        values = {str(k): float(v.item() if torch.is_tensor(v) else v) for k, v in named.items()}
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(
            f"train must return or yield a number or a dict of numbers, got {report!r:.200}."
        ) from None
    return {name: value if math.isfinite(value) else None for name, value in values.items()}


def _digest(model: nn.Module) -> str:
    """Of a few values from each parameter: enough to tell two initialisations apart."""
    samples = [p.detach().flatten()[:8].tolist() for p in model.parameters() if not is_lazy(p)]
    return hashlib.sha256(repr(samples).encode()).hexdigest()[:12]
