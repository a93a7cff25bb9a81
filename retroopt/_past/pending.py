"""The outputs that wait for a real step before they enter the memory.

Nothing tells an optimizer that a step was skipped for overflow. So outputs share the fate of their
gradients: when those are cleared without a step, the outputs are dropped too.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from retroopt._past import sharding


@dataclass(eq=False, slots=True)
class _Batch:
    index: Tensor
    output: Tensor
    backpropagated: bool = False


class PendingWrites:
    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self._batches: list[_Batch] = []

    def add(self, index: Tensor, output: Tensor, term: Tensor | None) -> None:
        batch = _Batch(index, output)
        earlier = [other for other in self._batches if other.backpropagated]
        self._batches.append(batch)

        def on_backward(_: object) -> None:
            if earlier and not batch.backpropagated and self._gradients_are_cleared():
                self._batches = [other for other in self._batches if other not in earlier]
            batch.backpropagated = True

        if term is not None and term.grad_fn is not None:
            term.grad_fn.register_prehook(on_backward)

    def drop(self, *, only_backpropagated: bool) -> None:
        self._batches = [b for b in self._batches if only_backpropagated and not b.backpropagated]

    def take(self) -> tuple[Tensor, Tensor] | None:
        """The indices and outputs of this step."""
        batches = [batch for batch in self._batches if batch.backpropagated] or self._batches
        self._batches = []
        if len(batches) > 1:
            return torch.cat([b.index for b in batches]), torch.cat([b.output for b in batches])
        return (batches[0].index, batches[0].output) if batches else None

    def _gradients_are_cleared(self) -> bool:
        """Catches ``model.zero_grad()``, which the optimizer never hears of."""
        # FSDP accumulates out of sight, and leaves the shards' gradients at None meanwhile.
        return all(
            parameter.grad is None and not sharding.is_sharded(parameter)
            for group in self._optimizer.param_groups
            for parameter in group["params"]
        )
