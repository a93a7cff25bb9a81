"""What the wrappers must beat, behind the same interface. They ignore the wrappers' options."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from retroopt._sources.snapshot import Snapshot
from retroopt._terms.label_smoothing import Smoothing
from retroopt._wrappers.core import PastWrapper
from retroopt._wrappers.plain import Plain


class LabelSmoothing(Plain):
    """Label smoothing (Szegedy et al., 2016) as a wrapper, to compare the others with.

    Its term turns your cross-entropy into the one with smoothed labels, so the task loss must be a
    cross-entropy that you have not scaled.

    Args:
        smoothing: The share of each label that is spread evenly over the classes.

    Example:
        >>> import torch.nn.functional as F
        >>> model = torch.nn.Linear(4, 3)
        >>> opt = LabelSmoothing(torch.optim.SGD(model.parameters()), model)
        >>> out, y = model(torch.randn(8, 4)), torch.randint(3, (8,))
        >>> smoothed = F.cross_entropy(out, y, label_smoothing=0.1)
        >>> torch.allclose(F.cross_entropy(out, y) + opt.loss(out, y), smoothed)
        True
    """

    weight = property(lambda self: 1.0, lambda self, value: None)

    def __init__(
        self, optimizer: Optimizer, model: nn.Module, *, smoothing: float = 0.1, **options: Any
    ) -> None:
        term = Smoothing(weight=1.0, activation=options.get("activation"), smoothing=smoothing)
        super().__init__(optimizer, model, term, **options)

    def loss(self, *arguments: Any, **options: Any) -> torch.Tensor:
        return PastWrapper.loss(self, *arguments, **options)


class WeightAverage(Plain):
    """Plain training that keeps a moving average of the weights, to evaluate on.

    Evaluate inside ``with opt.past_weights():``. A comparison refuses this arm without that.

    Args:
        decay: How much of the average survives a step. By default it grows to 0.999, so that the
            average lags by a tenth of the steps so far.
    """

    def __init__(
        self, optimizer: Optimizer, model: nn.Module, *, decay: float | None = None, **options: Any
    ) -> None:
        average = Snapshot(period=1, decay=decay, past_mode="eval")
        super().__init__(optimizer, model, None, average, decay=decay, **options)
