"""See to it that a weight average is evaluated on its average, and that no other arm is."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from retroopt._compare.run import UsageError
from retroopt._wrappers.core import PastWrapper
from retroopt._wrappers.distill import DistillWrapper
from retroopt._wrappers.rivals import WeightAverage


class AverageWatch:
    """Follows the evaluations of one run. It has nothing to check unless the arm averages."""

    def __init__(self) -> None:
        self._averages = False
        self._inside = False
        self._entered_since_report = False
        self._entered_since_step = False
        self._evaluated_outside = False

    def attach(self, wrapper: Any, model: nn.Module, stack: ExitStack) -> None:
        average = wrapper
        while isinstance(average, PastWrapper) and not isinstance(average, WeightAverage):
            average = average.base
        if isinstance(average, WeightAverage):
            self._averages = True
            vars(wrapper)["past_weights"] = _Watched(self, average)
            stack.enter_context(model.register_forward_pre_hook(self._on_forward))
            stack.enter_context(average.register_step_post_hook(self._on_step))
        elif isinstance(wrapper, DistillWrapper) and not (wrapper.weight or wrapper.memory):
            return  # It is an average too, but programs may also use it as a second plain arm.
        elif isinstance(wrapper, PastWrapper) or not hasattr(wrapper, "past_weights"):
            getattr(wrapper, "__dict__", {})["past_weights"] = nullcontext

    def check_report(self) -> None:
        evaluated = self._inside or self._entered_since_report
        if self._averages and (self._evaluated_outside or not evaluated):
            raise UsageError(
                "The weight average was evaluated on its live weights, which are plain training's. "
                "Put each evaluation inside `with opt.past_weights():`. The line does nothing in "
                "the other arms."
            )
        self._entered_since_report = False

    @contextmanager
    def inside(self) -> Iterator[None]:
        was_inside = self._inside
        self._inside = self._entered_since_report = self._entered_since_step = True
        try:
            yield
        finally:
            self._inside = was_inside

    def _on_forward(self, model: nn.Module, _: object) -> None:
        """A pass that a step follows was part of training after all."""
        may_evaluate = self._entered_since_step or not (model.training and torch.is_grad_enabled())
        if may_evaluate and not self._inside:
            self._evaluated_outside = True

    def _on_step(self, *_: object) -> None:
        self._evaluated_outside = self._entered_since_step = False


class _Watched:
    """``past_weights``, as an object that can be pickled with its wrapper."""

    def __init__(self, watch: AverageWatch, average: WeightAverage) -> None:
        self._watch, self._average = watch, average

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._watch.inside(), WeightAverage.past_weights(self._average):
            yield
