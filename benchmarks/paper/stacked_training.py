"""Train all seeds of an arm at once, so that they share each call into torch.

The term, the task loss and the optimizer treat each position and each weight on its own. So each
member gets the run that its seed would give alone, up to rounding.
"""

import gc
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.models.stack import Stack
from benchmarks.paper.workload import Outcome, at_best_validation, report_count
from retroopt import DEFAULT_ARMS, RetroWrapper, Wrap
from retroopt._compare.execution import settings_of
from retroopt._studies.data import Split, Splits
from retroopt._studies.training import Recipe, batches, percent_wrong, report_steps

_STEPS_IN_A_TRANSFER = 1000


def train(
    recipe: Recipe, data: Splits, steps: int, seeds: Sequence[int], wrap: Wrap, **changes: Any
) -> list[Outcome]:
    """One outcome for each seed, with an equal share of the time."""
    recipe, began = recipe.changed(steps=steps, **changes), time.perf_counter()
    members = [_member(recipe, seed) for seed in seeds]
    model = Stack(members, for_gpu=recipe.device != "cpu").to(recipe.device)
    opt = wrap(recipe.build_optimizer(model), model)
    by_position = isinstance(opt, RetroWrapper) and opt.memory is None
    if recipe.augment or not (by_position or wrap is DEFAULT_ARMS["plain"]):
        raise ValueError("This arm or recipe would join the seeds. Run it without --stack.")
    schedule, report_at = recipe.build_schedule(opt), report_steps(steps, report_count(steps))
    live, reports, times = None, [], []

    for step, (x, y) in enumerate(_batches(data.train, recipe, seeds), 1):
        live = live or _graphed(model, x)
        output = live(x)
        loss = F.cross_entropy(output, y, reduction="none", label_smoothing=recipe.label_smoothing)
        term = opt.loss(output, y, lambda net: net(x), reduction="none", ignore_index=-100)
        opt.zero_grad()
        (loss + term).mean(1).sum().backward()
        opt.step()
        schedule.step()
        if step in report_at:
            reports.append(_errors(model, data, len(seeds), recipe.device))
            times.append((time.perf_counter() - began) / len(seeds))

    sums = torch.stack([p.reshape(len(seeds), -1).sum(1) for p in model.parameters()])
    shared = {"times": times, "seconds": times[-1], "settings": settings_of(opt)}
    return [
        shared
        | {"status": "finished" if finite else "diverged"}
        | {"history": list(at_best_validation(own, "error", "min"))}
        for finite, own in zip(sums.isfinite().all(0), zip(*reports, strict=True), strict=True)
    ]


def _member(recipe: Recipe, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    return recipe.model()


def _batches(split: Split, recipe: Recipe, seeds: Sequence[int]) -> Iterator[tuple[Tensor, Tensor]]:
    """Each member's own. The indices move in bulk, since every transfer waits for the device."""
    split = Split(*(tensor.to(recipe.device) for tensor in split))
    orders = [islice(batches(len(split.labels), recipe.batch_size, s), recipe.steps) for s in seeds]
    for _ in range(0, recipe.steps, _STEPS_IN_A_TRANSFER):
        indices = [torch.stack(list(islice(order, _STEPS_IN_A_TRANSFER))) for order in orders]
        for index in torch.stack(indices, 2).to(recipe.device):
            x, y = split.batch(index, recipe.device)
            yield x.flatten(1, 2), y.T


def _graphed(model: Stack, x: Tensor) -> Callable[[Tensor], Tensor]:
    """Replayed as a CUDA graph, in a shell, so that the past pass finds the model as it was."""
    if not x.is_cuda:
        return model
    gc.collect()  # On torch 2.11, collecting an earlier graph during a capture would break it.
    start = [buffer.clone() for buffer in model.buffers()]
    graphed: Any = torch.cuda.make_graphed_callables(nn.Sequential(model), (x.clone(),))
    for buffer, value in zip(model.buffers(), start, strict=True):
        buffer.copy_(value)  # The trial passes have moved BatchNorm's statistics.
    return graphed  # type: ignore[no-any-return]


@torch.no_grad()
def _errors(model: Stack, data: Splits, members: int, device: str) -> list[dict[str, float]]:
    def errors(split: Split) -> list[float]:
        parts = (split.batch(slice(i, i + 250), device) for i in range(0, len(split.labels), 250))
        guesses = torch.cat([model(x.repeat(1, members, 1, 1)).argmax(1) for x, _ in parts], 1)
        return [percent_wrong(own, split) for own in guesses.cpu()]

    model.eval()
    pairs = zip(errors(data.validation), errors(data.test), strict=True)
    model.train()
    return [{"validation_error": first, "test_error": second} for first, second in pairs]
