"""The ways of training in the contest. Each is a ``wrap`` for ``retroopt.compare``."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from pytorch_optimizer import SAM, Lookahead
from pytorch_optimizer.optimizer.utils.model import disable_running_stats, enable_running_stats
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from benchmarks.contest.scores import as_classes
from retroopt._terms.task import Activation


class Setting(NamedTuple):
    """What a method may know of the run. ``strength`` is its one hyperparameter."""

    activation: Activation
    samples: int
    steps: int
    strength: float


class Plain:
    def __init__(self, optimizer: torch.optim.Optimizer, model: nn.Module, setting: Setting):
        self.optimizer, self.model, self.setting = optimizer, model, setting
        self.prepare()

    def prepare(self) -> None:
        """Set up what the method needs."""

    def loss(self, x: Tensor, y: Tensor, index: Tensor) -> Tensor:
        return self.task_loss(self.model(x), y)

    def task_loss(self, output: Tensor, y: Tensor, smoothing: float = 0.0) -> Tensor:
        if self.setting.activation == "identity":
            return F.mse_loss(output, y)
        logits, labels = as_classes(output, y, self.setting.activation)
        return F.cross_entropy(logits, labels, label_smoothing=smoothing)

    def step(self, x: Tensor, y: Tensor, index: Tensor) -> None:
        self.optimizer.zero_grad()
        self.loss(x, y, index).backward()
        self.optimizer.step()

    def trained(self) -> nn.Module:
        return self.model


class LabelSmoothing(Plain):
    def loss(self, x: Tensor, y: Tensor, index: Tensor) -> Tensor:
        return self.task_loss(self.model(x), y, self.setting.strength)


class WeightAverage(Plain):
    """``strength`` is the share of the run that the moving average spans."""

    def prepare(self) -> None:
        decay = 1 - 1 / max(1, self.setting.strength * self.setting.steps)
        self.average = AveragedModel(
            self.model, multi_avg_fn=get_ema_multi_avg_fn(decay), use_buffers=True
        )

    def step(self, x: Tensor, y: Tensor, index: Tensor) -> None:
        super().step(x, y, index)
        self.average.update_parameters(self.model)

    def trained(self) -> nn.Module:
        return self.average


class SlowWeights(Plain):
    """Lookahead (Zhang et al., 2019), every five steps."""

    def prepare(self) -> None:
        self.optimizer = Lookahead(self.optimizer, k=5, alpha=self.setting.strength)


class SharpnessAware(Plain):
    """SAM (Foret et al., 2021), with ``strength`` as its radius."""

    def prepare(self) -> None:
        # It wants a class to build, but the schedule drives the optimizer that exists.
        base, radius = self.optimizer, self.setting.strength
        self.sam: Any = SAM(base.param_groups, lambda _: base, radius)  # type: ignore[arg-type]

    def step(self, x: Tensor, y: Tensor, index: Tensor) -> None:
        def differentiate() -> None:
            self.sam.zero_grad()
            self.loss(x, y, index).backward()

        differentiate()
        disable_running_stats(self.model)
        self.sam.step(differentiate)
        enable_running_stats(self.model)


class EarlyLearning(Plain):
    """Liu et al. (2020): add ``strength * log(1 - <p, t>)``, ``t`` a moving average of ``p``."""

    targets: Tensor | None = None

    def loss(self, x: Tensor, y: Tensor, index: Tensor) -> Tensor:
        output = self.model(x)
        now = as_classes(output, y, self.setting.activation)[0].softmax(1).clamp(1e-4, 1 - 1e-4)
        if self.targets is None:
            self.targets = now.new_zeros(self.setting.samples, now.shape[1])
        self.targets[index] = past = self.targets[index].lerp(F.normalize(now.detach(), p=1), 0.3)
        agreement = (now * past).sum(1)
        return self.task_loss(output, y) + self.setting.strength * (-agreement).log1p().mean()


@dataclass(frozen=True)
class Wrapped:
    """One of this library's wrappers, as a method."""

    wrapper: Callable[..., Any]
    memory: bool

    def __call__(
        self, optimizer: torch.optim.Optimizer, model: nn.Module, setting: Setting
    ) -> Plain:
        memory = setting.samples if self.memory else None
        wrapper = self.wrapper(optimizer, model, activation=setting.activation, memory=memory)
        return _WithTerm(wrapper, model, setting)


class _WithTerm(Plain):
    optimizer: Any

    def loss(self, x: Tensor, y: Tensor, index: Tensor) -> Tensor:
        output = self.model(x)
        term: Tensor = self.optimizer.loss(output, y, lambda net: net(x), index=index)
        return self.task_loss(output, y) + term
