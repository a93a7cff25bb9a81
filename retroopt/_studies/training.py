"""The one training loop of the built-in studies."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import lr_scheduler

from retroopt._compare.arms import Wrap
from retroopt._studies.angles import AngleLog
from retroopt._studies.data import Split, Splits
from retroopt._wrappers.rivals import WeightAverage

NESTEROV = "nesterov"
PRESETS: dict[str, dict[str, Any]] = {
    "sgd": {"momentum": 0.0},
    "momentum": {"momentum": 0.5},
    "adam": {"optimizer": "adam", "lr": 1e-3},
}


@dataclass(frozen=True)
class Recipe:
    """How to train a classifier. The defaults are the paper's for Fashion-MNIST.

    Attributes:
        momentum: A number, or ``"nesterov"`` for Nesterov's method at 0.9.
        matched: Scale ``lr`` so that ``lr / (1 - momentum)`` is what it would be at momentum 0.5.
        drops: Fractions of training at which the learning rate falls to a tenth.
        cosine: Let the learning rate fall to zero along a cosine instead.
        nll: Also report the negative log-likelihood of the test data.
        reports: How often in all to measure the errors.
        angles: Also report the angles between the gradients and the momentum buffer.
    """

    model: Callable[[], nn.Module]
    steps: int
    optimizer: str = "sgd"
    lr: float = 0.1
    momentum: float | str = 0.5
    matched: bool = False
    weight_decay: float = 0.0
    drops: tuple[float, ...] = ()
    cosine: bool = False
    batch_size: int = 32
    label_smoothing: float = 0.0
    augment: Callable[[Tensor], Tensor] | None = None
    reports: int = 10
    nll: bool = False
    angles: bool = False
    device: str = "cpu"

    def changed(self, preset: str | None = None, **changes: Any) -> Self:
        return replace(self, **(PRESETS[preset] if preset else {}) | changes)

    def build_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        if self.optimizer == "adam":
            return torch.optim.Adam(model.parameters(), self.lr, weight_decay=self.weight_decay)
        momentum = 0.9 if self.momentum == NESTEROV else float(self.momentum)
        return torch.optim.SGD(
            model.parameters(),
            lr=self.lr * (1 - momentum) / 0.5 if self.matched else self.lr,
            momentum=momentum,
            nesterov=self.momentum == NESTEROV,
            weight_decay=self.weight_decay,
        )

    def build_schedule(self, optimizer: torch.optim.Optimizer) -> lr_scheduler.LRScheduler:
        if self.cosine:
            return lr_scheduler.CosineAnnealingLR(optimizer, self.steps)
        milestones = [round(fraction * self.steps) for fraction in self.drops]
        return lr_scheduler.MultiStepLR(optimizer, milestones)


def train(
    data: Splits, recipe: Recipe, seed: int, wrap: Wrap, **changes: Any
) -> Iterator[dict[str, float]]:
    """A training function for ``compare``, once ``data`` and ``recipe`` are given."""
    recipe = recipe.changed(**changes)
    return fit(recipe.model().to(recipe.device), data, recipe, seed, wrap)


def fit(
    model: nn.Module, data: Splits, recipe: Recipe, seed: int, wrap: Wrap
) -> Iterator[dict[str, float]]:
    opt = wrap(recipe.build_optimizer(model), model)
    schedule = recipe.build_schedule(opt)
    criterion = partial(F.cross_entropy, label_smoothing=recipe.label_smoothing)
    report_at = report_steps(recipe.steps, recipe.reports)
    order, angles = batches(len(data.train.labels), recipe.batch_size, seed), AngleLog()

    for step in range(1, recipe.steps + 1):
        index = next(order)
        x, y = data.train.batch(index, recipe.device)
        if recipe.augment:
            x = recipe.augment(x)
        if recipe.angles and step % AngleLog.EVERY == 0:
            angles.measure(model, opt, x, y)
        opt.step(lambda net, x=x: net(x), target=y, criterion=criterion, index=index)
        schedule.step()
        if step in report_at:
            with opt.past_weights() if isinstance(opt, WeightAverage) else nullcontext():
                scores = _scores(model, data, nll=recipe.nll)
            yield scores | angles.report()


def _scores(model: nn.Module, data: Splits, *, nll: bool) -> dict[str, float]:
    scores, outputs = {"validation_error": error(model, data.validation)}, predict(model, data.test)
    scores["test_error"] = percent_wrong(outputs.argmax(1), data.test)
    if nll:
        scores["test_nll"] = F.cross_entropy(outputs, data.test.labels).item()
    return scores


def report_steps(steps: int, reports: int = 10) -> set[int]:
    """Evenly spaced, and ending with the last."""
    return {round(steps * (i + 1) / reports) for i in range(reports)}


def batches(samples: int, batch_size: int, seed: int) -> Iterator[Tensor]:
    """Full batches of indices without end, reshuffled for each epoch."""
    generator = torch.Generator().manual_seed(seed)
    while True:
        shuffled = torch.randperm(samples, generator=generator).split(batch_size)
        yield from shuffled[: max(1, samples // batch_size)]


@torch.no_grad()
def predict(model: nn.Module, split: Split) -> Tensor:
    """The outputs for a whole split, in eval mode."""
    model.eval()
    device, starts = next(model.parameters()).device, range(0, len(split.labels), 250)
    outputs = torch.cat([model(split.batch(slice(i, i + 250), device)[0]) for i in starts]).cpu()
    model.train()
    return outputs


def error(model: nn.Module, split: Split) -> float:
    return percent_wrong(predict(model, split).argmax(1), split)


def percent_wrong(predictions: Tensor, split: Split) -> float:
    return 100 * (predictions != split.labels).double().mean().item()
