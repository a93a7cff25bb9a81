"""Train once."""

import math
import re
import threading
import time
import traceback
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from retroopt._compare import digests, seeding
from retroopt._compare.averaging import AverageWatch
from retroopt._compare.labels import call_label, is_plain, shown
from retroopt._compare.run import Job, Metrics, Outcome, Train, UsageError
from retroopt._signatures import signature

# Runs seed the global generators, so those that share a process must take turns.
ONE_AT_A_TIME = threading.RLock()

# torch reports most of these as a plain RuntimeError.
_OF_THE_MACHINE = re.compile(
    r"out of memory|can.?t allocate memory|cannot allocate memory|not enough memory|bad_alloc"
    r"|alloc_failed|shared memory|no space left|too many open files|uncorrectable ECC"
    r"|DataLoader worker .* (killed|exited unexpectedly)",
    re.IGNORECASE,
)


def execute(train: Train, job: Job) -> Outcome:
    models: list[nn.Module] = []
    outcome: Outcome = {"history": [], "times": [], "batches": {}}
    stack, watch = ExitStack(), AverageWatch()

    def wrap(optimizer: torch.optim.Optimizer, model: nn.Module, **options: Any) -> Any:
        if clash := sorted(options.keys() & getattr(job.wrap, "keywords", {}).keys()):
            raise UsageError(
                f"train passes {clash} to wrap, which would override an arm's own value. Set it in "
                "arms= instead, with functools.partial."
            )
        # An arm that draws numbers as it is built must not move the batches that follow.
        with seeding.global_generators_restored():
            wrapper = job.wrap(optimizer, model, **options)
        if not models:
            outcome.update(start=digests.weights_digest(model), settings=settings_of(wrapper))
            batches, name = outcome["batches"], call_label(train)
            stack.enter_context(digests.batches_recorded(optimizer, model, batches, name))
        watch.attach(wrapper, model, stack)
        models.append(model)
        return wrapper

    torch.optim.SGD([torch.empty(0)])  # The first optimizer's imports are no arm's time.
    with ONE_AT_A_TIME, seeding.seeded(job.seed, train, job.wrap, job.arguments), stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(job.threads)  # Sums are rounded differently with other counts.
        stack.enter_context(warnings.catch_warnings())
        # The global hook is the one that records the batches.
        warnings.filterwarnings("ignore", "Using `torch.compile.* when there are global hooks")
        began = time.perf_counter()
        try:
            result = train(job.seed, wrap, **job.arguments)
            for report in result if isinstance(result, Iterator | list) else [result]:
                outcome["history"].append(_metrics(report))
                outcome["times"].append(time.perf_counter() - began)
                if isinstance(result, Iterator) and job.metric in outcome["history"][-1]:
                    watch.check_report()
            if not isinstance(result, Iterator):  # Its reports all came at once.
                watch.check_report()
        except UsageError:
            raise
        except Exception as error:
            status = "interrupted" if _is_of_the_machine(error) else "crashed"
            outcome |= {"status": status, "error": traceback.format_exc()}
        outcome |= {"seconds": time.perf_counter() - began, "torch_seed": torch.initial_seed()}
    if "error" in outcome:
        return outcome
    if not models:
        raise UsageError(
            "train never called wrap, so all arms would be the same. Write "
            "`opt = wrap(optimizer, model)` and train with opt."
        )
    # A model full of NaN still predicts a class, and so has a finite error rate.
    weights = (p for model in models for p in model.parameters() if not is_lazy(p))
    status = "finished" if all(weight.isfinite().all() for weight in weights) else "diverged"
    return outcome | {"status": status, "end": digests.weights_digest(models[0])}


def _is_of_the_machine(error: BaseException) -> bool:
    return (
        isinstance(error, MemoryError | OSError | torch.OutOfMemoryError)
        or _OF_THE_MACHINE.search(str(error)) is not None
        or (error.__cause__ is not None and _is_of_the_machine(error.__cause__))
    )


def settings_of(wrapper: object) -> dict[str, Any]:
    """The options of its class that it keeps as attributes, defaults included."""
    names = signature(type(wrapper).__init__).parameters
    values = {name: getattr(wrapper, name, None) for name in names}
    options = {name: shown(v) for name, v in values.items() if v is not None and is_plain(v)}
    return {"wrapper": type(wrapper).__name__} | options


def _metrics(report: Any) -> Metrics:
    named = report if isinstance(report, Mapping) else {"score": report}
    try:
        values = {str(k): float(v.item() if torch.is_tensor(v) else v) for k, v in named.items()}
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(
            f"train must return or yield a number or a dict of numbers, got {report!r:.200}."
        ) from None
    return {name: value if math.isfinite(value) else None for name, value in values.items()}
