"""Apply a term's formula to a batch: precision, ignored positions, reduction, large outputs."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from retroopt import _checks
from retroopt._terms import closed_form
from retroopt._terms.task import Activation, Task

Formula = Callable[[Tensor, Tensor, Tensor | None, Activation], Tensor]
"""(output, past output, target, activation) -> the term at each position."""

CHUNK_ELEMENTS = 1 << 22


class Term(NamedTuple):
    formula: Formula
    closed_form: closed_form.ClosedForm | None
    """A quicker way to the same result under softmax, if there is one."""


def working_dtype(tensor: Tensor) -> torch.dtype:
    """Half precision is too coarse for differences of probabilities, and for moving averages."""
    return torch.float64 if tensor.dtype is torch.float64 else torch.float32


def evaluate(
    term: Term,
    output: Tensor,
    past: Tensor,
    task: Task,
    weight: float = 1.0,
    seen: Tensor | None = None,
) -> Tensor:
    """The weighted, reduced term. Samples not ``seen`` add zero, but still count in a mean."""
    _checks.float_tensor("The past output", past)
    if past.shape != output.shape or past.device != output.device:
        raise ValueError(
            f"The past output has shape {tuple(past.shape)} on {past.device}, but output has shape"
            f" {tuple(output.shape)} on {output.device}. Compute both in the same way, on the same"
            " batch. If the model's output differs in eval mode, pass past_mode='train'."
        )
    if past.requires_grad:
        past = past.detach()
    activation, reduction, target, counted = task
    if (
        term.closed_form is None
        or activation != "softmax"
        or reduction == "none"
        or counted is not None
        or not closed_form.applies(output, past, target)
    ):
        return _by_autograd(term.formula, output, past, task, weight, seen)
    scale = weight / output.shape[0] if reduction == "mean" else weight
    total: Tensor = closed_form.WeightedSum.apply(
        output,
        (term.closed_form, past, target, scale, seen),
        lambda output: _by_autograd(term.formula, output, past, task, weight, seen),
    )
    return total


def _by_autograd(
    formula: Formula, output: Tensor, past: Tensor, task: Task, weight: float, seen: Tensor | None
) -> Tensor:
    activation, reduction, target, counted = task

    def at_positions(output: Tensor, past: Tensor, target: Tensor | None) -> Tensor:
        dtype = working_dtype(output)
        if output.dtype is not dtype or past.dtype is not dtype:
            output, past = output.to(dtype), past.to(dtype)
        if target is not None and target.is_floating_point():
            target = target.to(dtype)
        return formula(output, past, target, activation)

    large = output.ndim > 1 and output.numel() > CHUNK_ELEMENTS
    if large and not (target is not None and target.requires_grad):
        values: Tensor = _InChunks.apply(at_positions, output, past, target)
    else:
        values = at_positions(output, past, target)

    if seen is not None:
        values = values.where(seen if values.ndim == 1 else seen[:, None], 0.0)
    if counted is not None:
        values = values.where(counted, 0.0)
    if reduction == "none":
        return values * weight
    if reduction == "sum":
        return values.sum() * weight
    if counted is None:
        return values.sum() * (weight / max(values.numel(), 1))
    return values.sum() * weight / counted.sum().clamp(min=1)


class _InChunks(torch.autograd.Function):
    """Works through a large batch a few rows at a time, and again in the backward pass.

    Autograd would keep several tensors of the output's size. This keeps none.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(
        function: Callable[..., Tensor], output: Tensor, past: Tensor, target: Tensor | None
    ) -> Tensor:
        return torch.cat([function(*chunk) for _, chunk in _chunks(output, past, target)])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.function, *tensors = inputs
        ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, Tensor, None, None]:
        saved = ctx.saved_tensors
        gradient = torch.empty_like(saved[0])
        for rows, (output, *rest) in _chunks(*saved):
            pull_back = torch.func.vjp(lambda x, rest=rest: ctx.function(x, *rest), output)[1]
            gradient[rows] = pull_back(upstream[rows])[0]
        return None, gradient, None, None


def _chunks(
    output: Tensor, past: Tensor, target: Tensor | None
) -> Iterator[tuple[slice, tuple[Tensor, Tensor, Tensor | None]]]:
    size = max(1, CHUNK_ELEMENTS * len(output) // output.numel())
    for start in range(0, len(output), size):
        rows = slice(start, start + size)
        yield rows, (output[rows], past[rows], None if target is None else target[rows])
