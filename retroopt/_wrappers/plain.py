"""Plain training behind a wrapper's interface, so that one loop serves every arm."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from retroopt._replay.replay import ForwardClosure
from retroopt._sources.source import Source
from retroopt._terms.task import Task
from retroopt._terms.term import Term, zero
from retroopt._wrappers.core import PastWrapper
from retroopt._wrappers.distill import RECIPE, DistillWrapper
from retroopt._wrappers.retro import RetroWrapper


class _Present(Source):
    def take(self) -> None:
        """There is no past to renew."""

    def lend(self) -> AbstractContextManager[None]:
        return nullcontext()


class Plain(PastWrapper):
    """A wrapper with no term and no past. It keeps the others' options, and acts on none."""

    weight = property(lambda self: 0.0, lambda self, value: None)

    def __init__(
        self,
        optimizer: Optimizer,
        model: nn.Module,
        term: Term | None = None,
        source: Source | None = None,
        /,
        **options: Any,
    ) -> None:
        term = term or Term(weight=0.0, activation=None)
        super().__init__(optimizer, model, term, source or _Present())
        for preset in (DistillWrapper, RetroWrapper):
            vars(self).update(preset.__init__.__kwdefaults__ or {})
        vars(self).update(RECIPE, **options)

    def loss(self, output: Tensor, target: Tensor | None, *_: Any, **options: Any) -> Tensor:
        if torch.is_grad_enabled():
            self._clock.asked_for = self.steps + 1
        activation = options.get("activation") or self.activation or "softmax"
        return zero(output, Task(activation, options.get("reduction", "mean"), None, None))

    def past(self, closure: ForwardClosure) -> Any:
        """The present, run as a past would be."""
        twin = torch.optim.SGD(self._model.parameters())
        return RetroWrapper(twin, self._model, past_mode=vars(self)["past_mode"]).past(closure)

    def _owner_of(self, name: str) -> object:
        return None if name in vars(self) else super()._owner_of(name)
