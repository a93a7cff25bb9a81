"""The outputs that wait for a real step before they enter the memory.

Nothing tells an optimizer that a batch was discarded, or a step skipped for overflow. So outputs
share the fate of their gradients: when those are cleared without a step, the outputs go too.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from retroopt import _torch_internals as internals
from retroopt._replay import sharding


@dataclass(eq=False)
class _Batch:
    write: Any
    backpropagated: bool = False


class PendingWrites:
    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._batches: list[_Batch] = []
        self._witness: tuple[Tensor, object] | None = None
        """A parameter, and its gradient's stamp as the last backward pass left it."""
        self._held = False

    @property
    def device(self) -> torch.device:
        """Where the model trains."""
        weights: list[Tensor] = next(
            g["params"] for g in self._optimizer.param_groups if g["params"]
        )
        return weights[0].device

    def add(self, write: Any, term: Tensor) -> None:
        batch = _Batch(write)
        self._batches.append(batch)

        def hook(_: object) -> None:
            self._drop_cleared(may_sync=True)
            batch.backpropagated, self._witness, self._held = True, None, False
            internals.at_end_of_backward(self._pick_witness)

        if term.grad_fn is not None:
            term.grad_fn.register_prehook(hook)

    def hold(self) -> None:
        """The optimizer is about to step, and may clear the gradients once it has used them."""
        self._drop_cleared()
        self._held = True

    def abandon(self) -> None:
        self._batches = [batch for batch in self._batches if batch.backpropagated]

    def take(self) -> list[Any]:
        """The writes of this step."""
        if not self._held:
            self._drop_cleared()
        batches = [batch for batch in self._batches if batch.backpropagated] or self._batches
        self._batches, self._witness, self._held = [], None, False
        return [batch.write for batch in batches]

    def _drop_cleared(self, *, may_sync: bool = False) -> None:
        """Clipping changes the gradients before every step, so a device is not asked then."""
        if self._witness is None:
            return
        parameter, stamp = self._witness
        readable = may_sync or parameter.is_cpu or parameter.grad is None
        if not (readable and _was_cleared(parameter, stamp)):
            return
        # The witness alone may have had its gradient removed, or have none but zeros.
        if not sharding.has_gradient(self._optimizer):
            self._batches = [batch for batch in self._batches if not batch.backpropagated]

    def _pick_witness(self) -> None:
        weights = [p for group in self._optimizer.param_groups for p in group["params"]]
        witness = next((p for p in reversed(weights) if p.grad is not None), weights[-1])
        # FSDP accumulates out of sight and out of reach, and leaves the shards without gradients.
        if witness.grad is not None or not sharding.is_sharded(witness):
            self._witness = witness, _stamp(witness)


def _stamp(parameter: Tensor) -> object:
    """It changes when the gradient is written, and reads no value from a device."""
    if (gradient := parameter.grad) is None:
        return None
    values = gradient.is_cpu and bool(sharding.local(gradient).any())  # .data counts no version.
    return id(gradient), internals.version(gradient), values


def _was_cleared(parameter: Tensor, stamp: object) -> bool:
    if getattr(parameter, "summed_grad", None) is not None:  # Opacus accumulates there.
        return False
    gradient = parameter.grad
    return _stamp(parameter) != stamp and (gradient is None or not sharding.local(gradient).any())
