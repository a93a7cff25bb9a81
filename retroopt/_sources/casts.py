"""Undo a cast or a move of the live model, as for an export."""

import torch
from torch import Tensor, nn

from retroopt._replay.layout import Layout
from retroopt._torch_internals import BUFFERS, NON_PERSISTENT


class Placement:
    """Where the model's tensors are now."""

    def __init__(self, layout: Layout) -> None:
        own = () if layout.sharded else layout.parameters.values()
        self._storages = [(x, x.data) for p in own for x in (p, p.grad) if x is not None]
        self._tables = [(vars(m), vars(m)[BUFFERS].copy()) for m in layout.modules]

    def undo_last_cast(self) -> None:
        """If it came after all other changes, such as a merge, then it must be undone first."""
        moved = [(tensor, data) for tensor, data in self._storages if _has_moved(data, tensor)]
        if all(_is_cast_of(data, tensor) for tensor, data in moved):
            for tensor, data in moved:
                tensor.data = data

    def restore(self) -> None:
        """The model gets its buffers back too."""
        for tensor, data in self._storages:
            if _has_moved(data, tensor) and _was_cast(data, tensor):
                tensor.data = data
        for attributes, buffers in self._tables:
            for name, buffer in buffers.items():
                # One that is not saved is a cache, and may have grown along with an attribute.
                is_cache = name in attributes[NON_PERSISTENT]
                if not is_cache or _was_cast(buffer, attributes[BUFFERS].get(name)):
                    attributes[BUFFERS][name] = buffer


def _was_cast(before: Tensor | None, now: Tensor | None) -> bool:
    if before is None or now is None or now is before:
        return False
    return _differ_in_kind(before, now) or _is_cast_of(before, now)


def _differ_in_kind(before: Tensor, now: Tensor) -> bool:
    return (before.dtype, before.device) != (now.dtype, now.device)


def _has_moved(before: Tensor, now: Tensor) -> bool:
    if _differ_in_kind(before, now):
        return True
    return _are_plain(before, now) and before.untyped_storage() is not now.untyped_storage()


def _is_cast_of(before: Tensor, now: Tensor) -> bool:
    """Perhaps by way of another precision."""
    ways = (now.dtype, torch.bfloat16, torch.float16, torch.float32)
    ways_for_type = ways if now.is_floating_point() else ways[:1]
    return _are_plain(before, now) and any(
        torch.equal(before.to(dtype).to(now), now) for dtype in ways_for_type
    )


def _are_plain(*tensors: Tensor) -> bool:
    return all(
        type(x) in (Tensor, nn.Parameter) and x.layout is torch.strided and not x.is_meta
        for x in tensors
    )
