"""The ways of training that a comparison sets against each other."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import MappingProxyType
from typing import Any

from retroopt import _checks
from retroopt._wrappers.distill import DistillWrapper
from retroopt._wrappers.plain import Plain
from retroopt._wrappers.retro import RetroWrapper
from retroopt._wrappers.rivals import LabelSmoothing, WeightAverage

Wrap = Callable[..., Any]
Grid = Mapping[str, Sequence[Any]]


@dataclass(frozen=True)
class Arm:
    """An arm that differs from the others in more than its wrapper.

    Attributes:
        wrap: Called as ``wrap(optimizer, model)``. By default, plain training.
        arguments: Extra keyword arguments for the training function, such as a dropout rate.
        tune: Replaces the comparison's ``tune`` for this arm. It must have as many points.
    """

    wrap: Wrap = Plain
    arguments: Mapping[str, Any] = field(default_factory=dict)
    tune: Grid | None = None


DEFAULT_ARMS: Mapping[str, Wrap] = MappingProxyType(
    {
        "plain": Plain,
        "retrospective": RetroWrapper,
        # The default term's first half, 0.1 * (2 + 1) * d(g, y), with no past.
        "control": partial(RetroWrapper, kappa=0.0, weight=0.3),
        "distillation": DistillWrapper,
    }
)
"""Plain training, both wrappers at their defaults, and the control, which has no past."""

RIVAL_ARMS: Mapping[str, Wrap] = MappingProxyType(
    {"label smoothing": LabelSmoothing, "weight average": WeightAverage}
)
"""The cheap tricks that a wrapper should beat: label smoothing and a weight average."""


def memory_arms(samples: int) -> dict[str, Wrap]:
    """An arm for each memory, given ``len(dataset)``. The sample memory needs ``index=``."""
    samples = _checks.count("samples", samples, minimum=1)
    return {
        "sample memory": partial(DistillWrapper, memory=samples),
        "class memory": partial(DistillWrapper, memory="classes"),
    }
