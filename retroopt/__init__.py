"""Train PyTorch models by looking back at their own past, and measure whether it helps."""

from retroopt._data import WithIndex
from retroopt._terms.distillation import distillation_loss
from retroopt._terms.retrospective import retrospective_loss
from retroopt._version import __version__
from retroopt._wrappers.distill import DistillWrapper
from retroopt._wrappers.retro import RetroWrapper, ShortPeriodWarning

__all__ = [
    "DistillWrapper",
    "RetroWrapper",
    "ShortPeriodWarning",
    "WithIndex",
    "__version__",
    "distillation_loss",
    "retrospective_loss",
]
