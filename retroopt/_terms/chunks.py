"""Work through a large batch a few rows at a time.

Autograd would keep several tensors of the output's size. This keeps one: the gradient.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from retroopt._checks import working_dtype

LARGE = 1 << 22
"""An output with more values is worth it."""
CPU_CHUNK, DEVICE_CHUNK = 1 << 18, 1 << 26
"""A processor is fastest within its cache, and an accelerator with few launches."""

Formula = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def evaluate(formula: Formula, output: Tensor, past: Tensor, target: Tensor | None) -> Tensor:
    """``formula(output, past, target)``, whose positions must not depend on each other."""
    # Float16 would lose the small parts of a gradient that is not yet scaled.
    early = torch.is_grad_enabled() and output.requires_grad and output.dtype is not torch.float16
    values: Tensor = _InChunks.apply(formula, early, output, past, target)
    return values


class _InChunks(torch.autograd.Function):
    """If ``early``, it finds the gradient along with the values, which saves a second pass."""

    @staticmethod
    def forward(ctx: Any, formula: Formula, early: bool, *tensors: Any) -> Tensor:
        ctx.formula, ctx.has_gradient, gradient = formula, early, None
        if early:
            # Under activation checkpointing's hooks, each chunk would run the block again.
            with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
                values, gradient = _differentiate(formula, tensors, None)
        else:
            values = torch.cat([formula(*chunk) for _, chunk in _chunks(*tensors)])
        ctx.save_for_backward(gradient, *tensors)
        return values

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradient, *tensors = ctx.saved_tensors
        upstream = upstream if upstream.ndim == tensors[0].ndim else upstream.unsqueeze(1)
        if ctx.has_gradient and not torch.is_grad_enabled():
            gradient, ctx.has_gradient = gradient.data.mul_(upstream), False  # It serves once.
        else:
            gradient = _differentiate(ctx.formula, tensors, upstream)[1]
        return None, None, gradient, None, None


def _differentiate(
    formula: Formula, tensors: Sequence[Any], upstream: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The values, and the gradient of their sum, weighted by ``upstream``."""
    values, gradient, again = [], torch.empty_like(tensors[0]), torch.is_grad_enabled()
    for rows, (output, *rest) in _chunks(*tensors):
        output = output.to(working_dtype(output))
        output = output if again else output.detach().requires_grad_()
        with torch.enable_grad():
            part = formula(output, *rest)
        (slope,) = torch.autograd.grad(part, output, torch.ones_like(part), create_graph=again)
        gradient[rows] = slope if upstream is None else slope * upstream[rows]
        values.append(part.detach())
    return torch.cat(values), gradient


def _chunks(*tensors: Any) -> Iterator[tuple[slice, list[Any]]]:
    output = tensors[0]
    size = max(1, (CPU_CHUNK if output.is_cpu else DEVICE_CHUNK) * len(output) // output.numel())
    for start in range(0, len(output), size):
        rows = slice(start, start + size)
        yield rows, [None if tensor is None else tensor[rows] for tensor in tensors]
