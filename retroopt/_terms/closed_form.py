"""Values and gradients in closed form, for small batches of logits on the CPU.

There the arithmetic costs nothing and each call into torch costs microseconds, forward and again
backward. NumPy's calls are several times cheaper, and a closed form has no backward pass.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[Any]
ClosedForm = Callable[[Tensor, Tensor, Tensor | None], tuple[Array, Array]]
"""(logits, past logits, class indices) -> (each row's value, its gradient as (classes, rows))."""

MAX_ELEMENTS = 1 << 15
AGREEMENT_FLOOR = 0.2
"""A disagreement well below this costs little, so the term does not drive outputs to certainty."""


def applies(output: Tensor, past: Tensor, target: Tensor | None) -> bool:
    return (
        not torch.compiler.is_compiling()
        and type(output) is type(past) is Tensor
        and output.is_cpu
        and output.ndim == 2
        and 0 < output.numel() <= MAX_ELEMENTS
        and output.dtype is past.dtype
        and (output.dtype is torch.float32 or output.dtype is torch.float64)
        and (target is None or target.dtype is torch.int64)
        and not torch._C._are_functorch_transforms_active()
    )


def retrospective_l1(
    kappa: float, output: Tensor, past: Tensor, labels: Tensor | None
) -> tuple[Array, Array]:
    assert labels is not None
    now, before = torch.from_numpy(_by_class(output, past)).softmax(1).numpy()
    at_label = labels.numpy(), np.arange(now.shape[1])
    # The term is 2 (kappa + 1) (1 - p_y) - kappa |p - q|, which is linear in p between its kinks.
    gap = now - before
    slope = np.sign(gap) * -kappa
    values = (slope * gap).sum(0) + 2 * (kappa + 1) * (1 - now[at_label])
    slope[at_label] -= 2 * (kappa + 1)
    slope *= now
    return values, slope - now * slope.sum(0)  # Through the softmax.


def distillation(
    temperature: float,
    tolerance: float | None,
    agreement: float,
    output: Tensor,
    past: Tensor,
    labels: Tensor | None,
) -> tuple[Array, Array]:
    both = _by_class(output, past)
    logs = torch.from_numpy(both / temperature).log_softmax(1).numpy()
    if tolerance and labels is not None and output.shape[1] == 2:
        now, before = logs[:, labels.numpy(), np.arange(len(labels))]
        logs[1] = np.where(before < now, logs[0], logs[1])  # No pull away from the label.
    student, teacher = np.exp(logs)
    values = temperature**2 * (teacher * np.where(teacher, logs[1] - logs[0], 0)).sum(0)
    slope: Any = temperature
    if tolerance:
        ratio = np.maximum(values / tolerance, -0.5)
        values, slope = tolerance * np.log1p(ratio), temperature / (1 + ratio)
    gradient = slope * (student - teacher)
    if agreement:
        now, before = torch.from_numpy(both).softmax(1).numpy()
        same = (now * before).sum(0)
        values += agreement * np.log1p((1 - same) / AGREEMENT_FLOOR)
        gradient -= now * (before - same) * (agreement / (AGREEMENT_FLOOR + 1 - same))
    return values, gradient


def _by_class(output: Tensor, past: Tensor) -> Array:
    """Both, as (2, classes, rows): sums over a few classes then vectorise along the rows."""
    return np.array((output.numpy().T, past.numpy().T))


class WeightedSum(torch.autograd.Function):
    """The scaled sum of a closed form over the rows that were seen, or over all.

    ``by_autograd`` gives the same sum from the plain formula, for higher derivatives.
    """

    @staticmethod
    def forward(
        ctx: Any,
        output: Tensor,
        arguments: tuple[ClosedForm, Tensor, Tensor | None, float, Tensor | None],
        by_autograd: Callable[[Tensor], Tensor],
    ) -> Tensor:
        closed_form, past, target, scale, seen = arguments
        with np.errstate(all="ignore"):  # Like torch, pass NaN on without a warning.
            values, gradient = closed_form(output, past, target)
            if seen is not None:
                values, gradient = np.where(seen.numpy(), values, 0), gradient * seen.numpy()
            total, gradient = values.sum() * scale, gradient * scale
        ctx.by_autograd = by_autograd
        ctx.gradient = torch.from_numpy(np.ascontiguousarray(gradient.T, values.dtype))
        ctx.save_for_backward(output)
        return torch.from_numpy(np.asarray(total, values.dtype))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        if not torch.is_grad_enabled():
            return ctx.gradient * upstream, None, None
        (output,) = ctx.saved_tensors
        (gradient,) = torch.autograd.grad(ctx.by_autograd(output), output, create_graph=True)
        return gradient * upstream, None, None
