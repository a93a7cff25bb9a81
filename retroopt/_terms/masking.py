"""Leave out the positions that the task loss leaves out, where nobody has said which they are.

The backward pass shows them: there the output's whole gradient is the terms' own. A loss is also
silent where it is satisfied, as a hinge is. So it is taken to mask only if it passes over some
position that fits worse than those it keeps do on average.
"""

import weakref
from collections import deque
from collections.abc import Callable
from functools import partial, reduce
from operator import add
from typing import Any, NamedTuple

import torch
from torch import Tensor

from retroopt import _torch_internals as internals
from retroopt._checks import working_dtype
from retroopt._terms import provenance
from retroopt._terms.task import Task, class_dim

_SILENT = 1e-5  # The task loss's gradient as a share of the terms'. A small penalty is no loss.

Change = Callable[[Tensor], Tensor | None]
Listeners = list[Callable[[Tensor], object]]


class Masking:
    """A term that reads no label is of use on unlabelled samples, and drops only padding."""

    def __init__(self, *, only_padding: bool) -> None:
        self._only_padding = only_padding
        self._padding = torch.tensor(torch.nan)  # For batches that hold nothing else.

    def watched(self, output: Tensor, task: Task, listeners: Listeners) -> Tensor:
        """A view of ``output`` for a term, through which masked positions get no gradient."""
        tracked = output.requires_grad and torch.is_grad_enabled() and type(output) is Tensor
        if task.target is None or not tracked or internals.in_func_transform():
            return output
        view = output.view_as(output)
        change = partial(self._change, output.detach(), task, listeners)
        view.register_hook(partial(_await_total, view.grad_fn.next_functions[0], change))  # type: ignore[union-attr]
        return view

    def _change(
        self, output: Tensor, task: Task, listeners: Listeners, silent: Tensor
    ) -> Tensor | None:
        """What to add to a weight of 1 at each position."""
        dim, softmax = class_dim(output), task.activation == "softmax"
        silent = silent.all(dim) if softmax else silent
        if silent.is_cpu and not silent.any():
            return None
        counted = torch.ones_like(silent) if task.counted is None else task.counted
        silent, kept = counted & silent, counted & ~silent
        value, misfit = _value_and_misfit(output.to(working_dtype(output)), task)
        # Padding has a value that no kept position has.
        known = value.where(kept, torch.inf).flatten().sort().values
        padding = silent & (
            known[torch.searchsorted(known, value).clamp(max=len(known) - 1)] != value
        )
        suspects = padding if self._only_padding else silent
        misfits = suspects & (misfit > misfit.where(kept, 0).sum() / kept.sum())
        found = value.where(misfits & padding, -torch.inf).amax()
        self._padding = found.where(found.isfinite(), self._padding.to(found))
        dropped = (suspects & misfits.any()) | (padding & (value == self._padding))
        remaining = counted & ~dropped
        for listener in listeners:
            listener(remaining)
        scale = counted.sum() / remaining.sum(dtype=value.dtype).clamp(min=1)
        change = ~dropped * (scale if task.reduction == "mean" else 1) - 1
        return change.unsqueeze(dim) if softmax else change


class _Part(NamedTuple):
    """One term's gradient, and the way from its output up to the root."""

    gradient: Tensor
    path: list[Any]
    change: Change

    def to_root(self, values: Tensor) -> Tensor:
        for node in self.path:
            values = node(values)
        return values

    def from_root(self, values: Tensor) -> Tensor:
        """The path only moves values about, so its transpose brings them back."""
        if not self.path:
            return values
        with torch.enable_grad():
            probe = self.gradient.new_zeros(()).requires_grad_().expand_as(self.gradient)
            return torch.autograd.grad(self.to_root(probe), probe, values)[0]


def _await_total(edge: tuple[Any, int], change: Change, gradient: Tensor | None) -> None:
    """The task loss may read another view or copy of the logits, so listen where the two meet."""
    if gradient is None or not gradient.numel() or internals.is_batched(gradient):
        return
    (root, slot), path = edge, []
    while provenance.name_of(root) in provenance.REARRANGE:
        path.append(root)
        root, slot = root.next_functions[0]
    # Only this backward pass holds the parts, which hold the graph. So one that fails frees both.
    if (parts := root.metadata.get((Masking, slot), lambda: None)()) is None:
        parts = deque[_Part]()
        root.metadata[Masking, slot] = reference = weakref.ref(parts)
        hook = root.register_prehook(partial(_correct, slot, reference))
        internals.at_end_of_backward(lambda: (hook.remove(), parts))
    parts.append(_Part(gradient, path, change))


def _correct(
    slot: int, reference: "weakref.ref[deque[_Part]]", totals: tuple[Tensor, ...]
) -> tuple[Tensor, ...]:
    if not (parts := reference()):
        return totals
    total = totals[slot]
    task = total.detach() - reduce(add, (part.to_root(part.gradient.detach()) for part in parts))
    while parts:
        part = parts.pop()
        silent = part.from_root(task).abs() <= part.gradient.detach().abs().mul_(_SILENT)
        if (change := part.change(silent)) is not None:
            total = total + part.to_root(part.gradient * change.to(part.gradient))
    return (*totals[:slot], total, *totals[slot + 1 :])


def _value_and_misfit(output: Tensor, task: Task) -> tuple[Tensor, Tensor]:
    """For each position, its target as one number, and how far the output is from it."""
    target, dim = task.target, class_dim(output)
    assert target is not None
    if task.activation != "softmax":
        prediction = output.sigmoid() if task.activation == "sigmoid" else output
        return target.to(output).contiguous(), (prediction - target).abs()
    soft = target.is_floating_point()
    labels = target.argmax(dim) if soft else target
    second = output.topk(2, dim).values.select(dim, 1).clamp(min=-1e4)
    misfit = second - output.gather(dim, labels.unsqueeze(dim)).squeeze(dim).clamp(min=-1e4)
    return (target.sum(dim).round() if soft else target).to(output).contiguous(), misfit
