"""The ways of training in the contest. Each is a ``wrap`` for ``retroopt.compare``."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from retroopt import DistillWrapper
from retroopt._terms.class_distillation import ClassDistillation
from retroopt._wrappers.distill import CLASS_RECIPE


class Setting(NamedTuple):
    """What a method may know of the run. ``strength`` is its one hyperparameter."""

    activation: Literal["softmax", "identity"]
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
        return F.cross_entropy(output, y, label_smoothing=smoothing)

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

    def span(self) -> float:
        return self.setting.strength

    def prepare(self) -> None:
        decay = 1 - 1 / max(1, self.span() * self.setting.steps)
        self.average = AveragedModel(
            self.model, multi_avg_fn=get_ema_multi_avg_fn(decay), use_buffers=True
        )

    def step(self, x: Tensor, y: Tensor, index: Tensor) -> None:
        super().step(x, y, index)
        self.average.update_parameters(self.model)

    def trained(self) -> nn.Module:
        return self.average


class SmoothedAverage(LabelSmoothing, WeightAverage):
    """``strength`` is the smoothing. The average spans its usual share of the run."""

    def span(self) -> float:
        return 0.07


class OnlineSmoothing(Plain):
    """Zhang et al. (2021): a share ``strength`` of each label is last epoch's mean of its class.

    The mean is of the probabilities of the samples that were classified rightly.
    """

    def prepare(self) -> None:
        self.table: Tensor | None = None
        self.sums: Any = 0
        self.seen = 0

    def loss(self, x: Tensor, y: Tensor, index: Tensor) -> Tensor:
        output = self.model(x)
        shares, classes = _shares(y, output), output.shape[1]
        if self.table is None:
            self.table = output.new_full((classes, classes), 1 / classes)
        loss = F.cross_entropy(output, shares.lerp(shares @ self.table, self.setting.strength))
        right = output.argmax(1) == shares.argmax(1)
        self.sums += (shares * right[:, None]).T @ output.detach().softmax(1)
        self.seen += len(x)
        if self.seen + len(x) > self.setting.samples:
            totals = self.sums.sum(1, keepdim=True)
            self.table = (self.sums / totals).where(totals > 0, 1 / classes)
            self.sums, self.seen = 0, 0
        return loss


class BatchMeans(Plain):
    """The class memory's term with no past: the teacher is the mean of the class in this batch."""

    def prepare(self) -> None:
        self.samples: Any = 0
        self.term = ClassDistillation(agreement=0.0, activation="softmax", **CLASS_RECIPE)

    def loss(self, x: Tensor, y: Tensor, index: Tensor) -> Tensor:
        output = self.model(x)
        now, shares = output.detach(), _shares(y, output)
        labels = shares.argmax(1)
        self.samples += shares.sum(0)
        present = shares[:, shares.sum(0) > 0]
        mean_of_class = (present / present.sum(0)).T
        accuracy = mean_of_class @ (now.argmax(1) == labels).to(now)
        fit = accuracy[present.argmax(1)].minimum(_tenth_percentile(accuracy))
        few = _tenth_percentile(self.samples[self.samples > 0])
        rarity = (few / self.samples[labels]).clamp(max=1)
        teacher = present @ mean_of_class @ now
        term = self.term.evaluate(output, teacher, self.term.read(output, y), fit.square() * rarity)
        return self.task_loss(output, y) + term


def _tenth_percentile(values: Tensor) -> Tensor:
    return values.sort().values[(len(values) - 1) // 10]


def _shares(labels: Tensor, output: Tensor) -> Tensor:
    return labels if labels.is_floating_point() else F.one_hot(labels, output.shape[1]).to(output)


class EarlyLearning(Plain):
    """Liu et al. (2020): add ``strength * log(1 - <p, t>)``, ``t`` a moving average of ``p``."""

    targets: Tensor | None = None

    def loss(self, x: Tensor, y: Tensor, index: Tensor) -> Tensor:
        output = self.model(x)
        now = output.softmax(1).clamp(1e-4, 1 - 1e-4)
        if self.targets is None:
            self.targets = now.new_zeros(self.setting.samples, now.shape[1])
        self.targets[index] = past = self.targets[index].lerp(F.normalize(now.detach(), p=1), 0.3)
        agreement: Tensor = (now * past).sum(1)
        return self.task_loss(output, y) + self.setting.strength * (-agreement).log1p().mean()


@dataclass(frozen=True)
class Distilled:
    """``DistillWrapper``, as a method."""

    memory: Literal["classes", "samples"] | None
    agreement: float = 0.0

    def __call__(
        self, optimizer: torch.optim.Optimizer, model: nn.Module, setting: Setting
    ) -> Plain:
        memory = setting.samples if self.memory == "samples" else self.memory
        wrapper = DistillWrapper(
            optimizer, model, activation=setting.activation, memory=memory, agreement=self.agreement
        )
        return _WithTerm(wrapper, model, setting)


class _WithTerm(Plain):
    optimizer: Any

    def loss(self, x: Tensor, y: Tensor, index: Tensor) -> Tensor:
        output = self.model(x)
        term: Tensor = self.optimizer.loss(output, y, lambda net: net(x), index=index)
        return self.task_loss(output, y) + term
