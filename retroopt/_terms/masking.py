"""Leave out the positions that the task loss leaves out, where nobody has said which they are.

The backward pass shows them: there the output's whole gradient is the terms' own. A loss also
gives none where it is satisfied, as a hinge is. So it is taken to mask only if it passes over
some position that does not fit its target.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from retroopt import _torch_internals as internals
from retroopt._checks import working_dtype
from retroopt._terms.task import Task, class_dim

_MARGIN = 1.0  # A label whose logit leads by this much satisfies a hinge loss.
_IN_FLIGHT = WeakIdKeyDictionary()  # For a tensor in mid-backward, the terms on each view of it.


def masked_like_the_task_loss(output: Tensor, task: Task) -> Tensor:
    """A view of ``output`` for a term, through which masked positions get no gradient."""
    tracked = output.requires_grad and torch.is_grad_enabled() and type(output) is Tensor
    if task.target is None or not tracked or internals.in_func_transform():
        return output
    view = output.view_as(output)
    view.register_hook(partial(_await_total, output, task))
    return view


def _await_total(output: Tensor, task: Task, gradient: Tensor | None) -> None:
    # The task loss may read another view of the same logits, so listen where the two meet.
    root = internals.view_base(output)
    if root is None or not root.requires_grad or output.is_leaf or 0 in output.stride():
        root = output
    if gradient is None:
        return
    if root not in _IN_FLIGHT:
        views = _IN_FLIGHT[root] = {}
        hook = root.register_hook(partial(_correct, root, views))
        internals.at_end_of_backward(lambda: (hook.remove(), _IN_FLIGHT.pop(root, None)))
    place = output.shape, output.stride(), output.storage_offset() - root.storage_offset()
    _IN_FLIGHT[root].setdefault(place, []).append((output.detach(), task, gradient))


def _correct(root: Tensor, views: dict[Any, list[Any]], total: Tensor) -> Tensor:
    while views:
        place, terms = views.popitem()
        if total.stride() != root.stride():
            total = torch.empty_like(root).copy_(total)
        ours = sum((gradient for *_, gradient in terms[1:]), terms[0][2])
        offset = total.storage_offset() + place[2]
        silent = total.as_strided(place[0], place[1], offset) == ours
        for output, task, gradient in terms:
            if (change := _change_of_weight(output, task, silent)) is not None:
                total = total.clone()
                total.as_strided(*place).addcmul_(gradient, change.to(total))
    return total


def _change_of_weight(output: Tensor, task: Task, silent: Tensor) -> Tensor | None:
    dim, softmax = class_dim(output), task.activation == "softmax"
    silent = silent.all(dim) if softmax else silent
    if silent.is_cpu and not silent.any():
        return None
    counted = torch.ones_like(silent) if task.counted is None else task.counted
    kept = counted & ~silent
    # With no position kept, the task loss does not pass through this output at all.
    masks = (counted & silent & _misfits(output, task)).any() & kept.any()
    scale = counted.sum() / kept.sum(dtype=working_dtype(output))
    change = torch.where(masks, kept * (scale if task.reduction == "mean" else 1) - 1, 0)
    return change.unsqueeze(dim) if softmax else change


def _misfits(output: Tensor, task: Task) -> Tensor:
    target, dim = task.target, class_dim(output)
    assert target is not None
    if task.activation == "identity":
        return output != target
    if task.activation == "sigmoid":
        return (output * (2 * target - 1) < _MARGIN) & (output.sigmoid() != target)
    labels = target.argmax(dim) if target.is_floating_point() else target
    second = output.topk(2, dim).values.select(dim, 1)
    return output.gather(dim, labels.unsqueeze(dim)).squeeze(dim) - second < _MARGIN
