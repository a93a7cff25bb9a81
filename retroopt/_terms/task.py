"""Read the kind of task from an output and its target. Nothing is guessed or broadcast."""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from retroopt import _checks
from retroopt._terms import provenance
from retroopt._terms.criterion import TaskLoss

Activation = Literal["softmax", "sigmoid", "identity"]
Reduction = Literal["mean", "sum", "none"]

ACTIVATIONS = (None, "softmax", "sigmoid", "identity")
REDUCTIONS = ("mean", "sum", "none")
IGNORE_INDEX = -100

_ROUNDING = 1e-2  # How far soft labels made in half precision may stray from [0, 1].


class Task(NamedTuple):
    """What a term needs to know about one batch.

    A *position* is what the task loss averages over: one distribution under softmax, one element
    otherwise.
    """

    activation: Activation
    reduction: Reduction
    target: Tensor | None
    """Class indices, or values of the output's shape. Ignored positions hold 0."""
    counted: Tensor | None
    """Which positions count. None if all do."""
    weights: Tensor | None = None
    mean_over_weights: bool = False
    """Whether a mean divides by the sum of the weights, and not by the number of positions."""
    probabilities: bool = False
    """Whether the output has been through its sigmoid already."""
    smoothing: float = 0.0
    """The task loss's ``label_smoothing``."""


def class_dim(output: Tensor) -> int:
    """Dimension 1, or 0 for a single sample with no batch, as in ``F.cross_entropy``."""
    return 1 if output.ndim > 1 else 0


def positions(output: Tensor, activation: Activation) -> torch.Size:
    """The shape of an unreduced term."""
    shape = output.shape
    if activation != "softmax":
        return shape
    dim = class_dim(output)
    return shape[:dim] + shape[dim + 1 :]


def read_task(
    output: Tensor,
    target: Tensor | None,
    activation: Activation | None = None,
    reduction: Reduction = "mean",
    ignore_index: int = IGNORE_INDEX,
    *,
    needs_target: bool,
    task_loss: TaskLoss | None = None,
    first: bool = False,
) -> Task:
    """Check a batch. Target values on an accelerator are read only for a wrapper's ``first``."""
    _checks.float_tensor("output", output)
    _checks.one_of("activation", activation, ACTIVATIONS)
    _checks.one_of("reduction", reduction, REDUCTIONS)
    if not isinstance(ignore_index, int):
        raise TypeError(f"ignore_index must be an integer, got {ignore_index!r}.")
    if target is None:
        if needs_target:
            raise TypeError("target is None, but this term needs it. Pass the labels.")
        task = Task(_stated(activation, output, "There is no target"), reduction, None, None)
    else:
        task = _with_target(
            output, target, activation, reduction, ignore_index, needs_target, first
        )
    if task_loss is not None and target is not None:
        task = _weighed(task, task_loss, output, target)._replace(smoothing=task_loss.smoothing)
    if task.activation != "identity" and not torch.compiler.is_compiling():
        if not task.probabilities:
            provenance.refuse_probabilities(output)
        settled = task_loss is not None and task_loss.takes_output_as_is
        if task.activation == "softmax" and output.ndim > 2 and not settled:
            provenance.refuse_classes_last(output, target)
    return task


def _weighed(task: Task, task_loss: TaskLoss, output: Tensor, target: Tensor) -> Task:
    dense = target.shape == output.shape
    labels = task.target if dense or task.activation == "softmax" else target.long()
    assert labels is not None
    if not dense and task.activation != "softmax" and task.counted is not None:
        labels = labels * task.counted.select(class_dim(output), 0)
    weights, by_sum = task_loss.weights(labels)
    if weights is not None and weights.ndim != len(positions(output, task.activation)):
        dim, shape = class_dim(output), output.shape
        weights = weights.mean(dim) if weights.shape == shape else weights.unsqueeze(dim)
    probabilities = task.activation == "sigmoid" and task_loss.takes_probabilities
    return task._replace(weights=weights, mean_over_weights=by_sum, probabilities=probabilities)


def _with_target(
    output: Tensor,
    target: Tensor,
    activation: Activation | None,
    reduction: Reduction,
    ignore_index: int,
    needs_target: bool,
    may_sync: bool,
) -> Task:
    if not isinstance(target, Tensor):
        raise TypeError(f"target must be a tensor, got {type(target).__name__}. Use torch.tensor.")
    if target.device != output.device:
        raise ValueError(
            f"target is on {target.device} and output on {output.device}. Move the target."
        )
    if target.shape == output.shape:
        activation = _stated(activation, output, "target has the output's own shape")
        return Task(activation, reduction, *_dense(target, activation, ignore_index, may_sync))

    labels = _class_indices(output, target)
    # An embedding's labels say nothing of its size, and only mark ignored samples.
    any_label = activation == "identity" and not needs_target
    allowed = (-math.inf, math.inf) if any_label else (0, output.shape[class_dim(output)] - 1)
    labels, counted = _drop_ignored(labels, ignore_index, allowed, may_sync)
    if activation is None or activation == "softmax":
        return Task("softmax", reduction, labels, counted)
    dim = class_dim(output)
    one_hot = None
    if needs_target:
        one_hot = torch.zeros_like(output).scatter(dim, labels.unsqueeze(dim), 1.0)
    if counted is not None:
        counted = counted.unsqueeze(dim).expand_as(output)
    return Task(activation, reduction, one_hot, counted)


def _stated(activation: Activation | None, output: Tensor, situation: str) -> Activation:
    if activation is None:
        raise ValueError(
            f"{situation}, so the kind of task cannot be told. Pass activation='identity' for "
            "regression or embeddings, 'softmax' for one class out of many (soft labels), or "
            "'sigmoid' for binary or multi-label logits."
        )
    if activation == "softmax" and (output.ndim == 0 or output.shape[class_dim(output)] < 2):
        raise ValueError(
            f"activation='softmax' needs two or more classes in dimension 1, got an output of "
            f"shape {tuple(output.shape)}. For a single logit use activation='sigmoid'."
        )
    return activation


def _class_indices(output: Tensor, target: Tensor) -> Tensor:
    if output.ndim == 0 or target.shape != positions(output, "softmax"):
        raise _mismatch(
            output,
            target,
            "Pass a target of the output's shape, or class indices of that shape less dimension 1."
            " If the classes come last, flatten: output.flatten(0, -2) and target.flatten().",
        )
    if output.shape[class_dim(output)] < 2:
        raise _mismatch(
            output,
            target,
            "A single output needs a target of its own shape, such as target.view_as(output), "
            "with activation='sigmoid' (binary) or 'identity' (regression).",
        )
    if target.dtype is not torch.int64:
        if not _checks.holds_integers(target):
            raise _mismatch(
                output, target, f"Class indices must be integers, not {target.dtype}: use .long()."
            )
        target = target.long()
    return target


def _dense(
    target: Tensor, activation: Activation, ignore_index: int, may_sync: bool
) -> tuple[Tensor, Tensor | None]:
    if activation != "sigmoid" and ignore_index != IGNORE_INDEX:
        raise ValueError(
            f"ignore_index={ignore_index} marks class indices or sigmoid targets, not these "
            f"{activation} targets. Use reduction='none' and apply your own mask."
        )
    if not target.is_floating_point():
        target = target.float()
    found, known = _checks.value_range(target, may_sync=may_sync), None
    if found is None or not math.isfinite(sum(found)):  # NaN marks a missing value.
        known = target.isfinite()
        target = target.where(known, 0.0)
        known = known.all(class_dim(known)) if activation == "softmax" else known
    if activation == "identity":
        return target, known
    ignored = ignore_index if activation == "sigmoid" else None
    target, counted = _drop_ignored(target, ignored, (-_ROUNDING, 1 + _ROUNDING), may_sync)
    return target, known if counted is None else counted if known is None else known & counted


def _drop_ignored(
    target: Tensor, ignore_index: int | None, allowed: tuple[float, float], may_sync: bool
) -> tuple[Tensor, Tensor | None]:
    found = _checks.value_range(target, may_sync=may_sync)
    counted = None
    if ignore_index is not None and (found is None or found[0] <= ignore_index <= found[1]):
        counted = target != ignore_index
        target = target * counted
        found = _checks.value_range(target, may_sync=may_sync)
    if found is not None and (found[0] < allowed[0] or found[1] > allowed[1]):
        raise ValueError(
            f"target holds {found[0] if found[0] < allowed[0] else found[1]}, outside the range "
            f"{round(allowed[0])} to {round(allowed[1])} that this output can predict. Correct "
            "the labels, or pass ignore_index= if the value marks padding."
        )
    return target, counted


def _mismatch(output: Tensor, target: Tensor, remedy: str) -> ValueError:
    return ValueError(
        f"target of shape {tuple(target.shape)} does not fit output of shape "
        f"{tuple(output.shape)}. {remedy}"
    )
