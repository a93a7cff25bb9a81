"""Tell which prediction each row of an output is. A memory must never mix two of them."""

from typing import Any

import torch
from torch import Tensor

from retroopt import _checks
from retroopt import _torch_internals as internals
from retroopt._sources.source import Request

FOR_MIXUP = "Use memory='classes', or the snapshot: leave memory= out and pass a closure."


def checked_index(index: Any, samples: int, size: int, *, may_sync: bool) -> Tensor:
    if index is None:
        raise TypeError(
            "index is needed with memory=. Pass each sample's position in the data set, as in "
            "opt.loss(out, y, index=i); retroopt.WithIndex(dataset) yields it."
        )
    tensor: Tensor = index if isinstance(index, Tensor) else torch.as_tensor(index)
    if tensor.shape != (samples,):
        raise ValueError(
            f"index has shape {tuple(tensor.shape)}, but output has {samples} rows. Pass one "
            "index for each row."
        )
    if samples and not _checks.holds_integers(tensor):
        raise TypeError(
            f"index must hold integers, got {tensor.dtype}. For a mask, pass mask.nonzero()[:, 0]."
        )
    found = _checks.value_range(tensor, may_sync=may_sync)
    if found is not None and (found[0] < 0 or found[1] >= size):
        raise ValueError(
            f"index holds {found[0] if found[0] < 0 else found[1]}, outside the range 0 to "
            f"{size - 1}. Build the wrapper with memory=len(dataset)."
        )
    # It fails on the device, where indexing would wrap around. MPS has no such assertion.
    if found is None and not (tensor.is_meta or tensor.is_mps):
        internals.assert_on_device((tensor >= 0).all(), "index must not be negative")
    return tensor.long()


def refuse_mixed_targets(request: Request, *, may_sync: bool) -> None:
    """Labels mixed in shares of ``s`` and ``1 - s`` hold those two levels, beside off and on."""
    target, soft = request.task.target, request.task.activation != "identity"
    if target is None or not (soft and target.is_floating_point() and target.numel()):
        return
    if target.is_meta or not (may_sync or target.is_cpu):
        return
    off, *levels = target.cpu().double().round(decimals=5).unique()[:5].tolist()
    softmax = request.task.activation == "softmax"
    on = 1 - off * (target.shape[1] - 1 if softmax else 1)
    shares = [(level - off) / (on - off) for level in levels if abs(level - on) > 1e-3]
    if len(shares) == 2 and abs(sum(shares) - 1) < 1e-3:
        votes = any(abs(shares[0] * n - round(shares[0] * n)) < 1e-3 for n in range(3, 13))
        if not votes:  # Of a few people, which stay the same at every visit.
            raise ValueError(
                "These targets are mixed, as by mixup or CutMix, so an index does not always mean "
                f"the same prediction. {FOR_MIXUP}"
            )
