"""What ``LabelAudit.update`` accepts, judged without reading a value from a device."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from retroopt import _checks

SOFT = 1 << 62
"""Stands for a label that is no whole number, until the host refuses it."""


class Batch(NamedTuple):
    output: Tensor
    labels: Tensor
    sample: Tensor

    def form(self) -> list[object]:
        """A batch of the same form as the last needs no new check."""
        return [(tensor.shape, tensor.dtype, tensor.device) for tensor in self]


def copied(output: Any, labels: Any, index: Any) -> Batch:
    """The caller may reuse any of the three."""
    logits = output if isinstance(output, Tensor) else _checks.float_tensor("output", output)
    return Batch(logits.detach().clone(), _copy("labels", labels), _copy("index", index))


def check_form(batch: Batch) -> None:
    logits, labels, index = _checks.float_tensor("output", batch.output), *batch[1:]
    if logits.ndim not in (1, 2) or 0 in logits.shape[1:]:
        raise ValueError(
            f"output must have shape (N, classes), or (N,) for one logit, got "
            f"{tuple(logits.shape)}. For tokens or pixels, flatten them and give each an index."
        )
    rows = logits.shape[0]
    one_logit = logits.shape[1:] in ((), (1,))  # Its loss takes the labels as floats.
    if rows and (labels.ndim == 2 or (labels.is_floating_point() and not one_logit)):
        raise TypeError(
            f"labels must be one class number for each sample, got {labels.dtype} of shape "
            f"{tuple(labels.shape)}. Soft, mixed and multiple labels cannot be audited. Pass the "
            "integer labels from before smoothing, or labels.argmax(1) for one-hot rows, and leave "
            "out batches that mixup or CutMix has mixed."
        )
    if rows and not _checks.holds_integers(index):
        raise TypeError(
            f"index must hold integers, got {index.dtype}. For a mask, pass mask.nonzero()[:, 0]."
        )
    if labels.shape != (rows,) or index.shape != (rows,):
        raise ValueError(
            f"output has {rows} rows, but labels has shape {tuple(labels.shape)} and index has "
            f"shape {tuple(index.shape)}. Both must have shape ({rows},)."
        )


def class_count(output: Tensor) -> int:
    """One logit stands for two classes."""
    return 2 if output.ndim == 1 else max(2, output.shape[1])


def class_numbers(labels: Tensor) -> Tensor:
    whole = labels.long()
    return whole.where(whole == labels, SOFT) if labels.is_floating_point() else whole


def _copy(name: str, value: Any) -> Tensor:
    own = value.clone() if isinstance(value, Tensor) else _as_tensor(name, value)
    return own.squeeze(1) if own.ndim == 2 else own


def _as_tensor(name: str, value: Any) -> Tensor:
    try:
        if hasattr(value, "__array__"):  # torch reads no reversed array, and a Series by its keys.
            value = np.asarray(value).copy()
        return torch.tensor(value, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(
            f"{name} must be a tensor, array or list of integers, got {value!r:.60}. Labels are "
            "class numbers, and retroopt.WithIndex(dataset) yields the indices."
        ) from None
