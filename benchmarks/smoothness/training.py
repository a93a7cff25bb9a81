"""Train one network with one of the losses, and measure it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.data.images import shift_and_flip
from benchmarks.models.resnet import cifar_resnet
from benchmarks.paper.workload import placed
from benchmarks.smoothness.losses import CROSS_ENTROPY, LOSSES
from benchmarks.smoothness.scores import spread
from retroopt import EmbeddingClassifier, Wrap
from retroopt._studies.data import Split, Splits
from retroopt._studies.models import lenet
from retroopt._studies.training import batches, percent_wrong, predict

BATCH_SIZE = 100
RESNET_DEPTH = 8
SVC_SAMPLES = 10_000  # Its cost grows with the square of this.
TUNING_SEED = 100  # Not one of those that are reported.

Classify = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Experiment:
    data: Splits
    steps: int
    device: str
    corrupted: Mapping[str, Split]
    """By name, all severities joined. "clean" holds the images that they were made from."""
    bfloat16: bool = False
    """Of the forward passes in training. The losses and all measurements stay in float32."""

    def __call__(self, seed: int, wrap: Wrap, **settings: Any) -> dict[str, float]:
        model = self.trained(seed, wrap, **settings)
        _, validation, test = self.data
        classifiers = self._classifiers(model, argmax=settings["loss"] == CROSS_ENTROPY)
        main = "argmax" if "argmax" in classifiers else "10-nn"
        metrics = {"validation_error": _error(classifiers[main], model, validation)}
        metrics |= {f"{kind}/test": _error(c, model, test) for kind, c in classifiers.items()}
        metrics["spread"] = spread(Split(predict(model, test), test.labels))
        for name, split in self.corrupted.items():
            outputs = predict(model, split)
            for kind in ["argmax"] if "argmax" in classifiers else ["1-nn", "10-nn"]:
                metrics[f"{kind}/{name}"] = percent_wrong(classifiers[kind](outputs), split)
        return metrics | {"test_error": metrics[f"{main}/test"]}

    def trained(
        self, seed: int, wrap: Wrap, *, loss: str, lr: float, shape: float = 0.0, size: int = 64
    ) -> nn.Module:
        """``shape`` is the loss's own hyperparameter, and ``size`` that of the embedding."""
        train = self.data.train
        outputs = int(train.labels.max()) + 1 if loss == CROSS_ENTROPY else size
        colour = train.inputs.shape[1] == 3
        # The last layer is drawn last, so the arms of a seed share every other weight.
        model = cifar_resnet(RESNET_DEPTH) if colour else lenet(batch_norm=True)
        model[-1] = nn.Linear(model[-1].get_parameter("weight").shape[1], outputs)
        # LeNet has too few channels to gain from another layout.
        model = placed(model, self.device) if colour else model.to(self.device)
        opt = wrap(torch.optim.Adam(model.parameters()), model)
        plain = (train.batch(i, self.device) for i in batches(len(train.labels), BATCH_SIZE, seed))
        samples = ((shift_and_flip(x) if colour else x, y) for x, y in plain)
        forward: Callable[[Tensor], Tensor] = model
        if self.bfloat16:
            forward = torch.autocast(torch.device(self.device).type, torch.bfloat16)(model)
        descend(forward, opt, LOSSES[loss](shape), samples, lr, self.steps)
        return model

    def _classifiers(self, model: nn.Module, *, argmax: bool) -> dict[str, Classify]:
        if argmax:
            return {"argmax": partial(torch.argmax, dim=1)}
        points, labels = predict(model, self.data.train), self.data.train.labels
        counts: dict[str, int | None] = {"1-nn": None, "10-nn": None, "svc": SVC_SAMPLES}
        return {
            kind: EmbeddingClassifier(None, kind).fit(points[:count], labels[:count]).predict
            for kind, count in counts.items()
        }


def descend(
    forward: Callable[[Tensor], Tensor],
    opt: torch.optim.Optimizer,
    criterion: nn.Module,
    samples: Iterable[tuple[Tensor, Tensor]],
    lr: float,
    steps: int,
) -> None:
    """One cycle of the learning rate, with ``lr`` as its peak."""
    schedule = torch.optim.lr_scheduler.OneCycleLR(opt, lr, total_steps=steps)
    for x, y in islice(samples, steps):
        opt.zero_grad()
        criterion(forward(x).float(), y).backward()
        opt.step()
        schedule.step()


def unwrapped(optimizer: torch.optim.Optimizer, model: nn.Module) -> torch.optim.Optimizer:
    return optimizer


def _error(classify: Classify, model: nn.Module, split: Split) -> float:
    return percent_wrong(classify(predict(model, split)), split)
