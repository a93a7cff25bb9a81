"""What ``LabelAudit.update`` accepts, judged without reading a value from a device."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from retroopt import _checks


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
    if rows and (labels.is_floating_point() or (labels.ndim == 2 and labels.shape[1] > 1)):
        raise TypeError(
            f"labels must be one class number for each sample, got {labels.dtype} of shape "
            f"{tuple(labels.shape)}. Soft, mixed and multiple labels cannot be audited. Pass the "
            "labels from before smoothing, labels.long() for zeros and ones, or labels.argmax(1) "
            "for one-hot rows, and leave out batches that mixup or CutMix has mixed."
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


def _copy(name: str, value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value.clone()
    try:
        return torch.tensor(value, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(
            f"{name} must be a tensor, array or list of integers, got {value!r:.60}. Labels are "
            "class numbers, and retroopt.WithIndex(dataset) yields the indices."
        ) from None
