"""Notice two heads of a model that would share one table of a memory."""

import weakref
from typing import Any

import torch
from torch import Tensor

from retroopt._sources.source import Request
from retroopt._terms import provenance

_REMEDY = "Give each head a table of its own: opt.loss(..., head=0), opt.loss(..., head=1)."


class Heads:
    def __init__(self) -> None:
        self._layers: dict[int, tuple[weakref.ref[Tensor], object]] = {}
        self._latest: dict[int, tuple[weakref.ref[Tensor], Tensor | None, Tensor | None]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Heads, ()

    def end_step(self) -> None:
        self._latest = {}

    def check(self, request: Request, for_mixup: str) -> None:
        output, index, target = request.output, request.index, request.task.target
        if (found := provenance.last_layer(output)) is not None:
            weight, part = self._layers.get(request.head, (lambda: None, None))
            if weight() is None:
                self._layers[request.head] = weakref.ref(found[0]), found[1]
            elif weight() is not found[0] or part != found[1]:
                raise ValueError(
                    "output comes from another layer than before, and the memory would mix the "
                    f"two. {_REMEDY}"
                )
        if request.head in self._latest:
            earlier, samples, labels = self._latest[request.head]
            again = earlier() is output or (samples is index is not None) or _same(samples, index)
            if again and _differ(labels, target):
                raise ValueError(
                    "The same samples came with two targets in one step. If that is mixup: "
                    f"{for_mixup} If these are two heads: {_REMEDY}"
                )
        self._latest[request.head] = weakref.ref(output), index, target


def _same(first: Tensor | None, second: Tensor | None) -> bool:
    """As far as can be told without waiting for a device."""
    if first is None or second is None:
        return False
    return first.is_cpu and second.is_cpu and torch.equal(first, second)


def _differ(first: Tensor | None, second: Tensor | None) -> bool:
    if first is second or first is None or second is None or first.is_meta:
        return False
    return not torch.equal(first, second)
